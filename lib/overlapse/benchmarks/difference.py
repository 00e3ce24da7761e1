"""The ratio of two runs' times, with its interval.

Separate runs share no blocks, so nothing is paired: an interval is Welch's, on logarithms.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from overlapse.core.stats import welch_margin


class Sample(NamedTuple):
    cell: int  # What was measured: a size under one set of conditions.
    launch: str
    block: str
    time_us: float
    stall: bool = False  # Then `time_us` is the median of the cell's other timings.


def _repeats(samples: Sequence[Sample]) -> tuple[list[float], str]:
    """The mean log time of each repeat, and what they are: whole runs, or else blocks.

    A repeat that lacks a cell is left out, since its mean would differ for that reason alone.
    """
    cells = {sample.cell for sample in samples}
    for basis in ("runs", "blocks"):
        units: dict[object, list[Sample]] = defaultdict(list)
        for sample in samples:
            units[sample.launch, basis == "blocks" and sample.block].append(sample)
        whole = [unit for unit in units.values() if {sample.cell for sample in unit} == cells]
        if len(whole) > 1:
            return [_mean_log(unit) for unit in whole], basis
    return [_mean_log(samples)], "none"


def _mean_log(samples: Iterable[Sample]) -> float:
    logs = defaultdict(list)
    for sample in samples:
        logs[sample.cell].append(math.log(sample.time_us))
    return fmean(map(fmean, logs.values()))


def _squared_error(logs: list[float]) -> float:
    mean = fmean(logs)
    return sum((log - mean) ** 2 for log in logs) / max(1, len(logs) - 1) / len(logs)


def difference(samples: Sequence[Sample], reference: Sequence[Sample]) -> dict[str, Any]:
    """The geometric mean time of `samples` over that of `reference`, which has the same cells."""
    (ours, our_basis), (theirs, their_basis) = _repeats(samples), _repeats(reference)
    ratio, margin, basis = math.exp(fmean(ours) - fmean(theirs)), math.nan, "no repeats"
    errors = [(_squared_error(logs), len(logs) - 1) for logs in (ours, theirs)]
    # Repeats that agree to the last digit are copies, which say as little about noise as one.
    if all(error > 1e-24 for error, _ in errors):
        margin = welch_margin(errors)
        basis = "runs" if our_basis == their_basis == "runs" else "blocks"
    return {
        "time_us": math.exp(fmean(ours)),
        "reference_us": math.exp(fmean(theirs)),
        "ratio": ratio,
        "ratio_low": ratio * math.exp(-margin),
        "ratio_high": ratio * math.exp(margin),
        "repeats": len(ours),
        "reference_repeats": len(theirs),
        "interval_from": basis,
    }
