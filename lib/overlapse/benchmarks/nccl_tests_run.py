"""One run of nccl-tests, as text or JSON states it, and the rows that follow from it."""

import math
import re
import statistics
from dataclasses import dataclass, field
from typing import Any

from overlapse.benchmarks.log_failures import on
from overlapse.benchmarks.rows import AMBIGUOUS, NO_TIME, UNKNOWN, File, Reading, flaws, problems
from overlapse.core.collectives import (
    COLLECTIVES,
    OPERATIONS,
    REDUCTIONS,
    SHARDED,
    SPELLINGS,
    bus_factor,
    collective_named,
)
from overlapse.core.dtypes import ELEMENT_BYTES
from overlapse.core.errors import NoResultError

_ALL, _SHARDED, _REDUCING = set(COLLECTIVES), set(SHARDED), set(REDUCTIONS)
_ROOTED = {name for name in COLLECTIVES if OPERATIONS[name].root}
_UNCHECKED_IN_PLACE = {"all_to_all", "send_recv"}
_ROUNDING = 0.0051  # Of a figure with two decimals.
# Longest first, so that "reduce" is not found in "all_reduce".
_MENTION = re.compile("|".join(map("[-_ ]?".join, sorted(SPELLINGS, key=len, reverse=True))), re.I)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Half of a printed row."""

    size: int
    count: int
    dtype: str
    redop: str | None
    root: int | None
    in_place: bool
    time_us: float
    algbw: float
    busbw: float
    checked: bool
    wrong: int | None  # Before 2.13 the check gives a deviation, and no count.


@dataclass
class Run:
    name: str | None = None
    hint: str | None = None  # From a command line or a debug line nearby.
    ranks: int | None = None
    nodes: int | None = None
    gpu: str | None = None
    sharing: bool = False  # Whether the ranks are all on one GPU.
    nccl: str | None = None
    columns: list[str] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    cpu_time: bool = False
    passed: bool | None = None  # None without the closing lines.
    average: float | None = None
    failure: str | None = None
    failed_on: dict[str, None] = field(default_factory=dict)  # Hosts, in order.
    interleaved: int = 0  # The number of runs whose lines were mixed, this one included.


def tabulate(runs: list[Run], file: File) -> Reading:
    reading, empty = Reading(), []
    for number, run in enumerate(runs, 1):
        if not run.timings:
            empty.append(_why_empty(run, number))
            continue
        fitting = [run.name] if run.name else _candidates(run)
        fitting = _narrowed(fitting, run, file, reading.notes)
        reading.rows += [{"run": number} | row for row in _rows(run, fitting)]
    if not reading.rows:
        more = [f"and {len(empty) - 10:,} more"] * (len(empty) > 10)
        raise NoResultError("; ".join(empty[:10] + more))
    return Reading(reading.rows, reading.notes + empty)


def _why_empty(run: Run, number: int) -> str:
    ended = "printed no row" if run.passed is not None else "stops before its first row"
    what = f"failed before its first row ({run.failure})" if run.failure else ended
    where = f"{on(run.failed_on).lstrip()}, " if run.failed_on else ""
    return f"{where}run {number}{f' ({run.name})' if run.name else ''} {what}"


def _share(run: Run) -> int | None:
    """How many times `count` elements make up `size`: 1, or the number of ranks."""
    for timing in reversed(run.timings):
        if part := timing.count * ELEMENT_BYTES.get(timing.dtype, 0):
            return timing.size // part if timing.size % part == 0 else None
    return None


def _fits(run: Run, factor: float) -> bool:
    """Whether bus bandwidth is this multiple of algorithm bandwidth, as far as digits show."""
    return all(
        abs(timing.busbw - timing.algbw * factor) <= _ROUNDING * (1 + factor)
        for timing in run.timings
        if max(timing.algbw, timing.busbw) < 1000  # Larger figures lose their decimals.
    )


def _candidates(run: Run) -> list[str]:
    """The collectives that print such rows. A clue that would leave none is ignored."""
    last, share = run.timings[-1], _share(run)
    every_column = {"redop", "root"} <= set(run.columns) or last.root == -1
    clues = [_ROOTED if last.root is not None and last.root >= 0 else _ALL - _ROOTED]
    if last.redop not in (None, "none"):
        clues.append(_REDUCING | ({"send_recv"} if every_column else set()))
    else:
        clues.append(_ALL - _REDUCING)
    if share and (share > 1 or run.ranks != 1):
        clues.append(_SHARDED if share > 1 else _ALL - _SHARDED)
    if run.columns and not every_column and last.redop is None:
        # Of the collectives that reduce nothing, only all-to-all had a (blank) redop column.
        clues.append({"all_to_all"} if "redop" in run.columns else _ALL - {"all_to_all"})
    checks = {(timing.in_place, timing.checked) for timing in run.timings}
    if (True, True) in checks and every_column:
        clues.append(_ALL - _UNCHECKED_IN_PLACE)
    elif {(False, True), (True, False)} <= checks:
        clues.append(_UNCHECKED_IN_PLACE)
    if run.ranks:
        clues.append({name for name in COLLECTIVES if _fits(run, bus_factor(name, run.ranks))})
    elif not _fits(run, 1):
        clues.append(_ALL - {"send_recv"})
    fitting = list(COLLECTIVES)
    for clue in clues:
        fitting = [name for name in fitting if name in clue] or fitting
    return fitting


def _narrowed(fitting: list[str], run: Run, file: File, notes: list[str]) -> list[str]:
    choices, asked = " or ".join(fitting), file.collective
    if asked in fitting:
        return [asked]
    if asked:
        notes.append(f"rows that show {choices} are not taken as {asked}")
    if len(fitting) == 1:
        return fitting
    if run.hint in fitting:
        return [run.hint]
    mentioned = set(map(collective_named, _MENTION.findall(file.path.name)))
    if len(named := [name for name in fitting if name in mentioned]) == 1:
        notes.append(f"the rows fit {choices}; the file's name says {named[0]}")
        return named
    notes.append(f"the rows fit {choices}; say which with --collective")
    return fitting


def _ranks(run: Run, fitting: list[str]) -> int | None:
    """The rows outrank the list of devices, which people shorten when they paste it."""
    if (share := _share(run)) and set(fitting) <= _SHARDED:
        return share
    if fitting != ["all_reduce"] or (run.ranks and _fits(run, bus_factor(fitting[0], run.ranks))):
        return run.ranks
    best = max(run.timings, key=lambda timing: timing.algbw if timing.algbw < 1000 else 0)
    if not 0 <= best.busbw < 2 * best.algbw:
        return run.ranks
    guess = round(2 / (2 - best.busbw / best.algbw))
    near = [n for n in (guess - 1, guess, guess + 1) if n and _fits(run, 2 * (n - 1) / n)]
    return guess if near == [guess] else run.ranks


def _rows(run: Run, fitting: list[str]) -> list[dict[str, Any]]:
    ranks = _ranks(run, fitting)
    factor = bus_factor(fitting[0], ranks) if ranks else math.nan
    figures = [_figures(timing, factor, run.cpu_time) for timing in run.timings]
    mean = statistics.fmean(timing.busbw for timing in run.timings)
    cause = f" ({run.failure})" if run.failure else ""
    of_the_run = flaws(
        ranks,
        run.passed is False or any(timing.wrong for timing in run.timings),
        run.passed is None and f"truncated: the run has no closing lines{cause}",
        run.average
        and not run.interleaved
        and abs(mean - run.average) > _ROUNDING + 0.001 * run.average
        and f"truncated or edited: the rows average {mean:.4g} GB/s, the run {run.average:.4g}",
        run.interleaved and f"interleaved: {run.interleaved} runs wrote at once",
        len(fitting) > 1 and f"{AMBIGUOUS}: {' or '.join(fitting)}",
        ranks is None and "unknown rank count: the list of devices is missing",
    )
    return [
        {
            "collective": fitting[0] if len(fitting) == 1 else UNKNOWN,
            "ranks": ranks,
            "nodes": run.nodes if ranks == run.ranks else None,
            "dtype": timing.dtype,
            "size_bytes": timing.size,
            "in_place": timing.in_place,
            "time_us": time_us,
            "algbw_gb_s": algbw,
            "busbw_gb_s": busbw,
            "wrong": 0 if timing.wrong is None and timing.checked and run.passed else timing.wrong,
            "problem": problems(of_the_run, problem),
            "redop": timing.redop if _REDUCING & set(fitting) else None,
            "root": timing.root if _ROOTED & set(fitting) else None,
            "gpu": run.gpu,
            "nccl": run.nccl,
            "hardware": f"{ranks} ranks sharing one GPU ({run.gpu})" if run.sharing else None,
            "device_name": f"{run.gpu}-shared" if run.sharing else None,
        }
        for timing, (time_us, algbw, busbw, problem) in zip(run.timings, figures, strict=True)
    ]


def _figures(timing: Timing, factor: float, cpu_time: bool) -> tuple[float, float, float, str]:
    """Time, both bandwidths and any problem. Figures that printing cut short are worked out."""
    time_us, algbw, busbw = timing.time_us, timing.algbw, timing.busbw
    if cpu_time:
        if algbw < 0.5:
            return time_us, algbw, busbw, "CPU time: the device's time was not printed"
        return timing.size / algbw / 1e3, algbw, busbw, ""
    if not (0 < time_us < math.inf and math.isfinite(algbw + busbw)):
        return time_us, algbw, busbw, NO_TIME
    exact = timing.size / time_us / 1e3
    if time_us >= 1e7 and time_us % 1e6 == 0 and algbw >= 0.2:  # Printed like 1.9e+07.
        return timing.size / algbw / 1e3, algbw, busbw, ""
    squeezed = 0.5 if algbw >= 1e6 else 0.05 if time_us >= 1e7 else 0  # To one or two digits.
    slack = _ROUNDING + exact * (0.002 + 2 * _ROUNDING / time_us + squeezed)
    if factor < 1 and algbw == busbw and abs(algbw - exact * factor) <= slack:
        algbw = exact  # The first versions left a rank's own share out of the size here.
    if abs(algbw - exact) > slack:
        return time_us, algbw, busbw, "damaged row: its size, time and bandwidth disagree"
    if algbw < 10 and abs(exact - algbw) <= _ROUNDING:
        algbw = exact
    if busbw < 10 and abs(exact * factor - busbw) <= _ROUNDING:
        busbw = exact * factor
    return time_us, algbw, busbw, ""
