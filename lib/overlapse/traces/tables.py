"""A job's tables: its collectives, their summary, its ranks, and each rank's own calls."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.core.collectives import COLLECTIVES, OPERATIONS, bus_factor
from overlapse.traces.job import Job
from overlapse.traces.matching import match
from overlapse.traces.overlap import Overlap
from overlapse.traces.readers.calls import Times, split
from overlapse.traces.waiting import waiting

_SUMMARY_KEYS = ["collective", "dtype", "ranks", "size_bytes", "part_bytes"]
_MOST_MEMBERS = 16


def _whole(values: Any) -> Any:
    """Whole numbers that may be missing."""
    values = np.asarray(values, float)
    known = abs(values) < 2**63
    return pd.arrays.IntegerArray(np.where(known, values, 0).astype(np.int64), ~known)


def _ratio(top: Times, bottom: Times) -> Times:
    return top / np.where(bottom > 0, bottom, np.nan)


def _bus_factors(collective: NDArray[Any], ranks: Times) -> Times:
    factors = np.full(len(ranks), np.nan)
    for name in COLLECTIVES:
        rows = collective == name
        for count in pd.unique(ranks[rows]):
            same = np.isnan(ranks) if np.isnan(count) else ranks == count
            factors[rows & same] = bus_factor(name, count)
    return factors


def shortened(members: "pd.Series[str]") -> "pd.Series[str]":
    """Long lists of ranks as [0, 8, ..., 1016]. In full, a file would grow with their square."""

    def short(text: str) -> str:
        parts = text.split(", ")
        return ", ".join([*parts[:2], "...", parts[-1]]) if len(parts) > _MOST_MEMBERS else text

    return members.map({text: short(text) for text in set(members)})


def long_groups(calls: pd.DataFrame) -> pd.DataFrame:
    """The whole of each list of ranks that `shortened` cuts."""
    distinct = dict.fromkeys(zip(calls["group"], calls["members"], strict=True))
    groups = pd.DataFrame(list(distinct), columns=["group", "all_members"], dtype=object)
    groups.insert(1, "members", shortened(groups["all_members"]))
    return groups[groups["members"] != groups["all_members"]]


class Tables:
    """`all_ranks` vouches that no rank's file is missing, since one format has no group size."""

    def __init__(self, job: Job, all_ranks: bool = False) -> None:
        self.job, self._all_ranks = job, all_ranks
        self.matches = match(job)
        self._of = self.matches.collective_of
        self._ranks = np.array([np.nan if p.rank is None else p.rank for p in job.processes])
        self._names = np.array([process.name for process in job.processes], object)
        # Calls by collective, and within one by rank.
        self._order = np.argsort(self._of * len(job.processes) + job.process_of, kind="stable")
        self._seen = np.bincount(self._of)
        self._starts = np.cumsum(self._seen) - self._seen
        self.first = self._order[self._starts]  # Each collective's call of the lowest rank.

        self._timed = np.bincount(self._of, np.isfinite(job.calls["time_us"]))
        self._waiting = waiting(job, self.matches)
        self._time_us, self._wait_us, self._last = self._waiting[:3]
        self.wait_of_call = self._waiting.kernel_us

    def _over_ranks(self, how: np.ufunc, values: Times) -> Times:
        reduced: Times = how.reduceat(values[self._order], self._starts)
        return reduced

    def of_kind(self, column: str, calls: Any = slice(None)) -> NDArray[Any]:
        return np.asarray(self.job.kind_table[column].to_numpy()[self.job.calls["kind"][calls]])

    def _is(self, *collectives: str) -> NDArray[np.bool_]:
        marks = np.array([kind.collective in collectives for kind in self.job.kinds], bool)
        return np.take(marks, self.job.calls["kind"])

    @cached_property
    def overlap(self) -> Overlap | None:
        return Overlap(self.job) if self.job.format.has_kernels else None

    @cached_property
    def _group_sizes(self) -> tuple[Times, Times]:
        """The ranks that take part in each collective, and the fewest that it can have had."""
        job, kinds = self.job, self.job.kind_table
        ranks = self._over_ranks(np.fmax, self.of_kind("ranks"))
        fewest = np.full(len(ranks), np.nan)
        if not job.format.has_group_sizes:
            highest = kinds[["group_rank", "peer"]].max(axis=1).groupby(kinds["group"])
            fewest = highest.transform("max").to_numpy()[job.calls["kind"][self.first]] + 1
            ranks = fewest if self._all_ranks else ranks
        else:  # Older traces name no group, but a call that every rank made has them all.
            ranks = np.where(np.isnan(ranks) & (self._seen == job.world_size), self._seen, ranks)
        ranks = np.where(self._is("send_recv")[self.first], 2, ranks)
        return ranks, np.where(np.isnan(ranks), fewest.clip(min=2), ranks)

    @cached_property
    def _size_of_call(self) -> Times:
        """The whole buffer, as nccl-tests counts it."""
        inputs, outputs = self.of_kind("input_bytes"), self.of_kind("output_bytes")
        ranks = self._group_sizes[0][self._of]
        gathered = np.where(outputs > inputs, outputs, inputs * ranks)
        scattered = np.where((inputs > outputs) | np.isnan(outputs), inputs, outputs * ranks)
        splits = {name: OPERATIONS[name].split for name in COLLECTIVES}
        gathers, scatters = ([n for n in splits if splits[n] == s] for s in ("receive", "send"))
        return np.select(
            [self._is(*gathers), self._is(*scatters)],
            [gathered, scattered],
            np.where(inputs > 0, inputs, np.fmax(inputs, outputs)),
        )

    @cached_property
    def input_bytes(self) -> Times:
        """For each collective, the largest input of a rank."""
        return self._over_ranks(np.fmax, self.of_kind("input_bytes"))

    @cached_property
    def collectives(self) -> pd.DataFrame:
        job, first = self.job, self.first
        ranks, fewest = self._group_sizes
        collective = self.of_kind("collective", first)
        size_bytes = self._over_ranks(np.fmax, self._size_of_call)
        part = np.fmin(self.of_kind("input_bytes", first), self.of_kind("output_bytes", first))
        # Without every rank, the shortest time may still hold waiting.
        complete = self._timed >= fewest
        algbw = np.where(complete, _ratio(size_bytes / 1000, self._time_us), np.nan)
        starts = job.calls["start_us"] + self.matches.offsets_us[job.process_of]
        sequence = np.where(self._is("send_recv"), -1, job.calls["sequence"])[first]
        return pd.DataFrame(
            {
                "group": self.of_kind("group", first),
                "collective": collective,
                "dtype": self.of_kind("dtype", first),
                "ranks": _whole(ranks),
                "ranks_seen": self._seen,
                "size_bytes": _whole(size_bytes),
                "time_us": self._time_us,
                "algbw_gb_s": algbw,
                "busbw_gb_s": algbw * _bus_factors(collective, ranks),
                "wait_us": self._wait_us.round(3),
                "last_rank": _whole(np.append(self._ranks, np.nan)[self._last]),
                "complete": complete,
                "part_bytes": _whole(np.where(np.isnan(size_bytes), part, np.nan)),
                "sequence": _whole(np.where(sequence < 0, np.nan, sequence)),
                "start_us": self._over_ranks(np.fmax, starts).round(3),
                "algorithm": self.of_kind("algorithm", first),
                "protocol": self.of_kind("protocol", first),
                "channels": _whole(self.of_kind("channels", first)),
                "format": job.format.name,
            }
        )

    @cached_property
    def summary(self) -> pd.DataFrame:
        calls = self.collectives
        grouped = calls.assign(incomplete=~calls["complete"]).groupby(_SUMMARY_KEYS, dropna=False)
        columns = {"count": grouped.size(), "total_us": grouped["time_us"].sum(min_count=1)}
        for measure in ("time_us", "algbw_gb_s", "busbw_gb_s"):
            for how in ("mean", "min", "max"):
                columns[f"{how}_{measure}"] = grouped[measure].agg(how)
        columns["wait_us"] = grouped["wait_us"].sum(min_count=1)
        columns["incomplete"] = grouped["incomplete"].sum()
        table = pd.DataFrame(columns).reset_index().assign(format=self.job.format.name)
        table.insert(len(table.columns) - 2, "part_bytes", table.pop("part_bytes"))
        return table.sort_values("total_us", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        job, count, overlap = self.job, len(self.job.processes), self.overlap
        unknown = np.full(count, np.nan)

        def total(owner: NDArray[np.int64], values: Times) -> Times:
            sums = pd.Series(values).groupby(owner).sum(min_count=1)
            return np.asarray(sums.reindex(range(count)), float)

        waited_us = total(job.process_of, self._waiting.own_us)
        caused_us = np.nan_to_num(total(self._last, self._wait_us))
        comm_us = overlap.comm_us if overlap else total(job.process_of, job.calls["time_us"])
        hidden_us = overlap.hidden_us if overlap else unknown
        return pd.DataFrame(
            {
                "rank": _whole(self._ranks),
                "comm_us": comm_us.round(3),
                "overlap_pct": 100 * _ratio(hidden_us, comm_us),
                "exposed_us": (comm_us - hidden_us).round(3),
                "caused_wait_us": np.where(np.isnan(waited_us), np.nan, caused_us).round(3),
                "waited_us": waited_us.round(3),
                "compute_us": overlap.compute_us.round(3) if overlap else unknown,
                "span_us": overlap.span_us.round(3) if overlap else unknown,
                "calls": np.bincount(job.process_of, minlength=count),
                "process": self._names,
                "format": job.format.name,
            }
        )

    @cached_property
    def calls(self) -> pd.DataFrame:
        """Each rank's own record of each call, with all that a replay of it needs."""
        job = self.job
        offsets_us, sequence = self.matches.offsets_us[job.process_of], job.calls["sequence"]
        columns = {
            "rank": _whole(self._ranks[job.process_of]),
            "call": self._of,
            "step": _whole(self._steps()),
            **{name: self.of_kind(name) for name in ("group", "members", "collective", "dtype")},
            "ranks": _whole(self._group_sizes[0][self._of]),
            "size_bytes": _whole(self._size_of_call),
            "start_us": (job.calls["start_us"] + offsets_us).round(3),
            "time_us": job.calls["time_us"],
            "wait_us": self.wait_of_call.round(3),
            "hidden_us": self.overlap.hidden_of_call.round(3) if self.overlap else np.nan,
            "launch_us": (job.calls["launch_us"] + offsets_us).round(3),
            "sequence": _whole(np.where(sequence < 0, np.nan, sequence)),
            **{n: _whole(self.of_kind(n)) for n in ("input_bytes", "output_bytes", "peer")},
            **{n: self.of_kind(n) for n in ("role", "input_splits", "output_splits", "stream")},
            **{n: self.of_kind(n) for n in ("name", "process")},
            "format": job.format.name,
        }
        order = np.lexsort((self._of, job.process_of))
        return pd.DataFrame(columns).iloc[order].reset_index(drop=True)

    def _steps(self) -> Times:
        """The ProfilerStep in which the host launched each call."""
        job = self.job
        steps = np.full(len(job.calls), np.nan)
        for own in split(np.arange(len(steps)), job.process_of):
            for trace in job.processes[job.process_of[own[0]]].traces:
                if trace.steps:
                    number, start_us, end_us = np.array(trace.steps).T
                    launch_us = job.calls["launch_us"][own] - job.shift_us(trace)
                    latest = np.searchsorted(start_us, launch_us, "right") - 1
                    inside = (latest >= 0) & (launch_us <= end_us[latest])
                    steps[own[inside]] = number[latest[inside]]
        return steps

    @cached_property
    def unseen_wait_us(self) -> float:
        """A rank's time in calls that lack a rank's record, beyond twice their kind's shortest."""
        calls = self.collectives[~self.collectives["complete"]]
        shortest = calls.groupby(_SUMMARY_KEYS, dropna=False)["time_us"].transform("min")
        beyond = (calls["time_us"] - 2 * shortest).clip(lower=0) * calls["ranks_seen"]
        return float(beyond[calls["size_bytes"].notna()].sum()) / len(self.job.processes)

    def notes(self) -> list[str]:
        """What is missing or doubtful in these files."""
        table = self.collectives
        ranks, fewest = self._group_sizes
        even = ~self._is("all_to_all", "gather", "scatter")[self.first]
        smallest = self._over_ranks(np.fmin, self._size_of_call)
        by_name = self.of_kind("by_name", self.first).astype(bool)
        remedy = ". If no rank's file is missing, say so with --all-ranks"
        remedy *= not self.job.format.has_group_sizes
        counts = {
            "were not recorded by all their ranks. Their time may include waiting, so they have "
            "no bandwidth": self._seen < fewest,
            "have no time on some or all ranks": self._timed < self._seen,
            "are of a group whose size the files do not give, so what depends on it is left "
            f"empty{remedy}": np.isnan(ranks) & ~by_name,
            "were recorded by more ranks than their group has, as when files of several jobs are "
            "mixed": self._seen > ranks,
            "have no size. PyTorch records it with record_shapes=True, but not for replays of "
            "CUDA graphs": np.isnan(smallest) & table["part_bytes"].isna().to_numpy() & ~by_name,
            "are not NCCL's, and are known only by their kernels' names. They are matched by their "
            "timing, and have no size or bandwidth": by_name,
            "differ in size between ranks, and show the largest": even
            & (smallest < self._over_ranks(np.fmax, self._size_of_call)),
            "name no process group, and are matched by kind, size and timing": (
                table["group"] == ""
            ).to_numpy()
            & ~by_name,
        }
        found = [
            f"{marks.sum():,} of {len(table):,} calls {what}."
            for what, marks in counts.items()
            if marks.any()
        ]
        return [*self.job.notes, *self.matches.notes, *found]
