"""Who waits for whom: where each member of a group stands towards each unfinished call."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from overlapse.hangs.evidence import ROOTED, TRANSFERS, UNNAMED, Call, Counters, Group, Job, Rank

_OPPOSITE = {"send": "recv", "recv": "send"}
_NO_ENTRY = Call(group=Group("", gloo=True), number=0, operation="batch")
_LOST = Call(group=Group(""), number=0, operation=UNNAMED)
_MOST_FAILED = 32  # Calls that a rank may make in a group before it learns that one has failed.
_OUT_OF_DATE = ("silent", "stopped", "dead")


@dataclass(eq=False)
class Meeting:
    """A collective or a transfer that some rank has not finished."""

    call: Call
    members_known: bool = True
    calls: dict[int, Call] = field(default_factory=dict)  # Each member's own, if it is on record.
    inside: list[int] = field(default_factory=list)  # It is their oldest unfinished call.
    queued: list[int] = field(default_factory=list)  # They have made it, behind another.
    absent: list[int] = field(default_factory=list)
    done: list[int] = field(default_factory=list)
    unheard: list[int] = field(default_factory=list)  # Nothing is known of them.
    doubts: dict[int, str] = field(default_factory=dict)  # Why an absent rank may have been there.

    @property
    def awaited(self) -> list[int]:
        """A rank of which nothing is known counts only if no other explains the wait."""
        return self.absent + self.queued or self.unheard

    @property
    def stuck(self) -> list[int]:
        return [rank for rank, call in self.calls.items() if not call.finished]


class Waits:
    def __init__(self, job: Job) -> None:
        self.job = job = dataclasses.replace(job, notes=list(job.notes), members=dict(job.members))
        job.ranks = {number: _copy(rank) for number, rank in sorted(job.ranks.items())}
        self._world = list(range(job.size))
        self._seen: dict[Group, list[int]] = defaultdict(list)
        for number, rank in job.ranks.items():
            for group in {*rank.latest, *(call.group for call in rank.calls)}:
                self._seen[group].append(number)
        self._with_transfers = {
            call.group
            for rank in job.ranks.values()
            for call in rank.calls
            if call.operation in TRANSFERS
        }
        self._reopen_failed_calls()
        self.unfinished = {number: rank.unfinished for number, rank in job.ranks.items()}
        self._collectives: dict[tuple[Group, int], Meeting] = {}
        # For each rank, its oldest unfinished call in each group, and with each peer.
        self.of = {number: self._meetings(number) for number in job.ranks}
        self.meetings = list(dict.fromkeys(m for own in self.of.values() for m in own))

    def members(self, group: Group) -> list[int]:
        """Gloo's dumps and the logs list none, so those are the ranks seen to call the group."""
        default = self._world if self.job.is_default(group) else self._seen[group]
        return self.job.members.get(group.name) or default

    def blocking(self, rank: int) -> list[Meeting]:
        """Where a rank itself stands. Its CPU may have gone on to make further calls."""
        return [meeting for meeting in self.of.get(rank, ()) if rank in meeting.inside]

    def enqueued(self, number: int, group: Group) -> int | None:
        """The number of a rank's last collective in a group, if that is known."""
        rank = self.job.ranks[number]
        if group in rank.latest:
            return rank.latest[group]
        if group in rank.counters and group not in self._with_transfers:
            return rank.counters[group].enqueued
        return 0 if rank.dumped and not rank.wrapped else None

    def _reopen_failed_calls(self) -> None:
        """Find the calls that count as finished although a member never made them.

        Gloo retires a call that timed out. If the others went on much further, or on NCCL, the
        member's dump is older than theirs instead.
        """
        ranks = self.job.ranks
        for group in self._seen:
            current = [
                number
                for number in self.members(group)
                if number in ranks and ranks[number].condition not in _OUT_OF_DATE
            ]
            counts = {n: count for n in current if (count := self.enqueued(n, group)) is not None}
            own = {n: _collectives(ranks[n], group) for n in counts}
            passed = max(
                (c.number for n in own for c in own[n].values() if _went_on(ranks[n], c)), default=0
            )
            for number in [n for n, count in counts.items() if count < passed]:
                self.job.notes.append(
                    f"The dump of rank {number} is older than the others, and is left out."
                )
                ranks[number] = Rank(host=ranks[number].host)
                del counts[number], own[number]
            if not group.gloo:
                continue
            least = min(counts.values(), default=0)
            lasts = [own[n][least] for n in own if least in own[n]]
            if len(variants(dict(enumerate(lasts)))) > 1:
                least -= 1
            for number, calls in own.items():
                self._reopen(ranks[number], [c for c in calls.values() if c.number > least])
        for rank in ranks.values():
            if rank.timed_out and rank.calls and not rank.unfinished and not rank.hides_transfers:
                rank.calls[-1] = dataclasses.replace(rank.calls[-1], finished=False)

    def _reopen(self, rank: Rank, beyond: list[Call]) -> None:
        if beyond and not rank.unfinished and rank.condition in (None, "dead"):
            failed = [c for c in beyond if c.operation not in ROOTED or c is rank.calls[-1]]
            rank.calls = [
                dataclasses.replace(c, finished=False, presumed=not rank.timed_out)
                if any(c is other for other in failed)
                else c
                for c in rank.calls
            ]

    def _meetings(self, number: int) -> list[Meeting]:
        fronts: dict[object, Call] = {}
        for call in self.unfinished[number]:
            lane = (call.operation, call.peer) if call.operation in TRANSFERS else None
            fronts.setdefault((call.group, lane), call)
        found = [
            self._transfer(number, call) if call.operation in TRANSFERS else self._collective(call)
            for call in fronts.values()
        ]
        if self.job.ranks[number].overflowed:
            found.insert(0, Meeting(_LOST, False, calls={number: _LOST}, inside=[number]))
        for peer in self.job.ranks[number].blocked_on:
            found.append(Meeting(_NO_ENTRY, calls={number: _NO_ENTRY}, inside=[number]))
            (found[-1].absent if self.is_heard(peer) else found[-1].unheard).append(peer)
        return found

    def is_heard(self, number: int) -> bool:
        rank = self.job.ranks.get(number, Rank())
        return bool(rank.dumped or rank.condition or rank.calls or rank.latest or rank.timed_out)

    def _is_first(self, number: int, call: Call) -> bool:
        """Gloo runs each group's calls on threads of its own. A GPU mostly runs them in order."""
        if self.job.ranks[number].overflowed and not call.group.gloo:
            return False
        first = next(
            other
            for other in self.unfinished[number]
            if other.group == call.group or not (call.group.gloo or other.group.gloo)
        )
        together = call.batch is not None and (first.group, first.batch) == (call.group, call.batch)
        return first is call or together

    def _enter(self, meeting: Meeting, number: int, call: Call) -> None:
        meeting.calls[number] = call
        if call.finished:
            meeting.done.append(number)
        else:
            (meeting.inside if self._is_first(number, call) else meeting.queued).append(number)

    def _collective(self, call: Call) -> Meeting:
        if meeting := self._collectives.get((call.group, call.number)):
            return meeting
        group = call.group
        known = bool(self.job.members.get(group.name)) or self.job.is_default(group)
        meeting = self._collectives[group, call.number] = Meeting(call, known)
        for number in self.members(group):
            if self.is_heard(number):
                self._place(meeting, number)
            else:
                meeting.unheard.append(number)
        for number in self._seen[group]:  # A dump may disagree with another on the members.
            if number not in meeting.calls and (own := self._own(number, call)):
                self._enter(meeting, number, own)
        usual = variants(meeting.calls)[0]
        meeting.call = (
            next((c for n in usual if (c := meeting.calls[n]).frames), None)
            or (meeting.calls[usual[0]])
        )
        return meeting

    def _own(self, number: int, call: Call) -> Call | None:
        for own in self.job.ranks[number].calls:
            if own.number == call.number and own.group == call.group and own.batch is None:
                return own
        return None

    def _place(self, meeting: Meeting, number: int) -> None:
        rank, call = self.job.ranks[number], meeting.call
        own, enqueued = self._own(number, call), self.enqueued(number, call.group)
        earlier = any(
            other.group == call.group and other.number < call.number and other.batch is None
            for other in self.unfinished[number]
        )
        counters = None if call.group in self._with_transfers else rank.counters.get(call.group)
        if rank.condition in _OUT_OF_DATE and not (own and own.finished):
            meeting.absent.append(number)
            meeting.calls |= {number: own} if own else {}
        elif own:
            self._enter(meeting, number, own)
        elif enqueued is None or enqueued < call.number:
            meeting.absent.append(number)
            if enqueued is None and rank.dumped and not (rank.only_unfinished or rank.condition):
                meeting.doubts[number] = "its ring has wrapped, and holds no call of that group"
        elif earlier or (rank.overflowed and not (counters and counters.completed >= call.number)):
            meeting.queued.append(number)
        else:
            meeting.done.append(number)

    def _transfer(self, number: int, call: Call) -> Meeting:
        members = self.members(call.group)
        known = bool(self.job.members.get(call.group.name)) or self.job.is_default(call.group)
        meeting = Meeting(call, known and call.peer is not None and call.peer < len(members))
        self._enter(meeting, number, call)
        if call.peer is None or not meeting.members_known or number not in members:
            meeting.members_known = False
        elif not self.is_heard(peer := members[call.peer]):
            meeting.unheard.append(peer)
        elif self.job.ranks[peer].condition in _OUT_OF_DATE:
            meeting.absent.append(peer)
        elif peer != number:
            self._place_peer(meeting, peer, members.index(number), paired=len(members) == 2)
        return meeting

    def _place_peer(self, meeting: Meeting, peer: int, place: int, paired: bool) -> None:
        call, [number] = meeting.call, meeting.calls
        batch = _same_batch(self.unfinished[number], call)
        wanted = (call.group, place, _OPPOSITE[call.operation])
        answers = (c for c in self.unfinished[peer] if (c.group, c.peer, c.operation) == wanted)
        if paired and self._has_passed(peer, batch[-1]):
            meeting.done.append(peer)
        elif answer := next(answers, None):
            self._enter(meeting, peer, answer)
        else:
            meeting.absent.append(peer)
            if any(other.peer != call.peer for other in batch):
                meeting.doubts[peer] = "the batch may be waiting for another of its peers"

    def _has_passed(self, peer: int, call: Call) -> bool:
        """Whether it finished this transfer and went on. A group of two counts the same ones."""
        rank = self.job.ranks[peer]
        own = [other for other in rank.calls if other.group == call.group]
        if rank.overflowed or not self.unfinished[peer]:
            return False
        if not own:  # A dump of unfinished entries. It would have kept those of batches.
            return rank.counters.get(call.group, Counters(0, 0)).completed >= (call.batch or 1)
        ahead = [other for other in own if not other.finished] or own[-1:]
        return all(
            other.batch is not None and other.number >= call.number + (not other.finished)
            for other in ahead
        )


def variants(calls: dict[int, Call]) -> list[list[int]]:
    """The ranks that made the same call, the most first. Logs leave some fields out."""
    rows = {rank: _signature(call) for rank, call in calls.items()}
    for column in range(4):
        by_value: dict[object, list[int]] = defaultdict(list)
        for rank, row in rows.items():
            if row[column] is not None:
                by_value[row[column]].append(rank)
        if len(by_value) > 1:
            return sorted(by_value.values(), key=len, reverse=True)
    return [list(calls)]


def _signature(call: Call) -> tuple[object, ...]:
    if call.operation == "barrier" and not call.group.gloo:  # NCCL has no barrier of its own.
        return "all_reduce", 1, None, None
    named = call.operation not in (UNNAMED, *TRANSFERS)
    return call.operation if named else None, call.elements, call.dtype, call.root


def _copy(rank: Rank) -> Rank:
    return dataclasses.replace(rank, calls=list(rank.calls))


def _collectives(rank: Rank, group: Group) -> dict[int, Call]:
    return {call.number: call for call in rank.calls if call.group == group and call.batch is None}


def _went_on(rank: Rank, call: Call) -> bool:
    """Whether a call needs every member, and did not merely fail."""
    if not call.finished or call.operation in (*ROOTED, UNNAMED, "all_to_all"):
        return False
    return not call.group.gloo or rank.latest.get(call.group, 0) - call.number >= _MOST_FAILED


def _same_batch(calls: Iterable[Call], call: Call) -> list[Call]:
    return [other for other in calls if (other.group, other.batch) == (call.group, call.batch)]
