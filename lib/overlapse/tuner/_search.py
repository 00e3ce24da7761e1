"""Choosing a policy by step time, and confirming it on fresh blocks.

Each strategy is a generator of rounds, so the same code runs in the study, where a round's times
are known at once, and inside a training job, where the host is many steps ahead of the device.
"""

import random
import statistics
from collections import defaultdict
from collections.abc import Generator, Iterator

from overlapse._settings import Policy
from overlapse._stats import Ratio, paired_ratio
from overlapse.tuner._evidence import Budget, Round, Standings
from overlapse.tuner._space import Settings, Space

DEFAULT_POLICY = Policy()
_REFINE_AT = 0.55  # Of a race's steps.
_HOPELESS = 0.08  # A policy this much slower than the leader makes the next wave pointless.
# Pocock's level: three looks at it together make as many false wins as one look at 95%.
_THREE_LOOKS = 0.978


def race(space: Space, budget: Budget, steps: int, block: int) -> Generator[Round, None, Policy]:
    """Successive elimination: channels first, then variations of the leader.

    The bar for staying in rises as the steps run out. A risky policy runs once, and not again
    until that time is known.
    """
    start = budget.spent
    rounds: list[Round] = []
    waves = space.opening()
    entered = [DEFAULT_POLICY, *(waves.pop(0) if waves else [])]
    safe, refined = set(entered), False
    while True:
        standings = Standings(rounds)
        leader = standings.leader(DEFAULT_POLICY)
        used = (budget.spent - start) / steps
        if waves and rounds:
            hopeless = standings.behind(entered[-1], leader, 1, _HOPELESS)
            entered += [] if hopeless else waves[0]
            waves = [] if hopeless else waves[1:]
        live = [p for p in entered if not standings.behind(p, leader, 2.5 - 2 * used)]
        if not refined and not waves and (used >= _REFINE_AT or live == [leader]):
            refined = True
            for number, wave in enumerate(space.refinements(leader)):
                fresh = [policy for policy in dict.fromkeys(wave) if policy not in entered]
                entered, live = entered + fresh, live + fresh
                safe.update(fresh if number == 0 else [])
        if refined and live == [leader]:
            return leader
        awaited = {p for r in rounds if r.times is None for p in r.policies} - safe
        ready = [p for p in live if p in standings.cost or p not in awaited]
        ready = [leader, *(p for p in ready if p != leader)]
        ready = ready[: max(0, start + steps - budget.spent) // block]
        if len(ready) < min(2, len(live)) and budget.spent + 2 * block > start + steps:
            return leader
        rounds.append(Round("refine" if refined else "channels", ready, block))
        yield rounds[-1]


def epsilon_greedy(
    space: Settings, budget: Budget, steps: int, block: int, seed: int, epsilon: float = 0.1
) -> Generator[Round, None, Policy]:
    """The textbook bandit, as a baseline: each arm once, then the best mean or else any arm."""
    arms = [DEFAULT_POLICY, *(policy for wave in space.opening() for policy in wave)]
    arms = list(dict.fromkeys([*arms, *map(space.when_hidden, space.other_cells())]))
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
    policy: Policy, blocks: int, block: int, stage: str = "confirm"
) -> Generator[Round, None, Ratio | None]:
    """The speed-up over the default on fresh pairs, or None if too few were clean.

    It looks after each third of the blocks and stops once the answer is plain, since half of the
    steps run the slower policy. The interval is widened to pay for those looks.
    """
    looks = [n for n in (blocks // 3, 2 * blocks // 3) if n >= 4] + [blocks]
    rounds: list[Round] = []
    ratio = None
    for look in looks:
        while len(rounds) < look or any(r.times is None for r in rounds[:look]):
            if len(rounds) < blocks:
                rounds.append(Round(stage, [DEFAULT_POLICY, policy], block))
                yield rounds[-1]
            else:
                yield Round("waiting", [policy], block)
        pairs = [r.times for r in rounds[:look] if r.times and len(r.times) == 2]
        if len(pairs) >= 3:
            default, tuned = ([times[p] for times in pairs] for p in (DEFAULT_POLICY, policy))
            ratio = paired_ratio(default, tuned, _THREE_LOOKS)
            if ratio.wins or ratio.high < 1:
                break
    return ratio


class Outcome:
    """Iterates over a strategy's rounds, and then holds the policy that it chose."""

    def __init__(self, strategy: Generator[Round, None, Policy]) -> None:
        self._strategy, self.policy = strategy, DEFAULT_POLICY

    def __iter__(self) -> Iterator[Round]:
        self.policy = yield from self._strategy
