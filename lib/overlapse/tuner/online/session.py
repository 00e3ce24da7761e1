"""One rank's part in tuning: time each step, and meet the others when a block ends."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from overlapse.core.errors import OverlapseError
from overlapse.plugin.binding import Plugin
from overlapse.plugin.settings import Policy
from overlapse.ranks.clock import Clock, CudaClock
from overlapse.ranks.store import Store
from overlapse.tuner.describe import in_a_line
from overlapse.tuner.online.agreement import Meetings, StoreLost
from overlapse.tuner.online.director import Director
from overlapse.tuner.online.messages import News, Plan, Timing, opening
from overlapse.tuner.online.timeline import Timeline

if TYPE_CHECKING:
    from overlapse.tuner.online.schedule import Schedule

_FROZEN_WATCH = 16
_MISSES_TO_TELL = 4
_SAME_STEPS = "It goes on once all ranks end their steps at the same point."
_LINGER_SECONDS = 0.2  # The store may end with rank 0, while others still read the last verdict.


class Session:
    """Rank 0 has the director. `hazard` gives a reason to take no more switches, if any."""

    def __init__(
        self,
        store: Store,
        rank: int,
        ranks: int,
        plugin: Plugin,
        clock: Clock,
        director: Director | None,
        hazard: Callable[[], str] = str,
        schedule: "Schedule | None" = None,
    ) -> None:
        self._director, self._hazard, self._schedule = director, hazard, schedule
        self.plan = opening(director.incumbent if director else Policy())
        self._meetings = Meetings(
            store,
            rank,
            ranks,
            plugin,
            1 + self.plan.steps,
            lambda: plugin.totals().asked or (schedule.collectives() if schedule else 0),
        )
        self._timeline = Timeline(clock, plugin, self.plan, plugin.totals().asked)
        self._unheard: list[Timing] = []
        self.frozen = False
        self._thread = ThreadPoolExecutor(1, "overlapse")
        self._meeting: Future[None] | None = None
        self._agreed: Plan | None = None  # A plan whose knobs have yet to be set.
        self.step, self._began = 0, 1
        self.quiet_until: float = 0  # Steps before this one need only be counted.

    @property
    def is_searching(self) -> bool:
        held_up = not self.step or self._meetings.misses >= _MISSES_TO_TELL
        return not (self.frozen or held_up or self.plan.stage == "settled")

    def use_device(self, device: torch.device) -> None:
        """For a job whose GPU shows only at its first step."""
        self._timeline.clock = CudaClock(device)
        if self._schedule:
            self._schedule.use_device(device)

    def end_step(self, latency_ms: float | None = None) -> None:
        self._await_meeting()  # A signal handler may have raised during the last one.
        self.step += 1
        if schedule := self._schedule:
            schedule.end_step()
        if self.step < self.quiet_until:
            return
        entered = time.perf_counter()
        passes, pauses = (schedule.passes, schedule.take_pauses()) if schedule else (0, [])
        self._timeline.mark(self.step, latency_ms, passes, pauses)
        if schedule and self.step == 1:
            schedule.observe()
        if self.frozen:
            self._measure_alone()
        elif self._meetings.due(self.step):
            self._meet(self._hazard())
        watch = self.plan.watch
        if watch is not None and self.step - self._began >= watch:
            last = self._meetings.last
            if self.frozen:
                self.quiet_until = self._began + self.plan.steps if self._director else math.inf
            elif last.due_calls is None:
                self.quiet_until = last.due_step
        self._timeline.charge((time.perf_counter() - entered) * 1e3)

    def freeze(self, why: str, meet: bool = True) -> None:
        """Take no more switches. If the ranks can meet once more, they go back to the incumbent."""
        self._await_meeting()
        if self.frozen:
            return
        if meet:
            self._meet(why)
        else:
            self._meetings.leave(self.step, why)
            self._stop(why)

    def close(self) -> None:
        schedule, self._schedule = self._schedule, None  # Setting a knob may need the other ranks.
        if schedule:
            schedule.stop_observing()
        self._await_meeting()
        if self._director:
            self._director.ledger.hear_last([*self._unheard, *self._timeline.rest()])
            if not (self.frozen or sys.exception() or hasattr(sys, "last_value")):
                self._director.finish(self.step)
            self._director.journal.decision(self.step, "end", f"The job made {self.step} steps.")
            if not self._meetings.last.final:
                self._meetings.leave(self.step, "rank 0 has finished")
                time.sleep(_LINGER_SECONDS)
        self.frozen, self.quiet_until = True, math.inf

    def _meet(self, freeze: str) -> None:
        """Attend on another thread, since the script's signal handlers run on this one.

        A handler that raises then cannot cut a switch in half, and one that makes a collective
        waits for the meeting's end and not for itself.
        """
        self._unheard += self._timeline.finished()
        news = News(timings=self._unheard, freeze=freeze)
        if self.plan.survey:
            passes = self._schedule.survey().passes_per_step if self._schedule else 1
            slots, calls = self._timeline.survey(passes)
            busiest = max(Counter(call.serial for call in calls).values(), default=0)
            volume = sum(call.size_bytes for call in calls)
            news = replace(news, slots=slots, calls_per_step=busiest, bytes_per_step=volume)
        if schedule := self._schedule:
            news = replace(
                news,
                survey=schedule.survey() if self.plan.survey == "models" else None,
                headroom=schedule.headroom(),
                passes=schedule.passes if schedule.between_steps else None,
                on_cpu=schedule.on_cpu,
                refusal=schedule.refusal(),
            )
        self._meeting = self._thread.submit(self._attend, news)
        self._await_meeting()

    def _await_meeting(self) -> None:
        try:
            if self._meeting:
                self._meeting.exception()
        finally:  # A signal handler may raise, and the other ranks still make their switch.
            self._end_meeting()

    def _end_meeting(self) -> None:
        if meeting := self._meeting:
            meeting.exception()  # Waits.
            self._meeting = None
            meeting.result()
        plan, self._agreed = self._agreed, None
        if plan and (schedule := self._schedule):  # On this thread, which has the script's stream.
            schedule.use(plan.policy, plan.passes_per_step, self._timeline.clock)
            if plan.survey == "models":
                schedule.observe()

    def _attend(self, news: News) -> None:
        director, meetings, freeze = self._director, self._meetings, news.freeze
        try:
            decide = partial(director.decide, self.step) if director else None
            verdict = meetings.attend(self.step, news, decide)
        except StoreLost as error:
            self._stop(f"the job's store is gone ({error})")
            return
        if verdict.fatal:
            self._say("stop", f"{verdict.why}.")
            raise OverlapseError(f"stopped, since {verdict.why}.")
        if verdict.plan:
            self._unheard, self._agreed = [], verdict.plan
            self._begin(verdict.plan, verdict.step)
        elif freeze:
            meetings.leave(self.step, freeze)
        elif not verdict.final:
            self._say("missed", f"No switch this time: {verdict.why}.")
            if meetings.misses == _MISSES_TO_TELL:
                self._say("note", f"Tuning is held up, since {verdict.why}. {_SAME_STEPS}")
        if meetings.last.final:
            self._stop(meetings.last.why)

    def _begin(self, plan: Plan, step: int) -> None:
        self._timeline.begin(self.step, step, plan)
        self.step = self._began = step
        self.plan, self.quiet_until = plan, 0
        if self._director:
            self._director.agreed(plan, self.step)

    def _stop(self, why: str) -> None:
        self.frozen = True
        if self._schedule:
            self._schedule.stop_observing()
        text = f"overlapse only measures from here on, because {why}."
        policy = replace(self.plan.fallback or self.plan.policy, knobs=self.plan.policy.knobs)
        if self.plan.fallback:
            text += f" The policy on trial stays for up to {self.plan.lease} calls: "
            text += f"{in_a_line(self.plan.policy)}."
        if policy != Policy():
            text += f" The policy is frozen: {in_a_line(policy)}."
        self._say("freeze", text)
        self.plan = Plan(stage="frozen", policy=policy, steps=8, watch=_FROZEN_WATCH)

    def _measure_alone(self) -> None:
        """Rank 0 goes on with blocks of its own, which grow with the job."""
        if self._director and self.step - self._began >= self.plan.steps:
            steps = min(500, max(8, self.step // 8))
            self._begin(replace(self.plan, steps=steps), self.step)
            self._director.ledger.hear_last([*self._unheard, *self._timeline.finished()])
            self._unheard = []

    def _say(self, event: str, text: str) -> None:
        if self._director:
            self._director.journal.decision(self.step, event, text)
