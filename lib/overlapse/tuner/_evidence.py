"""Rounds of paired timings, and what they say about each policy."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from overlapse._settings import Policy

_PRIOR_NOISE, _PRIOR_WEIGHT = 0.03, 3  # Of a block's log time, until the rounds say otherwise.
_ONE_BLOCK_SLACK = 0.05


@dataclass
class Round:
    """Policies to run back to back in a random order, for `steps` steps each.

    Whoever runs it fills in `times`, at once or many steps later. A policy whose steps were all
    outliers is left out of them.
    """

    stage: str
    policies: list[Policy]
    steps: int
    times: dict[Policy, float] | None = None


@dataclass
class Budget:
    """Steps for one search. Whoever runs the rounds keeps `spent` and `lag` up to date."""

    steps: int
    spent: int = 0
    lag: int = 0  # Steps between queueing a round and knowing its times.

    @property
    def left(self) -> int:
        return self.steps - self.spent - self.lag


class Standings:
    """Fits log time = a policy's cost + a round's drift, with outliers pulled in."""

    def __init__(self, rounds: Sequence[Round]) -> None:
        timed = [r.times for r in rounds if r.times and len(r.times) > 1]
        policies = list(dict.fromkeys(policy for times in timed for policy in times))
        index = {policy: i for i, policy in enumerate(policies)}
        rows = [[(index[p], math.log(ms)) for p, ms in times.items()] for times in timed]
        cost, counts = [0.0] * len(policies), [0] * len(policies)
        self.noise, limit = _PRIOR_NOISE, math.inf
        freedom = sum(len(row) - 1 for row in rows) - max(0, len(policies) - 1)
        for sweep in range(8):
            residuals: dict[int, list[float]] = defaultdict(list)
            for row in rows:
                drift = statistics.median(value - cost[i] for i, value in row)
                for i, value in row:
                    residuals[i].append(max(-limit, min(limit, value - cost[i] - drift)))
            squares = _PRIOR_WEIGHT * _PRIOR_NOISE**2
            for i, values in residuals.items():
                shift, counts[i] = statistics.fmean(values), len(values)
                cost[i] += shift
                squares += sum((value - shift) ** 2 for value in values)
            if sweep >= 3:
                self.noise = math.sqrt(squares / (max(0, freedom) + _PRIOR_WEIGHT))
                limit = 2.5 * self.noise
        self.cost = dict(zip(policies, cost, strict=True))
        self._counts = dict(zip(policies, counts, strict=True))

    def blocks(self, policy: Policy) -> int:
        return self._counts[policy]

    def error(self, policy: Policy) -> float:
        return self.noise / math.sqrt(self._counts[policy])

    def leader(self, fallback: Policy) -> Policy:
        """The best by a cautious estimate, so that one lucky block does not lead."""
        return min(self.cost, key=lambda p: self.cost[p] + self.error(p), default=fallback)

    def behind(self, policy: Policy, leader: Policy, errors: float, slack: float = 0) -> bool:
        """Whether a policy is slower than the leader by more than so many standard errors."""
        if policy not in self.cost or leader not in self.cost:
            return False
        margin = errors * math.hypot(self.error(policy), self.error(leader))
        return self.cost[policy] - self.cost[leader] > margin + slack

    def in_the_running(self, policy: Policy, leader: Policy, errors: float) -> bool:
        """A single block puts a policy out only by a wide gap, since it may have been a stall."""
        once = self._counts.get(policy) == 1
        return not self.behind(policy, leader, errors, _ONE_BLOCK_SLACK if once else 0)
