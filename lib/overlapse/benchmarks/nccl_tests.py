"""What nccl-tests prints, from version 2.0 on.

A row is written in three pieces (what is measured, out of place, in place), and anything may land
between them. Lines are searched and not matched, so that whatever precedes them does no harm.
"""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from overlapse.benchmarks.nccl_tests_run import Run, Timing, tabulate
from overlapse.benchmarks.pasted_tables import ROW_START, separated, side_by_side
from overlapse.benchmarks.rows import File, Reading
from overlapse.core import console, log_lines
from overlapse.core.collectives import collective_named
from overlapse.core.dtypes import dtype_named
from overlapse.core.machine import nccl_version

_ROW = re.compile(rf"{ROW_START}(.*)", re.I)
_FIGURE = re.compile(r"-?(?:\d{1,20}(?:\.\d+)?(?:e[-+]?\d\d?)?|inf|nan)|n/a", re.I)
_REDOPS = ("sum", "prod", "max", "min", "avg", "mulsum", "none")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\s*$")
_DEVICE = re.compile(
    r"Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[(.*?)\](.*)"
)
_DEBUG = re.compile(
    r":\d+:\d+ (?:\[-?\d+\] )?(?:\S.{0,200}? )?NCCL (?:INFO|WARN|ATTN|TRACE|CALL) ?(.*)"
)
_VERSION = re.compile(r"[NR]CCL version (?:: )?(\d+\.\d+\.\d+).*")
_LIBRARY = re.compile(r"nccl-library=(\d{1,9})")
_NAME = re.compile(r"Collective test starting:\s+(\S+)")
_START = re.compile(r"nThreads?:?\s+\d+\s+nGpus:?\s+\d+")
_COLUMNS = re.compile(r"\bsize\s+count\s+type\s.*")
_VERDICT = re.compile(r"Out of bounds values\s*:\s*(\d+)\s+(?:OK|FAILED)")
_AVERAGE = re.compile(r"Avg bus bandwidth\s*:\s*(\d+(?:\.\d+)?(?:e[-+]\d\d)?)")
_FAILURE = re.compile(r"Test (?:NCCL|CUDA) failure \S+ '(.*?)[ /]*'|(Invalid number of GPUs.*)")
_FAILED_HOST = re.compile(r"([\w.-]+): $")
_PROGRAM = re.compile(r"\b([a-z_]{1,20})_perf\b")


@dataclass
class _Row:
    size: int
    count: int
    dtype: str
    redop: str | None
    figures: list[str]


@dataclass
class _Draft:
    run: Run
    seen: set[str] = field(default_factory=set)
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)  # Group and host, by rank.
    addresses: set[tuple[str, str]] = field(default_factory=set)  # Host and PCI address.
    placements: tuple[bool, ...] = (False, True)
    rows: list[_Row] = field(default_factory=list)


class _Stream:
    """The runs in the output of one process, or of several that no launcher tells apart."""

    def __init__(self, everyone: list[_Draft]) -> None:
        self._everyone = everyone
        self._drafts: list[_Draft] = []
        self._mixed: list[range] = []
        self._listing: _Draft | None = None
        self._name: str | None = None
        self._nccl: str | None = None
        self._placements: tuple[bool, ...] = (False, True)

    def take(self, line: str) -> None:
        if match := _ROW.search(line):
            self._row(match)
        elif match := _DEVICE.search(line):
            rank = int(match[1])
            if rank == 0 or self._listing is None:
                self._listing = self._owner("devices")
                self._listing.run.gpu = match[5].strip() or None
            self._listing.devices[rank] = (match[2] or "", match[3])
            self._listing.addresses.add((match[3], match[4]))
        elif match := _LIBRARY.search(line):
            self._nccl = nccl_version(int(match[1]))
        elif match := _NAME.search(line):
            program = match[1].rpartition("/")[2]
            known = program.startswith(("hypercube", "alltoallv"))
            self._name = program.partition("_")[0] if known else collective_named(program)
        elif _START.search(line):
            self._begin()
        elif match := _COLUMNS.search(line):
            draft = self._owner("columns")
            draft.run.columns, draft.placements = match[0].split(), self._placements
        elif "in-place" in line and re.search(r"\s{8}in-place\s*$|out-of-place", line):
            self._placements = (False, True) if "out-of-place" in line else (True,)
        elif (match := _VERDICT.search(line)) and self._drafts:
            self._owner("verdict").run.passed = not match[1].strip("0")
        elif (match := _AVERAGE.search(line)) and self._drafts:
            if self._drafts[-1].run.average is None:
                self._drafts[-1].run.average = float(match[1])
        elif self._drafts and self._drafts[-1].rows:
            self._continue(self._drafts[-1], line)

    def _begin(self) -> _Draft:
        draft = _Draft(Run(name=self._name, nccl=self._nccl))
        self._name = self._nccl = self._listing = None
        self._drafts.append(draft)
        self._everyone.append(draft)
        return draft

    def _owner(self, part: str) -> _Draft:
        """The latest run that lacks this part. If a later run exists, they ran at once."""
        for index in reversed(range(len(self._drafts))):
            draft = self._drafts[index]
            past = part == "devices" and "columns" in draft.seen
            if not past and not draft.seen & {part, "verdict"}:
                if index < len(self._drafts) - 1:
                    self._mixed.append(range(index, len(self._drafts)))
                break
        else:
            draft = self._begin()
        draft.seen.add(part)
        return draft

    def _row(self, match: re.Match[str]) -> None:
        rest = _TIMESTAMP.sub("", match[4]).lower().split()
        redop = rest.pop(0) if rest and rest[0] in _REDOPS else None
        figures = rest[: next((i for i, t in enumerate(rest) if not _FIGURE.fullmatch(t)), None)]
        if all("verdict" in draft.seen for draft in reversed(self._drafts)):
            self._begin()
        dtype = dtype_named(match[3])
        self._drafts[-1].rows.append(_Row(int(match[1]), int(match[2]), dtype, redop, figures))

    def _continue(self, draft: _Draft, line: str) -> None:
        tokens, figures = _TIMESTAMP.sub("", line).lower().split(), draft.rows[-1].figures
        start = len(tokens)
        while start and _FIGURE.fullmatch(tokens[start - 1]):
            start -= 1
        whole = 16 if "i_min" in draft.run.columns else 8
        more = len(tokens) - start
        if more % 4 == 0 and len(figures) % 4 <= 1 and len(figures) + more <= whole + 1:
            figures += tokens[start:]

    def finish(self) -> None:
        groups: list[range] = []
        for span in sorted(self._mixed, key=lambda span: span.start):
            if groups and span.start < groups[-1].stop:
                span = range(groups[-1].start, max(span.stop, groups.pop().stop))
            groups.append(span)
        for span in groups:
            _deal(self._drafts[span.start : span.stop])


def read(file: File) -> Reading | None:
    text = console.plain(file.text).replace("|", " ").replace("\\#", "#")
    runs = [run for column in side_by_side(text) for run in _runs(column)]
    return replace(tabulate(runs, file), has_log=log_lines.is_in_log(text)) if runs else None


def _runs(text: str) -> list[Run]:
    pieces = list(console.pieces(text))
    hosts = console.hosts(piece for _, piece in pieces)
    if len({process for process, _ in pieces}) == len(pieces):  # Line numbers, as from grep -n.
        pieces = [(None, line) for _, line in pieces]
    hint = None
    drafts: list[_Draft] = []
    streams: dict[int | None, _Stream] = {}
    for process, line in pieces:
        message = ""
        if "NCCL " in line and (match := _DEBUG.search(line)):
            line, message = _without_host(line[: match.start()], hosts), match[1]
        if version := _VERSION.search(line):
            line = line[: version.start()]
        begun = len(drafts)
        if line.strip():
            streams.setdefault(process, _Stream(drafts)).take(line)
        if len(drafts) > begun:
            drafts[-1].run.hint, hint = hint, None
        elif "Collective test" not in line and (program := _PROGRAM.search(line)):
            hint = collective_named(program[1])  # A command line, for the next run.
        if drafts:
            _overhear(drafts[-1].run, line, message, version or _VERSION.match(message))
    for stream in streams.values():
        stream.finish()
    runs = [_finished(draft) for draft in drafts if draft.rows or draft.seen != {"verdict"}]
    return [part for run in runs for part in separated(run)]


def _overhear(run: Run, line: str, message: str, version: re.Match[str] | None) -> None:
    """Take what any process says about the latest run."""
    if version:
        run.nccl = run.nccl or version[1]
    if ": opCount " in message and run.passed is None:
        name = message.partition(":")[0]
        run.hint = collective_named(name) or run.hint
    if failure := _FAILURE.search(line):
        run.failure = run.failure or failure[1] or failure[2]
        if host := _FAILED_HOST.search(line[: failure.start()][-80:]):
            run.failed_on[host[1]] = None


def _without_host(text: str, hosts: set[str]) -> str:
    host = console.host_at_end(text, hosts)
    text = text.removesuffix(host) if host else re.sub(r"[A-Za-z][\w.-]{0,63}$", "", text)
    return re.sub(r"\[[^\[\]]*\] $", "", text)  # NCCL's own time stamp.


def _deal(drafts: list[_Draft]) -> None:
    """Nothing says which run wrote a row, so the n-th row of a size goes to the n-th run."""
    rows = [row for draft in drafts for row in draft.rows]
    names = {draft.run.name for draft in drafts} - {None}
    for draft in drafts:
        draft.rows, draft.run.interleaved = [], len(drafts)
        draft.run.name = next(iter(names)) if len(names) == 1 else None
    dealt: Counter[object] = Counter()
    for row in rows:
        key = (row.size, row.dtype, row.redop)
        drafts[dealt[key] % len(drafts)].rows.append(row)
        dealt[key] += 1


def _finished(draft: _Draft) -> Run:
    run = draft.run
    if draft.devices:
        # With NCCL_TESTS_SPLIT each group is a communicator, and the first one's rows are printed.
        first = draft.devices[min(draft.devices)][0]
        hosts = [host for group, host in draft.devices.values() if group == first]
        run.ranks = len(hosts) if len(hosts) < len(draft.devices) else max(draft.devices) + 1
        run.nodes = len(set(hosts)) if len(hosts) == run.ranks else None
        # Older versions print only the bus number, which several GPUs can have in common.
        one_gpu = len(draft.addresses) == 1 and ":" in min(draft.addresses)[1]
        run.sharing = one_gpu and len(hosts) > 1
    run.cpu_time = "cputime" in run.columns
    run.timings = [timing for row in draft.rows for timing in _timings(row, draft)]
    return run


def _timings(row: _Row, draft: _Draft) -> list[Timing]:
    figures, columns, root = row.figures, draft.run.columns, None
    rooted = "root" in columns if columns else figures[:1] == ["-1"] or len(figures) % 4 == 1
    if rooted and figures and re.fullmatch(r"-?\d+", figures[0]):
        root, figures = int(figures[0]), figures[1:]
    width = 8 if "i_min" in columns or len(figures) >= 16 else 4
    timings = []
    for in_place, start in zip(draft.placements, range(0, len(figures) - 3, width), strict=False):
        time_us, algbw, busbw, check = figures[start : start + 4]
        if "n/a" in (time_us, algbw, busbw):
            break
        deviation = "error" in columns if columns else re.fullmatch(r"\de(-\d\d|\+00)", check)
        counted = not deviation and check[-1].isdigit()
        timings.append(
            Timing(
                size=row.size,
                count=row.count,
                dtype=row.dtype,
                redop=row.redop,
                root=root,
                in_place=in_place,
                time_us=float(time_us),
                algbw=float(algbw),
                busbw=float(busbw),
                checked=check != "n/a",
                wrong=int(min(float(check), 2**62)) if counted else None,
            )
        )
    return timings
