"""Telling a hang from a pause, and what the user is told of either."""

import signal
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from overlapse.core.commands import inert
from overlapse.core.errors import say
from overlapse.hangs import verdict
from overlapse.hangs.blame import blame
from overlapse.hangs.diagnosis import Diagnosis, Fault
from overlapse.hangs.evidence import Frame
from overlapse.hangs.watch.failure import Ending, has_waited
from overlapse.hangs.watch.options import Watch
from overlapse.hangs.watch.reports import Report, dumps_of, evidence_of, save
from overlapse.hangs.watch.stacks import Stack
from overlapse.hangs.wording import at, listed, named, script_line, verb

# For a rank that may be in one long call. It is half of NCCL's ten minutes in PyTorch.
_PATIENCE_SECONDS, _PATIENCE_LIMITS = 300, 5
_MOST_PLACES = 4
_PROVEN = ("dead", "stopped", "exited", "extra")
_LATE = ("absent", "silent")


class Judge:
    def __init__(self, options: Watch) -> None:
        self._options, self.host = options, socket.gethostname()
        self.hang = ""  # The verdict's first sentence, until the job moves again.
        self._has_spoken = False
        self._dead: set[int] = set()  # At the time of the verdict.
        self._places: set[str] = set()  # Where the ranks are that hold up the job now.
        self._pauses_s: dict[str, float] = {}  # The longest that has ended, for each place.

    def restart(self) -> None:
        self.hang, self._has_spoken, self._places = "", False, set()

    def moved(self, quiet_s: float) -> None:
        if self._has_spoken:
            so = " So that was a pause, and no rank was at fault." * bool(self.hang)
            say(f"the job moves again, after {quiet_s:.0f} s without a collective.{so}")
        for place in self._places:
            self._pauses_s[place] = max(quiet_s, self._pauses_s.get(place, 0))
        self.restart()

    def stalled(self, reports: Sequence[Report], size: int, quiet_s: float) -> None:
        steps = min((r.steps for r in reports if r.condition == "running"), default=0)
        quiet = f"no collective for {quiet_s:.0f} s" + f", after {steps} steps" * (steps > 1)
        if not all(report.joined for report in reports):
            return self._note(f"{quiet}. {_still_joining(reports, size)}")
        found = blame(evidence_of(dumps_of(reports, size)))
        by_rank = {report.rank: report for report in reports}
        if not found.waits.meetings:
            return self._nobody_waits(reports, size, quiet, quiet_s)
        late = [
            by_rank[r] for f in found.faults if f.kind in _LATE for r in f.ranks if r in by_rank
        ]
        busy = [report for report in late if self._is_busy(report, quiet_s)]
        self._places = {_place(report.stack) for report in late}
        if not any(map(_is_proven, found.faults)):
            if not late:
                busy = [report for report in reports if self._may_end_it(report, found, quiet_s)]
            if busy:  # One that is idle may be waiting for a busy one, as at a file's lock.
                return self._pause(found, busy, quiet)
            if {fault.kind for fault in found.faults} <= {"unheard"} and _unheard(reports, size):
                return self._note(f"{quiet}. {_still_joining(reports, size)}")
        dumps = dumps_of(reports, size, [report.rank for report in busy])
        found = blame(evidence_of(dumps)) if busy else found
        self.hang = inert(verdict.answer(found)[0])
        self._dead = {report.rank for report in reports if report.condition == "dead"}
        told = [verdict.text(found), _processes(found, by_rank), save(dumps, self._options.out)]
        return self._announce(f"the job hangs: {quiet}.", told)

    def cut_off(self, reports: Sequence[Report], size: int, quiet_s: float, host: str) -> None:
        """On a node that no longer hears from rank 0's."""
        first = Report.of_silent_node(0, host)
        dumps = dumps_of([first, *reports], size)
        if waiting := [rank for rank in blame(evidence_of(dumps)).waiting if rank]:
            self.hang = f"Look at {host}, the node of rank 0, which no longer answers."
            told = f"{self.hang} Here on {self.host}, {named(waiting)} only {_wait(waiting)}."
            lead = f"the job hangs: no collective for {quiet_s:.0f} s."
            self._announce(lead, [told, save(dumps, self._options.out)])

    def failure(
        self, cause: Ending | None, reports: Sequence[Report], size: int, *, with_host: bool
    ) -> tuple[str, str]:
        """What to show and what to save. `reports` are from just after the first rank's end."""
        if self.hang and not (cause and cause.rank in self._dead):
            return (f"it hung. {self.hang}",) * 2
        if not cause:
            return "", ""
        shown, saved = (cause.sentence(with_text=t, with_host=with_host) for t in (True, False))
        parts = [inert(shown), *(self._behind(cause, reports, size) if reports else ())]
        return "\n\n".join(filter(None, parts)), inert(saved)

    def _behind(self, cause: Ending, reports: Sequence[Report], size: int) -> list[str]:
        """What the other ranks' calls add to a failure. Those that died since did not cause it."""
        alive = [replace(r, condition="running", detail="") for r in reports if r.dump]
        dumps = dumps_of(alive, size)
        found = blame(evidence_of(dumps))
        is_explained = any(fault.kind == "mismatch" for fault in found.faults)
        if is_explained or (has_waited(cause) and (found.culprits or found.suspects)):
            return [verdict.text(found), save(dumps, self._options.out)]
        if cause.how != "death" or cause.code == -signal.SIGABRT:  # gloo aborts innocent ranks.
            return []
        # It left no traceback. The others were caught on their way, so their calls say nothing.
        dead = next((r for r in reports if r.rank == cause.rank), Report.of_ending(cause))
        others = [replace(r, dump={}, blocked_on=[]) for r in alive if r.rank != cause.rank]
        dumps = dumps_of([dead, *others], size)
        stack = "\n".join(verdict.stacks(blame(evidence_of(dumps))))
        return [inert(stack), save(dumps, self._options.out)]

    def _is_patient(self, quiet_s: float) -> bool:
        return quiet_s < max(_PATIENCE_SECONDS, _PATIENCE_LIMITS * self._options.stall_seconds)

    def _is_busy(self, report: Report, quiet_s: float) -> bool:
        return (
            report.progress == "advancing"
            or (report.progress == "patient" and self._is_patient(quiet_s))
            or quiet_s < 2 * self._pauses_s.get(_place(report.stack), 0)
        )

    def _may_end_it(self, report: Report, found: Diagnosis, quiet_s: float) -> bool:
        """Where all wait, a call may be slow, or a rank at work may not be waiting for its own."""
        if any(fault.kind == "order" for fault in found.faults):
            return report.progress == "advancing" and not report.transfers
        return report.transfers and self._is_busy(report, quiet_s)

    def _pause(self, found: Diagnosis, busy: Sequence[Report], quiet: str) -> None:
        waiting = sorted(set(found.waiting) - {report.rank for report in busy})
        others = f" {named(waiting).capitalize()} {_wait(waiting)}." if waiting else ""
        if not self._places or not self._places <= self._pauses_s.keys():  # Once for each place.
            self._note(f"a pause: {quiet}. {_whereabouts(busy)}{others} The watch goes on.")

    def _nobody_waits(
        self, reports: Sequence[Report], size: int, quiet: str, quiet_s: float
    ) -> None:
        alive = [report for report in reports if report.condition not in ("exited", "dead", None)]
        has_groups = any(report.dump.get("pg_config") for report in alive)
        self._places = {_place(report.stack) for report in alive}
        is_over = not has_groups and all(report.condition == "running" for report in alive)
        if not (self._has_spoken or is_over or any(self._is_busy(r, quiet_s) for r in alive)):
            saved = save(dumps_of(reports, size), self._options.out)
            self._note(f"{quiet}, and no rank waits in one. {_whereabouts(alive)}\n{saved}")

    def _note(self, text: str) -> None:
        if not self._has_spoken:
            say(inert(text))
        self._has_spoken = True

    def _announce(self, lead: str, parts: Sequence[str]) -> None:
        then = "The job is left running. With --kill, it would be ended now."
        if self._options.kill:
            then = "Its ranks are being ended, as --kill asks."
        say(f"{lead}\n" + "\n\n".join(filter(None, parts)) + f"\n{then}")
        self._has_spoken = True


def _is_proven(fault: Fault) -> bool:
    """Whether no amount of waiting would end it. A tie leaves open only who is wrong."""
    return fault.kind == "mismatch" or (fault.kind in _PROVEN and fault.certain)


def _wait(ranks: Sequence[int]) -> str:
    return verb(ranks, "waits", "wait")


def _frames(stack: Stack) -> list[Frame]:
    return [Frame(*frame) for frame in stack]


def _place(stack: Stack) -> str:
    return str(script_line(_frames(stack)) or "")


def _whereabouts(reports: Sequence[Report]) -> str:
    alike = defaultdict(list)
    for report in reports:
        alike[report.detail + at(_frames(report.stack))].append(report.rank)
    return " ".join(
        f"{verb(ranks, 'R', 'Each of r')}{named(ranks)[1:]} {doing}."
        for doing, ranks in list(alike.items())[:_MOST_PLACES]
    )


def _unheard(reports: Sequence[Report], size: int) -> list[int]:
    return sorted(set(range(size)) - {report.rank for report in reports if report.condition})


def _still_joining(reports: Sequence[Report], size: int) -> str:
    inside = [report.rank for report in reports if not report.joined]
    missing = _unheard(reports, size)
    sentences = (
        [f"{named(inside).capitalize()} {_wait(inside)} in init_process_group."] if inside else []
    )
    if missing:
        sentences.append(
            f"Nothing has been heard of {named(missing)}: not yet in init_process_group, on a node "
            "that cannot be reached, or not under overlapse."
        )
    return " ".join(sentences)


def _processes(found: Diagnosis, by_rank: dict[int, Report]) -> str:
    """The thread that holds the GIL, or a lock, need not be the script's."""
    lines = []
    for rank in found.culprits[:_MOST_PLACES]:
        if (report := by_rank[rank]).pid and report.condition not in ("dead", "exited"):
            own = [s for s in report.threads if any("/lib/python" not in frame[0] for frame in s)]
            places = list(dict.fromkeys(map(_place, own)))[:_MOST_PLACES]
            threads = f" It has other threads at {listed(places)}." if places else ""
            lines.append(f"Rank {rank} is process {report.pid} on {report.host}.{threads}")
    return inert("\n".join(lines))
