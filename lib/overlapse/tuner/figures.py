"""Figures of a search and its confirmation."""

import textwrap
from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from overlapse.core.stats import Ratio
from overlapse.results import style
from overlapse.tuner.describe import briefs, policy_named
from overlapse.tuner.knobs import KNOBS
from overlapse.tuner.knobs.reduce_once import REHEARSE, ReduceOnce

_TRIED = "#a0a0a0"
_EVENTS = {
    "adopt": ("policy adopted", "#029e73", "--"),
    "keep": ("default kept", style.GREY, "--"),
    "revert": ("policy withdrawn", "#b3121b", "--"),
    "freeze": ("switching stopped", style.INK, ":"),
}


def speedups_figure(
    ratios: Mapping[str, Ratio], blocks: Mapping[str, Sequence[float]], hardware: str
) -> Figure:
    caption = (
        "Each row compares step times in fresh blocks, which played no part in the search. To the "
        "right of the line at 1 is faster than the default. The control compares the default with "
        "itself, and shows what noise alone does."
    )
    if "confirmation" in ratios:
        caption += " The confirmation times the search's winner."
    if "new launch" in ratios:
        caption += " The new launch times it again, in new processes that read its policy file."
    size = (9, 1.9 + 0.7 * len(ratios))
    with style.canvas("Speed-up over the default", hardware, size, caption=caption) as made:
        figure, axes = made
        for row, (name, ratio) in enumerate(ratios.items()):
            colour, dots = style.INK if name == "control" else style.ACCENT, blocks[name]
            one = axes.scatter(dots, [row + 0.22] * len(dots), s=14, color=colour, alpha=0.4, lw=0)
            errors = [[ratio.value - ratio.low], [ratio.high - ratio.value]]
            mean = axes.errorbar(ratio.value, row, xerr=errors, fmt="o", color=colour, capsize=4)
            axes.annotate(
                f"{ratio.value:.3f}x",
                (ratio.value, row - 0.16),
                ha="center",
                fontsize=9,
                bbox={"fc": "white", "ec": "none", "pad": 1},
            )
        axes.set_yticks(range(len(ratios)), list(ratios))
        axes.set(xlabel="Speed-up (x)", ylim=(len(ratios) - 0.5, -0.6))
        axes.axvline(1, color=style.INK, lw=1, zorder=1)
        style.legend_above(axes, {"mean, with its 95% interval": mean, "one block": one})
    return figure


def _knob_words(policies: Sequence[str]) -> str:
    """What each knob in these policies does, by its first value."""
    values: dict[str, int] = {}
    for policy in policies:
        values = dict(policy_named(policy).knobs) | values
    return "".join(
        f" `{name}={values[name]}`: {knob.words(values[name])}"
        for name, knob in KNOBS.items()
        if name in values
    )


def search_figure(table: pd.DataFrame, winner: str | None, hardware: str) -> Figure:
    policies = list(table["policy"])
    names = ["\n".join(textwrap.fill(part, 64) for part in parts) for parts in briefs(policies)]
    heights = pd.Series([0.12 + 0.135 * (name.count("\n") + 1) for name in names])
    rows = heights.cumsum() - heights / 2
    caption = (
        "Each row is a policy that the search tried, with the fastest at the top. The right panel "
        "counts the steps that ran under it. These times are rough, since some rest on a few "
        "steps and the machine drifts. The search compares policies only within a round, and "
        "prefers the simpler of two that tie, so its winner need not be the top row."
    )
    if any(policy_named(policy).rules for policy in policies):
        caption += (
            " NCCL's settings apply to the large calls, whose sizes are in the table `search`."
        )
    caption += _knob_words(policies)
    size = (9, 1.7 + float(heights.sum()))
    with style.canvas(
        "The policies that the search tried",
        hardware,
        size,
        caption=caption,
        ncols=2,
        sharey=True,
        width_ratios=[2, 1],
    ) as (figure, (left, right)):
        kinds = table["policy"].map({winner: "winner", "default": "default"}).fillna("others")
        looks = {
            "winner": (style.ACCENT, "D"),
            "default": (style.INK, "s"),
            "others": (_TRIED, "o"),
        }
        key = {}
        for kind, (colour, marker) in looks.items():
            if len(own := table[kinds == kind]):
                at = rows[own.index]
                key[kind] = left.scatter(own["step_ms"], at, color=colour, marker=marker, zorder=3)
                bars = right.barh(at, own["steps"], height=0.16, color=colour)
                right.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
        left.set_yticks(rows, names, fontsize=8)
        left.set(xlabel="Median step (ms)", ylim=(heights.sum(), 0))
        right.set(xlabel="Steps spent", xticks=[], xlim=(0, 1.45 * table["steps"].max()))
        right.grid(False)
        style.legend_above(left, key)
    return figure


def job_figure(blocks: pd.DataFrame, marks: Mapping[int, str], hardware: str) -> Figure:
    timed = blocks.dropna(subset="step_ms")
    # A rehearsal's time leaves out its reductions, so no step was that short.
    timed = timed[~timed["policy"].str.contains(f"{ReduceOnce.name}={REHEARSE}")]
    kinds = pd.Series("a policy on trial", timed.index)
    kinds[timed["stage"].isin(["confirm", "recheck"])] = "the search's winner"
    kinds[timed["stage"].isin(["settled", "frozen"])] = "the policy in force"
    kinds[timed["policy"] == "default"] = "default"
    colours = {
        "default": style.INK,
        "a policy on trial": _TRIED,
        "the search's winner": style.ACCENT,
        "the policy in force": "#029e73",
    }
    caption = (
        "Each dot is the step time in one block: a few steps in a row under one policy. Lower is "
        "faster. The search tries policies by turns, then its winner and the default alternate on "
        "fresh steps."
    ) + " A vertical line marks a decision." * bool(marks)
    with style.canvas("Step time through the job", hardware, caption=caption) as (figure, axes):
        for kind, colour in colours.items():
            if len(rows := timed[kinds == kind]):
                middle = rows["step"] + rows["steps"] / 2
                axes.scatter(middle, rows["step_ms"], s=18, color=colour, lw=0, label=kind)
        for event, (words, colour, line) in _EVENTS.items():
            for number, step in enumerate(step for step in marks if marks[step] == event):
                axes.axvline(step, color=colour, ls=line, lw=1.2, label=None if number else words)
        if timed["step_ms"].max() > 2 * timed["step_ms"].min():
            style.log_axis(axes, "y")
        if len(timed) and timed["step"].max() > 5000:
            style.log_axis(axes, "x")
        axes.set(xlabel="Step", ylabel="Step time (ms)")
        style.legend_beside(axes)
    return figure
