"""Latency models beside their samples, with a panel for each curve."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from overlapse.latency.curve import Key
from overlapse.results import style

_MOST_PANELS = 12
_COLOURS = {
    "overlapse": style.ACCENT,
    "overlapse, adaptive": "#b3121b",
    "piecewise": style.ACCENT,
    "hybrid": "#cc78bc",
    "rforest": "#029e73",
    "xgboost": "#de8f05",
}


def fits(continued: pd.DataFrame, residuals: pd.DataFrame, hardware: str) -> Figure:
    caption = (
        "Dots are measurements, and the line is the model's time. The line is dashed beyond the "
        "largest measured size. About 9 in 10 new measurements should fall inside the band. Both "
        "axes are logarithmic."
    )
    title = "Fitted time by size"
    with _panels(title, caption, "Time (µs)", continued, hardware) as (figure, panels):
        for name, (axes, curve) in panels.items():
            rows = residuals[residuals["curve"] == name]
            sizes, last = curve["size_bytes"], rows["size_bytes"].max()
            axes.fill_between(
                sizes, curve["low_us"], curve["high_us"], alpha=0.2, label="90% interval"
            )
            for part, line, label in (
                (sizes <= last, "-", "fit"),
                (sizes > last, "--", "extrapolated"),
            ):
                axes.plot(
                    sizes[part], curve["time_us"][part], line, color=style.ACCENT, label=label
                )
            _points(axes, rows, "measured_us")
            _sizes(axes, sizes)
            style.log_axis(axes, "y")
    return figure


def residuals(table: pd.DataFrame, hardware: str) -> Figure:
    label = "Measured over fitted (%)"
    caption = (
        "Each dot shows how far a measurement lies from the model. Above 0, the call was slower "
        "than the model says. A good fit leaves no pattern in the dots. The model was fitted to "
        "these very measurements, so expect larger errors at other sizes."
    )
    with _panels("Residuals by size", caption, label, table, hardware) as (figure, panels):
        for axes, rows in panels.values():
            low, high = (100 * (rows[end] / rows["time_us"] - 1) for end in ("low_us", "high_us"))
            axes.fill_between(rows["size_bytes"], low, high, alpha=0.2, label="90% interval")
            axes.axhline(0, color=style.ACCENT, linewidth=1)
            _points(axes, rows, "residual_pct")
            _sizes(axes, rows["size_bytes"])
    return figure


def candidates(curves: pd.DataFrame, hardware: str) -> Figure:
    """`curves` is a model's table of that name."""
    table = curves.assign(curve=[str(Key(*key)) for key in curves[list(Key._fields)].to_numpy()])
    columns = [name for name in curves if str(name).endswith("_error_pct")]
    title = "Error of each kind of model"
    caption = (
        "Each bar is a model's error on sizes that were left out of its fit. Lower is better. "
        "`piecewise` is latency + size / bandwidth in a few pieces, `rforest` and `xgboost` are "
        "tree models, and `hybrid` is `piecewise` corrected by XGBoost. `piecewise` is chosen "
        "unless another is clearly better."
    )
    with _panels(title, caption, "Mean error (%)", table, hardware) as (figure, panels):
        for axes, rows in panels.values():
            errors = rows[columns].iloc[0].dropna()
            names = [name.removesuffix("_error_pct") for name in errors.index]
            chosen = rows["model"].iloc[0]
            bars = axes.bar(
                [name + "\n(chosen)" * (name == chosen) for name in names],
                errors,
                color=[_COLOURS.get(name, style.GREY) for name in names],
            )
            axes.bar_label(bars, fmt="%.2f")
            axes.margins(y=0.1)
            axes.grid(False, axis="x")
    return figure


def error_by_count(table: pd.DataFrame, hardware: str) -> Figure:
    title = "Error against the number of sizes measured"
    caption = (
        "Each point fits a model to so many sizes, and tests it on all the others. Lower is "
        "better, and where a line flattens, measuring more sizes gains little. The sizes are "
        "evenly spread, except for `adaptive`, which picks them as `overlapse sample --adaptive` "
        "does. `rforest` and `xgboost` are plain tree models, for comparison."
    )
    label = "Mean error on the other sizes (%)"
    with _panels(title, caption, label, table, hardware) as (figure, panels):
        for axes, rows in panels.values():
            for name, own in rows.groupby("model"):
                axes.plot(
                    own["sizes"], own["error_pct"], "o-", color=_COLOURS[str(name)], label=name
                )
            axes.set_xscale("log")
            counts = [2**n for n in range(2, math.ceil(math.log2(rows["sizes"].max())) + 1)]
            axes.set_xticks(counts, map(str, counts))
            axes.minorticks_off()
            axes.set_xlabel("Sizes fitted")
            style.log_axis(axes, "y")
        if not panels:
            figure.text(0.5, 0.5, "No curve has enough sizes to leave some out.", ha="center")
    return figure


@contextmanager
def _panels(
    title: str, caption: str, label: str, table: pd.DataFrame, hardware: str
) -> Iterator[tuple[Figure, dict[str, tuple[Axes, pd.DataFrame]]]]:
    curves = {str(name): rows for name, rows in table.groupby("curve", sort=False)}
    names = list(curves)[:_MOST_PANELS]
    if len(curves) > len(names):
        title += f" (the first {len(names)} of {len(curves)} curves)"
    one_gpu = len({name.partition(" ")[0] for name in names}) == 1
    columns = 1 if len(names) < 2 else 2 if len(names) < 5 else 3
    cell = (max(8, 4 * columns + 1), 3.4)
    titles = [name.partition(" ")[2] if one_gpu else name for name in names]
    caption += " A panel's title ends in its nodes x GPUs per node."
    with style.grid(title, hardware, titles, label, columns, cell, caption=caption) as made:
        figure, cells = made
        yield figure, {name: (axes, curves[name]) for name, axes in zip(names, cells, strict=True)}
        if cells and cells[0].get_legend_handles_labels()[0]:
            cells[0].legend(fontsize=9)


def _points(axes: Axes, rows: pd.DataFrame, column: str) -> None:
    size = 6 if len(rows) < 100 else 1.5
    axes.plot(rows["size_bytes"], rows[column], ".", color=style.INK, ms=size, label="measured")


def _sizes(axes: Axes, sizes: pd.Series) -> None:
    powers = np.arange(math.ceil(math.log2(sizes.min())), int(math.log2(sizes.max())) + 1)
    ticks = (2 ** powers[:: 1 + len(powers) // 6]).tolist()
    style.size_axis(axes, ticks if len(ticks) > 1 else [sizes.min(), sizes.max()])
