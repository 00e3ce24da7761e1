"""Rank 0's decisions at the meetings: which block runs next, and whether it is safe to switch.

A director runs the policy that it is given, as far as the job allows. That is all that `apply`
needs. `Tuner` adds the search.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Protocol, TypeVar

from overlapse.core.collectives import format_size
from overlapse.plugin.settings import Policy
from overlapse.tuner.describe import in_a_line
from overlapse.tuner.online.ledger import Done, Ledger
from overlapse.tuner.online.messages import News, Plan, Verdict, opening
from overlapse.tuner.online.observed import Observed, channels_of
from overlapse.tuner.search.space import forced_cells

T = TypeVar("T")
Story = Generator[tuple[Plan, Done | None], None, T]

_SETTLED_MS, _SETTLED_WATCH = 10_000, 16
_GUARDED_MS = 2000  # Between two looks at the memory, while a policy takes some.


class Journal(Protocol):
    def block(self, record: dict[str, Any]) -> None: ...

    def decision(
        self, step: int, event: str, text: str, policy: Policy | None = None, **figures: Any
    ) -> None:
        """With `policy`, that is the job's result from now on."""


class Changed(Exception):
    """What was observed of the job no longer holds."""


class NothingToTune(Exception):
    pass


class _MemoryIsShort(Exception):
    pass


def before_observing(policy: Policy) -> Policy:
    """What of a policy can run before anything is known of the job and its memory."""
    return channels_of(Policy(policy.rules)) if policy.knobs else Policy(policy.rules)


class Director:
    def __init__(
        self, start: Policy, ranks: int, journal: Journal, channels_only: bool = False
    ) -> None:
        self.journal, self._start = journal, replace(start, variables=())
        self.incumbent = self._running = before_observing(start)  # What runs between trials.
        self.ledger = Ledger(ranks, opening(self.incumbent), journal.block)
        self._job = Observed(self.incumbent, channels_only)
        self._step, self._announces = 0, False
        self._story = self._life()
        self._next: tuple[Plan, Done | None] | None = None

    def go_on_from(self, earlier: Policy) -> None:
        """Take up the policy that the job had before a restart."""
        self._start, self.incumbent = replace(earlier, variables=()), before_observing(earlier)

    def decide(self, step: int, everyone: Sequence[News]) -> Verdict:
        """Propose the next block. The same one is proposed until `agreed` is called."""
        self._step = step
        for rank, news in enumerate(everyone):
            self.ledger.hear(rank, news.timings)
        self._job.hear(everyone)
        why = next((news.freeze for news in everyone if news.freeze), "")
        try:
            self._next = None if why else self._next or self._advance()
        except NothingToTune as reason:
            self._story, why = self._life(), str(reason)
        plan = self._next[0] if self._next else self._frozen()
        plan = replace(plan, policy=self._job.unswitched(plan.policy, self._running))
        if plan.policy.knobs != self._running.knobs and not self._job.level:
            return Verdict(why="the ranks' models had not made the same number of passes")
        plan = replace(plan, passes_per_step=self._job.survey.passes_per_step)
        return Verdict(plan=plan, step=step, due_step=step + plan.steps, why=why, final=bool(why))

    def agreed(self, plan: Plan, step: int) -> None:
        self.ledger.open(plan, step, self._next[1] if self._next else None)
        self._running, self._next = plan.policy, None
        if self._announces:
            self._announces = False
            self.journal.decision(step, "apply", self._describe(plan.policy))

    def finish(self, step: int) -> None:
        """The job has come to a healthy end, perhaps in the middle of a trial."""

    def _advance(self) -> tuple[Plan, Done | None]:
        return next(self._story)

    def _frozen(self) -> Plan:
        """Without meetings nothing could be given back, so no knob stays that takes memory."""
        knobs = self._job.survey.without_memory(self.incumbent.knobs)
        return Plan(stage="frozen", policy=replace(self.incumbent, knobs=knobs), steps=0)

    def _life(self) -> Iterator[tuple[Plan, Done | None]]:
        work = self._with_one_workload()
        while True:
            try:
                yield from work
            except _MemoryIsShort:
                self._give_back()
                work = self._after_giving_back()
            except Changed as change:
                self._start_over(str(change))
                yield opening(self.incumbent), None
                work = self._with_one_workload()

    def _with_one_workload(self) -> Story[NoReturn]:
        self.incumbent = self._job.fitted(self._start)
        for text in self._job.left_out(dict(self._start.knobs)):
            self._say("note", text)
        self._announces = True
        yield from self._after_giving_back()
        raise AssertionError

    def _after_giving_back(self) -> Story[NoReturn]:
        while True:
            yield from self._run(self._settled())

    def _start_over(self, why: str) -> None:
        self._say("note", f"{why} overlapse observes the job again.")
        self.incumbent = replace(self.incumbent, knobs=())

    def _give_back(self) -> None:
        """A knob that takes no lasting memory stays, since switching it would take some."""
        free = self._job.survey.without_memory(self.incumbent.knobs)
        fitted = self._job.fitted(self.incumbent)
        self.incumbent = replace(fitted, knobs=dict(fitted.knobs) | free)
        text = f"The job's free memory has shrunk. {self._describe(self.incumbent)}"
        self.journal.decision(self._step, "revert", text, self.incumbent)

    def _describe(self, policy: Policy) -> str:
        taken = self._job.memory_bytes(policy)
        memory = f" That takes up to {format_size(taken)} a rank." if taken else ""
        return f"In force: {in_a_line(policy)}.{memory}"

    def _settled(self, most_steps: int = 0) -> Plan:
        step_ms = self.ledger.step_ms or _SETTLED_MS
        steps = 0 if self.ledger.traffic_in_doubt else round(_SETTLED_MS / step_ms)
        steps = max(_SETTLED_WATCH + 4, min(steps, most_steps or steps))
        if self._job.memory_bytes(self.incumbent):
            steps = min(steps, max(1, round(_GUARDED_MS / step_ms)))
        return Plan(stage="settled", policy=self.incumbent, steps=steps, watch=_SETTLED_WATCH)

    def _run(self, plan: Plan, done: Done | None = None) -> Story[None]:
        """Every block but the first goes through here, and so past the guards."""
        switches = plan.policy.knobs not in (self._running.knobs, self.incumbent.knobs)
        if not self._job.fits(plan.policy) or (switches and not self._job.can_switch()):
            raise _MemoryIsShort
        self._job.connected |= forced_cells(plan.policy)
        self._job.tried.update(dict(plan.policy.knobs))
        yield plan, done
        if self._job.refusal:
            raise Changed(f"The knobs are no longer safe, since {self._job.refusal}.")
        if self.ledger.traffic_changed:
            raise Changed("The steps' collectives have changed.")

    def _say(self, event: str, text: str) -> None:
        self.journal.decision(self._step, event, text)
