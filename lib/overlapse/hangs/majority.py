"""When ranks disagree, which of them does as the rest of the job does.

Ranks vote in their own groups, and for twins: those that made the same calls in groups of the
same role, as the ranks of two tensor-parallel groups do. Stages of a pipeline are no twins.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from overlapse.hangs.evidence import Call, Group
from overlapse.hangs.waits import Meeting, Waits, variants

_Role = tuple[object, bool, int]  # A group's place among a rank's own, its backend and its size.
_Key = tuple[_Role, int]
_FEWEST_SHARED = 8  # Fewer calls can agree by chance, unless they are all that was called.


class _History(NamedTuple):
    calls: tuple[tuple[_Key, tuple[object, ...]], ...]
    enqueued: frozenset[tuple[_Role, int | None]]
    wrapped: bool

    def is_twin_of(self, other: "_History") -> bool:
        shared = dict(self.calls).keys() & dict(other.calls).keys()
        ours, theirs = ([call for call in h.calls if call[0] in shared] for h in (self, other))
        fewest = _FEWEST_SHARED if self.wrapped or other.wrapped else 1
        return len(shared) >= fewest and ours == theirs

    def place(self, key: _Key) -> float | None:
        """When the call was made: before those on record, among them, or not yet."""
        if key in (keys := [known for known, _ in self.calls]):
            return keys.index(key)
        enqueued = dict(self.enqueued).get(key[0])
        return None if enqueued is None else -1 if enqueued >= key[1] else math.inf

    def made_before(self, first: _Key, second: _Key) -> bool:
        one, other = self.place(first), self.place(second)
        return one is not None and other is not None and one < other


class Majority:
    def __init__(self, waits: Waits) -> None:
        self._waits = waits
        self._history = {number: self._history_of(number) for number in waits.job.ranks}
        self._ranks: dict[_History, list[int]] = defaultdict(list)
        for number, history in self._history.items():
            self._ranks[history].append(number)

    def odd_in(self, meeting: Meeting) -> tuple[list[int], bool]:
        """The ranks whose call is not the usual one, and whether the vote leaves no doubt."""
        sides = variants(meeting.calls)
        silent = len(self._waits.members(meeting.call.group)) - len(meeting.calls)
        votes = [len(side) for side in sides]
        if votes[0] <= votes[1] + silent:
            votes = [len(side) + self._twins_outside(meeting, side[0]) for side in sides]
        best, second = sorted(votes, reverse=True)[:2]
        if best == second:
            return sorted(meeting.calls), False
        odd = [
            rank for side, count in zip(sides, votes, strict=True) if count < best for rank in side
        ]
        return sorted(odd), best > second + silent

    def out_of_order(self, circle: Collection[int]) -> list[int]:
        """The ranks of a circle of waits that made two calls in the order that fewer ranks did."""
        verdicts: dict[tuple[object, ...], bool] = {}
        odd = set()
        for meeting in {m for rank in circle for m in self._waits.blocking(rank)}:
            waiter = next(rank for rank in meeting.inside if rank in circle)
            for rank in (rank for rank in meeting.awaited if rank in circle):
                for own in self._waits.blocking(rank):
                    case = (self._history[rank], self._history[waiter], own, meeting)
                    if case not in verdicts:
                        verdicts[case] = self._is_outvoted(rank, own.call, waiter, meeting.call)
                    odd |= {rank} if verdicts[case] else set()
        odd = odd or set(filter(self._skipped_a_transfer, circle))
        return sorted(odd) if len(odd) < len(circle) else []

    def _skipped_a_transfer(self, number: int) -> bool:
        """Whether fewer sends and receives led up to a rank's call than to the last two like it."""
        for own in (m.calls[number] for m in self._waits.blocking(number) if number in m.calls):
            calls = [
                call for call in self._waits.job.ranks[number].calls if call.group == own.group
            ]
            gaps = [
                call.transfers - before.transfers
                for before, call in itertools.pairwise(calls)
                if before.number + 1 == call.number <= own.number
                and (call.operation, call.elements) == (own.operation, own.elements)
            ]
            if len(gaps) > 2 and gaps[-1] < min(gaps[-3:-1]):
                return True
        return False

    def _is_outvoted(self, rank: int, first: Call, waiter: int, awaited: Call) -> bool:
        if any(call.batch is not None or not call.group.name for call in (first, awaited)):
            return False
        ours = sum(self._votes(rank, rank, first, awaited))
        return sum(self._votes(waiter, rank, awaited, first)) > max(ours, 1)

    def _votes(self, leader: int, member: int, first: Call, second: Call) -> Iterator[int]:
        """How many do as `leader` in making `first` before `second`. `member` is in both groups."""
        keys = self._key(member, first), self._key(member, second)
        in_both = set(self._waits.members(first.group)) & set(self._waits.members(second.group))
        for history, ranks in self._ranks.items():
            if history.made_before(*keys):
                is_twin = history.is_twin_of(self._history[leader])
                yield len(ranks if is_twin else in_both.intersection(ranks))

    def _twins_outside(self, meeting: Meeting, rank: int) -> int:
        own, key = self._history[rank], self._key(rank, meeting.call)
        return sum(
            number not in meeting.calls
            for history, ranks in self._ranks.items()
            if key in dict(history.calls) and history.is_twin_of(own)
            for number in ranks
        )

    def _role(self, number: int, group: Group) -> _Role:
        place = self._waits.job.ranks[number].roles.get(group, group.name)
        return place, group.gloo, len(self._waits.members(group))

    def _key(self, number: int, call: Call) -> _Key:
        return self._role(number, call.group), call.number

    def _history_of(self, number: int) -> _History:
        rank = self._waits.job.ranks[number]
        calls = tuple(
            (self._key(number, call), (call.operation, call.elements, call.dtype))
            for call in rank.calls
            if call.batch is None
        )
        groups = {*rank.latest, *rank.roles}
        counts = ((self._role(number, g), self._waits.enqueued(number, g)) for g in groups)
        return _History(calls, frozenset(counts), rank.wrapped)
