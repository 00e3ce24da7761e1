"""Figures of two jobs' steps."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from overlapse.comparing.findings import label, signed
from overlapse.results import style

_VERDICTS = {"slower": "#b3121b", "faster": "#029e73", "within noise": "#b5b5b5"}
_SIDES = {"before": style.GREY, "after": style.ACCENT}
_MOST_BARS = 4  # Of each kind.
_LEAST_PCT = 0.5


def steps(table: pd.DataFrame, hardware: str) -> Figure:
    caption = (
        "Each dot is a step, or in a tuned job a block of steps, as the mean of the ranks. A solid "
        "line joins the steps of one launch, and a dashed line is their side's mean. Lower is "
        "better."
    )
    with style.canvas("Step times before and after", hardware, (9, 3.8), caption=caption) as drawn:
        figure, axes = drawn
        for side, colour in _SIDES.items():
            launches = table[table["side"] == side].groupby("launch")["step_us"]
            for n, (_, times) in enumerate(launches):
                name = None if n else side
                axes.plot(range(1, len(times) + 1), times / 1000, ".-", c=colour, label=name)
            axes.axhline(launches.mean().mean() / 1000, c=colour, ls="--", label=f"mean {side}")
        axes.set(xlabel="Steps, in their order", ylabel="Step time (ms)")
        axes.set_ylim(0, 1.1 * table["step_us"].max() / 1000)
        axes.xaxis.get_major_locator().set_params(integer=True)
        style.legend_beside(axes)
    return figure


def changes(table: pd.DataFrame, hardware: str) -> Figure:
    late = table["process"].max()
    table = table[(table["name"] == "recorded") | (table["process"] == late)]
    table = table[table["name"] != "unprofiled"]
    large = table["kind"].isin(["step", "part"]) | (table["change_pct"].abs() >= _LEAST_PCT)
    rows: list[Any] = list(table[large].groupby("kind").head(_MOST_BARS).itertuples())
    places = np.arange(len(rows)) + 0.6 * pd.factorize(np.array([r.kind for r in rows]))[0]
    change, low, high = np.array([(r.change_us, r.change_low_us, r.change_high_us) for r in rows]).T
    low, high = np.fmin(low, change), np.fmax(high, change)
    on_cpu = hardware.startswith("CPU")
    work = "operator" if on_cpu else "kernel"
    whose = f"on {late}, which the others wait for" if late else "as the mean of the ranks"
    caption = (
        f"Each bar is the time after minus the time before, {whose}. Left is better, and a black "
        "line is a 95% interval. These are the steps that the profiler recorded, which can change "
        "by more or less than those without it. The four parts add up to the step. Causes, "
        f"collectives (with no compute beside them) and {work}s are other ways to split the same "
        "time, and only the largest show."
    )
    size = 9, 1.7 + 0.3 * places[-1]
    with style.canvas("What changed in the step", hardware, size, caption=caption) as drawn:
        figure, axes = drawn
        colours = [_VERDICTS.get(row.verdict, _VERDICTS["within noise"]) for row in rows]
        margins = np.array([change - low, high - change])
        bars = axes.barh(places, change / 1000, 0.7, color=colours, xerr=margins / 1000)
        axes.bar_label(bars, [signed(us) for us in change], padding=4, fontsize=8)
        names = [f"{row.kind.replace('kernel', work)}: {label(row, on_cpu)}" for row in rows[1:]]
        axes.set_yticks(places, ["The whole profiled step", *names], fontsize=9)
        axes.set_ylim(places[-1] + 0.7, -0.7)
        left, right = min(0, low.min()), max(0, high.max())
        room = 0.25 * (right - left) or 1
        axes.set_xlim((left - room) / 1000, (right + room) / 1000)
        axes.axvline(0, color=style.INK, lw=0.8)
        axes.grid(axis="y", visible=False)
        axes.set_xlabel(f"Change in one step (ms), {f'on {late}' if late else 'mean of the ranks'}")
        marks = [Patch(color=colour, label=name) for name, colour in _VERDICTS.items()]
        axes.legend(handles=marks, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    return figure
