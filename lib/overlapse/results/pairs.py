"""Paired comparisons on tables of blocks."""

import math

import numpy as np
import pandas as pd

from overlapse.core.stats import Ratio, paired_ratio


def by_block(samples: pd.DataFrame, name: str, value: str) -> pd.DataFrame:
    """A row for each block and a column for each of the things compared."""
    return samples.pivot_table(index="block", columns=name, values=value, sort=False)


def by_policy(rows: pd.DataFrame) -> pd.DataFrame:
    """What a search spent on each policy and what it saw, the fastest first."""
    rows = rows.reindex(columns=["policy", "steps", "step_ms"])
    table = rows.groupby("policy").agg(steps=("steps", "sum"), step_ms=("step_ms", "median"))
    return table.reset_index().sort_values("step_ms", ignore_index=True)


def ratio(times: pd.DataFrame, over: str, under: str, confidence: float = 0.95) -> Ratio:
    upper, lower = (times[name].to_numpy(float) for name in (over, under))
    both = ~np.isnan(upper + lower)
    if not both.any():
        return Ratio(math.nan, 0.0, math.inf, 0)
    return paired_ratio(upper[both].tolist(), lower[both].tolist(), confidence)


def columns(name: str, value: Ratio) -> dict[str, float]:
    return {name: value.value, f"{name}_low": value.low, f"{name}_high": value.high}


def compared(
    name: str, times: pd.DataFrame, over: str, under: str, paired: bool
) -> dict[str, float]:
    """As `columns`. Runs that were not paired give a ratio of medians and no interval."""
    if paired:
        return columns(name, ratio(times, over, under))
    return columns(name, Ratio(times[over].median() / times[under].median(), math.nan, math.nan, 0))


def held_out_best(times: pd.DataFrame, confidence: float = 0.95) -> tuple[str, Ratio]:
    """The fastest column in the odd blocks, and its speed-up over the default in the even ones."""
    odd = times.iloc[::2].median().dropna()
    best = str(odd.idxmin()) if len(odd) else "default"
    return best, ratio(times.iloc[1::2], "default", best, confidence)


def share_saved(speedup: Ratio) -> float:
    """Of the slower one's time."""
    return 1 - 1 / speedup.value


def communication_cost(times: pd.DataFrame) -> str:
    """All from the paired ratio. Under a drift, the two medians can come from different blocks."""
    step, cost = times["default"].median(), ratio(times, "default", "compute alone")
    if not cost.wins:
        return f"Too small to measure. The step takes {cost} as long as its compute alone."
    share = share_saved(cost)
    return (
        f"{share * step:.2f} ms of a {step:.2f} ms step ({share:.0%}) under the default. "
        f"That step takes {cost} as long as its compute alone."
    )
