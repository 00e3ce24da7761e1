"""One look for every figure: units, readable sizes, the hardware, a fixed colour per setting."""

import base64
import io
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import matplotlib
import pandas as pd
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from overlapse.core.collectives import format_size
from overlapse.plugin.settings import ALGORITHMS, PROTOCOLS
from overlapse.results.sentences import as_html

INK, GREY, ACCENT = "#1a1a1a", "#8c8c8c", "#0173b2"
STRESS = {"idle": INK, "low": "#e6b800", "medium": "#e8710a", "high": "#b3121b"}
BUCKETS = "#029e73"
BAND_ALPHA = 0.15
_HUES = ["Oranges", "Blues", "Purples", "RdPu", "Greens", "light:#9a9a00", "light:#7a4a21"]
_FAMILIES = dict(zip(ALGORITHMS, _HUES, strict=True)) | {"": "light:#008b8b"}
_MARKERS = dict(zip(PROTOCOLS, "v^s", strict=True))
_OTHERS = ["#b3121b", "#e6b800", "#6a3d9a", "#17becf", "#e377c2", "#8c564b", "#7f7f00", "#5f7f9f"]
_DRAWN: WeakKeyDictionary[Figure, bytes] = WeakKeyDictionary()


class _NotebookFigure(Figure):
    """Shows in a notebook without pyplot, whose global list of figures would leak them."""

    caption = ""

    def draw(self, renderer: Any) -> None:
        _DRAWN.pop(self, None)  # Drawing clears the mark of a change.
        super().draw(renderer)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return png(self), {"width": round(100 * self.get_figwidth())}

    def _ipython_display_(self) -> None:
        from IPython.display import display

        image, size = self._repr_png_()
        bundle = {"image/png": base64.b64encode(image).decode(), "text/plain": self.get_label()}
        display(bundle, raw=True, metadata={"image/png": size})
        if self.caption:
            words = f"<p><small>{as_html(self.caption)}</small></p>"
            display({"text/html": words, "text/plain": self.caption}, raw=True)


def caption(figure: Figure) -> str:
    """The words that `canvas` or `grid` was given, which reports and notebooks set below it."""
    return figure.caption if isinstance(figure, _NotebookFigure) else ""


def png(figure: Figure) -> bytes:
    """Drawn once for the notebook and its file. Any change to a figure marks it as stale."""
    if figure.stale or figure not in _DRAWN:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=130)
        _DRAWN[figure], figure.stale = buffer.getvalue(), False
    return _DRAWN[figure]


@contextmanager
def canvas(
    title: str,
    hardware: str,
    size: tuple[float, float] = (9, 4.8),
    *,
    caption: str = "",
    **grid: Any,
) -> Iterator[tuple[Figure, Any]]:
    """`caption` says in plain sentences what each mark is, and how to read the figure.

    Labels may come from users' files, so a dollar sign in one is no formula.
    """
    with sns.axes_style("whitegrid"), matplotlib.rc_context({"text.parse_math": False}):
        figure = _NotebookFigure(figsize=size, layout="constrained")
        figure.set_label(title)
        figure.caption = caption
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
        figure.supxlabel(hardware, x=0.99, ha="right", fontsize=9, color="#555555")
        yield figure, figure.subplots(**grid)
        for text in figure.findobj(Text):  # This also makes the ticks that drawing would.
            text.set_parse_math(False)


@contextmanager
def grid(
    title: str,
    hardware: str,
    names: Collection[str],
    label: str,
    columns: int,
    cell: tuple[float, float],
    *,
    caption: str = "",
    **shared: bool,
) -> Iterator[tuple[Figure, list[Axes]]]:
    """A titled panel for each name, in lines of `columns` that have `label` on their y axis.

    `cell` is the figure's width and a line's height.
    """
    lines = max(1, math.ceil(len(names) / columns))
    size = (cell[0], 1.2 + cell[1] * lines)
    layout = {"nrows": lines, "ncols": columns, "squeeze": False, **shared}
    with canvas(title, hardware, size, caption=caption, **layout) as (figure, cells):
        for spare in cells.flat[len(names) :]:
            spare.remove()
        for index, (axes, name) in enumerate(zip(figure.axes, names, strict=True)):
            axes.set_title(name, loc="left", fontsize=10)
            axes.set_ylabel("" if index % columns else label)
        yield figure, figure.axes


def median_by_size(axes: Axes, rows: pd.DataFrame, y: str, colour: Any, **look: Any) -> None:
    """A line through the medians, and a band for the middle half where repeats differ."""
    values = rows.groupby("size_bytes")[y]
    if len(middle := values.median()):
        look.setdefault("ms", 3.5)
        axes.plot(middle.index, middle, color=colour, **look)
        low, high = values.quantile(0.25), values.quantile(0.75)
        if (low < high).any():
            axes.fill_between(middle.index, low, high, color=colour, alpha=BAND_ALPHA, lw=0)


def colour(setting: str) -> Any:
    """A hue for the algorithm and a shade for the protocol. None if the name has neither."""
    parts = setting.split("/")
    algorithm = parts.pop(0) if parts[0] in ALGORITHMS else ""
    if parts and parts[0] in PROTOCOLS:
        return sns.color_palette(_FAMILIES[algorithm], 4)[1 + PROTOCOLS.index(parts[0])]
    if algorithm:
        return sns.color_palette(_FAMILIES[algorithm], 8)[5]
    return {"default": INK, "larger buckets": BUCKETS}.get(setting)


def marker(setting: str) -> str:
    """A shape for the protocol, since the shades of one hue are hard to tell apart."""
    return next((_MARKERS[part] for part in setting.split("/") if part in _MARKERS), "o")


def palette(settings: Iterable[str]) -> dict[str, Any]:
    """Users' own labels take further colours, so give every figure the same `settings`."""
    others = itertools.cycle(_OTHERS)
    return {name: colour(name) or next(others) for name in sorted(set(settings))}


def size_axis(axes: Axes, sizes: Iterable[int], label: str = "Message size") -> None:
    ticks = sorted(set(sizes))
    ticks = ticks[:: 1 + (len(ticks) - 1) // 10]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [format_size(size) for size in ticks])
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlabel(label)


def log_axis(axes: Axes, which: str) -> None:
    """A log scale with plain numbers."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    axes.autoscale_view()
    low, high = axis.get_view_interval()
    steps = (
        (1,)
        if high > 300 * low
        else (1, 2, 5)
        if high > 8 * low
        else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
    )
    axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(ticker.NullLocator())


def legend_beside(axes: Axes, title: str | None = None) -> None:
    axes.legend(title=title, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)


def legend_above(axes: Axes, entries: Mapping[str, Any]) -> None:
    """In one line, which leaves a figure its whole width."""
    axes.legend(
        list(entries.values()),
        list(entries),
        ncols=len(entries),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        borderaxespad=0,
        columnspacing=1,
        handletextpad=0.3,
        frameon=False,
        fontsize=9,
    )
