"""Following the waits of a hung job to the ranks where they end."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from overlapse.hangs import wording
from overlapse.hangs.circles import circles
from overlapse.hangs.diagnosis import Diagnosis, Fault, Kind
from overlapse.hangs.evidence import ROOTED, Job
from overlapse.hangs.majority import Majority
from overlapse.hangs.waits import Meeting, Waits, variants
from overlapse.hangs.wording import call_named, named, verb

_EXTRA = "the few that made the call may have made one too many"
_HIDDEN = "gloo's dumps would not show a wait in a send or receive"


def blame(job: Job) -> Diagnosis:
    """Nothing is changed in `job`."""
    waits = Waits(job)
    faults = _Inquiry(waits).faults()
    return Diagnosis(waits, sorted(faults, key=lambda fault: not fault.certain))


class _Inquiry:
    def __init__(self, waits: Waits) -> None:
        self._waits, self._job = waits, waits.job
        self._found: list[Fault] = []
        self._blamed: set[int] = set()

    @cached_property
    def _majority(self) -> Majority:
        return Majority(self._waits)

    def faults(self) -> list[Fault]:
        """Each step leaves alone the ranks that an earlier one has blamed."""
        for step in (
            *(self._ended, self._mismatches, self._absences, self._stalls),
            *(self._circles, self._unheard, self._bystanders),
        ):
            for fault in step():
                self._add(fault)
        return self._found

    def _add(self, fault: Fault) -> None:
        """A rank is named once. A certain fault takes the place of a suspicion."""
        if fault.certain:
            ranks = set(fault.ranks)
            weaker = [f for f in self._found if f.ranks and not f.certain and ranks >= {*f.ranks}]
            self._found = [other for other in self._found if other not in weaker]
            self._blamed.difference_update(*(other.ranks for other in weaker))
        if not fault.ranks or not self._blamed.issuperset(fault.ranks):
            self._found.append(fault)
            self._blamed.update(fault.ranks)

    def _call(self, meeting: Meeting) -> str:
        return call_named(self._job, meeting.call)

    @cached_property
    def _missed(self) -> dict[int, Meeting]:
        """The call that each rank is absent from: of the surest, the first that was made."""

        def weight(rank: int, meeting: Meeting) -> tuple[bool, bool, bool, int]:
            sure, call = rank not in meeting.doubts and meeting not in self._extra, meeting.call
            return sure, bool(meeting.inside), call.batch is None, -call.created_ns

        missed = [(rank, meeting) for meeting in self._waits.meetings for rank in meeting.absent]
        return dict(sorted(missed, key=lambda pair: weight(*pair)))

    @cached_property
    def _extra(self) -> list[Meeting]:
        """Calls that most members stay away from, though nothing holds them up."""

        def is_free(number: int) -> bool:
            condition = self._job.ranks[number].condition
            return condition in (None, "running", "exited") and self._is_idle(number)

        return [
            meeting
            for meeting in self._waits.meetings
            if 2 * sum(map(is_free, meeting.absent)) > len(self._waits.members(meeting.call.group))
            and meeting.inside
        ]

    def _ended(self) -> Iterator[Fault]:
        alike: dict[tuple[Kind, str, Meeting | None], list[int]] = defaultdict(list)
        for number, rank in self._job.ranks.items():
            if rank.condition == "dead" or rank.condition == "stopped":
                what = rank.detail or ("died" if rank.condition == "dead" else "was stopped")
                alike[rank.condition, what, self._missed.get(number)].append(number)
        for (kind, what, meeting), ranks in alike.items():
            yield Fault(kind, tuple(ranks), True, what, meeting)

    def _mismatches(self) -> Iterator[Fault]:
        for meeting in self._waits.meetings:
            if len(sides := variants(meeting.calls)) == 1:
                continue
            if meeting.call.batch is None:
                odd, certain = self._majority.odd_in(meeting)
            elif len(meeting.inside) == 2:
                odd, certain = sorted(meeting.calls), False
            else:
                continue
            tied = len(odd) == len(meeting.calls)
            made = [(side, _described(meeting, side[0])) for side in sides]
            usual = [f"{named(side)} called {call}" for side, call in made if side[0] not in odd]
            where = wording.group_named(self._job, meeting.call.group)
            if meeting.call.batch is None:
                where = f"call number {meeting.call.number} of {where}"
            if tied:
                told = wording.listed([f"{named(side)} called {call}" for side, call in made[:4]])
                doubt = "no majority shows which is right"
                what = f"disagreed on {where}: {told}"
                yield Fault("mismatch", tuple(odd), False, what, meeting, doubt)
                continue
            doubt = "" if certain else "the members that are not on record could turn the vote"
            for side, call in made:
                if side[0] in odd:
                    what = f"called {call} as {where}, where {usual[0]}"
                    yield Fault("mismatch", tuple(sorted(side)), certain, what, meeting, doubt)

    def _is_idle(self, number: int) -> bool:
        rank = self._job.ranks[number]
        return not (self._waits.of[number] or rank.timed_out or rank.in_torch_distributed)

    def _absences(self) -> Iterator[Fault]:
        alike: dict[tuple[Kind, Meeting, str, str], list[int]] = defaultdict(list)
        for number, meeting in self._missed.items():
            rank = self._job.ranks[number]
            if number in self._blamed or rank.busy:
                continue
            if rank.condition == "silent":
                unseen = "" if rank.stack else "only its connection to the watch may be at fault"
                doubt = rank.doubt or unseen
                alike["silent", meeting, rank.detail or "did not answer", doubt].append(number)
            elif rank.condition == "exited":
                if meeting not in self._extra:
                    alike["exited", meeting, rank.detail or "exited", ""].append(number)
            elif self._is_idle(number):
                alike["absent", meeting, rank.detail, self._doubt(number, meeting)].append(number)
        for meeting in self._extra:
            ended = all(self._job.ranks[rank].condition == "exited" for rank in meeting.absent)
            if ended or any(key[1] is meeting for key in alike):
                what = f"entered {self._call(meeting)}, which most members did not"
                doubt = "" if ended else "the others may all be late"
                yield Fault("extra", tuple(meeting.inside), ended, what, None, doubt)
        for (kind, meeting, detail, doubt), ranks in alike.items():
            what = self._absence(ranks, meeting) + (f", and {detail}" if detail else "")
            yield Fault(kind, tuple(sorted(ranks)), not doubt, what, meeting, doubt)

    def _absence(self, numbers: list[int], meeting: Meeting) -> str:
        """Logs and status reports give only counts."""
        ranks, others = [self._job.ranks[number] for number in numbers], len(meeting.calls)
        counts = {rank.latest.get(meeting.call.group) for rank in ranks}
        if (
            any(rank.dumped or rank.condition for rank in ranks)
            or len(counts) > 1
            or None in counts
        ):
            return f"never arrived at {self._call(meeting)}"
        have = f"the other {others} have" if others > 1 else "another has"
        return (
            f"is behind, having launched up to number {max(counts.pop() or 0, 0)}, while {have} "
            f"launched {self._call(meeting)}"
        )

    def _doubt(self, number: int, meeting: Meeting) -> str:
        rank = self._job.ranks[number]
        if doubt := meeting.doubts.get(number):
            return doubt
        if meeting in self._extra:
            return _EXTRA
        if rank.condition:  # The watch has seen what the process does.
            return rank.doubt
        if rank.hides_transfers or (meeting.call.group.gloo and self._transfers_may_hide):
            return _HIDDEN
        if all(meeting.calls[other].presumed for other in meeting.stuck):
            return "the others' dumps may just be newer, since gloo marks no call as timed out"
        return rank.doubt

    @cached_property
    def _transfers_may_hide(self) -> bool:
        """On gloo, a group that is used only for transfers leaves no trace but a gap in the names.

        The last group leaves none, so one idle rank may be waiting for another. Gloo's dumps give
        the job's size only if it has no subgroup.
        """
        ranks = self._job.ranks
        names = {int(g.name) for rank in ranks.values() for g in rank.latest if g.name.isdecimal()}
        possible = "" not in self._job.members or any(r.hides_transfers for r in ranks.values())
        idle = sum(ranks[number].dumped and self._is_idle(number) for number in ranks)
        return max(names, default=0) > len(names - {0}) or (possible and idle > 1)

    def _stalls(self) -> Iterator[Fault]:
        """Calls that lack no member."""
        seen: set[tuple[int, ...]] = set()
        for meeting in self._waits.meetings:
            lacking = meeting.absent or meeting.unheard or len(variants(meeting.calls)) > 1
            if lacking or not meeting.members_known or self._blamed.intersection(meeting.done):
                continue
            stuck = sorted(meeting.inside + meeting.queued)
            if self._lags(meeting, stuck):
                yield self._lagging(meeting, stuck)
            elif meeting.queued or self._blamed.intersection(stuck) or tuple(stuck) in seen:
                continue
            elif early := [rank for rank in meeting.done if not self._job.ranks[rank].dumped]:
                what = f"got past {self._call(meeting)}, in which {named(stuck)} stayed"
                doubt = "the log does not show whether it made a different call there"
                yield Fault("mismatch", tuple(early), False, what, meeting, doubt)
            elif len(stuck) > 1:
                seen.add(tuple(stuck))
                yield self._all_inside(meeting)
            elif not meeting.call.group.gloo:
                what = f"never finished {self._call(meeting)}, which needs no other rank"
                doubt = "its GPU may wait in a kernel that the recorder does not see"
                yield Fault("device", tuple(stuck), False, what, meeting, doubt)

    def _lags(self, meeting: Meeting, stuck: list[int]) -> bool:
        """A root's sends can finish long before the others receive them."""
        early = meeting.call.operation in (*ROOTED, "all_to_all") or meeting.call.batch is not None
        return len(stuck) <= len(meeting.done) and not (early and meeting.queued)

    def _lagging(self, meeting: Meeting, stuck: list[int]) -> Fault:
        what = f"never finished {self._call(meeting)}, which {named(meeting.done)} finished"
        call, done, waits = meeting.call, meeting.done, self._waits
        sure = len(stuck) == 1 and self._job.ranks[stuck[0]].dumped and all(map(waits.of.get, done))
        if not sure or call.group.gloo or call.batch is not None or call.operation in ROOTED:
            doubt = "a link that failed in the middle of the call would look the same"
            return Fault("device", tuple(stuck), False, what, meeting, doubt)
        ours, theirs = (waits.enqueued(rank, call.group) or 0 for rank in (stuck[0], done[0]))
        later = [c.number for c in waits.unfinished[done[0]] if c.group == call.group]
        far_ahead = theirs > ours + 1 or min(later, default=theirs + 1) > call.number + 1
        if len(done) > 1 or done[0] in meeting.calls or far_ahead:
            return Fault("device", tuple(stuck), True, what, meeting)
        doubt = "the other rank may have made a smaller call, which is not on record"
        return Fault("device", tuple(stuck), False, what, meeting, doubt)

    def _all_inside(self, meeting: Meeting) -> Fault:
        inside, call = meeting.inside, meeting.call
        late = [rank for rank, own in meeting.calls.items() if not own.started and not own.finished]
        if late and len(late) < len(meeting.stuck) and not call.group.gloo:
            what = f"enqueued {self._call(meeting)}, which never started on the GPU"
            return Fault("device", tuple(sorted(late)), True, what, meeting)
        counts = {rank: self._waits.enqueued(rank, call.group) or 0 for rank in inside}
        most = max(counts.values())
        short = [rank for rank, count in counts.items() if 0 < count < most]
        if len(short) == 1 and not call.group.gloo and call.batch is None:
            what = (
                f"made no call after number {counts[short[0]]}, while the rest of those in "
                f"{self._call(meeting)} went on to enqueue number {most}"
            )
            doubt = "a fault of the network would also leave the call unfinished"
            return Fault("device", tuple(sorted(short)), False, what, meeting, doubt)
        what = f"All members have arrived at {self._call(meeting)}, and it does not finish"
        if call.batch is not None:
            what = f"A transfer between {named(inside)} does not finish, though both have begun it"
        return Fault("network", (), False, what, meeting)

    def _circles(self) -> Iterator[Fault]:
        causes = [fault.meeting for fault in self._found if fault.meeting]
        for circle in circles(self._waits, [*self._blamed, *causes]):
            yield from self._circle(circle)

    def _circle(self, circle: list[int]) -> Iterator[Fault]:
        odd = self._majority.out_of_order(circle)
        alike: dict[tuple[Meeting, Meeting], list[int]] = defaultdict(list)
        wanted = {r: m for s in circle for m in self._waits.blocking(s) for r in m.awaited}
        for rank in odd or circle:
            own = next(m for m in self._waits.blocking(rank) if m.awaited)
            alike[own, wanted[rank]].append(rank)
        for (own, awaited), ranks in alike.items():
            what = (
                f"entered {self._call(own)} while {named(awaited.inside)} "
                f"{verb(awaited.inside, 'waits', 'wait')} in {self._call(awaited)}"
            )
            doubt = self._job.ranks[ranks[0]].doubt if odd else "no majority shows the right order"
            yield Fault("order", tuple(ranks), not doubt, what, awaited, doubt)

    def _unheard(self) -> Iterator[Fault]:
        """Too many to tell apart are no suspects."""
        waits, job = self._waits, self._job
        silent = [rank for rank in range(job.size) if not waits.is_heard(rank)]
        if 2 * len(silent) > job.size:
            return
        for meeting in sorted(waits.meetings, key=lambda meeting: -len(meeting.inside)):
            if meeting.absent or meeting.queued or self._blamed.intersection(meeting.calls):
                continue
            ranks = meeting.unheard if meeting.members_known else silent
            ranks = [rank for rank in ranks if rank not in self._blamed]
            if ranks and meeting.inside:
                dumps = any(rank.dumped for rank in job.ranks.values())
                what = "left no dump" if dumps else "reported nothing"
                what += f", while {named(meeting.inside)} waited in {self._call(meeting)}"
                yield Fault("unheard", tuple(ranks), False, what, meeting)
        if not waits.meetings:
            timed_out = [number for number, rank in job.ranks.items() if rank.timed_out]
            if timed_out and silent and not self._found:
                what = f"reported nothing, while {named(timed_out)} timed out"
                yield Fault("unheard", tuple(silent), False, what)

    def _bystanders(self) -> Iterator[Fault]:
        """Ranks in no recorded call, for which no recorded call is known to wait."""
        waits, ranks = self._waits, self._job.ranks
        free = [n for n in ranks if not waits.of[n] and n not in self._blamed and waits.is_heard(n)]
        idle = [n for n in free if self._is_idle(n) and ranks[n].condition != "exited"]
        few = 0 < 2 * len(idle) <= len(ranks)
        unsure = [m for m in waits.meetings if not m.members_known and not m.awaited]
        if (unsure or any(rank.timed_out for rank in ranks.values())) and not self._found and few:
            what = "made no call while others wait"
            doubt = "the members of the group that they wait in are not on record"
            yield Fault("absent", tuple(idle), False, what, next(iter(unsure), None), doubt)
        elif waits.meetings and 4 * len(idle) <= len(ranks):
            waiting = {frozenset(rank.roles.values()) for n, rank in ranks.items() if waits.of[n]}
            alone = [
                number
                for number in idle
                if ranks[number].only_unfinished
                and frozenset(ranks[number].roles.values()) in waiting
            ]
            if alone:
                what = "stopped outside any collective, while ranks in the same role went on"
                yield Fault("absent", tuple(alone), False, what, None, "nobody waits there yet")
        for number, rank in ranks.items():  # NCCL's status report shows them with nobody waiting.
            if rank.condition == "silent" and rank.doubt and not rank.dumped:
                yield Fault("silent", (number,), False, rank.detail, None, rank.doubt)
        if idle and {fault.doubt for fault in self._found} == {_HIDDEN}:
            what = "made no call while others wait"
            yield Fault("absent", tuple(idle), False, what, None, _HIDDEN)
        if not self._found:
            for number, meeting in self._missed.items():
                if number in free:
                    what = f"never arrived at {self._call(meeting)}"
                    doubt = "it waits in a call that leaves no entry"
                    yield Fault("absent", (number,), False, what, meeting, doubt)


def _described(meeting: Meeting, rank: int) -> str:
    call = meeting.calls[rank]
    return wording.operation(call) + wording.contents(call)
