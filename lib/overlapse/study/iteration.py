"""Phase 3: a training step whose all-reduces overlap its compute."""

import pandas as pd

from overlapse.core.collectives import format_size
from overlapse.core.stats import Ratio
from overlapse.results import pairs
from overlapse.results.base import Figures, Tables
from overlapse.study import iteration_figures as figures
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
            "bandwidth-and-step": lambda: figures.bandwidth_and_step(timed, compute_ms, label),
            "parts": lambda: figures.parts(self.table("parts"), label),
        }
        if timed["size_bytes"].nunique() > 1:
            makers["buckets"] = lambda: figures.buckets(timed, label)
        if timed["channels"].notna().any():
            makers["channels"] = lambda: figures.channels(timed, label)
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
