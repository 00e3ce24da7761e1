"""Timings on an idle device that a stall of a host has spoilt."""

import pandas as pd

CELL = ["collective", "size_bytes", "setting"]
_LIMITS, _SCATTERS = (1.1, 1.5), 20


def stall_limit(samples: pd.DataFrame, cell: list[str] = CELL) -> float:
    """How many times its median a timing may take: far beyond the scatter of the whole sweep."""
    off = (samples["time_us"] / samples.groupby(cell)["time_us"].transform("median") - 1).abs()
    return min(max(1 + _SCATTERS * float(off.median()), _LIMITS[0]), _LIMITS[1])


def stalled(samples: pd.DataFrame, cell: list[str] = CELL) -> "pd.Series[bool]":
    """Which rows of one sweep are stalls. Rows that agree in `cell` time the same thing."""
    # The lower of two middle timings, so that stalls in half of the blocks still stand out.
    medians = samples.groupby(cell)["time_us"].quantile(0.5, interpolation="lower")
    over_median = samples["time_us"] / samples[cell].join(medians, on=cell)["time_us"]
    return over_median > stall_limit(samples, cell)


def stall_findings(samples: pd.DataFrame) -> list[str]:
    if not (count := int(stalled(samples).sum())):
        return []
    return [
        f"{count:,} of the {len(samples):,} timings on the idle device took over "
        f"{stall_limit(samples):.2f} times their median. They count as stalls, and are left "
        "out of the ratios."
    ]
