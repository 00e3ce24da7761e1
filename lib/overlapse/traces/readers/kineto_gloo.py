"""gloo's calls in a PyTorch trace.

The script's thread queues a call in an operator such as c10d::allreduce_. One of its group's worker
threads then runs it under an annotation such as gloo:all_reduce. Nothing links the two, and neither
names the group.
"""

import math
import sys
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from overlapse.core.dtypes import dtype_of
from overlapse.traces.readers.calls import (
    CALL,
    CPU,
    KERNEL,
    CallKind,
    KernelKind,
    Trace,
    collective_of,
    role_of,
)
from overlapse.traces.readers.kineto_calls import Group, elements
from overlapse.traces.readers.kineto_events import Event, arguments

NAMES = ("gloo:", "c10d::")
_WORKERS = 2  # Of each group.


class _Inputs(msgspec.Struct, gc=False):
    dims: list[Any] = msgspec.field(default=[], name="Input Dims")
    types: list[str] = msgspec.field(default=[], name="Input type")
    values: list[str] = msgspec.field(default=[], name="Concrete Inputs")

    def count(self, place: int) -> int | None:
        """The elements of the tensor, or list of tensors, that is this argument."""
        if place >= min(len(self.dims), len(self.types)) or not self.types[place]:
            return None
        listed = self.types[place].endswith("List") and isinstance(self.dims[place], list)
        return elements(self.dims[place] if listed else [self.dims[place]])


@dataclass
class _Call:
    name: str
    launch_us: float
    given: _Inputs  # To the operator.
    runs: list[tuple[Event, _Inputs]] = field(default_factory=list)

    @property
    def collective(self) -> str:
        return collective_of(self.name)

    @property
    def queued(self) -> int | None:
        """The elements that its annotation will show, where the operator tells."""
        if self.collective in ("scatter", "reduce_scatter") and "base" not in self.name:
            return None
        return self.given.count(self.collective.startswith(("all_g", "all_t", "reduce_", "gather")))

    def counts(self) -> tuple[int | None, int | None]:
        """The elements of its input and its output."""
        parts = [elements(inputs.dims) for _, inputs in self.runs]
        inputs = None if None in parts else sum(filter(None, parts))
        if self.name == "barrier":
            return 0, 0
        if self.collective in ("all_gather", "reduce_scatter", "all_to_all", "scatter"):
            return inputs, self.given.count(0)
        return inputs, None if self.collective == "gather" else inputs

    def group_size(self) -> int | None:
        """Where the sizes of its buffers show it."""
        inputs, outputs = self.counts()
        if self.collective in ("all_gather", "reduce_scatter", "scatter") and inputs and outputs:
            return max(inputs, outputs) // min(inputs, outputs)
        return None


def _name(event: Event) -> str:
    return event.name.rpartition(":")[2].removeprefix("sparse_").strip("_")


def is_call(event: Event) -> bool:
    return event.name.startswith("gloo:") and bool(collective_of(_name(event)))


def add_calls(trace: Trace, host: list[Event], groups: list[Group], workers: list[int]) -> None:
    """Make gloo's calls the trace's calls, and kernels of it, unless NCCL made some.

    `workers` are the threads of all groups, idle ones too, if the trace lists them.
    """
    if not (count := sum(map(is_call, host))):
        return
    if len(trace.calls):
        trace.notes.append(
            f"The tables hold the GPUs' calls, and leave out {count:,} of gloo's on a rank's host."
        )
        return
    calls = _paired([event for event in host if event.name.startswith(NAMES)])
    trace.call_kinds, trace.calls = _tabled(calls, trace, groups, workers)
    trace.external_ids = None
    kernels = np.empty(len(trace.calls), KERNEL)
    for column in ("start_us", "time_us", "launch_us"):
        kernels[column] = trace.calls[column]
    kernels["kind"] = trace.calls["kind"] + len(trace.kernel_kinds)
    device = trace.kernel_kinds[0].device if trace.kernel_kinds else CPU
    trace.kernels = np.concatenate([trace.kernels, kernels])
    trace.kernel_kinds += [
        KernelKind(f"gloo:{kind.role or kind.collective}", "", device, kind.stream, "comm")
        for kind in trace.call_kinds
    ]
    if trace.on_cpu:
        trace.gpu = "CPU, gloo"


def _tabled(
    calls: list[_Call], trace: Trace, groups: list[Group], workers: list[int]
) -> tuple[list[CallKind], NDArray[np.void]]:
    groups = [group for group in groups if "gloo" in (group.backend_config or "gloo")]
    # Groups of the same ranks cannot always be told apart, so all take the name of the first.
    first_of: dict[str, Group] = {}
    groups = [first_of.setdefault(str(group.ranks or group.pg_size), group) for group in groups]
    of_worker = _groups_of_workers(calls, groups, workers)
    kinds: dict[CallKind, int] = {}
    rows, next_start, next_launch_us = [], dict[str, float](), math.inf
    for call in reversed(calls):
        first = call.runs[0][0]
        start_us, end_us = first.ts, max(run.ts + run.dur for run, _ in call.runs)
        kind = _kind(call, trace.process, trace.rank, of_worker.get(first.tid, groups))
        if kind.group and not kind.role:
            # A group takes its calls in order, but a worker may be held up before it says so.
            start_us = next_start[kind.group] = min(start_us, next_start.get(kind.group, math.inf))
        if kind.role == "send":  # It stays open until it is awaited, long after its data has gone.
            end_us = max(start_us, min(end_us, next_launch_us))
        next_launch_us = min(next_launch_us, call.launch_us)
        place = kinds.setdefault(kind, len(kinds))
        rows.append((place, -1, start_us, end_us - start_us, call.launch_us))
    table = np.array(rows[::-1], CALL)
    return list(kinds), table[np.argsort(table["start_us"], kind="stable")]


def _paired(events: list[Event]) -> list[_Call]:
    """Each annotation goes to the earliest like operator that still has none."""
    events = sorted(events, key=lambda event: (event.ts, -event.dur))
    calls: list[_Call] = []
    waiting: dict[tuple[str, int | None], deque[_Call]] = defaultdict(deque)
    in_parts: _Call | None = None  # gloo reduces each tensor of a list by itself.
    for event, inputs in zip(events, arguments(events, _Inputs), strict=True):
        name = _name(event)
        runs_as = role_of(name) or collective_of(name)
        if not runs_as:
            continue
        call = _Call(name, event.ts, inputs)
        if event.name.startswith("c10d"):
            runs_as = "all_reduce" if runs_as == "reduce_scatter" else runs_as
            waiting[runs_as, None if name == "barrier" else call.queued].append(call)
            calls.append(call)
            continue
        queues = [waiting[runs_as, count] for count in (elements(inputs.dims), None)]
        if queue := next(filter(None, queues), None):
            call = queue.popleft()
            if call.collective == "reduce_scatter" and "base" not in call.name:
                in_parts = call
        elif in_parts and runs_as == "all_reduce":
            call = in_parts
        else:  # It was queued before the recording began, or by a torch without such operators.
            call.given = _Inputs()
            calls.append(call)
        call.runs.append((event, inputs))
    return [call for call in calls if call.runs]


def _groups_of_workers(
    calls: list[_Call], groups: list[Group], listed: list[int]
) -> dict[object, list[Group]]:
    """The groups that each worker may serve. Threads are numbered in the order of their groups."""
    sizes: dict[int, int | None] = dict.fromkeys(listed)
    pid = 0
    for call in calls:
        for run, _ in call.runs:
            if isinstance(run.tid, int) and isinstance(run.pid, int) and not role_of(call.name):
                sizes[run.tid], pid = sizes.get(run.tid) or call.group_size(), run.pid
    workers = sorted(sizes, key=lambda tid: (tid < pid, tid))  # The numbers may wrap round.
    seats = [place for place in range(len(groups)) for _ in range(_WORKERS)]

    def seated(workers: list[int], seats: list[int]) -> list[int]:
        free = iter(seats)
        return [
            next((seat for seat in free if sizes[tid] in (None, groups[seat].pg_size)), -1)
            for tid in workers
        ]

    earliest, latest = seated(workers, seats), seated(workers[::-1], seats[::-1])[::-1]
    if -1 in earliest:
        earliest, latest = [0] * len(workers), [len(groups)] * len(workers)
    return {
        tid: [group for group in groups[low : high + 1] if sizes[tid] in (None, group.pg_size)]
        for tid, low, high in zip(workers, earliest, latest, strict=True)
    }


def _kind(call: _Call, process: str, rank: int | None, possible: list[Group]) -> CallKind:
    members = {str(group.ranks or list(range(group.pg_size or 0))) for group in possible}
    known = members.pop() if len(members) == 1 else ""
    types = [*call.runs[0][1].types, *call.given.types[:1]]
    dtype, size = dtype_of(types[0] if types and "List" not in types[0] else "")
    inputs, outputs = (
        None if count is None or (count and size is None) else count * (size or 0)
        for count in call.counts()
    )
    role = role_of(call.name)
    return CallKind(
        process=process,
        collective=call.collective,
        name=call.name,
        group=str(possible[0].pg_name) if known else "",
        ranks=possible[0].pg_size if known else call.group_size(),
        members=sys.intern(known),
        dtype=dtype,
        dtype_name=types[0] if size else "",
        input_bytes=inputs,
        output_bytes=outputs,
        role=role,
        peer=_peer(call, rank, possible) if role else None,
        stream=str(call.runs[0][0].tid),
    )


def _peer(call: _Call, rank: int | None, possible: list[Group]) -> int | None:
    """The operator numbers it within the group."""
    given = "".join(call.given.values[2:3])
    if not given.isdecimal() or len(given) > 8 or "any_source" in call.name:
        return None
    lists = [g.ranks if isinstance(g.ranks, list) and g.ranks else range(2**24) for g in possible]
    peers = {ranks[int(given)] for ranks in lists if int(given) < len(ranks)} - {rank}
    return peers.pop() if len(peers) == 1 else None
