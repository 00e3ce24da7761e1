"""What a job's NCCL_DEBUG output says: what went wrong, the set-up, and the calls."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pandas as pd

from overlapse.benchmarks.log_calls import Calls, Message, Step
from overlapse.benchmarks.log_failures import Cause, Failures
from overlapse.benchmarks.log_links import Setup
from overlapse.core import console, log_lines, sources
from overlapse.core.errors import NoResultError, OverlapseError
from overlapse.core.large_files import text_blocks
from overlapse.core.sources import Paths

_MOST_HELD_BYTES, _STEP_BYTES = 2**26, 800  # For remembered lines, and what each adds to its text.


@dataclass(frozen=True, kw_only=True, eq=False)
class NcclLog:
    """What `read_nccl_log` found."""

    library: str  # NCCL or RCCL.
    version: str | None  # Several, with commas, if the ranks differ.
    network: str | None
    tuner: str | None
    variables: dict[str, str]
    warnings: dict[str, int]  # How often each kind of WARN or ATTN message was logged.
    warning_hosts: dict[str, list[str]]  # Where, with the busiest host first.
    transports: pd.DataFrame  # transport, pairs (of ranks, in each direction)
    # collective, dtype, ranks, size_bytes, calls, algorithm, protocol, channels, logged_bytes
    calls: pd.DataFrame
    causes: list[Cause]
    hang_signs: bool  # Whether `overlapse hang` may find something in these files.

    def findings(self) -> list[str]:
        """Why the job failed, and then why it is slow, each with what to try."""
        return [f"{cause.text} {cause.advice}" for cause in self.causes]


def read_nccl_log(paths: Paths) -> NcclLog:
    """Read a job's NCCL_DEBUG=INFO output: one file, or several or a folder for its ranks.

    Calls show only with COLL in NCCL_DEBUG_SUBSYS, and choices only with TUNING, from rank 0.
    `calls` counts those of one rank, the busiest. `size_bytes` is the whole buffer.
    """
    log, notes = log_with_notes(paths)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return log


def log_with_notes(paths: Paths) -> tuple[NcclLog, list[str]]:
    """The log, and what `read_nccl_log` would warn of."""
    given, tally, notes = sources.named(paths), _Tally(), []
    for file in _files(given):
        reader = _LogFile(file, tally)
        try:
            reader.read()
        except NoResultError:
            continue
        except OverlapseError as error:
            if file in given or reader.is_log:
                raise
            notes.append(str(error))
    if not tally.is_log:
        raise NoResultError(
            f"there is no line of NCCL's log in {', '.join(map(str, given))}. Run the job with "
            "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,COLL,TUNING."
        )
    return tally.log(), notes


def causes_in(benchmark: Path) -> list[Cause]:
    """What the log lines among a benchmark's own show. A damaged one costs no row."""
    try:
        return log_with_notes(benchmark)[0].causes if benchmark.is_file() else []
    except OverlapseError:
        return []


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        yield from _files(sources.inside(path)) if path.is_dir() else [path]


class _LogFile:
    """A long log repeats a few lines. Each is parsed once, into the steps that count it."""

    def __init__(self, path: Path, tally: "_Tally") -> None:
        self.is_log = False
        self._path, self._tally = path, tally
        self._hosts: set[str] = set()
        self._steps: dict[str, list[Step]] = {}
        self._by_message: dict[Message, Step | None] = {}  # A prefix may differ on every line.
        self._held_bytes = 0

    def read(self) -> None:
        blocks = log_lines.whole_errors(text_blocks(self._path))
        start = next(blocks)
        rest = (b for b in blocks if log_lines.may_speak(b) or log_lines.may_show_a_hang(b))
        start += next(rest, "")
        if console.is_document(start):
            start = console.plain(start + "".join(rest))
        for block in chain([start], rest):
            lines = log_lines.comparable(log_lines.joined(block))
            self._parse(lines)
            for step in chain.from_iterable(map(self._steps.__getitem__, lines)):
                step()

    def _parse(self, lines: list[str]) -> None:
        if self._held_bytes > _MOST_HELD_BYTES:
            self._steps, self._by_message, self._held_bytes = {}, {}, 0
        new = [line for line in dict.fromkeys(lines) if line not in self._steps]
        self._held_bytes += sum(map(len, new)) + _STEP_BYTES * len(new)
        self._tally.timed_out |= log_lines.may_show_a_hang("\n".join(new))
        self._steps |= {line: [] for line in new}
        texts = {line: console.without_colours(line) for line in log_lines.speaking(new)}
        self._hosts |= console.hosts(chain.from_iterable(map(str.splitlines, texts.values())))
        for line, text in texts.items():
            self._tally.add_versions(log_lines.VERSION.findall(text))
            for message in self._messages(text):
                self.is_log = True
                if message not in self._by_message:
                    self._by_message[message] = self._tally.step_for(message)
                if step := self._by_message[message]:
                    self._steps[line].append(step)

    def _messages(self, text: str) -> Iterator[Message]:
        for _, line in console.pieces(text):
            for said in log_lines.said(line, self._hosts):
                process = f"{said.host}:{said.pid}" if said.pid else str(self._path)
                yield Message(
                    self._path, said.host, process, said.thread, said.level, said.text, said.source
                )


class _Tally:
    def __init__(self) -> None:
        self.is_log = self.timed_out = False
        self._versions: set[tuple[str, str]] = set()
        self._calls, self._setup, self._failures = Calls(), Setup(), Failures()

    def add_versions(self, versions: list[tuple[str, str]]) -> None:
        self._versions.update(versions)
        self.is_log |= bool(versions)

    def step_for(self, message: Message) -> Step | None:
        self.is_log = True
        step = self._calls.step_for(message) if message.level == "INFO" else None
        if message.level in log_lines.OF_NCCL and (step is None or " rank " in message.text):
            self._setup.hear(message.host, message.process, message.text)
        return step or self._failures.counter(
            message.level, message.host, message.text, message.source
        )

    def log(self) -> NcclLog:
        setup, warned = self._setup, self._failures.shown()
        return NcclLog(
            library=max((library for library, _ in self._versions), default="NCCL"),
            version=", ".join(sorted({number for _, number in self._versions})) or None,
            network=setup.network,
            tuner=setup.tuner,
            variables=setup.variables,
            warnings={alike.text: alike.hosts.total() for alike in warned},
            warning_hosts={a.text: [h for h, _ in a.hosts.most_common() if h] for a in warned},
            transports=pd.DataFrame([*setup.pairs().items()], columns=["transport", "pairs"]),
            calls=self._calls.table(),
            causes=self._failures.causes(setup.host_of) + setup.causes(),
            hang_signs=self.timed_out or self._calls.may_differ(),
        )
