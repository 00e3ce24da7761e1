"""What blame finds: the faults, and a verdict for each rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from overlapse.hangs.evidence import Job, Rank
from overlapse.hangs.waits import Meeting, Waits
from overlapse.hangs.wording import call_named, named

Kind = Literal[
    "dead",
    "stopped",
    "mismatch",  # The same call of a group differs between its members.
    "order",  # Ranks wait for each other in a circle.
    "extra",  # It made a call that most members did not.
    "exited",
    "silent",
    "absent",  # Alive, in no call, and awaited.
    "device",  # It made the call, and its GPU does not run or finish it.
    "unheard",  # Awaited, and nothing is known of it.
    "network",  # Everyone has arrived, and nobody finishes.
]


@dataclass(frozen=True)
class Fault:
    kind: Kind
    ranks: tuple[int, ...]  # None for the network.
    certain: bool
    what: str  # Words that follow the ranks' names, in the singular and plural alike.
    meeting: Meeting | None = None
    doubt: str = ""


class Verdict(NamedTuple):
    verdict: Literal["culprit", "suspect", "waiting", "unknown"]
    reason: str


@dataclass(frozen=True)
class Diagnosis:
    waits: Waits
    faults: list[Fault]  # The gravest first.

    @property
    def job(self) -> Job:
        return self.waits.job

    @property
    def hung(self) -> bool:
        """Whether some rank waits, or is at fault."""
        timed_out = any(rank.timed_out for rank in self.job.ranks.values())
        return bool(self.faults or self.waits.meetings or self.job.remarks or timed_out)

    @property
    def culprits(self) -> list[int]:
        return self._judged("culprit")

    @property
    def suspects(self) -> list[int]:
        return self._judged("suspect")

    @property
    def waiting(self) -> list[int]:
        return self._judged("waiting")

    @cached_property
    def verdicts(self) -> dict[int, Verdict]:
        """For every rank of the job."""
        blamed = {
            rank: Verdict(
                "culprit" if fault.certain else "suspect",
                fault.what + (f", but {fault.doubt}" if fault.doubt else ""),
            )
            for fault in reversed(self.faults)
            for rank in fault.ranks
        }
        return {rank: blamed.get(rank) or self._unblamed(rank) for rank in range(self.job.size)}

    def _judged(self, verdict: str) -> list[int]:
        return [rank for rank, found in self.verdicts.items() if found.verdict == verdict]

    @cached_property
    def _reasons(self) -> dict[Meeting, str]:
        return {
            meeting: f"waits{f' for {named(whom)}' if (whom := self.awaited(meeting)) else ''} "
            f"in {call_named(self.job, meeting.call)}"
            for meeting in self.waits.meetings
        }

    def awaited(self, meeting: Meeting) -> list[int]:
        here = [rank for fault in self.faults if fault.meeting is meeting for rank in fault.ranks]
        return sorted({*meeting.awaited, *(rank for rank in here if rank in meeting.calls)})

    def place(self, rank: int) -> Meeting | None:
        """The call that a rank waits in. Of several, the first that lacks a member."""
        blocking = self.waits.blocking(rank)
        return next((m for m in blocking if m.awaited), next(iter(blocking), None))

    def _unblamed(self, number: int) -> Verdict:
        rank = self.job.ranks.get(number, Rank())
        if meeting := self.place(number):
            return Verdict("waiting", self._reasons[meeting])
        if rank.timed_out:
            return Verdict("waiting", "gave up waiting for a peer")
        if self.hung and rank.in_torch_distributed:
            return Verdict("waiting", f"waits in {rank.stack[0].function}, which leaves no entry")
        if rank.condition or rank.dumped:
            return Verdict("unknown", rank.detail or "is in no collective")
        return Verdict("unknown", "left no dump, and nothing shows where it is")
