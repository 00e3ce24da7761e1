"""The figures of the iteration proxy."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from overlapse.results import style


def parts(table: pd.DataFrame, hardware: str) -> Figure:
    caption = (
        "Median times under the default. The black bar is the real step, in which communication "
        "runs beside compute. Perfect overlap would make it as short as the longer of the first "
        "two bars. If it is longer than the two in series, overlap does more harm than good."
    )
    with style.canvas("The step and its parts", hardware, (9, 3), caption=caption) as made:
        figure, axes = made
        sns.barplot(table, x="step_ms", y="part", color=style.GREY, ax=axes)
        axes.patches[-1].set_facecolor(style.INK)
        axes.bar_label(axes.containers[0], fmt="%.2f ms", padding=4)
        axes.set(xlabel="Step time (ms)", ylabel="")
        axes.margins(x=0.12)
    return figure


def _family(timed: pd.DataFrame) -> pd.DataFrame:
    """Settings that differ only in channels, or only in bucket size, share a colour."""
    pair = timed["setting"].str.replace(r"/\d+ch$", "", regex=True)
    return timed.assign(family=pair.where(~pair.str.endswith("buckets"), "larger buckets"))


def bandwidth_and_step(timed: pd.DataFrame, compute_ms: float, hardware: str) -> Figure:
    table = _family(timed)
    title = "Step time against bandwidth, a point for each setting"
    caption = (
        "Further right is faster on an idle device, which is what a benchmark measures. Lower is "
        "faster in the training step, which is what counts. The dashed line is the step with no "
        "communication at all."
    )
    if table["channels"].notna().any():
        caption += (
            " A line joins one algorithm and protocol from few channels to many, and one of them "
            "has the counts at its ends. More channels raise the bandwidth, but take more "
            "of the GPU away from compute."
        )
    if (table["family"] == "larger buckets").any():
        caption += " The green points keep the default setting, and send fewer, larger all-reduces."
    with style.canvas(title, hardware, (9, 5.2), caption=caption) as (figure, axes):
        colours = style.palette(table["family"])
        for name, rows in table.groupby("family"):
            line = rows.sort_values(["channels", "size_bytes"])
            axes.plot(
                line["busbw_gb_s"], line["step_ms"], color=colours[str(name)], lw=0.8, alpha=0.5
            )
        sns.scatterplot(
            table,
            x="busbw_gb_s",
            y="step_ms",
            hue="family",
            hue_order=list(colours),
            palette=colours,
            style="family",
            markers={name: style.marker(name) for name in colours},
            s=55,
            zorder=3,
            ax=axes,
        )
        axes.axhline(compute_ms, color=style.GREY, ls="--", label="compute alone")
        same_size = table[table["family"] != "larger buckets"]
        knob, rivals = ("setting", same_size) if len(same_size) > 1 else ("bucket size", table)
        rings = {
            "shortest step": ("o", rivals.sort_values("step_ms").iloc[0]),
            "best bandwidth": ("s", rivals.sort_values("busbw_gb_s").iloc[-1]),
        }
        for words, (marker, row) in rings.items() if len(rivals) > 1 else ():
            label = f"{knob} with the\n{words}:\n{row.setting}"
            look = {"ms": 14, "mfc": "none", "mec": style.INK, "mew": 1.3, "ls": "", "zorder": 4}
            axes.plot(row.busbw_gb_s, row.step_ms, marker=marker, label=label, **look)
        _name_points(axes, table, rings["shortest step"][1].family)
        axes.margins(x=0.12)
        style.log_axis(axes, "x")
        named = [row.step_ms for _, row in rings.values()]
        _leave_out_slowest(axes, table, [*named, *table.query("setting == 'default'")["step_ms"]])
        axes.set(xlabel="Bus bandwidth on an idle device (GB/s)", ylabel="Step time (ms)")
        style.legend_beside(axes)
    return figure


def _name_points(axes: Axes, table: pd.DataFrame, family: str) -> None:
    """The ends of one family's line and of the buckets' line."""
    for name in {family, "larger buckets"} - {"default"}:
        line = table[table["family"] == name].sort_values(["channels", "size_bytes"])
        for row in pd.concat([line.head(1), line.tail(1)]).to_dict("records"):
            text = row["setting"].removesuffix(" buckets")
            if name != "larger buckets":
                text = f"{row['channels']:.0f} channel{'s' * int(row['channels'] > 1)}"
            place = row["busbw_gb_s"], row["step_ms"]
            axes.annotate(text, place, (10, -3), textcoords="offset points", fontsize=9, zorder=5)


def _leave_out_slowest(axes: Axes, table: pd.DataFrame, kept_ms: list[float]) -> None:
    """A few starved settings would flatten the differences that matter."""
    low = axes.dataLim.ymin
    span = max([*kept_ms, float(table["step_ms"].quantile(0.75))]) - low
    if above := int((table["step_ms"] > (top := low + 1.5 * span)).sum()):
        axes.set_ylim(low - 0.08 * span, top)
        shown = table.loc[table["step_ms"] <= top, "busbw_gb_s"]
        axes.set_xlim(shown.min() / 1.25, shown.max() * 1.5)
        words = f"Not shown: {above} slower, with steps of up to {table['step_ms'].max():.3g} ms"
        axes.set_title(words, loc="left", fontsize=9)


def channels(timed: pd.DataFrame, hardware: str) -> Figure:
    table = _family(timed[timed["channels"].notna()])
    title = "Speed-up over the default by channel count"
    caption = (
        "Each line forces one algorithm and protocol on every call, and its band is the 95% "
        "interval. Above the black line, the step is faster than under NCCL's own choice. Too few "
        "channels make the collectives slow, and too many make the compute slow."
    )
    with style.canvas(title, hardware, caption=caption) as (figure, axes):
        for name, rows in table.sort_values("channels").groupby("family"):
            colour = style.colour(str(name))
            marker = style.marker(str(name))
            axes.plot(rows["channels"], rows["speedup"], marker=marker, color=colour, label=name)
            axes.fill_between(
                rows["channels"],
                rows["speedup_low"],
                rows["speedup_high"],
                color=colour,
                alpha=0.15,
                lw=0,
            )
        axes.axhline(1, color=style.INK, lw=1, label="default")
        axes.set_xscale("log", base=2)
        counts = sorted(set(table["channels"]))
        axes.set_xticks(counts, [f"{count:.0f}" for count in counts])
        axes.set(xlabel="Channels", ylabel="Speed-up (x), with 95% intervals")
        style.legend_beside(axes)
    return figure


def buckets(timed: pd.DataFrame, hardware: str) -> Figure:
    rows = timed[timed["channels"].isna()].sort_values("size_bytes")
    title = "Speed-up by bucket size, over the smallest"
    caption = (
        "A larger bucket gathers the gradients of several layers into one all-reduce. That makes "
        "fewer calls, but they start later, so less compute is left to hide them. Above the black "
        "line, the step is faster than with the smallest bucket. The bars are 95% intervals."
    )
    with style.canvas(title, hardware, (9, 4), caption=caption) as (figure, axes):
        errors = [rows["speedup"] - rows["speedup_low"], rows["speedup_high"] - rows["speedup"]]
        axes.errorbar(
            rows["size_bytes"], rows["speedup"], errors, fmt="o-", color=style.BUCKETS, capsize=3
        )
        axes.axhline(1, color=style.INK, lw=1)
        style.size_axis(axes, rows["size_bytes"], "Bucket size")
        axes.set_ylabel("Speed-up (x), with 95% intervals")
    return figure
