"""nccl-tests' tables as people paste them: side by side, or in turn with lines cut out."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median

from overlapse.benchmarks.nccl_tests_run import Run, Timing

_TYPES = r"u?int\d*|char|half|double|b?float\d*|(?:fp|bf)\d\d|f(?:p8_?|8)e\dm\d"
ROW_START = rf"(?<![\w.,'])(\d{{1,19}})\s+(\d{{1,19}})\s+({_TYPES})(?!\S)"
_WITH_FIGURES = re.compile(rf"{ROW_START}(?:\s+[a-z]+)?(?:\s+-?\d[\d.e+]*){{3}}", re.I)
_COMMENT = re.compile(r"(?<!\S)#(?!\S)")


def side_by_side(text: str) -> list[str]:
    """The text of each table, from left to right. Most texts have one."""
    lines = text.splitlines()
    rows = [[*_WITH_FIGURES.finditer(line)] for line in lines]
    wide = [found for found in rows if len(found) > 1]
    if not wide:
        return [text]
    cuts = [
        sorted([row.start() for row in found] + [mark.start() for mark in _COMMENT.finditer(line)])
        for line, found in zip(lines, rows, strict=True)
    ]
    if len(wide) == 1 and len({row[1] for row in wide[0]}) > 1:  # Its line ends were lost.
        return ["\n".join("\n".join(_parts(*each)) for each in zip(lines, cuts, strict=True))]
    count = max(map(len, wide))
    # A table's lines start anywhere after the end of a row on its left.
    edges = [
        median(len(f[0].string[: f[n].start()].rstrip().expandtabs()) for f in wide if f[n:])
        for n in range(1, count)
    ]
    tabbed = wide[0][0].string.count("\t") == count - 1  # As `paste` joins files.
    columns: list[list[str]] = [[] for _ in range(count)]
    for line, starts in zip(lines, cuts, strict=True):
        if tabbed:
            places, parts = [*range(count)], line.split("\t", count - 1)
        else:
            widths = [len(line[:start].expandtabs()) for start in starts or [0]]
            by_width = [sum(width >= edge for edge in edges) for width in widths]
            places = [*range(count)] if len(starts) == count else by_width
            parts = _parts(line, starts)
        for place, part in zip(places, parts, strict=False):
            columns[place].append(part)
    return ["\n".join(column) for column in columns]


def _parts(line: str, starts: list[int]) -> list[str]:
    return [line[a:b] for a, b in zip([0, *starts[1:]], [*starts[1:], None], strict=True)]


def separated(run: Run) -> list[Run]:
    """A run for each pass over the sizes, unless the closing average shows cycles (-N)."""
    passes = _passes(run.timings)
    if len(passes) < 2 or run.interleaved:
        return [run]
    if run.average is not None and not _is_average(run.average, passes[-1], run.timings):
        return [run]
    dealt = _dealt(run.timings)
    if len(dealt) > 1 and all(map(_doubles, dealt)) and not all(map(_doubles, passes)):
        return [replace(run, timings=timings, interleaved=len(dealt)) for timings in dealt]
    # The heading is the first one's, and the closing lines are the last one's.
    runs = [replace(run, timings=timings) for timings in passes]
    for later in runs[1:]:
        later.name, later.hint = None, run.name or run.hint
    for earlier in runs[:-1]:
        earlier.passed = earlier.average = earlier.failure = None
    return runs


def _is_average(average: float, part: list[Timing], whole: list[Timing]) -> bool:
    """Whether this is the average of the part, and not of the whole."""
    near = [
        abs(fmean(timing.busbw for timing in timings) - average) <= 0.0051 + 0.001 * average
        for timings in (part, whole)
    ]
    return near == [True, False]


def _passes(timings: list[Timing]) -> list[list[Timing]]:
    """Within a pass, sizes never fall for one type, reduction and root. Rounding repeats some."""
    one_size = len({timing.size for timing in timings}) == 1 and timings[0].size > 0
    passes: list[list[Timing]] = []
    latest: dict[object, int] = {}
    for timing in timings:
        key = _kind(timing)
        falls = key in latest and (one_size or timing.size < latest[key])
        if not passes or falls or _traits(timing) != _traits(passes[-1][-1]):
            passes.append([])
            latest = {}
        passes[-1].append(timing)
        latest[key] = timing.size
    return passes


def _dealt(timings: list[Timing]) -> list[list[Timing]]:
    """As runs that wrote at once: the n-th row of a size is the n-th run's."""
    runs: dict[int, list[Timing]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for timing in timings:
        runs[seen[timing.size, _kind(timing)]].append(timing)
        seen[timing.size, _kind(timing)] += 1
    return [*runs.values()]


def _doubles(timings: list[Timing]) -> bool:
    """Whether each size is twice the one before, as with -f 2."""
    sizes = dict.fromkeys(timing.size for timing in timings if timing.size)
    return all(later == 2 * earlier for earlier, later in pairwise(sizes))


def _kind(timing: Timing) -> object:
    return timing.dtype, timing.redop, timing.root, timing.in_place


def _traits(timing: Timing) -> tuple[bool, bool]:
    """What all rows of one collective have in common."""
    return timing.redop in (None, "none"), timing.root in (None, -1)
