"""One step of a job's PyTorch traces as a workload."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from overlapse.core.collectives import COLLECTIVES, SHARDED
from overlapse.core.dtypes import dtype_of
from overlapse.core.errors import OverlapseError
from overlapse.traces.findings import duration
from overlapse.traces.job import listing
from overlapse.traces.lane import Lane, Recording
from overlapse.traces.programs import lost_share, programs_of
from overlapse.traces.readers.kernel_names import is_nccl
from overlapse.traces.steps import Steps
from overlapse.workloads.workload import ON_EXPOSED_TIME, Call, Program, Workload, step_us
from overlapse.workloads.workload_file import check

_COMPARED_STEPS = 8
_MOST_RANKS = 100_000
_NOTABLE = 0.05  # Of a step.


def workload_of(steps: Steps, step: int | None = None) -> Workload:
    """Of the given ProfilerStep, or else of one with the usual calls and the median time."""
    try:
        return _Converter(steps).workload(step)
    except OverlapseError as error:
        raise OverlapseError(f"these traces give no workload: {error}") from None


class _Converter:
    def __init__(self, steps: Steps) -> None:
        tables = steps.tables
        self._tables, self._job, self._parts = tables, tables.job, steps.table
        if not self._job.format.has_kernels:
            raise OverlapseError("only PyTorch's traces hold the compute between the calls")
        if not any(is_nccl(k.name) for trace in self._job.traces for k in trace.kernel_kinds):
            raise OverlapseError("they hold no NCCL kernel")
        self._ranks = self._job.world_size or len(self._job.processes)
        if self._ranks > _MOST_RANKS:
            raise OverlapseError(f"they are of a job with more than {_MOST_RANKS:,} ranks")
        self._groups: dict[tuple[str, tuple[int, ...]], str] = {}
        self._notes: list[str] = []
        self._steps: dict[int | None, dict[int, Recording]] = defaultdict(dict)
        self._listed: dict[str, tuple[int, ...]] = {}
        self._everyone = tuple(range(self._ranks))
        self._sizes = tables.collectives["size_bytes"].tolist()
        self._times_us = tables.collectives["time_us"].tolist()
        own = tables.calls[~tables.of_kind("by_name", tables.first[tables.calls["call"]])]
        if len(own) < len(tables.calls):
            self._notes.append("Kernels that communicate without NCCL are replayed as compute.")
        rows_of = own.groupby("process").indices
        times = own[["start_us", "time_us", "launch_us", "stream"]]
        for process, offset_us in zip(self._job.processes, tables.matches.offsets_us, strict=True):
            if process.rank is None or process.rank >= self._ranks:
                raise OverlapseError(f"{process.traces[0].path} does not say which rank it is of")
            calls = times.iloc[rows_of.get(process.name, [])]
            for trace in process.traces:
                recording = Recording(trace, self._job.shift_us(trace) + offset_us, calls)
                for step in recording.steps:
                    self._steps[step].setdefault(process.rank, recording)

    def workload(self, asked: int | None) -> Workload:
        times = self._step_times()
        usual = self._usual(times)
        if asked is not None and asked not in times:
            there = listing(sorted(step for step in times if step is not None) or [0])
            known = f"There are: {there}" if None not in times else "No step is marked"
            raise OverlapseError(
                f"step {asked} is not among those that all ranks recorded. {known}"
            )
        step = usual[(len(usual) - 1) // 2] if asked is None else asked
        lanes = {
            number: {rank: found.lane(number) for rank, found in self._steps[number].items()}
            for number in dict.fromkeys([step, *usual[:_COMPARED_STEPS]])
        }
        lost = lost_share(lane for own in lanes.values() for lane in own.values())
        launched = np.concatenate([lane.call[lane.call >= 0] for lane in lanes[step].values()])
        rows = {row.Index: row for row in self._tables.calls.loc[launched].itertuples()}
        calls = {
            rank: self._calls([rows[n] for n in lane.call[lane.call >= 0].tolist()])
            for rank, lane in lanes[step].items()
        }
        programs = programs_of(lanes[step], calls, lost or 0)
        self._describe(step, times, usual, list(lanes[step].values()), lost)
        groups = {name: members for (_, members), name in self._groups.items()}
        self._stand_in_for_missing(programs, groups)
        workload = Workload(
            hardware=self._job.hardware,
            step=step,
            traced_us=round(times[step], 1),
            notes=tuple(dict.fromkeys(self._notes)),
            groups=groups,
            programs=tuple(programs),
        )
        try:
            check(workload)
        except OverlapseError as error:
            raise OverlapseError(
                f"{error}. If the profiler lost events, another step may do (--step)"
            ) from None
        return replace(workload, notes=(*workload.notes, *self._on_exposed_time(workload)))

    def _on_exposed_time(self, workload: Workload) -> list[str]:
        """A call can run with no compute beside it, and yet hold nothing up."""
        own = (
            self._parts
            if workload.step is None
            else self._parts[self._parts["step"] == workload.step]
        )
        whole_us, transfer_us, wait_us = own[["step_us", "transfer_us", "wait_us"]].mean()
        added_us = step_us(workload) - step_us(workload, lambda _: 0)
        if not (exposed_us := transfer_us + wait_us) - added_us > _NOTABLE * whole_us:
            return []
        note = (
            f"{ON_EXPOSED_TIME} {duration(exposed_us)} a rank ({exposed_us / whole_us:.0%} of the "
            "step) as exposed, since no compute ran beside the calls. But they lengthen the step "
            f"by only {duration(round(added_us))}."
        )
        if wait_us >= 1:
            note += (
                f" {duration(wait_us)} of it is waiting for a later rank, which faster calls do "
                "not shorten."
            )
        if transfer_us - added_us >= 1:
            note += (
                f" For {duration(transfer_us - added_us)}, a call ran while the next kernel waited "
                "for something else, such as its host or a GPU that ranks share."
            )
        return [note]

    def _step_times(self) -> dict[int | None, float]:
        """Of the steps that every rank recorded, each in the median of the ranks."""
        times = {}
        for step, recordings in self._steps.items():
            spans = np.array([recording.span_us(step) for recording in recordings.values()])
            whole = len(recordings) == len(self._job.processes) and np.isfinite(spans).all()
            if whole and any(len(recording.calls_in(step)) for recording in recordings.values()):
                times[step] = float(np.median(np.ptp(spans, axis=1)))
        if not times:
            raise OverlapseError("no step with a call was recorded by every rank")
        return times

    def _usual(self, times: dict[int | None, float]) -> list[int | None]:
        """The steps with the commonest counts of calls, by time. Starting up slows the first."""
        counts = {
            step: tuple(len(recording.calls_in(step)) for recording in self._steps[step].values())
            for step in list(times)[len(times) > 1 :]
        }
        commonest = Counter(counts.values()).most_common(1)[0][0]
        return sorted((s for s in counts if counts[s] == commonest), key=times.__getitem__)

    def _calls(self, rows: list[Any]) -> list[Call]:
        calls = [self._call(number, row) for number, row in enumerate(rows, 1)]
        launches = [(row.start_us, row.group, row.collective) for row in rows]
        for n, call in enumerate(calls):
            if n and call.collective == "send_recv" and launches[n] == launches[n - 1]:
                calls[n] = replace(call, batched=True)  # One kernel served both.
        return calls

    def _call(self, number: int, row: Any) -> Call:
        size_bytes = self._sizes[row.call]
        if row.collective not in COLLECTIVES or pd.isna(size_bytes):
            raise OverlapseError(
                "some calls have no size. Profile with record_shapes=True, and without CUDA graphs"
            )
        members = self._members(row)
        if (row.group, members) not in self._groups:
            name = row.group or "all"
            taken = name in self._groups.values()
            self._groups[row.group, members] = (
                f"{name} of {listing(list(members))}" if taken else name
            )
        if row.collective in SHARDED:
            unit = len(members) * (dtype_of(row.dtype)[1] or 1)
            size_bytes = -(-size_bytes // unit) * unit
        if len(set(re.findall(r"\d+", row.input_splits))) > 1:
            self._notes.append(
                "An uneven all-to-all became an even one of its largest rank's size."
            )
        if row.role and pd.isna(row.peer):
            raise OverlapseError("a send or receive names no peer. Profile with a newer PyTorch")
        return Call(
            id=number,
            collective=row.collective,
            group=self._groups[row.group, members],
            dtype=row.dtype,
            size_bytes=int(size_bytes),
            traced_us=round(self._times_us[row.call], 1),
            send_to=int(row.peer) if row.role == "send" else None,
            receive_from=int(row.peer) if row.role == "recv" else None,
        )

    def _members(self, row: Any) -> tuple[int, ...]:
        if row.members and "..." not in row.members:
            if row.members not in self._listed:
                numbers = map(int, re.findall(r"\d{1,8}", row.members))
                self._listed[row.members] = tuple(sorted(numbers))
            return self._listed[row.members]
        if row.role or (pd.notna(row.ranks) and row.ranks == self._ranks):
            return self._everyone
        raise OverlapseError(
            f"some {row.collective} calls do not name their ranks. Give every rank's trace, or "
            "profile with a newer PyTorch"
        )

    def _stand_in_for_missing(
        self, programs: list[Program], groups: dict[str, tuple[int, ...]]
    ) -> None:
        """A rank with no trace runs the program of one that is in the same groups."""
        missing = set(range(self._ranks)).difference(*(program.ranks for program in programs))
        if missing:
            self._notes.append(
                f"Rank {listing(sorted(missing))} had no trace, and does what a traced rank did."
            )
        for place, program in enumerate(programs):
            if all(call.collective != "send_recv" for call in program.calls()):
                alike = missing.intersection(
                    *(groups[g] for g in {c.group for c in program.calls()})
                )
                programs[place] = replace(program, ranks=tuple(sorted({*program.ranks, *alike})))
                missing -= alike
        if missing:
            raise OverlapseError(
                f"rank {listing(sorted(missing))} has no trace, and no traced rank can stand in "
                "for it. Give every rank's trace"
            )

    def _describe(
        self,
        step: int | None,
        times: dict[int | None, float],
        usual: list[int | None],
        lanes: list[Lane],
        lost: float | None,
    ) -> None:
        """What a reader must know before trusting a replay."""
        notes = self._notes
        if step is None:
            notes.append("The traces mark no step, so all of each is taken as one.")
        elif len(usual) > 1:
            shortest, longest = times[usual[0]] / 1e3, times[usual[-1]] / 1e3
            took = f"{shortest:,.2f} to {longest:,.2f} ms"
            notes.append(f"The {len(usual)} steps that make the usual calls took {took}.")
        beside = max(lane.beside_us.sum() for lane in lanes) / times[step]
        if lost is not None:
            notes.append(
                f"Kernels lost {lost:.0%} of their speed while a call ran beside them. The file "
                "has their times without that loss."
            )
        elif beside > _NOTABLE:
            notes.append(
                f"Calls ran beside kernels for {beside:.0%} of the step, and the traces do not "
                "show how much that slowed them. A replay counts that loss twice."
            )
        idle = max(lane.idle_us.sum() for lane in lanes) / times[step]
        if idle > _NOTABLE:
            notes.append(
                f"A GPU had no work for {idle:.0%} of the step, as when it waits for its host. "
                "Profiling slows the host, so the job's own step may be shorter. The replay pauses "
                "as long, whatever the policy."
            )
        if not all(len(recording.trace.waits_us) for recording in self._steps[step].values()):
            notes.append(
                "The traces do not record when streams were made to wait, so each call is awaited "
                "where it ended."
            )
