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

from overlapse.benchmarks.stalls import CELL
from overlapse.core.collectives import COLLECTIVES, format_size
from overlapse.results import style
from overlapse.study.parameters import STRESS_KINDS, STRESS_SOURCES
from overlapse.study.sweeps import under_main_setting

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
    caption: str,
    most_columns: int = 3,
    add: Callable[[str, Axes], None] | None = None,
) -> Figure:
    """A titled panel for each table of samples, and one legend. `add` draws more on each panel."""
    columns = min(most_columns, len(panels))
    cell = (10, 2.8) if columns > 1 else (9, 3.7)
    shared = y == "time_us" or hue == "stress"  # Collectives differ too much in bandwidth.
    with style.grid(
        title, hardware, panels, _LABELS[y], columns, cell, caption=caption, sharey=shared
    ) as (figure, cells):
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
        place: dict[str, Any] = {"loc": "outside right upper", "frameon": False}
        figure.legend(entries.values(), entries, title=f"\n{hue.capitalize()}", **place)
    return figure


def _lines(axes: Axes, rows: pd.DataFrame, y: str, hue: str, colours: Mapping[str, Any]) -> None:
    for name, colour in colours.items():
        look: dict[str, Any] = {"marker": style.marker(name), "ls": "-"}
        if name.endswith("ch"):
            look["ls"] = ":"
        if name == "default" and y != "time_us" and len(colours) > 1:
            look |= {"ls": "", "ms": 6.5, "mfc": "none"}  # A line would hide the one that it picks.
        on_top = 3 if name in ("default", "idle") else 2
        own = rows[rows[hue] == name]
        style.median_by_size(axes, own, y, colour, label=name, zorder=on_top, **look)
    least, most = (round(math.log2(size)) for size in rows["size_bytes"].agg(["min", "max"]))
    style.size_axis(axes, [2**n for n in range(most, least - 1, -(1 + (most - least) // 4))])
    axes.tick_params(axis="x", labelsize=8)


def _key(figure: Figure, label: str) -> None:
    """A colour bar for the figure's heatmaps, which share their scale."""
    image, maps = figure.axes[0].images[0], list(figure.axes)
    shrink = min(1, 3 / figure.get_figheight())
    bar = figure.colorbar(image, ax=maps, shrink=shrink, anchor=(0, 1), pad=0.015, label=label)
    top = image.get_clim()[1]
    ticks = [1, 1.2, 1.5, 2, 3, 4] if top < 5 else [1, 2, 5, 10, 20, 50, 100, 1000]
    ticks = [tick for tick in ticks if tick <= top]
    bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
    bar.minorticks_off()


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
    title = "Time of one call by message size"
    caption = (
        "Both axes are logarithmic. Where a line is flat, a call's time is nearly all fixed "
        "latency, and where it rises, bandwidth sets the time. The dashed model is time = latency "
        "+ size / bandwidth, fitted to the points."
    )
    default = samples[samples["setting"] == "default"]
    panels = _by_collective(default if len(default) else samples)

    def fitted(name: str, axes: Axes) -> None:
        fit, measured = model.set_index("collective").loc[name], panels[name]["size_bytes"]
        sizes = np.geomspace(measured.min(), measured.max(), 100)
        times = fit["latency_us"] + sizes / fit["model_algbw_gb_s"] / 1e3
        axes.plot(sizes, times, "--", color=style.GREY, lw=1.2, label="model")

    colours = style.palette(samples["setting"])
    return _curves(
        title, hardware, panels, "time_us", "setting", colours, caption=caption, add=fitted
    )


def bandwidth_by_setting(samples: pd.DataFrame, hardware: str) -> Figure:
    """Of an algorithm and protocol at several channel counts, each size shows the fastest."""
    pair = samples["setting"].str.replace(r"/\d+ch$", "", regex=True)
    medians = samples.groupby(CELL)["time_us"].transform("median")
    best = medians.groupby([samples["collective"], samples["size_bytes"], pair]).transform("min")
    shown = samples.assign(setting=pair)[medians == best]
    caption = (
        "Higher is faster, and each panel has its own scale. Bus bandwidth is a call's size over "
        "its time, scaled so that it can be compared with a link's speed."
    )
    if pair.nunique() > 1 and "default" in set(pair):
        caption += (
            " Each line is one forced setting, and the black circles are the default. So the line "
            "that runs through the circles is what the default amounts to, and a line above them "
            "beats it. A panel with circles alone was timed under the default only."
        )
    if len(shown) < len(samples):
        caption += " At each size, a line shows the fastest of the channel counts that were tried."
    title, colours = "Bus bandwidth by message size", style.palette(shown["setting"])
    panels = _by_collective(shown)
    return _curves(title, hardware, panels, "busbw_gb_s", "setting", colours, caption=caption)


def loss(choices: pd.DataFrame, hardware: str) -> Figure:
    # Sizes that differ only by the rounding of shares have one column.
    sizes = choices["size_bytes"].groupby(np.log2(choices["size_bytes"]).round(1)).transform("max")
    cells, rows = choices.groupby(["collective", sizes]), list(_by_collective(choices))
    table, beaten = (cells[name].max().unstack().loc[rows] for name in ("loss", "beaten"))
    top = max([1, *choices.loc[choices["beaten"], "loss"]])
    title = "Where another setting beats the default"
    caption = (
        "Each number is the default's time divided by the best setting's, so 1.20 means that the "
        "default takes 20% longer. A cell is coloured only where the difference is beyond noise. "
        "Blank cells were not timed. The table `choices` names the best setting for each cell."
    )
    size = (11, 1.9 + 0.4 * len(rows))
    with style.canvas(title, hardware, size, caption=caption) as (figure, axes):
        axes.set_xlabel(_heatmap(axes, table, top, 2, beaten.eq(True)))
        _key(figure, "Default over best (x)")
    return figure


def ring_and_tree(ratios: pd.DataFrame, hardware: str) -> Figure:
    title = "All-reduce: the tree algorithm against the ring"
    caption = (
        "Each point is the tree's time divided by the ring's, each with its fastest protocol and "
        "channel count at that size. Above the blue line the ring is faster, and below it the tree."
    )
    with style.canvas(title, hardware, (9, 3.6), caption=caption) as (figure, axes):
        colour = style.colour("tree")
        axes.plot(ratios["size_bytes"], ratios["ratio"], "o-", color=colour, label="tree")
        axes.axhline(1, color=style.colour("ring"), lw=1.2, label="ring")
        style.legend_beside(axes)
        style.size_axis(axes, ratios["size_bytes"])
        axes.set_ylabel("Time over the ring's (x)")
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
    caption = (
        "Stress is other work on the same device while the collective runs, and its level is how "
        "much of the time that work is busy. Higher is faster, so the gap below the black line is "
        "the bandwidth that the stress costs."
    )
    if stressed["stressor"].str.contains("-bound").any():
        caption += " Compute-bound stress multiplies matrices, and memory-bound stress copies data."
    return _curves(
        title,
        hardware,
        panels,
        "busbw_gb_s",
        "stress",
        style.STRESS,
        caption=caption,
        most_columns=2,
    )


def _ratios(
    summary: pd.DataFrame, column: str, title: str, caption: str, hardware: str, digits: int
) -> Figure:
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
    caption += (
        " Darker is worse. Each row is a setting and a level of stress, and each panel a kind of "
        "stress. Blank cells were not timed, as where NCCL uses fewer channels than asked."
    )
    with style.canvas(title, hardware, size, caption=caption, **grid) as (figure, cells):
        for (name, table), axes in zip(tables.items(), cells.flat, strict=True):
            label = _heatmap(axes, table, rows[column].max(), digits)
            axes.set_title(name, loc="left", fontsize=10)
        cells.flat[-1].set_xlabel(label)
        _key(figure, "Slowdown (x)")
    return figure


def slowdown(summary: pd.DataFrame, hardware: str) -> Figure:
    title = "How much other work slows a collective"
    caption = (
        "Each number is the collective's time under stress, divided by its time on an idle device "
        "with the same setting."
    )
    return _ratios(summary, "slowdown", title, caption, hardware, 1)


def work_slowdown(summary: pd.DataFrame, hardware: str) -> Figure:
    title = "How much a collective slows other work"
    caption = (
        "Each number is the time that the stress work takes while collectives run beside it, "
        "divided by its time alone."
    )
    return _ratios(summary, "work_slowdown", title, caption, hardware, 2)


def telemetry(table: pd.DataFrame, hardware: str) -> Figure:
    kinds, sources = table["stress_kind"].map(STRESS_KINDS), table["stress_source"]
    stressor = (": " + kinds + ", " + sources.map(STRESS_SOURCES)).fillna("")
    groups = list(table.groupby(table["stress"] + stressor, sort=False))
    title = "The state of the first GPU under each stress"
    caption = (
        "Each row is one stress, run by itself after the timings. The GPU's readings lag by about "
        "a second, so the early ones still show the row above. A clock that falls while the power "
        "is high means that the GPU has reached its power limit. Utilisation counts any running "
        "kernel, so it can read 100% under a light load."
    )
    size = (10, 1.9 + 0.27 * len(groups))
    with style.canvas(title, hardware, size, caption=caption, ncols=3, sharey=True) as made:
        figure, panels = made
        for (column, label), axes in zip(_TELEMETRY.items(), panels, strict=True):
            for row, (_, own) in enumerate(groups):
                colour, values = style.STRESS[own["stress"].iloc[0]], own[column].astype(float)
                each = axes.scatter(
                    values, [row] * len(own), s=9, color=style.GREY, alpha=0.4, lw=0
                )
                late = values.tail(max(1, len(own) // 3)).median()
                settled = axes.scatter(late, row, s=40, color=colour, zorder=3)
            axes.set_xlabel(label)
        panels[0].set_yticks(range(len(groups)), [name for name, _ in groups], fontsize=8)
        panels[0].set_ylim(len(groups) - 0.5, -0.5)
        style.legend_above(panels[0], {"one reading": each, "median of the last third": settled})
        panels[0].get_legend().set_in_layout(False)
        panels[0].set_title(" ")  # Room for the key, which is wider than its panel.
    return figure
