"""A job's output as it was saved or pasted, taken apart into what each process printed."""

import json
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from bs4 import BeautifulSoup

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MARKUP = re.compile(r"<(?:pre|br|p|div|td|code)\b[^<>]*>", re.I)
_BREAK = re.compile(r"<br\s*/?>|(</(?:p|div|tr|pre)>)", re.I)
# Open MPI's labels, and what a parser would skip the rest of a log for if it never closed.
_NO_TAG = re.compile(r"<(?=std(?:out|err)>|script|style|!\[|\?|[^<>]*<)", re.I)
_LOOKALIKES = str.maketrans(
    {"\xa0": " ", "\u202f": " ", "\u2212": "-", "\u2013": "-", "\ufeff": "", "\u200b": "", "\0": ""}
)
# Open MPI tags each write, even in the middle of a line. srun and MPICH label whole lines.
_MPI_TAG = re.compile(r"\[[^\[\]\s]*,(\d+)\](?:\[[^\[\]]*\])?<std(?:out|err)>:")
_LABEL = re.compile(r"\s*(?:(\d+):(?!\d)|\[(\d+)\] )")
_HOST = re.compile(r"^([\w.-]+):\d+:\d+ |Pid\s+\d+\s+on\s+([^\s.]+)")

# NCCL's lines stop at 1 KiB. A progress bar may fill the start of one, so its end is what counts.
_LONGEST_LINE = 2**13
_LONGEST_HOST = 255


def plain(text: str) -> str:
    """The text without colours, and out of any web page or notebook that holds it."""
    if _is_notebook(text):
        try:
            text = "".join(_strings(json.loads(text)))
        except (ValueError, RecursionError):
            text = text.replace('\\n",', "")
    if _MARKUP.search(text):
        page = BeautifulSoup(_NO_TAG.sub("&lt;", _BREAK.sub(r"\1\n", text)), "html.parser")
        text = page.get_text(" ", types=None)  # type: ignore[arg-type]  # With its comments.
    return without_colours(text)


def without_colours(text: str) -> str:
    text = _COLOUR.sub("", text)
    return text.replace("\0", "") if text.isascii() else text.translate(_LOOKALIKES)


def is_document(text: str) -> bool:
    """Whether this starts a web page or a notebook, which `plain` must be given whole."""
    return _is_notebook(text) or bool(_MARKUP.search(text))


def _is_notebook(text: str) -> bool:
    return text.lstrip().startswith("{") and '"cells"' in text


def pieces(text: str) -> Iterator[tuple[int | None, str]]:
    """Each line, or tagged part of one, with the process that the launcher says wrote it."""
    for line in text.splitlines():
        start, *tagged = _MPI_TAG.split(line) if "<std" in line else [line]
        if label := _LABEL.match(start):
            yield int((label[1] or label[2])[:9]), start[label.end() :][-_LONGEST_LINE:]
        elif start.strip():
            yield None, start[-_LONGEST_LINE:]
        for process, piece in zip(tagged[::2], tagged[1::2], strict=True):
            yield int(process[:9]), piece[-_LONGEST_LINE:]


def hosts(lines: Iterable[str]) -> set[str]:
    return {match[1] or match[2] for line in lines if (match := _HOST.search(line[:_LONGEST_LINE]))}


def host_at_end(text: str, known: Container[str]) -> str | None:
    """The longest one: a debug line in mid-row joins its host to the figure before it."""
    text = text[-_LONGEST_HOST:]
    return next((text[at:] for at in range(len(text)) if text[at:] in known), None)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value if value.endswith("\n") else f"{value}\n"
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
