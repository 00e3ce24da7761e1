"""Phase 3: a training step whose all-reduces overlap its compute."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from overlapse.core.collectives import format_size
from overlapse.core.stats import Ratio
from overlapse.results import pairs, style
from overlapse.results.base import Figures, Tables
from overlapse.study import replay
from overlapse.study.parameters import IterationParameters
from overlapse.study.phase import Phase
from overlapse.study.sweeps import USED, check_findings, with_bandwidths

_PARTS = ("compute alone", "communication alone", "in series", "default")
_CLOSE = 1.02


class IterationProxy(Phase[IterationParameters]):
    """Step time by setting and bucket size, beside each one's bandwidth on an idle device.

    Tables: parts, settings, samples. Figures: parts, bandwidth-and-step, with NCCL channels,
    and buckets if there are any to try. A `workload` file is replayed in place of the layers, and
    adds the table and the figure replay.
    """

    _name = "iteration-proxy"
    _title = "Iteration proxy"
    _question = "Does the setting with the best bandwidth give the shortest training step?"
    _layer_limit = (
        "The proxy has equal layers, and no optimizer or data loading. A real step also spends "
        "time on those, so it gains less."
    )
    _caveats = (
        "These blocks are short. On a GPU at its power limit they overstate a gain, so prefer "
        "the tuner's longer blocks.",
    )
    _optional_figures = ("replay", "buckets", "channels")
    _parameter_type = IterationParameters
    _task = "overlapse.study.iteration_in_ranks:iteration"

    def _section_limits(self) -> list[str]:
        return [*(replay.LIMITS if self._p.workload else [self._layer_limit]), *self._caveats]

    def _tables(self) -> Tables:
        return replay.tables(self._replayed, self._times()) | {
            "parts": self._parts,
            "settings": self._settings,
            "samples": lambda: self._rows("block"),
        }

    def _figures(self) -> Figures:
        timed, label = self._timed(), self.hardware
        compute_ms = self._times()["compute alone"].median()
        makers = replay.figures(self._replayed, self._times(), self.hardware) | {
            "bandwidth-and-step": lambda: _bandwidth_and_step_figure(timed, compute_ms, label),
            "parts": lambda: _parts_figure(self.table("parts"), label),
        }
        if timed["size_bytes"].nunique() > 1:
            makers["buckets"] = lambda: _buckets_figure(timed, label)
        if timed["channels"].notna().any():
            makers["channels"] = lambda: _channels_figure(timed, label)
        return makers

    def _times(self) -> pd.DataFrame:
        return pairs.by_block(self._rows("block"), "setting", "step_ms")

    def _parts(self) -> pd.DataFrame:
        times = self._times()[list(_PARTS)].rename(columns={"default": "overlapped"})
        return pd.DataFrame({"part": list(times.columns), "step_ms": list(times.median())})

    def _settings(self) -> pd.DataFrame:
        times = self._times()
        table = self._rows("check")[
            ["setting", "collective", "algorithm", "protocol", "channels", "size_bytes", *USED]
        ]
        isolated = self._rows("isolated").groupby("setting")["time_us"].median().reset_index()
        steps = pd.DataFrame(
            {"setting": name, "step_ms": times[name].median()}
            | pairs.columns("speedup", pairs.ratio(times, "default", name))
            for name in times.columns
        )
        table = with_bandwidths(table.merge(isolated, how="left"), self._machine.ranks)
        return table.merge(steps, how="left").sort_values("step_ms", ignore_index=True)

    def _timed(self) -> pd.DataFrame:
        table = self.table("settings")
        return table[table["status"] == "ok"]

    def _answer(self) -> dict[str, str]:
        answer = {"cost": pairs.communication_cost(self._times())}
        if knobs := self._knobs():
            knob, rows = next(iter(knobs.items()))
            answer["best"] = (
                f"The iteration proxy gives every call of a step the same {knob}, and uses short "
                f"blocks. {self._leaders(rows)}"
            )
        return answer

    def _lead(self) -> str:
        times = self._times()
        cost, step_ms = pairs.ratio(times, "default", "compute alone"), times["default"].median()
        share = f"{pairs.share_saved(cost):.0%}" if cost.wins else "no measurable part"
        return (
            f"Communication costs {share} of a {step_ms:.3g} ms step, on {self.hardware}. "
            f"{replay.stand_in(self._p, self._replayed, times)}"
        )

    def _knobs(self) -> dict[str, pd.DataFrame]:
        """For each thing that was varied, the settings that compete."""
        timed, size_bytes = self._timed(), self._rows("check")["size_bytes"].iloc[0]
        knobs = {
            "NCCL setting": timed[timed["size_bytes"] == size_bytes],
            "bucket size": timed[timed["channels"].isna()],
        }
        return {knob: rows for knob, rows in knobs.items() if len(rows) > 1}

    def _leaders(self, rows: pd.DataFrame) -> str:
        """Which of these settings is best, and why that may have two answers."""
        times = self._times()[list(rows["setting"])]
        shortest, chosen = str(times.median().idxmin()), pairs.held_out_best(times)[0]
        text = f"Over all blocks, the step is shortest with {shortest}."
        if chosen != shortest:
            text += f" In the half of the blocks used for choosing, it is shortest with {chosen}."
        if close := int((times.median() <= _CLOSE * times[shortest].median()).sum()) - 1:
            text += (
                f" Another {close} {'are' if close > 1 else 'is'} within {_CLOSE - 1:.0%} of the "
                "shortest, so a little noise changes which one comes first."
            )
        return text

    def _reply(self) -> str:
        if not (knobs := self._knobs()):
            return "Only the default could be timed, so there is nothing to compare."
        knob, rows = next(iter(knobs.items()))
        widest, shortest = rows.sort_values("busbw_gb_s").iloc[-1], rows.iloc[0]
        if widest.setting == shortest.setting:
            return f"Here, yes. The {knob} with the best bandwidth has the shortest step too."
        loses = pairs.ratio(self._times(), widest.setting, shortest.setting).wins
        return (
            f"{'No' if loses else 'These blocks cannot tell'}. The {knob} with the best bandwidth "
            f"({widest.busbw_gb_s:.3g} GB/s) gives a step of {widest.step_ms:.2f} ms, and one with "
            f"{shortest.busbw_gb_s:.3g} GB/s gives {shortest.step_ms:.2f} ms."
            + " That difference is within the noise."
            * (not loses)
        )

    def _findings(self) -> list[str]:
        times = self._times()
        compute, alone, series, step = times[list(_PARTS)].median()
        collective, size_bytes = self._rows("check").iloc[0][["collective", "size_bytes"]]
        findings = [
            self._reply(),
            *replay.findings(self._replayed, self._times()),
            f"In the median, compute alone takes {compute:.2f} ms and communication alone "
            f"{alone:.2f} ms. One after the other they take {series:.2f} ms, and overlapped "
            f"{step:.2f} ms.",
            f"The cost of communication: {pairs.communication_cost(times)}",
        ]
        if (harm := pairs.ratio(times, "default", "in series")).wins:
            findings.append(
                f"Overlap does harm under the default. The step takes {harm} as long as with no "
                "overlap, because compute and communication slow each other down."
            )
        if self._p.workload:
            findings.append(
                f"Bandwidth is measured for the step's main call, {collective} of "
                f"{format_size(size_bytes)}, on all ranks."
            )
        for knob, rows in self._knobs().items():
            widest = rows.sort_values("busbw_gb_s").iloc[-1]
            findings += [
                f"The {knob} with the best bandwidth on an idle device is {widest.setting} "
                f"({widest.busbw_gb_s:.3g} GB/s). Its step runs "
                f"{pairs.ratio(times, 'default', widest.setting)} as fast as the default's.",
                f"{self._leaders(rows)} {_verdict(*pairs.held_out_best(times[rows['setting']]))}",
            ]
        return findings + check_findings(self.table("settings"))


def _verdict(name: str, gain: Ratio) -> str:
    if name == "default":
        return "So no gain is confirmed."
    return (
        f"Chosen on half of the blocks and tested on the other half, {name} runs {gain} as fast as "
        f"the default, which {'confirms a' if gain.wins else 'does not confirm a'} gain."
    )


def _parts_figure(table: pd.DataFrame, hardware: str) -> Figure:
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


def _bandwidth_and_step_figure(timed: pd.DataFrame, compute_ms: float, hardware: str) -> Figure:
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
            "is labelled with its channel counts. More channels raise the bandwidth, but take more "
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
        knob, rivals = ("setting", same_size) if len(same_size) > 1 else ("size", table)
        rings = {
            "shortest step": ("o", rivals.sort_values("step_ms").iloc[0]),
            "best bandwidth": ("s", rivals.sort_values("busbw_gb_s").iloc[-1]),
        }
        for words, (marker, row) in rings.items():
            label = f"{knob} with the\n{words}:\n{row.setting}"
            look = {"ms": 14, "mfc": "none", "mec": style.INK, "mew": 1.3, "ls": "", "zorder": 4}
            axes.plot(row.busbw_gb_s, row.step_ms, marker=marker, label=label, **look)
        _name_points(axes, table, rings["shortest step"][1].family)
        axes.margins(x=0.08)
        style.log_axis(axes, "x")
        named = [row.step_ms for _, row in rings.values()]
        _leave_out_slowest(axes, table, [*named, *table.query("setting == 'default'")["step_ms"]])
        axes.set(xlabel="Bus bandwidth on an idle device (GB/s)", ylabel="Step time (ms)")
        style.legend_beside(axes)
    return figure


def _name_points(axes: Axes, table: pd.DataFrame, family: str) -> None:
    """The channel counts of one family, and the bucket sizes."""
    for row in table[table["family"].isin([family, "larger buckets"])].to_dict("records"):
        if row["family"] != "default":
            text = row["setting"].rpartition("/")[2].removesuffix(" buckets")
            place = row["busbw_gb_s"], row["step_ms"]
            offset = (0, 9) if row["family"] == "larger buckets" else (7, -11)
            axes.annotate(text, place, offset, textcoords="offset points", fontsize=8, zorder=5)


def _leave_out_slowest(axes: Axes, table: pd.DataFrame, kept_ms: list[float]) -> None:
    """A few starved settings would flatten the differences that matter."""
    low = axes.dataLim.ymin
    span = max([*kept_ms, float(table["step_ms"].quantile(0.75))]) - low
    if above := int((table["step_ms"] > (top := low + 1.5 * span)).sum()):
        axes.set_ylim(low - 0.08 * span, top)
        shown = table.loc[table["step_ms"] <= top, "busbw_gb_s"]
        axes.set_xlim(shown.min() / 1.25, shown.max() * 1.35)
        words = f"Not shown: {above} slower, with steps of up to {table['step_ms'].max():.3g} ms"
        axes.set_title(words, loc="left", fontsize=9)


def _channels_figure(timed: pd.DataFrame, hardware: str) -> Figure:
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


def _buckets_figure(timed: pd.DataFrame, hardware: str) -> Figure:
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
