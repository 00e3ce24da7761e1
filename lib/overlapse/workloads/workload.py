"""One training step without its model: what each rank computes, calls and waits for.

Ranks use this too, so it needs only the standard library.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from overlapse.core.errors import OverlapseError

# The start of a workload's note that a prediction of its step repeats.
ON_EXPOSED_TIME = "In the traced step, overlapse trace counts"


@dataclass(frozen=True, kw_only=True)
class Compute:
    """A stretch of kernels, at their speed with no collective beside them."""

    op: str = "compute"
    matmul_us: float = 0  # Matrix products, attention and convolutions.
    matmuls: int = 0
    other_us: float = 0  # All other kernels and copies, which memory limits.
    others: int = 0
    idle_us: float = 0  # The device had no work, as when it waits for the host.

    @property
    def time_us(self) -> float:
        return self.matmul_us + self.other_us + self.idle_us


@dataclass(frozen=True, kw_only=True)
class Call:
    """Starts a collective once all before it is done. What follows runs beside it."""

    op: str = "call"
    id: int
    collective: str
    group: str
    dtype: str
    size_bytes: int  # The whole buffer.
    traced_us: float = 0  # The shortest over its ranks.
    send_to: int | None = None  # A send_recv has one of these two, as a rank of the job.
    receive_from: int | None = None
    batched: bool = False  # A send_recv that is launched together with the one before.


@dataclass(frozen=True, kw_only=True)
class Wait:
    """Holds up what follows until these calls have ended. A step's end waits for all calls."""

    op: str = "wait"
    ids: tuple[int, ...]


Op = Compute | Call | Wait
OPS: dict[str, type[Op]] = {"compute": Compute, "call": Call, "wait": Wait}


@dataclass(frozen=True, kw_only=True)
class Program:
    """What each of some ranks does, in order."""

    ranks: tuple[int, ...]
    ops: tuple[Op, ...]

    def calls(self) -> list[Call]:
        return [op for op in self.ops if isinstance(op, Call)]

    def computes(self) -> list[Compute]:
        return [op for op in self.ops if isinstance(op, Compute)]

    def launches(self) -> Iterator[Compute | Wait | list[Call]]:
        """The ops, with the calls that are launched together in one list, and the step's end."""
        batch: list[Call] = []
        for op in [*self.ops, Wait(ids=tuple(call.id for call in self.calls()))]:
            if batch and not (isinstance(op, Call) and op.batched):
                yield batch
                batch = []
            if isinstance(op, Call):
                batch.append(op)
            else:
                yield op


@dataclass(frozen=True, kw_only=True, repr=False)
class Workload:
    """One step of a job: its process groups, and for each rank the compute, calls and waits."""

    hardware: str = ""  # Where it was traced.
    step: int | None = None  # Its number in the trace.
    traced_us: float | None = None  # How long it took there.
    notes: tuple[str, ...] = ()
    groups: dict[str, tuple[int, ...]]  # The ranks in each.
    programs: tuple[Program, ...]  # Private, though named as in the file, which is the interface.

    def __repr__(self) -> str:
        calls = max(len(program.calls()) for program in self.programs)
        time = f" of {self.traced_us / 1e3:,.2f} ms" if self.traced_us else ""
        return f"A step{time} on {self.ranks} ranks, with up to {calls:,} calls on each"

    @property
    def ranks(self) -> int:
        return sum(len(program.ranks) for program in self.programs)


def program_of(workload: Workload, rank: int) -> Program:
    return next(program for program in workload.programs if rank in program.ranks)


def batching_groups(workload: Workload) -> set[str]:
    """Their sends and receives queue with their collectives. Elsewhere a pair has a queue."""
    return {c.group for program in workload.programs for c in program.calls() if c.batched}


def workload_from_json(fields: dict[str, Any]) -> Workload:
    """The inverse of `dataclasses.asdict`, for a workload that has been checked."""

    def op(given: dict[str, Any]) -> Op:
        return Wait(ids=tuple(given["ids"])) if "ids" in given else OPS[given["op"]](**given)

    programs = tuple(
        Program(ranks=tuple(program["ranks"]), ops=tuple(map(op, program["ops"])))
        for program in fields["programs"]
    )
    groups = {name: tuple(ranks) for name, ranks in fields["groups"].items()}
    return replace(
        Workload(**fields), notes=tuple(fields["notes"]), groups=groups, programs=programs
    )


@dataclass
class _Meeting:
    """One collective, as its ranks come to it."""

    call: Call
    first_rank: int
    missing: set[int]
    arrival_us: float = 0
    behind: list["_Meeting"] = field(default_factory=list)
    end_us: float = math.inf


def step_us(workload: Workload, call_us: Callable[[Call], float] | None = None) -> float:
    """How long the step takes if each call takes `call_us`, by default its traced time.

    A call starts when all its ranks have reached it and their earlier calls in its group have
    ended. Compute keeps its speed beside a call, which real kernels do not.
    """
    pending: dict[Hashable, _Meeting] = {}
    batching = batching_groups(workload)
    firsts = {rank: program.ranks[0] for program in workload.programs for rank in program.ranks}
    groups = {name: {firsts[rank] for rank in ranks} for name, ranks in workload.groups.items()}
    runners = {p.ranks[0]: _run(p, groups, pending, batching) for p in workload.programs}
    clocks: dict[int, float] = {}
    while runners:
        for rank, runner in list(runners.items()):
            if (clock := next(runner, None)) is None:
                del runners[rank]
            else:
                clocks[rank] = clock
        waiting = len(pending)
        for key, meeting in list(pending.items()):
            if not meeting.missing:
                start_us = max([meeting.arrival_us, *(other.end_us for other in meeting.behind)])
                if start_us < math.inf:
                    call = meeting.call
                    meeting.end_us = start_us + (call_us(call) if call_us else call.traced_us)
                    del pending[key]
        if pending and len(pending) == waiting:
            stuck = next((m for m in pending.values() if m.missing), next(iter(pending.values())))
            cause = f"rank {min(stuck.missing)} never reaches" if stuck.missing else "others block"
            raise OverlapseError(
                f"its ranks would wait for ever: {cause} the {stuck.call.collective} that is "
                f"call {stuck.call.id} of rank {stuck.first_rank}"
            )
    return max(clocks.values())


def _run(
    program: Program,
    groups: dict[str, set[int]],
    pending: dict[Hashable, _Meeting],
    batching: set[str],
) -> Iterator[float]:
    """Yields the clock whenever it has to wait, and at the end. Its first rank stands for all."""
    clock, rank = 0.0, program.ranks[0]
    meetings: dict[int, _Meeting] = {}
    counts: Counter[Hashable] = Counter()
    queues: dict[Hashable, list[_Meeting]] = {}
    for op in program.launches():
        if isinstance(op, Compute):
            clock += op.time_us
        elif isinstance(op, Wait):
            for meeting in map(meetings.__getitem__, op.ids):
                while meeting.end_us == math.inf:
                    yield clock
                clock = max(clock, meeting.end_us)
        else:
            group = op[0].group
            queue = group, frozenset(() if group in batching else _route(op[0], rank))
            for call in op:
                route = _route(call, rank)
                counts[group, route] += 1
                if (key := (group, route, counts[group, route])) not in pending:
                    pending[key] = _Meeting(call, rank, set(route or groups[group]))
                meeting = meetings[call.id] = pending[key]
                _check_same(meeting, call, rank)
                meeting.missing.remove(rank)
                meeting.arrival_us = max(meeting.arrival_us, clock)
                meeting.behind += queues.get(queue, [])
            queues[queue] = [meetings[call.id] for call in op]
    yield clock


def _route(call: Call, rank: int) -> tuple[int, ...]:
    """The source and the destination of a send_recv."""
    if call.send_to is not None:
        return rank, call.send_to
    return () if call.receive_from is None else (call.receive_from, rank)


def _check_same(meeting: _Meeting, call: Call, rank: int) -> None:
    theirs, ours = (
        f"{c.collective} of {c.size_bytes} bytes of {c.dtype}" for c in (meeting.call, call)
    )
    if theirs != ours:
        raise OverlapseError(
            f"call {meeting.call.id} of rank {meeting.first_rank} ({theirs}) would meet "
            f"call {call.id} of rank {rank} ({ours})"
        )
