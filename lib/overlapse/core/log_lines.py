"""Finding NCCL's messages in a job's output, and the errors that PyTorch and launchers print."""

import re
import signal
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from overlapse.core import console

OF_NCCL = ("INFO", "WARN", "ATTN")
FAILED = "FAILED"  # A call of NCCL's returned this error.
REPEATED = "REPEATED"  # NCCL's last warning, as PyTorch or nccl-tests repeats it after that.
ENDED = "ENDED"  # A rank ended for another reason.
VERSION = re.compile(r"([NR]CCL)\s+version\s+(?::\s+)?(\d+\.\d+\.\d+)")

_NCCL_ERROR = r"(nccl(?:\w{1,20}Error|InvalidUsage|InvalidArgument)): "
_FAILED_TEST = r"Test (NCCL|CUDA) failure \S+ '(.*)'"
_RAISED = r"\[rank(\d{1,7})\]: ?((?:\w+\.)*\w*(?:Error|Exception): .*)"
_LOG_LINE = re.compile(
    r"NCCL (?:INFO|WARN|ATTN|error in:|error:) |RCCL version |HIP failure: '|"
    rf"with exception: (?:CUDA|HIP) error: |{_NCCL_ERROR}|{_RAISED}|{_FAILED_TEST}"
)

# Every line that `said` or `console.hosts` can use has one of these.
_WORDS = ("CCL", "nccl", "Pid", "rror: ", "Exception: ", " failure", "exitcode")
# What differs between the lines of like calls. Of a time, at least the date must start the line.
_BUFFERS = re.compile(r"opCount [0-9a-f]++ sendbuff [0-9a-fx(nil)]++ recvbuff [0-9a-fx(nil)]++")
_TIME = re.compile(r"\n\[?[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9:.,]++Z?\]? ")
_LEVEL = re.compile(r"NCCL\s+(INFO|WARN|ATTN)\s+")
# People replace a host's name with one in angle brackets.
_WRITER = re.compile(r"((?<![\w.-])[\w.-]++|<[\w -]{1,62}>):(\d+):(\d+)\s")
_BARE_HOST = re.compile(r"(?<!\S)([A-Za-z][\w.-]{0,63})(?::\w{1,20}){0,2} \[\d+\] ")
# As DeepSpeed's launcher puts before each line.
_HOST_LABEL = re.compile(r"(?!nccl[A-Z]|ERROR|\S{0,64}(?:Error|Exception):)([\w.-]{1,64}): ")
_SOURCE = re.compile(r"\b(\w{1,40}\.cc?):\d+ (?:\(\w+\) )?$")
_FAILED_START = re.compile(r"\S*group\.cc:\d+ -> ([1-6]) \[Async thread\]")
_RESULTS = {
    "1": "unhandled cuda error",
    "2": "unhandled system error",
    "3": "internal error",
    "4": "invalid argument",
    "5": "invalid usage",
    "6": "remote process exited or there was a network error",
}
_RAY_SUFFIX = re.compile(r" ?\[repeated \d+x across cluster\].*")
_LONGEST_PREFIX = 1024
_RANK = re.compile(r"\[[Rr]ank ?(\d{1,7})\]")
_LAST_ERROR = re.compile(r"\r?\n([^\n]{0,200}?)Last error: *\r?\n([^\n]*)")
_UNFINISHED_ERROR = re.compile(rf"{_NCCL_ERROR}.*\n(?:.*Last error:\s*\n)?\Z")
_DEVICE_AT_END = re.compile(r"\[\d+\] $")
_HIP_FAILURE = re.compile(r"\[FATAL ERROR\]: (HIP failure: '.*')")
_TORCH_FAILURE = re.compile(rf"{_NCCL_ERROR}(?:.*Last error: (?!Exception raised)(.*))?")
_OLD_TORCH_FAILURE = re.compile(r"NCCL error(?: in: \S+,|:) ([a-z][a-z ]+[a-z])")
_TEST_FAILURE = re.compile(rf"(?:([\w.-]{{1,64}}): )?{_FAILED_TEST}")
_EXCEPTION = re.compile(_RAISED)
# Exceptions that only pass on the news of NCCL's failure or of a time-out.
_PASSED_ON = re.compile(
    r"NCCL|[Tt]imed out|[Tt]imeout|Connection (?:closed|reset)|Broken pipe|Dist\w*Error"
)
_GPU_FAULT = re.compile(r"terminated with exception: ((?:CUDA|HIP) error: .*)")
_KILLED = re.compile(r"failed \(exitcode: -(4|7|8|9|11)\) local_rank: (\d+) ")


class Said(NamedTuple):
    level: str
    text: str
    host: str = ""  # Or "rank 3", in a line of PyTorch's.
    pid: str = ""
    thread: str = ""
    source: str = ""  # The file of NCCL's code that logged a warning.


def is_in_log(text: str) -> bool:
    """Whether the text has a line of NCCL's, or an error of a job's rank."""
    return may_speak(text) and _LOG_LINE.search(text) is not None


def may_show_a_hang(text: str) -> bool:
    """Whether it has a time-out of PyTorch's, or NCCL's status report."""
    return any(
        word in text for word in ("atchdog", "Timed out waiting", "Communicators...", "on counts")
    )


def may_speak(text: str) -> bool:
    return any(word in text for word in _WORDS)


def speaking(lines: list[str]) -> list[str]:
    """Those of the lines that may say something."""
    text = "\n".join(lines)
    found = {line for word in _WORDS if word in text for line in lines if word in line}
    return [line for line in lines if line in found]


def comparable(block: str) -> list[str]:
    """The block's lines without what differs between those of like calls."""
    return _TIME.sub("\n", _BUFFERS.sub("opCount 0", block)).split("\n")


def whole_errors(blocks: Iterable[str]) -> Iterator[str]:
    """The blocks, with none ending inside PyTorch's three lines about a failed call."""
    held = ""
    for block in blocks:
        block, held = held + block, ""
        if match := _UNFINISHED_ERROR.search(block, max(0, len(block) - 1024)):
            start = block.rfind("\n", 0, match.start()) + 1
            block, held = block[:start], block[start:]
        yield block
    yield held


def joined(text: str) -> str:
    """The text with those three lines as one."""
    return _LAST_ERROR.sub(_without_prefix, text) if "Last error:" in text else text


def _without_prefix(match: re.Match[str]) -> str:
    """A launcher puts a prefix of one length before each line, and others may write between."""
    prefix, line = match.groups()
    is_next = re.sub(r"\d", "0", line).startswith(re.sub(r"\d", "0", prefix))
    if is_next and not _LEVEL.search(line):
        return f" Last error: {line[len(prefix) :]}"
    return f"\n{line}"


def said(line: str, hosts: Container[str]) -> Iterator[Said]:
    """Processes that share an output may write several messages on a line, after anything else."""
    before, *rest = _LEVEL.split(_RAY_SUFFIX.sub("", line) if "[repeated" in line else line)
    if not rest:
        yield from _error(line)
        return
    writer = _writer(before, hosts)[1]
    if not writer[0] and (bare := _BARE_HOST.search(before[-_LONGEST_PREFIX:])):
        writer = bare[1], "", ""
    for number, (level, text) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
        end, following = _writer(text, hosts) if 2 * number < len(rest) else (len(text), writer)
        source = _SOURCE.search(before[-100:]) if level != "INFO" else None
        yield Said(level, " ".join(text[:end].split()), *writer, source[1] if source else "")
        if "[Async" in text and (failed := _FAILED_START.match(text)):
            yield Said(FAILED, _RESULTS[failed[1]], *writer)
        writer, before = following, text


def _writer(text: str, hosts: Container[str]) -> tuple[int, tuple[str, str, str]]:
    """Where the last host:pid:thread starts, and its parts. A time of day may come before it."""
    if not (found := [*_WRITER.finditer(text, max(0, len(text) - _LONGEST_PREFIX))]):
        return len(_DEVICE_AT_END.sub("", text)), ("", "", "")
    last = found[-1]
    host = console.host_at_end(last[1], hosts) or last[1]
    return last.end(1) - len(host), (host, last[2], last[3])


def _error(line: str) -> Iterator[Said]:
    where = f"rank {match[1]}" if (match := _RANK.search(line)) else ""
    where = label[1] if (label := _HOST_LABEL.match(line)) else where
    if match := _TEST_FAILURE.search(line):
        error, _, last = match[3].partition(" / ")
        yield Said(FAILED, error.partition(" (run with")[0], match[1] or "")
        last = f"CUDA failure '{error}'" if match[2] == "CUDA" else last
        yield Said(REPEATED, last.strip(), match[1] or "")
    elif match := _TORCH_FAILURE.search(line):
        yield Said(FAILED, match[1], where)
        yield Said(REPEATED, (match[2] or "").strip(), where)
    elif match := _OLD_TORCH_FAILURE.search(line):
        yield Said(FAILED, match[1], where)
    elif match := _HIP_FAILURE.search(line):
        yield Said(REPEATED, match[1], where)
    elif match := _GPU_FAULT.search(line):
        yield Said(ENDED, match[1].strip(), where)
    elif (match := _EXCEPTION.search(line)) and not _PASSED_ON.search(match[2]):
        yield Said(ENDED, match[2].strip(), f"rank {match[1]}")
    elif match := _KILLED.search(line):
        yield Said(ENDED, f"{signal.Signals(int(match[1])).name}.", f"local rank {match[2]}")
