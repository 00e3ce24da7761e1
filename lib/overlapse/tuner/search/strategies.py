"""Choosing a policy by step time, and confirming it on fresh blocks.

Each strategy is a generator of rounds, so the same code runs in the study, where a round's times
are known at once, and inside a training job, where the host is many steps ahead of the device.
"""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import Generic, TypeVar

from overlapse.core.stats import Ratio, paired_ratio
from overlapse.plugin.settings import Policy
from overlapse.tuner.search.evidence import Budget, Round, Standings
from overlapse.tuner.search.space import Space

T = TypeVar("T")

DEFAULT_POLICY = Policy()
_REFINE_AT = 0.6  # Of a race's steps.
_HOPELESS = 0.04  # A policy this much slower than the leader makes the next wave pointless.
_MATTERS = 0.005  # A smaller gain is worth neither more steps nor a longer policy.
_FEWEST_PAIRS = 4
_PRECISE = 0.015  # Half the width of an interval that needs no more pairs.
_PATIENCE = 2  # How long to wait for the times of a last round, in blocks.
_LEAST_NOISE = 0.01
_STALLS_BY_CHANCE = 0.04


def race(
    space: Space, budget: Budget, steps: int, block: int, noise: float | None = None
) -> Generator[Round, None, Policy]:
    """Successive elimination: the opening waves first, then variations of the leader.

    A policy stays in while it could still beat the leader by a margin that matters, and the bar
    rises as the steps run out. A wave enters once the one before has been timed, and a risky policy
    runs once and not again until that time is known. `noise` is that of a step, if it is known.
    """
    start, base = budget.spent, space.base
    noise = space.noise if noise is None else max(_LEAST_NOISE, noise)
    rounds: list[Round] = []
    waves = space.opening()
    entered = [base, *(waves.pop(0) if waves else [])]
    safe, refined = set(entered), False
    while True:
        standings = Standings(rounds, noise)
        leader = standings.leader(base)
        used = (budget.spent - start) / steps
        if waves and standings.behind(entered[-1], leader, 1, _HOPELESS):
            if standings.blocks(entered[-1]) > 1 or standings.behind(entered[-1], leader, 1, 0.15):
                waves = []
        elif waves and entered[-1] in standings.cost:
            entered += waves.pop(0)
        errors = 2.5 - 2 * min(1, used)
        live = [p for p in entered if standings.in_the_running(p, leader, errors, _MATTERS)]
        if not refined and (used >= _REFINE_AT or (live == [leader] and not waves)):
            refined, waves = True, []
            for number, wave in enumerate(space.refinements(leader)):
                fresh = [policy for policy in dict.fromkeys(wave) if policy not in entered]
                entered, live = entered + fresh, live + fresh
                safe.update(fresh if number == 0 else [])
        pending = [r for r in rounds if r.times is None]
        out_of_steps = budget.spent + 2 * block > start + steps
        if out_of_steps and pending and budget.spent < start + steps + _PATIENCE * block:
            yield Round("waiting", [leader], block)
            continue
        if out_of_steps or (refined and live == [leader]):
            # Of those that are as good, the first to enter is the simplest and the safest.
            known = [p for p in entered if p == leader or standings.blocks(p) > (p != base)]
            return next(p for p in known if not standings.behind(p, leader, 0, _MATTERS))
        awaited = {p for r in pending for p in r.policies} - safe
        ready = [p for p in live if p in standings.cost or p not in awaited]
        ready = [leader, *sorted((p for p in ready if p != leader), key=standings.blocks)]
        if waves and live == [leader]:  # The next wave hangs on this one policy's time.
            ready.append(entered[-1])
        ready = list(dict.fromkeys(ready))[: (start + steps - budget.spent) // block]
        rounds.append(Round("refine" if refined else space.stage, ready, block))
        yield rounds[-1]


def epsilon_greedy(
    space: Space, budget: Budget, steps: int, block: int, seed: int, epsilon: float = 0.1
) -> Generator[Round, None, Policy]:
    """The textbook bandit, as a baseline: each arm once, then the best mean or else any arm."""
    arms = list(dict.fromkeys([space.base, *space.arms()]))
    chance, end, untried = random.Random(seed), budget.spent + steps, list(arms)
    pending: list[Round] = []
    times: dict[Policy, list[float]] = defaultdict(list)
    while True:
        while pending and pending[0].times is not None:
            for policy, step_ms in (pending.pop(0).times or {}).items():
                times[policy].append(step_ms)
        best = min(times, key=lambda policy: statistics.fmean(times[policy]), default=arms[0])
        if budget.spent + block > end:
            return best
        arm = (
            untried.pop(0)
            if untried
            else chance.choice(arms)
            if chance.random() < epsilon
            else best
        )
        pending.append(Round("epsilon-greedy", [arm], block))
        yield pending[-1]


def confirm(
    policy: Policy, pairs: int, block: int, stage: str = "confirm", base: Policy = DEFAULT_POLICY
) -> Generator[Round, None, Ratio | None]:
    """The speed-up over `base` on fresh pairs of blocks, or None if too few were clean.

    Half of these steps run the slower policy, so it stops once the answer is plain: no gain, or a
    precise one of twice the interval's margin. Chance gets that far too seldom to add many false
    wins. Outliers count after all if the policy has clearly more, since it then causes them.
    """
    rounds: list[Round] = []
    paused = 0
    while True:
        ratio, pairs_timed, plain_win = _evidence(rounds, policy, base)
        if ratio and pairs_timed >= _FEWEST_PAIRS:
            precise = ratio.value - ratio.low < _PRECISE * ratio.value
            if (plain_win and precise) or ratio.high < 1 + _MATTERS:
                return ratio
        waiting = any(r.times is None for r in rounds)
        # A step or two often bring the times that make another pair needless.
        pauses = waiting and len(rounds) >= _FEWEST_PAIRS and paused < _PATIENCE
        if len(rounds) < pairs and not pauses:
            paused = 0
            rounds.append(Round(stage, [base, policy], block))
            yield rounds[-1]
        elif waiting:
            paused += 1
            yield Round("waiting", [policy], block)
        else:
            return ratio


def win_so_far(rounds: list[Round], policy: Policy) -> Ratio | None:
    """For a confirmation that the job's end cuts short. The win must be plain, but not precise."""
    ratio, pairs, plain_win = _evidence(rounds, policy, DEFAULT_POLICY)
    return ratio if plain_win and pairs >= _FEWEST_PAIRS else None


def _evidence(rounds: list[Round], policy: Policy, base: Policy) -> tuple[Ratio | None, int, bool]:
    """The speed-up, the number of pairs behind it, and whether it is a plain win."""
    timed = [r for r in rounds if r.times and len(r.times) == 2]
    if len(timed) < 3:
        return None, len(timed), False
    ours, theirs = (sum(p in r.with_outliers for r in timed) for p in (policy, base))
    at_fault = _chance_of_at_least(ours, ours + theirs) < _STALLS_BY_CHANCE
    times = [(r.times or {}) | (r.with_outliers if at_fault else {}) for r in timed]
    default, tuned = ([pair[p] for pair in times] for p in (base, policy))
    ratio = paired_ratio(default, tuned)
    return ratio, len(timed), ratio.low**2 > ratio.value and (at_fault or ours <= theirs)


def _chance_of_at_least(heads: int, tosses: int) -> float:
    return sum(math.comb(tosses, n) for n in range(heads, tosses + 1)) / (1 << tosses)


class Outcome(Generic[T]):
    """Iterates over a strategy's rounds, and then holds its result."""

    result: T

    def __init__(self, strategy: Generator[Round, None, T]) -> None:
        self._strategy = strategy

    def __iter__(self) -> Iterator[Round]:
        self.result = yield from self._strategy
