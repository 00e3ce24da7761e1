"""A comparison of two jobs' steps, in sentences: the verdict, what accounts for it, what next."""

import math
from typing import Any

import pandas as pd

from overlapse.comparing.intervals import FEWEST_STEPS
from overlapse.comparing.launches import Launch
from overlapse.core.collectives import format_size
from overlapse.traces.findings import duration, short_name
from overlapse.traces.remedies import cause_title
from overlapse.traces.steps import PARTS

_NOTABLE = 0.15  # Of the step's change.
_CAUSE_RATIO = 1.25
# Where the step shows no change, what is still told: 5% of it that doubled or halved beyond its
# interval, or a cause that one side all but lacks.
_MOVED_PCT, _MOVED_RATIO, _NEW_RATIO = 5, 2, 10
# One busy moment can give these.
_BY_CHANCE = ("wait", "jitter", "pause", "slower kernels", "queued kernels")
_NOTABLE_PACE = 0.05
_ON_GPU = "kernels", "grids", "GPU"  # A persistent kernel has one grid for inputs of any size.
_SHOWN = 3
_WORK_SHARE = 0.02  # Of all kernels' time.
_SMALL_PCT = 5  # Of the step.
_ENOUGH_STEPS = 20  # Beyond these, only more launches narrow an interval much.


def label(row: Any, on_cpu: bool = False) -> str:
    if row.kind == "part":
        return PARTS[f"{row.name}_us"].lower()
    if row.kind == "cause":
        title = cause_title(row.name, on_cpu)
        return title[0].lower() + title[1:]
    return short_name(row.name)


def signed(time_us: float) -> str:
    return f"{'+' if time_us >= 0 else '-'}{duration(abs(time_us))}"


def of_comparison(
    changes: pd.DataFrame, steps: pd.DataFrame, sides: dict[str, list[Launch]], pace: float
) -> list[str]:
    step, before, after = next(changes.itertuples()), sides["before"][0], sides["after"][0]
    unit = "steps" if before.policy is None else "blocks of steps"
    recorded = _tuples(changes[changes["kind"] == "step"])[-1]
    sentences = [
        _verdict(step, steps, unit + " without the profiler" * (recorded.name != step.name))
    ]
    if before.policy is None:
        sentences += _account(step, recorded, changes[changes["kind"] != "step"], before.on_cpu)
    elif before.policy != after.policy:
        sentences += [f"Policy before: {before.policy}.", f"Policy after: {after.policy}."]
    if abs(pace - 1) > _NOTABLE_PACE:
        work, alike, device = ("operators", "shapes", "CPU") if before.on_cpu else _ON_GPU
        sentences.append(
            f"The same {work}, with the same {alike}, take {pace:.2f}x as long after. Unless the "
            f"change explains that, the {device}'s clock or its other load was different."
        )
    if before.hardware != after.hardware:
        sentences.append(
            f"The hardware differs: {before.hardware} before, and {after.hardware} after."
        )
    if step.verdict == "unclear" and min(map(len, sides.values())) >= 3:
        sentences.append("To tell, add launches of both sides, by turns and on a quiet machine.")
    elif step.verdict == "unclear":
        longer = "record more steps, or " * (step.name == "recorded")
        sentences.append(
            f"To tell, {longer}launch each side three times or more and name the folders with a "
            "pattern, as in 'runs/before-*'."
        )
    elif before.policy is not None:
        sentences.append("To see what changed within the step, compare a profile of each.")
    return sentences


def _verdict(step: Any, steps: pd.DataFrame, unit: str) -> str:
    sides = steps.groupby("side", sort=False)["launch"].agg(["size", "nunique"])
    basis = "from {} and {} {unit}".format(*sides["size"], unit=unit)
    if sides["nunique"].max() > 1:
        basis += ", in {} and {} launches".format(*sides["nunique"])
    times = f"{duration(step.before_us)} before and {duration(step.after_us)} after"
    if math.isnan(step.change_low_us):
        return (
            f"Too few steps to tell: a step takes {times} ({step.change_pct:+.1f}%), {basis}. "
            f"An interval needs {FEWEST_STEPS} on each side."
        )
    low, high = (100 * us / step.before_us for us in (step.change_low_us, step.change_high_us))
    has_steps = sides["nunique"].min() > 1 or sides["size"].min() >= _ENOUGH_STEPS
    few = "launches" if has_steps else "steps"
    unclear = f"Too few {few} to tell, for times that vary so much"
    if abs(step.change_pct) < _SMALL_PCT:
        unclear = f"No change shows, but there are too few {few} to rule out one of 10%"
    opening = {
        "slower": f"Slower by {step.change_pct:.1f}%",
        "faster": f"Faster by {-step.change_pct:.1f}%",
        "same": "The same, within noise",
        "unclear": unclear,
    }[step.verdict]
    return (
        f"{opening}: a step takes {times}. The change is {signed(step.change_us)} "
        f"({step.change_pct:+.1f}%; 95% interval {low:+.1f}% to {high:+.1f}%), {basis}."
    )


def _account(judged: Any, step: Any, rows: pd.DataFrame, on_cpu: bool) -> list[str]:
    """`step` is the recorded one, which the rows split, and `judged` that of the verdict."""
    late = rows["process"].max()
    if judged.verdict not in ("slower", "faster") or step.change_us / judged.change_us <= 0:
        return _moved(rows[rows["process"] == late], late, on_cpu)

    parts = rows[(rows["kind"] == "part") & (rows["process"] == "")]
    sentences = [f"By part, as the mean of the ranks: {_listed(parts, on_cpu)}."]
    if step.name != judged.name:
        sentences[0] = f"Under the profiler it is {signed(step.change_us)}. {sentences[0]}"
    rows = rows[rows["process"] == late]
    if late:
        when = "now wait" if step.change_us > 0 else "had to wait"
        parts = rows[rows["kind"] == "part"]
        sentences.append(
            f"The others {when} for {late}, so what follows is of that rank: "
            f"{_listed(parts, on_cpu)}."
        )
    notable = rows[rows["change_us"] / step.change_us >= _NOTABLE]
    causes = notable[(notable["kind"] == "cause") & _far_apart(notable, _CAUSE_RATIO)]
    for title, chosen in {
        "By cause": causes,
        "By collective, with no compute beside it": notable[notable["kind"] == "collective"],
    }.items():
        if len(chosen):
            sentences.append(f"{title}: {_listed(chosen.head(_SHOWN), on_cpu, in_full=True)}.")
    if ((notable["kind"] == "part") & (notable["name"] == "compute")).any():
        kernels = rows[(rows["kind"] == "kernel") & (rows["change_us"] / step.change_us > 0.02)]
        if len(kernels):
            listed = _listed(kernels.head(_SHOWN), on_cpu, in_full=True)
            sentences.append(f"By {'operator' if on_cpu else 'kernel'}: {listed}.")
    return sentences


def _moved(rows: pd.DataFrame, late: str, on_cpu: bool) -> list[str]:
    """A step is noisier than its parts, and one part's gain can hide another's loss."""
    clear = rows["verdict"].isin(["slower", "faster"]) & _far_apart(rows, _MOVED_RATIO)
    new = (rows["kind"] == "cause") & _far_apart(rows, _NEW_RATIO)
    moved = rows[(clear | new) & (rows["change_pct"].abs() >= _MOVED_PCT)]
    moved = moved[~moved["name"].isin(_BY_CHANCE)]
    where, sentences = f" on {late}" if late else "", []
    if len(moved):
        listed = _listed(moved.head(4), on_cpu, in_full=True)
        sentences.append(f"Yet within the step{where}, this did change: {listed}.")
    return sentences + _other_work(rows.drop(moved.index), where)


def _other_work(rows: pd.DataFrame, where: str) -> list[str]:
    """Counts of kernels have no noise, so they show a change that the times cannot."""
    kernels = rows[rows["kind"] == "kernel"]
    more = kernels["after_count"] - kernels["before_count"]
    each_us = (kernels["before_us"] / kernels["before_count"]).fillna(
        kernels["after_us"] / kernels["after_count"]
    )
    cost_us = (more * each_us)[more.abs() >= 1].sort_values(key=abs, ascending=False)
    if abs(cost_us.sum()) < _WORK_SHARE * kernels["before_us"].sum() or cost_us.empty:
        return []
    counts = [
        f"{short_name(row.name)} {row.before_count:,.0f} to {row.after_count:,.0f}"
        for row in _tuples(kernels.loc[cost_us.index[:_SHOWN]])
    ]
    return [
        f"The work{where} did change. These run a different number of times in a step: "
        f"{', '.join(counts)}. If each run takes as long as before, the step changes by "
        f"{signed(cost_us.sum())}."
    ]


def _far_apart(rows: pd.DataFrame, ratio: float) -> "pd.Series[bool]":
    times = rows[["before_us", "after_us"]]
    return times.max(axis=1) >= ratio * times.min(axis=1)


def _listed(rows: pd.DataFrame, on_cpu: bool, in_full: bool = False) -> str:
    texts = [f"{label(row, on_cpu)} {signed(row.change_us)}" for row in _tuples(rows)]
    if not in_full:
        return ", ".join(texts)
    details = map(_details, _tuples(rows))
    return "; ".join(f"{text} ({detail})" for text, detail in zip(texts, details, strict=True))


def _tuples(rows: pd.DataFrame) -> list[Any]:
    return list(rows.itertuples())


def _details(row: Any) -> str:
    details = [f"{duration(row.before_us)} to {duration(row.after_us)}"]
    if abs(row.after_count - row.before_count) >= 0.5:
        runs = "calls" if row.kind == "collective" else "runs"
        details.append(f"{row.before_count:,.0f} to {row.after_count:,.0f} {runs} a step")
    if abs(row.after_bytes - row.before_bytes) > 0.01 * row.before_bytes:
        details.append(f"{format_size(row.before_bytes)} to {format_size(row.after_bytes)} a step")
    return ", ".join(details)
