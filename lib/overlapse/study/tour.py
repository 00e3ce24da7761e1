"""A tour of the collectives: what each does, where training uses it, and what it costs."""

from functools import partial

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from overlapse.core.collectives import COLLECTIVES, REDUCTIONS, format_size
from overlapse.results import style
from overlapse.results.base import Figures, Tables
from overlapse.study.parameters import TourParameters
from overlapse.study.phase import Phase
from overlapse.study.sweeps import with_bandwidths


class CollectivesTour(Phase[TourParameters]):
    """Runs each collective on a few numbers, and times it at a small and a large size.

    Tables: cost, samples. Figures: cost, and one for each collective, by its name.
    """

    _name = "collectives-tour"
    _title = "Collectives"
    _question = "What does each collective do, and what does it cost here?"
    _caveats = ("Two sizes on an idle device give only a first idea. The baseline has curves.",)
    _parameter_type = TourParameters
    _task = "overlapse.study.tour_in_ranks:tour"

    def _tables(self) -> Tables:
        return {
            "cost": lambda: with_bandwidths(
                self._rows("cost").drop(columns=["block", "setting"]), self._machine.ranks
            ),
            "samples": lambda: self._rows("example").drop(columns="block"),
        }

    def _figures(self) -> Figures:
        values, ranks, label = self.table("samples"), self._machine.ranks, self.hardware
        makers: Figures = {
            name: partial(_before_and_after, values[values["collective"] == name], ranks, label)
            for name in COLLECTIVES
        }
        return makers | {"cost": lambda: _cost(self.table("cost"), label)}

    def _findings(self) -> list[str]:
        cost, findings = self.table("cost"), []
        small, large = (cost.groupby("collective").agg(end) for end in ("first", "last"))
        for times in (small, large):
            order = times["time_us"].sort_values()
            findings.append(
                f"At {format_size(times['size_bytes'].max())}, times run from "
                f"{order.iloc[0]:,.0f} µs for {order.index[0]} to "
                f"{order.iloc[-1]:,.0f} µs for {order.index[-1]}."
            )
        time_us = large["time_us"]
        halves = (time_us["reduce_scatter"] + time_us["all_gather"]) / time_us["all_reduce"]
        findings.append(
            "A reduce-scatter and an all-gather together do the work of one all-reduce, and at the "
            f"large size take {halves:.2f}x its time."
        )
        wrong = list(cost.loc[cost["wrong"] > 0, "collective"].unique())
        return [
            *findings,
            f"WRONG results came from {', '.join(wrong)}." if wrong else "Every result was right.",
        ]


def _before_and_after(values: pd.DataFrame, ranks: int, hardware: str) -> Figure:
    name, colours = values["collective"].iloc[0], sns.color_palette("pastel", ranks)
    size = (max(7, 2 + 1.1 * ranks), 1.3 + 0.4 * ranks)
    caption = "Each row is one rank's buffer. A number has the colour of the rank that it came from"
    caption += ", and a sum is grey." if name in REDUCTIONS else "."
    grid = {"ncols": 2, "sharey": True, "gridspec_kw": {"wspace": 0.15}}
    with style.canvas(name, hardware, size, caption=caption, **grid) as (figure, sides):
        for when, axes in zip(("before", "after"), sides, strict=True):
            for row in values[values["when"] == when].to_dict("records"):
                x, y, value = row["element"], row["rank"], row["value"]
                origin = (int(value) // 10 - 1) % ranks if value == value else 0
                colour = "#d9d9d9" if when == "after" and name in REDUCTIONS else colours[origin]
                axes.add_patch(Rectangle((x - 0.47, y - 0.42), 0.94, 0.84, color=colour))
                axes.text(x, y, f"{value:.0f}", ha="center", va="center")
            axes.set(xlim=(-0.5, max(4, ranks) - 0.5), ylim=(ranks - 0.5, -0.5), xticks=[])
            axes.set_yticks(range(ranks), [f"rank {rank}" for rank in range(ranks)])
            axes.set_title(when.capitalize(), loc="left", fontsize=10)
            axes.grid(False)
            sns.despine(ax=axes, left=True, bottom=True)
    return figure


def _cost(table: pd.DataFrame, hardware: str) -> Figure:
    ends = [table.groupby("collective", sort=False).agg(end) for end in ("first", "last")]
    title = "What each collective costs"
    caption = (
        "The time of one call, at a small size on the left and a large one on the right. Shorter "
        "is better, and the two scales differ."
    )
    with style.canvas(title, hardware, (9, 4), caption=caption, ncols=2, sharey=True) as made:
        figure, sides = made
        for rows, axes in zip(ends, sides, strict=True):
            sns.barplot(rows.reset_index(), x="time_us", y="collective", color=style.GREY, ax=axes)
            axes.set(xlabel=f"Time at {format_size(rows['size_bytes'].max())} (µs)", ylabel="")
    return figure
