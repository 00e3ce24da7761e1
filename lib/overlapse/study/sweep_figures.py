"""The figures of the baseline and the contention notebook, most of them over size.

Lines are medians over blocks, and bands their middle half.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from overlapse.core.collectives import COLLECTIVES, format_size
from overlapse.results import style
from overlapse.study.sweeps import CELL, under_main_setting

_MOST_COLUMNS = 25
_LABELS = {"time_us": "Time (µs)", "busbw_gb_s": "Bus bandwidth (GB/s)"}
_TELEMETRY = {
    "utilisation_pct": "Utilisation (%)",
    "clock_mhz": "SM clock (MHz)",
    "power_w": "Power (W)",
}


def _by_collective(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    found = set(table["collective"])
    return {name: table[table["collective"] == name] for name in COLLECTIVES if name in found}


def _curves(
    title: str,
    hardware: str,
    panels: Mapping[str, pd.DataFrame],
    y: str,
    hue: str,
    colours: Mapping[str, Any],
    *,
    most_columns: int = 3,
    add: Callable[[str, Axes], None] | None = None,
) -> Figure:
    """A titled panel for each table of samples, and one legend. `add` draws more on each panel."""
    columns = min(most_columns, len(panels))
    cell = (11, 3.1) if columns > 1 else (9, 3.7)
    label = _LABELS[y]
    with style.grid(title, hardware, panels, label, columns, cell, sharey=True) as (figure, cells):
        entries: dict[str, Any] = {}
        for (name, samples), axes in zip(panels.items(), cells, strict=True):
            _lines(axes, samples, y, hue, colours)
            if add:
                add(name, axes)
            handles, labels = axes.get_legend_handles_labels()
            entries |= zip(labels, handles, strict=True)
        if y == "time_us":
            style.log_axis(cells[0], "y")
        if any(axes.collections for axes in cells):
            entries["middle half\nof repeats"] = Patch(
                color=style.INK, alpha=style.BAND_ALPHA, lw=0
            )
        figure.legend(entries.values(), entries, loc="outside right center", frameon=False)
    return figure


def _lines(axes: Axes, rows: pd.DataFrame, y: str, hue: str, colours: Mapping[str, Any]) -> None:
    for name, colour in colours.items():
        look = {"marker": style.marker(name), "ls": ":" if name.endswith("ch") else "-"}
        on_top = 3 if name in ("default", "idle") else 2
        own = rows[rows[hue] == name]
        style.median_by_size(axes, own, y, colour, label=name, zorder=on_top, **look)
    least, most = (round(math.log2(size)) for size in rows["size_bytes"].agg(["min", "max"]))
    style.size_axis(axes, [2**n for n in range(most, least - 1, -(1 + (most - least) // 5))])
    axes.tick_params(axis="x", labelsize=8)


def _heatmap(
    axes: Axes, table: pd.DataFrame, top: float, digits: int = 1, lit: pd.DataFrame | None = None
) -> str:
    """Ratios by size, coloured from 1 upwards where `lit` is true. Returns the sizes' label."""
    heat = table if lit is None else table.where(lit | table.isna(), 1)
    neighbours = math.ceil(table.shape[1] / _MOST_COLUMNS)
    rank = (heat.max() + table.max() * 1e-9).fillna(0)  # Among unlit sizes, the values decide.
    worst = rank.groupby(np.arange(table.shape[1]) // neighbours).idxmax()
    shades, norm = heat[worst].to_numpy(float), LogNorm(1, max(1.5, top), clip=True)
    axes.imshow(shades, cmap=sns.color_palette("rocket_r", as_cmap=True), norm=norm, aspect="auto")
    for (row, column), value in np.ndenumerate(table[worst].to_numpy(float)):
        if not math.isnan(value):
            shade = shades[row, column]
            ink = style.GREY if lit is not None and shade == 1 else style.INK
            look: dict[str, Any] = {"color": "white" if norm(shade) > 0.3 else ink}
            look |= {"ha": "center", "va": "center", "fontsize": 8, "in_layout": False}
            axes.text(column, row, f"{value:.{digits}f}", **look)
    sizes = [format_size(size).replace(" ", "\n" if len(worst) > 14 else " ") for size in worst]
    axes.set_xticks(range(len(worst)), sizes, fontsize=8)
    axes.set_yticks(range(len(table)), list(table.index), fontsize=8)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    return "Message size" + f", the worst of every {neighbours}" * (neighbours > 1)


def latency(samples: pd.DataFrame, model: pd.DataFrame, hardware: str) -> Figure:
    title = "Time by size, beside the model: a latency plus size over a bandwidth"
    default = samples[samples["setting"] == "default"]
    panels = _by_collective(default if len(default) else samples)

    def fitted(name: str, axes: Axes) -> None:
        fit, measured = model.set_index("collective").loc[name], panels[name]["size_bytes"]
        sizes = np.geomspace(measured.min(), measured.max(), 100)
        times = fit["latency_us"] + sizes / fit["model_algbw_gb_s"] / 1e3
        axes.plot(sizes, times, "--", color=style.GREY, lw=1.2, label="model")

    colours = style.palette(samples["setting"])
    return _curves(title, hardware, panels, "time_us", "setting", colours, add=fitted)


def bandwidth_by_setting(samples: pd.DataFrame, hardware: str) -> Figure:
    """Of an algorithm and protocol at several channel counts, each size shows the fastest."""
    pair = samples["setting"].str.replace(r"/\d+ch$", "", regex=True)
    medians = samples.groupby(CELL)["time_us"].transform("median")
    best = medians.groupby([samples["collective"], samples["size_bytes"], pair]).transform("min")
    shown = samples.assign(setting=pair)[medians == best]
    title = "Bus bandwidth by size"
    if len(shown) < len(samples):
        title += ", each at its best channel count"
    colours = style.palette(shown["setting"])
    return _curves(title, hardware, _by_collective(shown), "busbw_gb_s", "setting", colours)


def loss(choices: pd.DataFrame, hardware: str) -> Figure:
    # Sizes that differ only by the rounding of shares have one column.
    sizes = choices["size_bytes"].groupby(np.log2(choices["size_bytes"]).round(1)).transform("max")
    cells, rows = choices.groupby(["collective", sizes]), list(_by_collective(choices))
    table, beaten = (cells[name].max().unstack().loc[rows] for name in ("loss", "beaten"))
    top = max([1, *choices.loc[choices["beaten"], "loss"]])
    title = "The default's time, as a multiple of the best setting's, in colour where it is beaten"
    with style.canvas(title, hardware, (10, 1.7 + 0.4 * len(rows))) as (figure, axes):
        axes.set_xlabel(_heatmap(axes, table, top, 2, beaten.eq(True)))
    return figure


def ring_and_tree(ratios: pd.DataFrame, hardware: str) -> Figure:
    title = "All-reduce: Tree's time over Ring's, each at its best setting"
    with style.canvas(title, hardware, (9, 3.6)) as (figure, axes):
        axes.plot(ratios["size_bytes"], ratios["ratio"], "o-", color=style.colour("tree"))
        axes.axhline(1, color=style.colour("ring"), lw=1.2)
        style.size_axis(axes, ratios["size_bytes"])
        axes.set_ylabel("Ratio (x); below 1, Tree is faster")
    return figure


def bandwidth_by_stress(samples: pd.DataFrame, hardware: str) -> Figure:
    samples = under_main_setting(samples)
    stressed = samples[samples["stress"] != "idle"]
    panels = {
        f"{collective}, {stressor}": samples[
            (samples["collective"] == collective) & samples["stressor"].isin([stressor, ""])
        ]
        for (collective, stressor), _ in stressed.groupby(["collective", "stressor"])
    }
    title = "Bus bandwidth under stress"
    return _curves(title, hardware, panels, "busbw_gb_s", "stress", style.STRESS, most_columns=2)


def _ratios(summary: pd.DataFrame, column: str, title: str, hardware: str, digits: int) -> Figure:
    """For each stress: the default at every level, and every other setting at the highest."""
    top = summary["stress"].iloc[-1]
    is_main = summary.index.isin(under_main_setting(summary).index)
    rows = summary[(summary["stress"] == top) | is_main]
    rows = rows.assign(row=rows["setting"] + ", " + rows["stress"]).dropna(subset=column)
    tables = {
        f"{collective}, {stressor}": own.pivot_table(
            index="row", columns="size_bytes", values=column, sort=False
        ).sort_index(axis="columns")
        for (collective, stressor), own in rows.groupby(["collective", "stressor"])
    }
    heights = [len(table) for table in tables.values()]
    size = (9, 1.2 + 0.7 * len(tables) + 0.25 * sum(heights))
    grid: dict[str, Any] = {"nrows": len(tables), "squeeze": False, "height_ratios": heights}
    with style.canvas(title, hardware, size, **grid) as (figure, cells):
        for (name, table), axes in zip(tables.items(), cells.flat, strict=True):
            label = _heatmap(axes, table, rows[column].max(), digits)
            axes.set_title(name, loc="left", fontsize=10)
        cells.flat[-1].set_xlabel(label)
    return figure


def slowdown(summary: pd.DataFrame, hardware: str) -> Figure:
    title = "The collective's time under stress, as a multiple of its idle time"
    return _ratios(summary, "slowdown", title, hardware, 1)


def work_slowdown(summary: pd.DataFrame, hardware: str) -> Figure:
    title = "The work's time beside a collective, as a multiple of its time alone"
    return _ratios(summary, "work_slowdown", title, hardware, 2)


def telemetry(table: pd.DataFrame, hardware: str) -> Figure:
    title = "The first GPU under each stress in turn, read after the timings"
    with style.canvas(title, hardware, (9, 6), nrows=3, sharex=True) as (figure, rows):
        for (column, label), axes in zip(_TELEMETRY.items(), rows, strict=True):
            for level, colour in style.STRESS.items():
                own = table[table["stress"] == level]
                axes.scatter(own["time_s"], own[column], s=8, color=colour, lw=0, label=level)
            axes.set_ylabel(label)
        rows[-1].set_xlabel("Time (s)")
        style.legend_beside(rows[0], "Stress")
    return figure
