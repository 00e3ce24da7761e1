"""The director of `tune`: observe, search, confirm, settle, and re-check while the job runs."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NoReturn, TypeVar

from overlapse.core.stats import Ratio
from overlapse.plugin.environment import takes_more_channels
from overlapse.plugin.settings import Policy
from overlapse.tuner.describe import in_a_line
from overlapse.tuner.knobs.reduce_once import REHEARSE, ReduceOnce
from overlapse.tuner.online.director import Director, Journal, NothingToTune, Story
from overlapse.tuner.online.ledger import Done
from overlapse.tuner.online.messages import Plan
from overlapse.tuner.online.observed import most_channels
from overlapse.tuner.options import Effort
from overlapse.tuner.search.evidence import Budget, Round
from overlapse.tuner.search.pace import pace
from overlapse.tuner.search.space import Settings, Slot, Space, forced_cells
from overlapse.tuner.search.strategies import (
    DEFAULT_POLICY,
    Outcome,
    confirm,
    epsilon_greedy,
    race,
    win_so_far,
)

T = TypeVar("T")

_SCHEDULE_SHARE = 0.4  # Of a search's steps, where NCCL's settings are searched as well.
_RECHECK_PAIRS, _REHEARSAL_PAIRS = 6, 3
_LEASE_BLOCKS = 4  # A trial that no meeting ends lapses after so many times its planned length.
_SHIFT = 1.3  # Steps this much longer or shorter, three blocks running, are another workload.
_SLOWEST_BYTES_PER_MS = 1e5  # Of any link. Traffic that is quick even so needs no tuning.
_ONCE = ReduceOnce.name


def settings_for(
    slots: list[Slot], base: Policy, channels: int = 0, nccl: str | None = None
) -> Space | None:
    """`channels` is the count of the job's communicators, where the probe has shown it."""
    most = min(most_channels(), channels or 32)
    return Settings(slots, most, base, takes_more_channels(nccl)) if slots else None


class Tuner(Director):
    def __init__(
        self,
        effort: Effort,
        start: Policy,
        ranks: int,
        journal: Journal,
        space_for: Callable[[list[Slot], Policy], Space | None] = settings_for,
    ) -> None:
        super().__init__(start, ranks, journal, effort.channels_only)
        self._effort, self._space_for = effort, space_for
        self._chance = random.Random(effort.seed)
        self._searches = self._began = 0
        self._pace = pace(1000, effort.budget)
        self._budget = Budget(self._pace.budget)
        self._times: dict[Policy, list[float]] = {}  # Of the blocks of the latest strategy.
        self._rounds: list[Round] = []  # Of that strategy too.
        self._judging: Policy | None = None
        self._told: set[str] = set()

    def finish(self, step: int) -> None:
        if self._judging is not None and (ratio := win_so_far(self._rounds, self._judging)):
            self._step = step
            self._give_verdict(self._judging, ratio)

    def _advance(self) -> tuple[Plan, Done | None]:
        self._budget.spent = self._step - self._began
        self._budget.lag = self._step - max(self._began, self.ledger.timed_until)
        return super()._advance()

    def _with_one_workload(self) -> Story[NoReturn]:
        job, start = self._job, self._start
        offered = {
            name: offer.values[0] for name, offer in job.survey.offers.items() if offer.values
        }
        wanted = dict.fromkeys(job.survey.refusals, 1) | offered | dict(start.knobs)
        for text in job.left_out(wanted):
            if text not in self._told:
                self._told.add(text)
                self._say("note", text)
        if not (offered or start.knobs or self._space_for(job.slots, DEFAULT_POLICY)):
            raise NothingToTune(
                "there is nothing to tune: no knob of DDP or FSDP2 applies, and a step makes no "
                "NCCL call that a tuner plugin can change"
            )
        while not self.ledger.step_ms:  # The device has yet to finish the observed steps.
            yield from self._run(Plan(stage="observe", policy=self.incumbent, steps=1))
        self._pace = pace(self.ledger.step_ms, self._effort.budget)
        self._budget.steps = self._pace.budget
        self._start, candidate = DEFAULT_POLICY, job.fitted(start)
        while True:
            if candidate != DEFAULT_POLICY:
                yield from self._judge(candidate)
            if self.incumbent == DEFAULT_POLICY:
                yield from self._search()
            yield from self._rehearse()
            yield from self._settle()
            self._open_budget()
            candidate = self.incumbent

    def _after_giving_back(self) -> Story[NoReturn]:
        """What is left of the policy is judged, and without one the search goes on in less room."""
        yield from self._run(self._settled())
        while not self._job.can_switch():
            yield from self._run(self._settled())
        self._start = self.incumbent
        self._open_budget()
        yield from self._with_one_workload()
        raise AssertionError

    def _start_over(self, why: str) -> None:
        self._conclude("revert", why, DEFAULT_POLICY)
        self._start = DEFAULT_POLICY
        self._open_budget()

    def _search(self) -> Story[None]:
        """The schedule comes first, since it decides which collectives there are."""
        effort, job = self._effort, self._job
        if self._searches == effort.searches:
            self._say("note", f"The limit of {effort.searches} searches is reached.")
            return
        if self._budget.left < self._pace.budget / 3:  # Judging the incumbent took it.
            self._open_budget()
        self._searches += 1
        left = self._budget.steps - self._budget.spent
        text = f"Searching for at most {left} steps."
        self.journal.decision(self._step, "search", text, most_steps=left)
        steps = self._pace.search_steps * left // self._budget.steps
        end, best = self._budget.spent + steps, DEFAULT_POLICY
        if schedules := job.schedules(() if effort.reduce_once else [_ONCE]):
            share = _SCHEDULE_SHARE if job.slots else 1
            best = yield from self._race(schedules, round(share * steps))
        if job.slots and best.knobs != self.ledger.surveyed.knobs:
            yield from self._run(Plan(stage="observe", policy=best, steps=3, survey="calls"))
        quick = 0 < job.bytes_per_step < _SLOWEST_BYTES_PER_MS * (self.ledger.step_ms or 0) / 100
        if not quick and (space := self._space_for(job.tunable_slots, best)):
            best = yield from self._race(space, max(1, end - self._budget.spent))
        if best == DEFAULT_POLICY:
            self._conclude("keep", "Nothing in the search beat the default.", DEFAULT_POLICY)
        else:
            yield from self._judge(best)

    def _race(self, space: Space, steps: int) -> Story[Policy]:
        arguments = (space, self._budget, steps, self._pace.block)
        if self._effort.strategy == "elimination":
            return self._play(race(*arguments, noise=self.ledger.noise))
        return self._play(epsilon_greedy(*arguments, self._effort.seed))

    def _confirm(self, policy: Policy, pairs: int, stage: str) -> Story[Ratio | None]:
        block, skip = self._pace.confirm_block, self._pace.confirm_skip
        return self._play(confirm(policy, pairs, block - skip, stage), skip)

    def _judge(self, policy: Policy) -> Story[None]:
        pairs = max(3, self._budget.left // (2 * self._pace.confirm_block))
        self._judging = policy
        try:
            ratio = yield from self._confirm(policy, pairs, "confirm")
        finally:
            self._judging = None
        self._give_verdict(policy, ratio)

    def _give_verdict(self, policy: Policy, ratio: Ratio | None) -> None:
        result = f"ran {ratio} as fast as the default" if ratio else "had too few clean steps"
        figures: dict[str, Any] = {"speedup": ratio}
        if ratio and ratio.wins:
            before_ms = geometric_mean(self._times[DEFAULT_POLICY])
            figures |= {"default_ms": before_ms, "memory_bytes": self._job.memory_bytes(policy)}
            figures["switch_bytes"] = self._job.survey.switch_bytes(policy.knobs)
            text = f"On fresh steps the policy {result}. It is: {in_a_line(policy)}."
            self._conclude("adopt", text, policy, **figures)
        else:
            event = "revert" if policy == self.incumbent else "keep"
            text = f"No confirmed win: on fresh steps the policy {result}."
            text += f" It was: {in_a_line(policy)}."
            self._conclude(event, text, DEFAULT_POLICY, **figures)

    def _rehearse(self) -> Story[None]:
        """Say what reducing once a step would gain, without letting the script see a difference."""
        offer, now = self._job.survey.offers.get(_ONCE), dict(self.incumbent.knobs)
        if self._effort.reduce_once or _ONCE in now or not (offer and offer.values):
            return
        trial = replace(self.incumbent, knobs=now | {_ONCE: REHEARSE})
        if self._job.fitted(trial) == trial:
            self._open_budget()
            strategy = confirm(trial, _REHEARSAL_PAIRS, 2, "rehearse", base=self.incumbent)
            if ratio := (yield from self._play(strategy)):
                text = f"In a short rehearsal, reducing gradients once a step was {ratio} as fast."
                self.journal.decision(self._step, "advice", text, speedup=ratio)

    def _settle(self) -> Story[None]:
        """Run the incumbent until there is cause to doubt it."""
        every, checked = self._effort.recheck, self._step
        first: list[float] = []
        latest: deque[float] = deque(maxlen=3)

        def note(step_ms: float | None, _: object) -> None:
            if step_ms:
                (first if len(first) < 3 else latest).append(step_ms)

        while True:
            yield from self._run(self._settled(every // 4), note)
            if not self._job.can_switch():
                continue
            if len(latest) == 3 and not 1 / _SHIFT < median(latest) / median(first) < _SHIFT:
                change = f"from {median(first):.4g} to {median(latest):.4g} ms"
                self._say("note", f"The step has gone {change}, so the policy is chosen again.")
                return
            if every and self._step - checked >= every and self.incumbent != DEFAULT_POLICY:
                self._open_budget()
                if ratio := (yield from self._confirm(self.incumbent, _RECHECK_PAIRS, "recheck")):
                    text = f"The policy ran {ratio} as fast as the default."
                    self.journal.decision(self._step, "recheck", text, speedup=ratio)
                    if ratio.value < 1:
                        return
                checked = self._step

    def _play(self, strategy: Generator[Round, None, T], least_skip: int = 0) -> Story[T]:
        """Turn each round into blocks in a random order. Past the budget, only wait for times."""
        outcome, self._times, self._rounds = Outcome(strategy), defaultdict(list), []
        for round_ in outcome:
            self._rounds.append(round_)
            awaited, times = set(round_.policies), dict[Policy, float]()
            for policy in self._chance.sample(round_.policies, len(round_.policies)):
                # A first step also connects an algorithm, or carries the switch of a knob.
                connects = not forced_cells(policy) <= self._job.connected
                skip = max(least_skip, connects or policy.knobs != self._running.knobs)
                steps = round_.steps + skip
                done = partial(self._fill, round_, awaited, times, policy)
                if round_.stage == "waiting" or self._budget.spent + steps > self._budget.steps:
                    done(None, None)
                    stays = self._running if round_.stage == "waiting" else self.incumbent
                    plan = Plan(stage="waiting", policy=stays, steps=1)
                    yield from self._run(self._on_trial(plan))
                else:
                    plan = Plan(stage=round_.stage, policy=policy, steps=steps, skip=skip)
                    yield from self._run(self._on_trial(plan), done)
        return outcome.result

    def _on_trial(self, plan: Plan) -> Plan:
        lease = _LEASE_BLOCKS * plan.steps * max(1, self._job.calls_per_step)
        return replace(plan, watch=plan.steps, fallback=self.incumbent, lease=lease)

    def _fill(
        self,
        round_: Round,
        awaited: set[Policy],
        times: dict[Policy, float],
        policy: Policy,
        step_ms: float | None,
        with_outliers_ms: float | None,
    ) -> None:
        awaited.discard(policy)
        if with_outliers_ms:
            round_.with_outliers[policy] = with_outliers_ms
        if step_ms:
            times[policy] = step_ms
        if step_ms and round_.stage == "confirm":
            self._times[policy].append(step_ms)
        if not awaited:
            round_.times = times

    def _open_budget(self) -> None:
        self._began = self._step
        self._budget = Budget(self._pace.budget)

    def _conclude(self, event: str, text: str, policy: Policy, **figures: Any) -> None:
        self.incumbent = policy
        self.journal.decision(self._step, event, text, policy, **figures)
