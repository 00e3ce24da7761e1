"""Communication against compute on each GPU, as arithmetic on intervals."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.traces.job import Job
from overlapse.traces.readers.calls import Times, Trace, codes, split

BESIDE_SHARE = 0.5  # A kernel ran beside a collective if one covered this much of it.
FEWEST_RUNS = 3  # Of a kernel alone, and of it beside a collective, to compare the two.
SLOWDOWN_COLUMNS = [
    *("kernel", "shape", "count_alone", "count_beside"),
    *("alone_us", "beside_us", "slowdown", "extra_us"),
]


class Union:
    """The times at which at least one of some intervals is open."""

    def __init__(self, start: Times, end: Times, apart: bool = False) -> None:
        """`apart` vouches that they are in order already, and do not overlap."""
        self.start, self.end = start, end
        if not apart and len(start) > 1:
            order = np.argsort(start, kind="stable")
            start, reach = start[order], np.maximum.accumulate(end[order])
            opens = np.flatnonzero(start[1:] > reach[:-1])
            self.start, self.end = start[np.append(0, opens + 1)], reach[np.append(opens, -1)]

    @cached_property
    def _before(self) -> Times:
        return np.append(0, np.cumsum(self.end - self.start))

    @property
    def total(self) -> float:
        return float(self._before[-1])

    def within(self, start: Times, end: Times) -> Times:
        """How much of each given interval is covered."""
        return self._until(end) - self._until(start)

    def holds(self, times: Times) -> NDArray[np.bool_]:
        latest = np.searchsorted(self.start, times, "right")
        return np.asarray(times < np.append(-np.inf, self.end)[latest])

    def __or__(self, other: "Union") -> "Union":
        return Union(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: "Union") -> "Union":
        few, many = sorted((self, other), key=lambda union: len(union.start))
        return few._cut_to(many.start, many.end)

    def __sub__(self, other: "Union") -> "Union":
        if not len(other.start):
            return self
        return self._cut_to(np.append(-np.inf, other.end), np.append(other.start, np.inf))

    def _cut_to(self, start: Times, end: Times) -> "Union":
        """The given intervals are in order, and apart."""
        first = np.searchsorted(end, self.start, "right")
        counts = (np.searchsorted(start, self.end) - first).clip(min=0)
        ours = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(ours)) + (first - np.cumsum(counts) + counts)[ours]
        return Union(
            np.maximum(self.start[ours], start[theirs]),
            np.minimum(self.end[ours], end[theirs]),
            apart=True,
        )

    def _until(self, times: Times) -> Times:
        begun = np.searchsorted(self.start, times)
        unspent = (np.append(-np.inf, self.end)[begun] - times).clip(min=0)
        return np.asarray(self._before[begun] - unspent)


class _Device(NamedTuple):
    comm: Union
    compute: Union
    kernels: NDArray[np.void]  # Those that compute, with times on the job's axis.


def _devices(job: Job, trace: Trace) -> Iterator[_Device]:
    kinds, kernels = trace.kernel_kinds, trace.kernels.copy()
    kernels["start_us"] += job.shift_us(trace)
    for places in split(np.arange(len(kernels)), codes(k.device for k in kinds)[kernels["kind"]]):
        own = kernels[places]
        comm, compute = (
            own[np.array([kind.work == work for kind in kinds])[own["kind"]]]
            for work in ("comm", "compute")
        )
        yield _Device(Union(*spans(comm)), Union(*spans(compute)), compute)


def spans(events: NDArray[np.void]) -> tuple[Times, Times]:
    return events["start_us"], events["start_us"] + events["time_us"]


class Overlap:
    """For a job with kernels. As in HolisticTraceAnalysis, copies and fills are not compute."""

    def __init__(self, job: Job) -> None:
        self.comm_us, self.hidden_us, self.compute_us, self.span_us = np.zeros(
            (4, len(job.processes))
        )
        self.hidden_of_call = np.full(len(job.calls), np.nan)
        self._names: dict[tuple[str, str], int] = {}
        self._runs: list[pd.DataFrame] = []
        for place, process in enumerate(job.processes):
            busy = []
            for trace in process.traces:
                start, end = spans(trace.kernels)
                self.span_us[place] += end.max() - start.min()
                names = [
                    self._names.setdefault((kind.name, kind.shape), len(self._names))
                    for kind in trace.kernel_kinds
                ]
                for device in _devices(job, trace):
                    self._add(place, device, np.array(names, np.int32))
                    busy.append(device)
            calls = np.flatnonzero(job.process_of == place)
            # A call does not name its GPU, so with several in one process it has no answer.
            if len(busy) == len(process.traces):
                times = spans(job.calls[calls])
                self.hidden_of_call[calls] = sum(device.compute.within(*times) for device in busy)

    def _add(self, place: int, device: _Device, names: NDArray[np.int32]) -> None:
        comm, compute, kernels = device
        self.comm_us[place] += comm.total
        self.compute_us[place] += compute.total
        self.hidden_us[place] += min(comm.total, compute.within(comm.start, comm.end).sum())
        covered = comm.within(*spans(kernels))
        alone = covered < 1e-3
        clear = alone | (covered >= BESIDE_SHARE * kernels["time_us"])
        runs = {"name": names[kernels["kind"]], "alone": alone, "time_us": kernels["time_us"]}
        self._runs.append(pd.DataFrame({key: column[clear] for key, column in runs.items()}))

    def slowdown(self) -> pd.DataFrame:
        """Each kernel's median time beside a collective and alone, over all ranks."""
        runs = pd.concat(self._runs)
        alone, beside = (
            runs[runs["alone"] == side].groupby("name")["time_us"].agg(["size", "median"])
            for side in (True, False)
        )
        both = alone.add_suffix("_alone").join(beside, how="inner")
        both = both[(both[["size", "size_alone"]].min(axis=1) >= FEWEST_RUNS)]
        names = list(self._names)
        rows = [
            (*names[name], count_alone, count, a_us, b_us, b_us / a_us, count * (b_us - a_us))
            for name, count_alone, a_us, count, b_us in both.itertuples()
            if a_us > 0
        ]
        table = pd.DataFrame(rows, columns=SLOWDOWN_COLUMNS)
        return table.sort_values("extra_us", ascending=False, ignore_index=True)
