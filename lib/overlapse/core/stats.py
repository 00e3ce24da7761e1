"""Intervals from blocks. Ranks use this too, so it needs only the standard library.

Neighbouring steps are correlated, and clocks drift. Each block therefore runs the settings under
comparison in a fresh random order, and only ratios within a block are used: drift then adds noise
but no bias, and the ratios of different blocks are uncorrelated.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

_UNBOUNDED = 50  # A margin, as a logarithm. Two blocks at a high confidence can overflow a float.


@dataclass(frozen=True)
class Ratio:
    """A geometric mean of per-block ratios with its 95% interval."""

    value: float
    low: float
    high: float
    blocks: int

    @property
    def wins(self) -> bool:
        return self.low > 1

    def __str__(self) -> str:
        return f"{self.value:.3f}x (95% interval {self.low:.3f} to {self.high:.3f})"


def _t_within(t: float, freedom: int) -> float:
    """P(|T| < t) for Student's t, by the finite series that whole degrees of freedom allow."""
    angle = math.atan(t / math.sqrt(freedom))
    odd = freedom % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for k in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (k + 1) / (k + 2)
    total *= math.sin(angle)
    return 2 / math.pi * (angle + total) if odd else total


@cache
def t_critical(freedom: int, confidence: float = 0.95) -> float:
    """The half-width of a two-sided interval, in standard errors."""
    low, high = 0.0, 1e9
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_within(middle, freedom) < confidence else (low, middle)
    return high


def welch_margin(errors: Sequence[tuple[float, float]]) -> float:
    """Half the 95% interval of a sum. Each term has a squared error and its degrees of freedom."""
    if not (total := sum(error for error, _ in errors)) > 0:
        return total
    freedom = 1 / max(1e-3, sum((error / total) ** 2 / free for error, free in errors))
    return t_critical(int(freedom + 1e-9)) * math.sqrt(total)


def paired_ratio(
    numerators: Sequence[float], denominators: Sequence[float], confidence: float = 0.95
) -> Ratio:
    """The ratio of two times measured once in each block. Default over tuned is a speed-up."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=True)]
    mean = statistics.fmean(logs)
    if len(logs) < 2:
        return Ratio(math.exp(mean), 0.0, math.inf, len(logs))
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    margin = t_critical(len(logs) - 1, confidence) * error
    if margin > _UNBOUNDED:
        return Ratio(math.exp(mean), 0.0, math.inf, len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), len(logs))
