"""A job's output as it was saved or pasted, taken apart into what each process printed."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MARKUP = re.compile(r"<(?:pre|br|p|div|td|code)\b[^<>]*>", re.I)
_BREAK = re.compile(r"<br\s*/?>|</(?:p|div|tr|pre)>", re.I)
_TAG = re.compile(r"</?(?!std(?:out|err)>)[A-Za-z][^<>]*>")
_LOOKALIKES = str.maketrans(
    {"\xa0": " ", "\u202f": " ", "\u2212": "-", "\u2013": "-", "\ufeff": "", "\u200b": "", "\0": ""}
)
# Open MPI tags each write, even in the middle of a line. srun and MPICH label whole lines.
_MPI_TAG = re.compile(r"\[[^\[\]\s]*,(\d+)\](?:\[[^\[\]]*\])?<std(?:out|err)>:")
_LABEL = re.compile(r"\s*(?:(\d+):(?!\d)|\[(\d+)\] )")
_HOST = re.compile(r"^([\w.-]+):\d+:\d+ |Pid\s+\d+\s+on\s+([^\s.]+)")


def plain(text: str) -> str:
    """The text without colours, and out of any web page or notebook that holds it."""
    if text.lstrip().startswith("{") and '"cells"' in text:
        try:
            text = "".join(_strings(json.loads(text)))
        except (ValueError, RecursionError):
            text = text.replace('\\n",', "")
    if _MARKUP.search(text):
        text = html.unescape(_TAG.sub(" ", _BREAK.sub("\n", text)))
    return _COLOUR.sub("", text).translate(_LOOKALIKES)


def pieces(text: str) -> Iterator[tuple[int | None, str]]:
    """Each line, or tagged part of one, with the process that the launcher says wrote it."""
    for line in text.splitlines():
        start, *tagged = _MPI_TAG.split(line) if "<std" in line else [line]
        if label := _LABEL.match(start):
            yield int((label[1] or label[2])[:9]), start[label.end() :]
        elif start.strip():
            yield None, start
        for process, piece in zip(tagged[::2], tagged[1::2], strict=True):
            yield int(process[:9]), piece


def hosts(lines: Iterable[str]) -> list[str]:
    """Host names, longest first: a debug line in mid-row joins its host to the figure before it."""
    found = {match[1] or match[2] for line in lines if (match := _HOST.search(line))}
    return sorted(found, key=len, reverse=True)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value if value.endswith("\n") else f"{value}\n"
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
