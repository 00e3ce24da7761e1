"""The launches that one side of a comparison names, each as a table of its steps."""

import glob
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from overlapse.comparing.intervals import FEWEST_STEPS
from overlapse.core.errors import OverlapseError
from overlapse.core.files import read_text
from overlapse.core.runs import PROFILE_MARK, RESULTS_MARK, Run, located
from overlapse.core.sources import Paths
from overlapse.traces.causes import Causes, unprofiled_times
from overlapse.traces.job import jobs
from overlapse.traces.overlap import Union, spans
from overlapse.traces.read import read_traces
from overlapse.traces.readers.calls import Times, Trace, codes, split
from overlapse.traces.steps import PARTS, RankSteps, Steps
from overlapse.traces.tables import Tables
from overlapse.tuner.online.journal import PART

RECORDED, UNPROFILED = ("step", "recorded"), ("step", "unprofiled")
_STEADY_STAGES = ("observe", "confirm", "recheck", "settled", "frozen")
_Columns = dict[tuple[str, str], Times]  # By kind and name.


@dataclass(kw_only=True)
class Launch:
    """The tables have a row for each process and step, and a column for each kind and name.

    `times_us` is of the steps that a profiler recorded, and `unprofiled_us` of others.
    """

    name: str
    hardware: str
    unprofiled_us: pd.DataFrame
    times_us: pd.DataFrame = field(default_factory=pd.DataFrame)
    counts: pd.DataFrame = field(default_factory=pd.DataFrame)
    sizes_bytes: pd.DataFrame = field(default_factory=pd.DataFrame)
    # The `mean` and the `sum` of each compute kernel's times, by its name and shape.
    work_us: pd.DataFrame = field(default_factory=pd.DataFrame)
    on_cpu: bool
    policy: str | None = None  # Only a tuned job has one, and its steps are blocks of steps.
    problems: list[str] = field(default_factory=list)


class _Outcome(msgspec.Struct):
    shared_gpu: bool = False


class _Mark(msgspec.Struct):
    """Of a profile, or of an analysis."""

    outcome: _Outcome | None = None
    files: dict[str, str] = {}


class NoTrace(OverlapseError):
    """The paths may still be benchmarks."""


def launches_of(paths: Paths) -> list[Launch]:
    """Each folder is a launch, unless the folders hold different ranks. Loose files are one."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found = [path for entry in given for path in _matches(os.fspath(entry))]
    found = list(dict.fromkeys(launch for path in found for launch in _jobs_in(path)))
    if found and all(map(_is_tuned, found)):
        return [_tuned(folder) for folder in found]
    if any(map(_is_tuned, found)):
        raise OverlapseError(
            f"{next(filter(_is_tuned, found))} is a tuned job, and "
            f"{next(path for path in found if not _is_tuned(path))} is not. Name one kind."
        )
    files = [path for path in found if not path.is_dir()]
    groups = [[path] for path in found if path.is_dir()] + [files] * bool(files)
    read, faults = [], []
    for group in groups:
        try:
            read.append((group[0], *read_traces([f for path in group for f in _files_of(path)])))
        except OverlapseError as error:
            faults.append(str(error))
    if not read:
        raise NoTrace("\n".join(faults) or "no path was given.")
    ranks = [rank for _, traces, _ in read for rank in {trace.rank for trace in traces}]
    if len(set(ranks)) == len(ranks):
        read = [(read[0][0], [t for r in read for t in r[1]], [s for r in read for s in r[2]])]
    return [_traced(path, traces, [*skipped, *faults]) for path, traces, skipped in read]


def _matches(text: str) -> list[Path]:
    text = located(text)
    found = [] if os.path.lexists(text) else sorted(glob.glob(text, recursive=True))
    return [Path(path) for path in found or [text]]


def _jobs_in(path: Path) -> list[Path]:
    """The profiles or tuned jobs in a folder that is none itself."""

    def is_job(folder: Path) -> bool:
        return _is_profile(folder) or _is_tuned(folder)

    if not path.is_dir() or is_job(path):
        return [path]
    return [*filter(is_job, sorted(path.glob("*")))] or [path]


def _is_profile(folder: Path) -> bool:
    return (folder / PROFILE_MARK).is_file() and (folder / "torch").is_dir()


def _is_tuned(folder: Path) -> bool:
    return (folder / PART).is_dir() and Run(folder).manifest_file.is_file()


def _mark(path: Path) -> _Mark:
    try:
        return msgspec.json.decode(read_text(path, 2**28), type=_Mark)
    except msgspec.DecodeError as error:
        raise OverlapseError(f"{path} is damaged or not from overlapse: {error}") from None


def _files_of(path: Path) -> list[Path]:
    """An analysis stands for the traces that it was made from."""
    if _is_profile(path):
        return [path / "torch"]
    if (path / RESULTS_MARK).is_file():
        return [*map(Path, _mark(path / RESULTS_MARK).files)]
    return [path]


def _tuned(folder: Path) -> Launch:
    """The blocks that ran under the policy that the job ended with, less those of a search."""
    from overlapse.tuner.tuned_job import TunedJob

    job = TunedJob(folder)
    blocks, decisions = job.table("samples"), job.table("decisions")
    since = max(decisions.loc[decisions["event"] == "search", "step"].iloc[1:], default=0)
    steady = blocks[blocks["stage"].isin(_STEADY_STAGES) & blocks["step_ms"].notna()]
    settled = steady.loc[steady["stage"].isin(["settled", "frozen"]), "policy"]
    policy = settled.iloc[-1] if len(settled) else str(replace(job.policy, variables=()))
    own = steady[steady["policy"] == policy]
    own = own[own["step"] >= since] if (own["step"] >= since).any() else own
    if own.empty:
        raise OverlapseError(f"{folder} has timed no step under its policy yet")
    index = pd.MultiIndex.from_product([["all"], own["step"]], names=["process", "step"])
    return Launch(
        name=str(folder),
        hardware=job.hardware,
        unprofiled_us=pd.DataFrame({UNPROFILED: 1000 * own["step_ms"].to_numpy()}, index),
        on_cpu=job.hardware.startswith("CPU"),
        policy=str(job.policy),
    )


def _traced(path: Path, traces: list[Trace], problems: list[str]) -> Launch:
    job = jobs(traces)[0]
    if not job.format.has_kernels:
        raise OverlapseError(
            f"{path} holds {job.format.title} traces, which show no steps. Record PyTorch's, as "
            "`overlapse profile` does."
        )
    steps = Steps(tables := Tables(job))
    table = steps.table
    if not table["step_us"].mean() > 0:
        raise OverlapseError(f"the steps in {path} take no time: its traces are damaged")
    if table["step"].isna().any():
        problems.append(
            f"{path} marks no step, so each of its traces counts as one. Call step() on PyTorch's "
            "profiler after each."
        )
    # A rank's later files may number their steps from the start again.
    turn = table.groupby(["process", "step"], dropna=False).cumcount()
    numbers = table["step"].fillna(0).astype(np.int64)
    numbers += turn * (numbers.max() + 1)
    index = pd.MultiIndex.from_arrays([table["process"], numbers], names=["process", "step"])

    whole = {RECORDED: table["step_us"].to_numpy()}
    whole |= {("part", part.removesuffix("_us")): table[part].to_numpy() for part in PARTS}
    lost = Causes(steps, pd.DataFrame(), pd.DataFrame({"extra_us": []})).recorded
    whole |= {("cause", name): times for name, times in lost.items() if times.any()}
    sizes = tables.collectives["size_bytes"].to_numpy(float, na_value=np.nan)
    measured = [_measure(line, tables, sizes) for line in steps.timelines]
    times, counts, sizes_bytes = (
        pd.concat(part).fillna(0).set_axis(index) for part in zip(*measured, strict=True)
    )
    # The first step also holds the ranks' unequal starts of their profilers.
    lengths = table["step_us"].groupby(numbers).mean()
    slow_start = len(lengths) > FEWEST_STEPS and lengths.argmax() == 0
    kept = (numbers != lengths.index[0]).to_numpy() | (not slow_start)
    later = {
        (line.trace.process, step): time_us
        for line in steps.timelines
        for step, time_us in enumerate(unprofiled_times(line.trace), 1)
    }
    later_index = pd.MultiIndex.from_tuples(list(later), names=index.names)
    outcome = _mark(path / PROFILE_MARK).outcome if _is_profile(path) else None
    return Launch(
        name=str(path),
        hardware=job.hardware + " sharing one GPU" * bool(outcome and outcome.shared_gpu),
        unprofiled_us=pd.DataFrame({UNPROFILED: list(later.values())}, later_index),
        times_us=pd.concat([pd.DataFrame(whole, index), times], axis=1)[kept],
        counts=counts[kept],
        sizes_bytes=sizes_bytes[kept],
        work_us=_work(steps),
        on_cpu=job.traces[0].on_cpu,
        problems=[*problems, *(f"{path}: {note}" for note in job.notes)],
    )


def _work(steps: Steps) -> pd.DataFrame:
    totals = []
    for line in steps.timelines:
        kinds, own = line.trace.kernel_kinds, line.kernels[line.does("compute")]
        count, total = (np.bincount(own["kind"], by, len(kinds)) for by in (None, own["time_us"]))
        names = [f"{kind.name} {kind.shape}" if kind.shape else None for kind in kinds]
        totals.append(pd.DataFrame({"name": names, "count": count, "sum": total}))
    work = pd.concat(totals).groupby("name").sum().query("sum > 0")
    return work.assign(mean=work["sum"] / work["count"])


def pace(before: list[Launch], after: list[Launch]) -> float:
    """How many times as long the same kernels take, on the same shapes. 1 if few are the same."""
    if not all(len(launch.work_us) for launch in (*before, *after)):
        return 1
    old, new = (
        pd.concat(launch.work_us for launch in side).groupby("name").mean()
        for side in (before, after)
    )
    ratios = (new["mean"] / old["mean"]).dropna()
    shared_us = old["sum"][ratios.index]
    if shared_us.sum() < old["sum"].sum() / 2:
        return 1
    return float((ratios * shared_us).sum() / shared_us.sum())


def _measure(line: RankSteps, tables: Tables, sizes: Times) -> list[pd.DataFrame]:
    """The time, the count and the bytes of each kernel and collective, in each step."""
    count = len(line.numbers)
    times: _Columns = {}
    counts: _Columns = {}
    sizes_bytes: _Columns = {}

    def each_step(launch_us: Times, values: Times | None = None) -> Times:
        return np.bincount(line.step_of(launch_us) + 1, values, count + 1)[1:].astype(float)

    kinds, work = line.trace.kernel_kinds, line.kernels[~line.does("comm")]
    for places in split(np.arange(len(work)), codes(k.name for k in kinds)[work["kind"]]):
        own = work[places]
        key = "kernel", kinds[own["kind"][0]].name
        times[key] = each_step(own["launch_us"], own["time_us"])
        counts[key] = each_step(own["launch_us"])

    names, compute = tables.of_kind("collective", line.places), line.running("compute")
    for name in set(names):
        key, marks = ("collective", name), names == name
        start, end = spans(own := line.calls[marks])
        launch_us = np.fmin(own["launch_us"], start)
        times[key] = line.each_step(Union(start + line.wait_us[marks], end) - compute)
        counts[key] = each_step(launch_us)
        size = sizes[tables.matches.collective_of[line.places[marks]]]
        sizes_bytes[key] = each_step(launch_us, np.nan_to_num(size))
    return [pd.DataFrame(columns, range(count)) for columns in (times, counts, sizes_bytes)]
