"""Figures over message size. Lines are medians over blocks, and bands span their middle half."""

from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from overlapse._collectives import format_size
from overlapse.plots import _style


def _lines(axes: Any, samples: pd.DataFrame, y: str, hue: str, palette: dict[str, Any]) -> None:
    sns.lineplot(
        samples,
        x="size_bytes",
        y=y,
        hue=hue,
        hue_order=list(palette),
        palette=palette,
        estimator="median",
        errorbar=("pi", 50),
        marker="o",
        markersize=5,
        ax=axes,
    )
    axes.lines[0].set(zorder=3)  # The default, or the idle device, is never hidden.
    _style.size_axis(axes, samples["size_bytes"])
    _style.legend_beside(axes, hue.capitalize())


def latency(samples: pd.DataFrame, hardware: str) -> Figure:
    with _style.canvas("All-reduce time by size", hardware) as (figure, axes):
        _lines(axes, samples, "time_us", "setting", _style.palette(samples["setting"]))
        _style.log_axis(axes, "y")
        axes.set_ylabel("Time (µs)")
    return figure


def bandwidth(samples: pd.DataFrame, hardware: str) -> Figure:
    with _style.canvas("All-reduce bus bandwidth by size", hardware) as (figure, axes):
        _lines(axes, samples, "busbw_gb_s", "setting", _style.palette(samples["setting"]))
        axes.set(ylabel="Bus bandwidth (GB/s)", ylim=(0, None))
    return figure


def bandwidth_under_stress(samples: pd.DataFrame, hardware: str) -> Figure:
    with _style.canvas("The default's bus bandwidth under stress", hardware) as (figure, axes):
        default = samples[samples["setting"] == "default"]
        _lines(axes, default, "busbw_gb_s", "stress", _style.STRESS)
        axes.set(ylabel="Bus bandwidth (GB/s)", ylim=(0, None))
    return figure


def slowdown(summary: pd.DataFrame, hardware: str) -> Figure:
    levels = list(_style.STRESS)[1:]
    height = 1.4 + len(levels) * (0.45 + 0.26 * summary["setting"].nunique())
    norm = LogNorm(1, max(2, summary["slowdown"].max()), clip=True)
    title = "Time under stress, as a multiple of the idle time"
    with _style.canvas(title, hardware, (9, height), nrows=len(levels), sharex=True) as (
        figure,
        rows,
    ):
        for level, axes in zip(levels, rows, strict=True):
            cells = summary[summary["stress"] == level]
            table = cells.pivot_table(index="setting", columns="size_bytes", values="slowdown")
            table = table.rename(columns=format_size)
            sns.heatmap(
                table, annot=True, fmt=".1f", cmap="rocket_r", norm=norm, cbar=False, ax=axes
            )
            axes.set(xlabel="", ylabel="")
            axes.set_title(f"{level.capitalize()} stress", loc="left", fontsize=10)
            axes.tick_params(axis="y", rotation=0)
        rows[-1].set_xlabel("Message size")
    return figure
