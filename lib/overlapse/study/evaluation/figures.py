"""Figures of the evaluation."""

import math
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from overlapse.results import style

_LOOKS = {
    "best bandwidth": ("#8c8c8c", "v"),
    "channel cap": ("#de8f05", "s"),
    "static": ("#029e73", "D"),
    "epsilon-greedy": ("#cc78bc", "^"),
    "online": (style.ACCENT, "o"),
    "oracle": (style.INK, "*"),
}
_MEANINGS = {
    "best bandwidth": "picks what is fastest on an idle device",
    "channel cap": "gives every call the same channel count",
    "static": "is the tuner notebook's search",
    "epsilon-greedy": "runs the best policy so far, and now and then a random one",
    "online": "is what `overlapse tune` does",
    "oracle": "times every policy at length, which no real job could afford",
}


def speedups(table: pd.DataFrame, hardware: str) -> Figure:
    rows = {name: row for row, name in enumerate(table["workload"].unique())}
    methods = list(table["method"].unique())
    title = "Speed-up of each method's policy over the default"
    caption = (
        "Each point is timed on fresh blocks, and its bar is the 95% interval. To the right of the "
        "line at 1 is faster than the default. A proxy's name gives the matrix products in a "
        "layer, their size, and the size of the all-reduce."
    ) + "".join(f" `{method}` {_MEANINGS[method]}." for method in methods)
    size = (9, 1.6 + 0.7 * len(rows))
    with style.canvas(title, hardware, size, caption=caption) as (figure, axes):
        for number, method in enumerate(methods):
            own, (colour, marker) = table[table["method"] == method], _LOOKS[method]
            errors = [own["speedup"] - own["speedup_low"], own["speedup_high"] - own["speedup"]]
            heights = own["workload"].map(rows) + 0.8 * ((number + 0.5) / len(methods) - 0.5)
            look = {"color": colour, "ms": 7 if marker == "*" else 4.5, "lw": 1.2, "label": method}
            axes.errorbar(own["speedup"], heights, xerr=errors, fmt=marker, **look)
        for row in range(0, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", zorder=0)
        axes.axvline(1, color=style.INK, lw=1, zorder=1)
        axes.autoscale(axis="x")  # Or that line may fall on the frame.
        axes.set_yticks(list(rows.values()), list(rows))
        axes.set(xlabel="Speed-up (x)", ylim=(len(rows) - 0.5, -0.5))
        axes.yaxis.grid(False)
        style.legend_beside(axes)
    return figure


def cost_removed(table: pd.DataFrame, hardware: str) -> Figure:
    known = table.dropna(subset="cost_removed_pct")
    title = "Share of communication's cost to the step that a policy removes"
    size = (9, 1.8 + 0.6 * known["workload"].nunique())
    caption = (
        "Communication's cost is the default's step time less that of compute alone. At 100% a "
        "policy has removed all of it, and below 0 it has made the step slower. Workloads with no "
        "measurable cost are left out."
    )
    with style.canvas(title, hardware, size, caption=caption) as (figure, axes):
        if len(known):
            colours = {method: colour for method, (colour, _) in _LOOKS.items()}
            sns.barplot(
                known,
                x="cost_removed_pct",
                y="workload",
                hue="method",
                palette=colours,
                saturation=1,
                ax=axes,
            )
            style.legend_beside(axes)
        axes.axvline(0, color=style.INK, lw=1)
        axes.set(xlabel="Cost removed (%); at 100 the step is as short as compute alone", ylabel="")
    return figure


def learning(table: pd.DataFrame, curves: pd.DataFrame, hardware: str) -> Figure:
    workloads = list(curves["workload"].unique())
    columns = min(4, len(workloads) + 1)
    rows = math.ceil((len(workloads) + 1) / columns)
    title = "Learning curves: time saved against the default, in steps"
    grid: dict[str, Any] = {"nrows": rows, "ncols": columns, "squeeze": False}
    caption = (
        "Each line adds up the time that a method has saved since the job began, counted in steps "
        "of the default. It falls while the method tries slow policies, and where it rises above "
        "0 the tuning has paid for itself. The oracle runs the best policy from the first step."
    )
    size = (10, 1 + 2.2 * rows)
    with style.canvas(title, hardware, size, caption=caption, **grid) as (figure, panels):
        for workload, axes in zip(workloads, panels.flat, strict=False):
            for method, own in curves[curves["workload"] == workload].groupby("method"):
                look = {"color": _LOOKS[str(method)][0], "ls": ":" if method == "oracle" else "-"}
                axes.plot(own["step"], own["saved_steps"], label=method, **look)
            ours = table[(table["workload"] == workload) & (table["method"] == "online")]
            paid = ours["payback_step"].iloc[0]
            note = "no gain" if math.isnan(paid) else f"online pays from step {paid:.0f}"
            axes.axhline(0, color=style.GREY, lw=1)
            axes.set_title(f"{workload}\n{note}", fontsize=9)
            axes.set_xlabel("Step", fontsize=9)
        for axes in panels[:, 0]:
            axes.set_ylabel("Steps saved", fontsize=9)
        for axes in panels.flat[len(workloads) :]:
            axes.set_axis_off()
        legend = panels[0, 0].get_legend_handles_labels()
        panels.flat[len(workloads)].legend(*legend, loc="center", frameon=False)
    return figure
