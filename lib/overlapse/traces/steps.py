"""Where each step's time goes on each rank: compute, transfer, waiting for another rank, idle."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.core.errors import OverlapseError
from overlapse.traces.job import listing
from overlapse.traces.lane import launch_times
from overlapse.traces.overlap import Union, spans
from overlapse.traces.readers.calls import Places, Times, Trace, codes, split
from overlapse.traces.tables import Tables

PARTS = {
    "compute_us": "Compute",
    "transfer_us": "Transfer",
    "wait_us": "Waiting for another rank",
    "idle_us": "Idle",
}
STEP_COLUMNS = {
    "step": "The number of the ProfilerStep. Empty for a whole recording that marks none.",
    "step_us": "From the end of the step before until all of this one's work has run.",
    "compute_us": "The part in which a compute kernel runs, or a copy runs alone.",
    "transfer_us": "The part in which a collective moves data, with no compute beside it.",
    "wait_us": "The part in which a collective waits for another rank, with no compute beside it.",
    "idle_us": "The part in which nothing runs.",
    "copy_us": "How much of compute_us is copies and fills of memory.",
    "start_us": "When the step began, on the clock of the timeline.",
    "process": "The rank's name, or its file if it has no number.",
}
_TIMES = ("step_us", *PARTS, "copy_us", "start_us")


class RankSteps:
    """The steps in one file. Times are on the job's axis, by this rank's own clock.

    The host runs ahead of a GPU. So a step ends when the host has left it and all that it launched
    has run, and the next begins then. A file without steps counts as one.
    """

    def __init__(self, tables: Tables, place: int, trace: Trace, calls: Places) -> None:
        self.place, self.trace, self.shift_us = place, trace, tables.job.shift_us(trace)
        kinds = trace.kernel_kinds
        self.kernels = kernels = trace.kernels[np.argsort(trace.kernels["start_us"], kind="stable")]
        kernels["start_us"] += self.shift_us
        streams = codes((kind.device, kind.stream) for kind in kinds)[kernels["kind"]]
        kernels["launch_us"] = launch_times(
            kernels["launch_us"] + self.shift_us, kernels["start_us"], streams
        )
        start, end = spans(kernels)
        began = tables.job.calls["start_us"][calls]
        self.places = calls[(start[0] - 1 <= began) & (began <= start[-1] + 1)]
        self.calls = tables.job.calls[self.places]
        self.wait_us = np.nan_to_num(tables.wait_of_call[self.places])
        self._running: dict[str, Union] = {}
        self._find_steps(end)

    def _find_steps(self, ends: Times) -> None:
        order = np.argsort(self.kernels["launch_us"], kind="stable")
        launches = self.kernels["launch_us"][order]
        done = np.append(-np.inf, np.maximum.accumulate(ends[order]))
        numbers, entered, left = np.array(self.trace.steps, float).reshape(-1, 3).T
        entered, left = entered + self.shift_us, left + self.shift_us
        # What the host does between two steps belongs to the first.
        left[:-1] = np.where(np.diff(numbers) == 1, entered[1:], np.minimum(left[:-1], entered[1:]))
        first, last = np.searchsorted(launches, entered), np.searchsorted(launches, left)
        if (worked := first < last).any():
            self.numbers, self.entered, self.left = numbers[worked], entered[worked], left[worked]
            self.start = np.maximum(entered, done[first])[worked]
            self.end = np.maximum(left, done[last])[worked]
        else:
            self.numbers, self.entered, self.left = np.array([[np.nan], [-np.inf], [np.inf]])
            self.start, self.end = self.kernels["start_us"][:1], done[-1:]

    def step_of(self, launch_us: Times) -> Places:
        """The place among these steps of the one that the host was in at each time, or -1."""
        latest = np.searchsorted(self.entered, launch_us, "right") - 1
        return np.where(launch_us < self.left[latest], latest, -1)

    def does(self, work: str) -> NDArray[np.bool_]:
        """Marks the kernels of that work."""
        marks = np.array([kind.work == work for kind in self.trace.kernel_kinds])
        return np.take(marks, self.kernels["kind"])

    def during(self, *doings: str) -> NDArray[np.void]:
        """The spans in which the host did one of these."""
        marks = np.array([kind.doing in doings for kind in self.trace.host_kinds], bool)
        host: NDArray[np.void] = self.trace.host[marks[self.trace.host["kind"]]]
        host["start_us"] += self.shift_us
        return host

    def running(self, work: str) -> Union:
        if work not in self._running:
            self._running[work] = Union(*spans(self.kernels[self.does(work)]))
        return self._running[work]

    def each_step(self, times: Union) -> Times:
        return times.within(self.start, self.end)

    def waiting(self) -> Union:
        """When some call waits for another rank, and none moves data."""
        start, end = spans(self.calls)
        return Union(start, start + self.wait_us) - Union(start + self.wait_us, end)

    @cached_property
    def times(self) -> dict[str, Times]:
        compute, comm = self.running("compute"), self.running("comm")
        exposed, step_us = comm - compute, self.end - self.start
        copy_us = self.each_step(self.running("memory") - compute - comm)
        compute_us, exposed_us = self.each_step(compute) + copy_us, self.each_step(exposed)
        wait_us = self.each_step(exposed & self.waiting())
        parts = compute_us, exposed_us - wait_us, wait_us, step_us - compute_us - exposed_us
        columns = step_us, *(part.clip(min=0) for part in parts), copy_us, self.start
        return dict(zip(_TIMES, columns, strict=True))


class Steps:
    """Empty for a format without kernels."""

    def __init__(self, tables: Tables) -> None:
        self.tables, job = tables, tables.job
        everyone = split(np.arange(len(job.calls)), job.process_of)
        calls = {job.process_of[own[0]]: own for own in everyone}
        self.timelines = [
            RankSteps(tables, place, trace, calls.get(place, np.empty(0, np.int64)))
            for place, process in enumerate(job.processes)
            for trace in process.traces
        ]

    def chosen(self, step: int | None) -> int | None:
        """That step, or else the one of median length. None if the traces mark none."""
        lengths = self.table.groupby("step")["step_us"].max().sort_values()
        if step is not None and step not in lengths.index:
            known = f"Choose from: {listing(sorted(lengths.index))}" * bool(len(lengths))
            raise OverlapseError(f"the traces have no step {step}. {known or 'They mark none'}.")
        return int(lengths.index[len(lengths) // 2]) if step is None and len(lengths) else step

    def checked(self, ranks: Sequence[int]) -> list[int]:
        known = sorted({p.rank for p in self.tables.job.processes if p.rank is not None})
        unknown = [rank for rank in ranks if rank not in known]
        if unknown or not len(ranks):
            lacking = f"the traces have no rank {unknown[0]!r}" if len(ranks) else "ranks is empty"
            choice = f"Choose from: {listing(known)}" if known else "They number none"
            raise OverlapseError(f"{lacking}. {choice}.")
        return list(ranks)

    @cached_property
    def table(self) -> pd.DataFrame:
        lines, processes = self.timelines, self.tables.job.processes
        places = [line.place for line in lines for _ in line.numbers]
        times = {n: np.concatenate([[], *(line.times[n] for line in lines)]) for n in _TIMES}
        times["start_us"] += self.tables.matches.offsets_us[places]
        numbers = np.concatenate([[], *(line.numbers for line in lines)])
        return pd.DataFrame(
            {
                "rank": pd.array([processes[place].rank for place in places], "Int64"),
                "step": pd.array(numbers, "Int64"),
                **{name: column.round(3) for name, column in times.items()},
                "process": [processes[place].name for place in places],
            }
        )
