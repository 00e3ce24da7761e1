"""Runs side by side: a colour for each run, and a panel for each set of conditions."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from overlapse.results import style

_MOST_PANELS = 12
# The column that each figure draws, its title, and its axis.
FIGURES = {
    "time": ("time_us", "Time by size", "Time (µs)"),
    "bandwidth": ("busbw_gb_s", "Bus bandwidth by size", "Bus bandwidth (GB/s)"),
    "ratio": ("ratio", "Time as a multiple of the first run's", "Ratio (x); above 1 is slower"),
}
_CAPTIONS = {
    "time": "Each line is one run's median time for a call. Lower is faster, and both axes are "
    "logarithmic. A band, where there is one, covers the middle half of the repeats.",
    "bandwidth": "Each line is one run's median. Higher is faster. Bus bandwidth is a call's size "
    "over its time, scaled so that it can be compared with a link's speed. A band, where there is "
    "one, covers the middle half of the repeats.",
    "ratio": "Each line is one run's time divided by the first run's, which is the black line at "
    "1. Above it a run is slower. Without repeats, there is no telling a difference from noise.",
}


def describe(conditions: Mapping[str, Any]) -> str:
    parts = []
    for name, value in conditions.items():
        if name == "in_place":
            parts.append("in place" if value else "out of place")
        else:
            parts.append(f"{name} {value}" if name in ("ranks", "nodes", "root") else str(value))
    return ", ".join(filter(None, parts))


def draw(kind: str, table: pd.DataFrame, names: list[str], by: list[str], hardware: str) -> Figure:
    column, title, label = FIGURES[kind]
    if kind == "ratio":
        title += " (bands are 95% intervals)" if table["ratio_low"].count() else " (no repeats)"
    groups = (
        [(dict(zip(by, key, strict=True)), rows) for key, rows in table.groupby(by)] if by else []
    )
    groups = sorted(groups, key=lambda group: _unusual(group[0])) or [({}, table)]
    caption = _CAPTIONS[kind]
    if len(groups) > _MOST_PANELS:
        title += f": {_MOST_PANELS} of {len(groups)} panels"
        caption += " To see the other panels, choose rows with `--only` (in Python, `only`)."
        groups = groups[:_MOST_PANELS]
    columns = min(len(groups), 2 if len(groups) <= 4 else 3)
    palette = dict(
        zip(names, [style.INK, *sns.color_palette("colorblind", len(names))], strict=False)
    )
    cell = (7 + 1.6 * columns, max(3.2, 0.25 * len(names) / math.ceil(len(groups) / columns)))
    titles = [textwrap.fill(describe(conditions), 130 // columns) for conditions, _ in groups]
    with style.grid(title, hardware, titles, label, columns, cell, caption=caption) as made:
        figure, panels = made
        for axes, (_, rows) in zip(panels, groups, strict=True):
            _lines(axes, rows, column, palette)
            sizes = sorted(set(rows["size_bytes"]))
            style.size_axis(axes, sizes[:: math.ceil(len(sizes) / (10 // columns + 1))])
        handles = [Line2D([], [], color=colour) for colour in palette.values()]
        figure.legend(handles, names, loc="outside right center", frameon=False)
    if kind == "ratio":
        _one_scale(figure)
    return figure


def _lines(axes: Axes, rows: pd.DataFrame, column: str, palette: dict[str, Any]) -> None:
    marker = "o" if rows["size_bytes"].nunique() <= 40 else None
    for name, colour in palette.items():
        style.median_by_size(axes, rows[rows["name"] == name], column, colour, marker=marker)
    if column == "ratio":
        axes.axhline(1, color=style.INK, linewidth=1, zorder=1.5)
        for run, own in rows.groupby("name"):
            band = own["size_bytes"], own["ratio_low"], own["ratio_high"]
            axes.fill_between(*band, color=palette[str(run)], alpha=0.2, linewidth=0)
    elif column == "time_us":
        style.log_axis(axes, "y")
    else:
        axes.set_ylim(0, None)


def _one_scale(figure: Figure) -> None:
    """So that the ratios of different panels can be compared."""
    limits = [limit for axes in figure.axes for limit in axes.yaxis.get_data_interval()]
    low, high = min(1, *limits), max(1, *limits)
    for axes in figure.axes:
        axes.yaxis.set_data_interval(low, high)
        if high > 3 * low:
            style.log_axis(axes, "y")
        axes.set_ylim(low / 1.05, high * 1.05)


def _unusual(conditions: Mapping[str, Any]) -> list[bool]:
    usual = {"setting": "default", "stress": "idle"}
    return [conditions.get(name, value) != value for name, value in usual.items()]
