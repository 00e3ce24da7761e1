"""Figures of a traced job."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from overlapse.results import style
from overlapse.traces.findings import alike, by_rank, describe, duration, rank_labels, short_name
from overlapse.traces.overlap import Union, spans
from overlapse.traces.readers.kineto_host import PAUSES
from overlapse.traces.remedies import cause_title
from overlapse.traces.steps import PARTS, Steps

_MOST_BARS = 12
_MOST_RANKS = 16
_MOST_POINTS = 5000
_WAIT, _PALE = "#de8f05", "#c4c4c4"
_PART_COLOURS = dict(zip(PARTS, (style.GREY, style.ACCENT, _WAIT, "#e4e4e4"), strict=True))
_MARKS = {
    "all_reduce": ("o", style.ACCENT),
    "all_gather": ("s", _WAIT),
    "reduce_scatter": ("D", "#029e73"),
    "all_to_all": ("X", "#b3121b"),
    "broadcast": ("^", "#cc78bc"),
    "send_recv": (">", style.INK),
    "reduce": ("v", "#56b4e9"),
    "gather": ("P", "#ca9161"),
    "scatter": ("*", style.GREY),
}


def _size(rows: int) -> tuple[float, float]:
    return 9, 1.6 + 0.36 * max(rows, 2)


def _rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), [label[-70:] for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)


def _bars(axes: Axes, parts: dict[str, tuple[Any, str]], texts: Sequence[str] = ()) -> None:
    left = 0.0
    for label, (values, colour) in parts.items():
        widths = np.nan_to_num(np.asarray(values, float))
        bars = axes.barh(range(len(widths)), widths, 0.7, left, color=colour, label=label)
        left = left + widths  # type: ignore[assignment]
    if texts:
        axes.bar_label(bars, list(texts), padding=4, fontsize=9)
    axes.set_xlim(0, 1.25 * float(np.max(left)) or 1)
    if len(parts) > 1:
        style.legend_beside(axes)


def steps(table: pd.DataFrame, hardware: str) -> Figure:
    marked = table["step"].notna().any()
    title = "The mean step of each rank" if marked else "The whole recording of each rank"
    ranks = by_rank(table)
    ranks, title = _worst(ranks.assign(busy_us=-ranks["wait_us"]), "busy_us", title)
    caption = (
        "Transfer is communication with no compute beside it. Waiting is time in a collective "
        "before its last rank arrives, so a straggler is the rank with the least of it. Idle is "
        "the rest, in which the device runs nothing."
    )
    parts = {name: (ranks[part] / 1000, _PART_COLOURS[part]) for part, name in PARTS.items()}
    with style.canvas(title, hardware, _size(len(ranks)), caption=caption) as (figure, axes):
        _bars(axes, parts, [duration(time_us) for time_us in ranks["step_us"]])
        _rows(axes, list(ranks["label"]))
        axes.set_xlabel("Time a step (ms)" if marked else "Time (ms)")
    return figure


def causes(table: pd.DataFrame, hardware: str) -> Figure:
    title = "The most that removing each cause saves a step"
    caption = (
        "Each bar is an upper bound, with its share of a typical step. Two causes can hold up the "
        "same moment, so the bars do not add up."
    )
    texts = [f"{share:.0f}%" for share in table["saving_pct"]]
    titles = table["cause"].map(lambda name: cause_title(name, hardware.startswith("CPU")))
    labels = titles + (", rank " + table["ranks"]).where(table["ranks"] != "", "")
    with style.canvas(title, hardware, _size(len(table)), caption=caption) as (figure, axes):
        _bars(axes, {"": (table["saving_us"] / 1000, style.ACCENT)}, texts)
        _rows(axes, list(labels))
        axes.set_xlabel("Saving a step, for the whole job (ms)")
    return figure


def cost(summary: pd.DataFrame, hardware: str) -> Figure:
    top = alike(summary[summary["total_us"] > 0], "total_us").head(_MOST_BARS)
    texts = [
        f"{count:,} call{'s' * (count > 1)}" + (f", {busbw:.3g} GB/s" if busbw >= 0 else "")
        for count, busbw in zip(top["count"], top["mean_busbw_gb_s"], strict=True)
    ]
    title = "The costliest collectives, in total over the trace"
    caption = (
        "A call counts once, with its time on the rank that waited least. Sizes within 5% of each "
        "other share a bar. Time beside compute counts too, so this is not what a step loses."
    )
    with style.canvas(title, hardware, _size(len(top)), caption=caption) as (figure, axes):
        _bars(axes, {"": (top["total_us"] / 1000, style.ACCENT)}, texts)
        _rows(axes, [describe(row) for row in top.itertuples()])
        axes.set_xlim(0, 1.45 * top["total_us"].max() / 1000)
        axes.set_xlabel("Total time without waiting (ms), and mean bus bandwidth")
    return figure


def bandwidth(collectives: pd.DataFrame, hardware: str) -> Figure:
    calls = collectives[collectives["busbw_gb_s"] > 0].astype({"size_bytes": float})
    title = "Each call's bus bandwidth"
    if len(calls) > _MOST_POINTS:
        title = f"The bus bandwidth of {_MOST_POINTS:,} random calls"
        calls = calls.sample(_MOST_POINTS, random_state=0)
    caption = (
        "Each mark is one call of all its ranks, without waiting. Bus bandwidth is the rate on "
        "each link, as nccl-tests counts it. Higher is better, and small calls are always slow."
    )
    with style.canvas(title, hardware, (9, 4), caption=caption) as (figure, axes):
        for name, rows in calls.groupby("collective"):
            points = rows["size_bytes"], rows["busbw_gb_s"]
            marker, colour = _MARKS.get(str(name), ("h", _PALE))
            axes.scatter(*points, s=32, marker=marker, color=colour, alpha=0.7, lw=0, label=name)
        low, high = np.log2(calls["size_bytes"].agg(["min", "max"]))
        style.size_axis(axes, [2**power for power in range(int(low), int(high) + 2)])
        axes.set(ylabel="Bus bandwidth (GB/s)", ylim=(-0.03 * calls["busbw_gb_s"].max(), None))
        style.legend_beside(axes)
    return figure


def _worst(
    ranks: pd.DataFrame, by: str, title: str, every: bool = False
) -> tuple[pd.DataFrame, str]:
    ranks = ranks.assign(label=rank_labels(ranks))
    if every or len(ranks) <= _MOST_RANKS:
        return ranks, title
    shown = ranks.nlargest(_MOST_RANKS, by).sort_index()
    return shown, f"{title}: the worst {len(shown)} of {len(ranks)} ranks"


def overlap(ranks: pd.DataFrame, hardware: str) -> Figure:
    ranks, title = _worst(ranks, "exposed_us", "Communication, hidden and exposed")
    exposed = ranks["exposed_us"] / 1000
    parts = {
        "Hidden behind compute": (ranks["comm_us"] / 1000 - exposed, _PALE),
        "Exposed": (exposed, style.ACCENT),
    }
    texts = [f"{share:.1f}% hidden" if share >= 0 else "" for share in ranks["overlap_pct"]]
    caption = (
        "Each rank's total over the trace. Hidden time has a compute kernel beside it. Exposed "
        "time has none, and is the transfer and the waiting of the steps."
    )
    with style.canvas(title, hardware, _size(len(ranks)), caption=caption) as (figure, axes):
        _bars(axes, parts, texts)
        _rows(axes, list(ranks["label"]))
        axes.set_xlabel("Total time in collectives, with their waiting (ms)")
    return figure


def waiting(ranks: pd.DataFrame, hardware: str) -> Figure:
    ranks, title = _worst(ranks, "caused_wait_us", "Who waits for whom")
    grid: dict[str, Any] = {"ncols": 2, "sharey": True}
    grid["caption"] = (
        "Totals over the trace, whether or not compute ran beside the waiting. A straggler has a "
        "long bar on the left, for the calls to which it came last, and a short one on the right."
    )
    with style.canvas(title, hardware, _size(len(ranks)), **grid) as (figure, (left, right)):
        _bars(left, {"": (ranks["caused_wait_us"] / 1000, _WAIT)})
        _bars(right, {"": (ranks["waited_us"] / 1000, _WAIT)})
        _rows(left, list(ranks["label"]))
        right.grid(axis="y", visible=False)
        left.set_xlabel("The others' waiting for it, summed (ms)")
        right.set_xlabel("Its own waiting (ms)")
    return figure


def _losses(title: str, hardware: str, top: pd.DataFrame, unit: str, caption: str) -> Figure:
    lost_ms = top["extra_us"] / 1000
    with style.canvas(title, hardware, _size(len(top)), caption=caption) as (figure, axes):
        _bars(axes, {"": (lost_ms, style.ACCENT)}, [f"{ratio:.2f}x" for ratio in top["slowdown"]])
        _rows(axes, list(top["label"]))
        low, high = min(0, lost_ms.min()), max(0, lost_ms.max())
        margin = 0.2 * (high - low) or 1
        axes.set(xlabel=unit, xlim=(low - margin * (low < 0), high + margin))
    return figure


def slowdown(table: pd.DataFrame, hardware: str) -> Figure:
    top = table.head(_MOST_BARS)
    caption = (
        "A bar is what a kernel's runs beside a collective took beyond its time alone. The number "
        "is its median time there over its median time alone. A name has a bar for each size at "
        "which it runs."
    )
    title = "Kernels beside a collective, by the time that they lose"
    top = top.assign(label=top["kernel"].map(short_name))
    return _losses(title, hardware, top, "Time lost, over all ranks and steps (ms)", caption)


def baseline(table: pd.DataFrame, hardware: str) -> Figure:
    top = alike(table[table["idle_us"].notna()], "extra_us").head(_MOST_BARS)
    caption = (
        "A bar is what these calls took beyond their time in the baseline, on idle GPUs. The "
        "number is the ratio of the two mean times."
    )
    title = "Collectives against the baseline, by the time that they lose"
    labels = [describe(row) for row in top.itertuples()]
    top = top.assign(label=labels, slowdown=top["time_us"] / top["idle_us"])
    return _losses(title, hardware, top, "Time lost, over the whole trace (ms)", caption)


def timeline(
    steps: Steps, hardware: str, step: int | None = None, ranks: Sequence[int] | None = None
) -> Figure:
    """A whole step: by default the median one, or else the first calls."""
    tables, table = steps.tables, steps.table
    timed = tables.calls[tables.calls["start_us"].notna() & tables.calls["time_us"].notna()]
    step, shown = steps.chosen(step), tables.ranks
    if ranks is not None:
        shown = shown[shown["rank"].isin(steps.checked(ranks))]
    window = table if step is None else table[table["step"].isin([step])]
    if len(window):
        title = "The whole recording" if step is None else f"Step {step}"
        first, last = window["start_us"].min(), (window["start_us"] + window["step_us"]).max()
    else:
        window, title = timed[timed["call"] < timed["call"].min() + 40], "The first calls"
        first, last = window["start_us"].min(), (window["start_us"] + window["time_us"]).max()
    shown, title = _worst(shown, "caused_wait_us", f"{title} on each rank", every=ranks is not None)
    colours = {"Compute": style.GREY, "Waiting": _WAIT, "Transfer": style.ACCENT}
    colours |= {"Host: loading data": "#029e73", "Host: other pause": "#cc78bc"}
    caption = (
        "Each rank has its compute above and its collectives below. A collective first waits for "
        "its last rank, and then transfers. Where the trace names a pause of the host, a thin "
        "line on top marks it. Where nothing is drawn, the rank is idle."
    )
    size = 9, 1.6 + 0.5 * max(2, len(shown))
    with style.canvas(title, hardware, size, caption=caption) as (figure, axes):

        def draw(start: Any, end: Any, top: float, label: str, height: float = 0.32) -> None:
            start, end = np.asarray(start), np.asarray(end)
            if (inside := (end > first) & (start < last) & (start < end)).any():
                union = Union((start[inside] - first) / 1000, (end[inside] - first) / 1000)
                bars = list(zip(union.start, union.end - union.start, strict=True))
                named = label not in axes.get_legend_handles_labels()[1]
                look = {
                    "color": colours[label],
                    "lw": 0,
                    "snap": False,
                }  # Snapping hides short ones.
                axes.broken_barh(bars, (top, height), label=label * named, **look)

        for row, place in enumerate(shown.index):
            offset_us = tables.matches.offsets_us[place]
            for line in (line for line in steps.timelines if line.place == place):
                for events, *look in (
                    (line.kernels[~line.does("comm")], row - 0.3, "Compute", 0.32),
                    (line.during("input"), row - 0.42, "Host: loading data", 0.1),
                    (line.during(*PAUSES[1:]), row - 0.42, "Host: other pause", 0.1),
                ):
                    draw(*(times + offset_us for times in spans(events)), *look)  # type: ignore[arg-type]
            own = timed[timed["process"] == tables.job.processes[place].name]
            moving = own["start_us"] + own["wait_us"].fillna(0)
            draw(own["start_us"], moving, row + 0.06, "Waiting")
            draw(moving, own["start_us"] + own["time_us"], row + 0.06, "Transfer")
        _rows(axes, list(shown["label"]))
        axes.set(xlabel="Time (ms)", xlim=(0, (last - first) / 1000 or 1))
        if axes.collections:
            style.legend_beside(axes)
    return figure
