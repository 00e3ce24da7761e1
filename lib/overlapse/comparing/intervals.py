"""How far the mean of a step's time, or of a part of it, could be off in a set of launches.

Neighbouring steps are correlated, and two launches of one job differ more than the steps of one
do. So more steps cannot narrow an interval without end, as they would in a t-test on steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from overlapse.core.stats import welch_margin

FEWEST_STEPS = 3
_STRETCHES = 5


Launches = Sequence[NDArray[np.float64]]  # Each has a value for each step, in their order.


class Change(NamedTuple):
    before_us: float
    after_us: float
    change_us: float
    change_low_us: float  # With the next, a 95% interval. NaN with too few steps.
    change_high_us: float


def change(before: Launches, after: Launches, spread: float, of_ratio: bool = False) -> Change:
    """`spread` is the least standard deviation between launches, as a share of the mean.

    The interval of a time that is never near zero is better taken from that of its ratio.
    """
    old, new = (float(np.mean([steps.mean() for steps in side])) for side in (before, after))
    if of_ratio and old > 0 < new:
        shares = [s / old for s in before], [s / new for s in after]
        margin = welch_margin([error for side in shares for error in _errors(side, spread)])
        low, high = new * math.exp(-margin), new * math.exp(margin)
    else:
        margin = welch_margin([*_errors(before, spread), *_errors(after, spread)])
        low, high = new - margin, new + margin
    return Change(old, new, new - old, low - old, high - old)


def _errors(launches: Launches, spread: float) -> list[tuple[float, float]]:
    """Squared errors of the mean, each with its degrees of freedom."""
    if len(launches) > 1:
        means = [steps.mean() for steps in launches]
        return [(float(np.var(means, ddof=1)) / len(means), len(means) - 1)]
    (steps,) = launches
    if len(steps) < FEWEST_STEPS:
        return [(math.nan, 1)]
    # The means of stretches are far less correlated than steps are. One launch cannot show how
    # launches differ: take that to be as much again as its own error, and `spread` on top.
    stretches = [part.mean() for part in np.array_split(steps, min(_STRETCHES, len(steps)))]
    own = float(np.var(stretches, ddof=1)) / len(stretches)
    own *= 2 if len(steps) >= 2 * _STRETCHES else 3  # Stretches of one step are still correlated.
    return [(own, len(stretches) - 1), ((spread * float(steps.mean())) ** 2, math.inf)]
