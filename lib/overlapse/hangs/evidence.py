"""What is known of a hung job. Every reader, and the live watch, fills in the same `Job`."""

from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

# What is known of a process. `silent` does not answer, as when a thread holds the GIL, and
# `exited` ended without an error. The calls of a rank that is not `running` may be out of date.
Condition = Literal["running", "silent", "stopped", "dead", "exited"]
MOST_RANKS = 2**20
UNNAMED = "collective"  # The operation of a call that is known only by its number.
UNRECORDED = " in "  # Between a group's name and that of a call in it which has no number.
# One member can finish these before another has begun.
ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
TRANSFERS = frozenset({"send", "recv", "batch"})


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('-packages/')[2]}:{self.line} in {self.function}"


class Group(NamedTuple):
    """A process group. One with two backends counts its calls apart on each."""

    name: str
    gloo: bool = False


@dataclass(slots=True, kw_only=True)
class Call:
    """One rank's collective, send or receive."""

    group: Group
    number: int  # Counted in its group, so every member gives a collective the same number.
    operation: str
    finished: bool = False
    presumed: bool = False  # On record as finished, which it cannot be unless it failed.
    started: bool = False  # On the GPU. Known only with TORCH_NCCL_ENABLE_TIMING.
    elements: int | None = None  # None where members may rightly differ.
    dtype: str | None = None
    root: int | None = None
    peer: int | None = None  # Of a send or receive, as a rank in the group.
    batch: int | None = None  # Sends and receives that were launched together share it.
    transfers: int = 0  # How many of gloo's sends and receives its group had made by then.
    created_ns: int = 0
    timeout_s: float | None = None  # Set if the call is known to have timed out.
    frames: tuple[Frame, ...] = ()  # Innermost first, as are all stacks here.


class Counters(NamedTuple):
    """The numbers of a rank's latest calls in a group, be they collectives or transfers."""

    enqueued: int
    completed: int


@dataclass(kw_only=True)
class Rank:
    calls: list[Call] = field(default_factory=list)  # The latest, in the order they were made.
    latest: dict[Group, int] = field(default_factory=dict)  # The last collective's number.
    counters: dict[Group, Counters] = field(default_factory=dict)
    roles: dict[Group, int] = field(default_factory=dict)  # Each group's place among its own.
    dumped: bool = False  # All its unfinished calls are known, and not only those in a log.
    wrapped: bool = False  # Its dump has lost finished calls, or never held them.
    only_unfinished: bool = False
    overflowed: bool = False  # Later calls have pushed unfinished ones out of its ring.
    hides_transfers: bool = False  # It uses gloo's send and receive, which leave no entry.
    timed_out: bool = False  # Or lost its peer, in a call that its log does not name.
    doubt: str = ""  # Why its absence from a call would prove no fault.
    busy: bool = False  # It was seen at work, so it is late and not at fault.
    condition: Condition | None = None
    detail: str = ""  # Words to follow its name, such as "was killed by SIGKILL".
    host: str = ""
    stack: list[Frame] = field(default_factory=list)
    stack_age_s: float = 0
    blocked_on: list[int] = field(default_factory=list)  # Peers of a transfer with no entry.

    @property
    def unfinished(self) -> list[Call]:
        return [call for call in self.calls if not call.finished]

    @property
    def in_torch_distributed(self) -> bool:
        """There a rank can wait for others without an entry in the flight recorder."""
        files = ("distributed_c10d.py", "rendezvous.py")
        return bool(self.stack) and self.stack[0].file.endswith(files)


@dataclass(kw_only=True)
class Job:
    ranks: dict[int, Rank] = field(default_factory=dict)
    members: dict[str, list[int]] = field(default_factory=dict)  # By the group's name.
    descriptions: dict[str, str] = field(default_factory=dict)
    world_size: int | None = None
    remarks: list[str] = field(default_factory=list)  # Signs of a hang that fit no global rank.
    notes: list[str] = field(default_factory=list)  # What limits the evidence.

    def rank(self, number: int) -> Rank:
        if number not in self.ranks:
            self.ranks[number] = Rank()
        return self.ranks[number]

    def include(self, other: "Job") -> None:
        """Add what another file says of the same job."""
        self.members |= other.members
        self.descriptions |= other.descriptions
        self.world_size = max(self.world_size or 0, other.world_size or 0) or None
        for number, theirs in other.ranks.items():
            if (ours := self.ranks.setdefault(number, theirs)) is theirs:
                continue
            ours.calls = sorted(ours.calls + theirs.calls, key=lambda call: call.created_ns)
            for name in (known.name for known in fields(Rank)):
                old, new = getattr(ours, name), getattr(theirs, name)
                setattr(ours, name, new | old if isinstance(old, dict) else old or new)

    @property
    def size(self) -> int:
        """The number of ranks, or the fewest that the evidence allows."""
        listed = (max(ranks, default=-1) for ranks in self.members.values())
        return max(self.world_size or 0, 1 + max([-1, *self.ranks, *listed]))

    def is_default(self, group: Group) -> bool:
        return group.name == "0" or self.descriptions.get(group.name) == "default_pg"
