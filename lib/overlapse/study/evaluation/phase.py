"""The evaluation: every way of choosing a policy, on a fixed suite, against the oracle."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from overlapse.core.stats import Ratio
from overlapse.results import pairs
from overlapse.results.base import Figures, Tables
from overlapse.study.evaluation import figures
from overlapse.study.parameters import EvaluationParameters
from overlapse.study.phase import Phase
from overlapse.tuner.describe import in_words
from overlapse.workloads.shapes import SUITE

_METHODS = ("best bandwidth", "channel cap", "static", "epsilon-greedy", "online", "oracle")
_LEARNERS = ("epsilon-greedy", "online")
Block = Mapping[str, Any]  # Of a learner's steps, under one policy.


class Evaluation(Phase[EvaluationParameters]):
    """Compares six ways of choosing a policy with NCCL's default, on each workload of a suite.

    Tables: summary, speedups, learning, samples. Figures: speedups, cost-removed, learning-curves.
    """

    _name = "evaluation"
    _title = "Evaluation"
    _question = "How close does tuning come to the best possible policy, and what does it cost?"
    _caveats = (
        "The oracle picks from a finite list by noisy timings, so on fresh blocks another method "
        "can beat it.",
        "Each online method runs once on each workload. So the intervals cover the timing of the "
        "policy that it chose, but not its luck in choosing.",
        "To add up time lost and saved, each step counts with its policy's time from paired "
        "blocks. The tuner's own time on the host is listed separately, because it lengthens a "
        "step only if the GPU is waiting for the host.",
        "FSDP2 cannot run a step without communicating, so its cost of communication is unknown.",
    )
    _parameter_type = EvaluationParameters
    _task = "overlapse.study.evaluation.in_ranks:evaluate"

    @property
    def _workloads(self) -> list[str]:
        return [name for name in SUITE if name in self._p.workloads]

    def _chosen(self, workload: str) -> dict[str, str]:
        rows = self._rows(f"{workload} choices")
        return dict(zip(rows["method"], rows["setting"], strict=True))

    @cached_property
    def _finals(self) -> dict[str, pd.DataFrame]:
        """For each workload, a row for each fresh block and a column for each method."""
        finals = {}
        for workload in self._workloads:
            times = pairs.by_block(self._rows(f"{workload} final"), "setting", "step_ms")
            names = self._chosen(workload) | {"compute alone": "compute alone"}
            finals[workload] = pd.DataFrame({m: times[s] for m, s in names.items() if s in times})
        return finals

    def _costs(self, workload: str) -> dict[str, float]:
        """Each policy's step time, from the longest blocks that it ran in."""
        costs: dict[str, float] = {}
        for stage in ("final", "leaders", "grid"):
            if len(rows := self._rows(f"{workload} {stage}")):
                logs = np.log(pairs.by_block(rows, "setting", "step_ms"))
                means = pd.DataFrame(logs).mean()
                # The stages are tied together by the policies that they share.
                shared = [
                    math.log(costs[name]) - means[name] for name in means.index if name in costs
                ]
                shift = float(np.mean(shared)) if shared else 0
                costs = {str(name): math.exp(mean + shift) for name, mean in means.items()} | costs
        return costs

    def _suite_ratio(self, over: str, under: str) -> Ratio:
        """The geometric mean over the workloads, whose n-th blocks together make one block."""
        blocks = pd.concat([times[[over, under]] for times in self._finals.values()])
        return pairs.ratio(blocks.groupby(level=0).agg(geometric_mean), over, under)

    def _tables(self) -> Tables:
        return {
            "summary": self._summary,
            "speedups": self._speedups,
            "learning": lambda: self._learned[0],
            "samples": lambda: pd.concat(
                [self._rows(f"{name} final").assign(workload=name) for name in self._workloads],
                ignore_index=True,
            ).rename(columns={"setting": "policy"}),
        }

    def _figures(self) -> Figures:
        speedups, label = self.table("speedups"), self.hardware
        overall = self.table("summary").assign(workload="geometric mean")
        return {
            "speedups": lambda: figures.speedups(pd.concat([speedups, overall]), label),
            "cost-removed": lambda: figures.cost_removed(speedups, label),
            "learning-curves": lambda: figures.learning(*self._learned, label),
        }

    def _speedups(self) -> pd.DataFrame:
        rows = []
        for workload, times in self._finals.items():
            cost = math.nan  # The share of the default's step that communication takes.
            if "compute alone" in times:
                alone = pairs.ratio(times, "default", "compute alone")
                cost = pairs.share_saved(alone) if alone.wins else math.nan
            for method in (method for method in _METHODS if method in times):
                gain = pairs.ratio(times, "default", method)
                rows.append(
                    {"workload": workload, "method": method}
                    | {"default_ms": times["default"].median(), "step_ms": times[method].median()}
                    | pairs.columns("speedup", gain)
                    | {"cost_removed_pct": 100 * pairs.share_saved(gain) / cost}
                    | {"policy": self._chosen(workload)[method]}
                )
        table = pd.DataFrame(rows)
        return table.assign(in_words=table["policy"].map(in_words))

    def _summary(self) -> pd.DataFrame:
        worst = self.table("speedups").groupby("method", sort=False)["speedup"].min()
        rows = []
        for method in map(str, worst.index):
            gap = 1 if method == "oracle" else self._suite_ratio(method, "oracle").value
            rows.append(
                {"method": method}
                | pairs.columns("speedup", self._suite_ratio("default", method))
                | {"worst_speedup": worst[method], "behind_oracle_pct": 100 * (gap - 1)}
            )
        return pd.DataFrame(rows)

    @cached_property
    def _learned(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A row for each learner and workload, and their curves of the time saved."""
        rows, curves = [], []
        for workload in self._workloads:
            costs, chosen = self._costs(workload), self._chosen(workload)
            default_ms, oracle_ms = costs["default"], costs[chosen["oracle"]]
            steps = {
                "oracle": pd.Series(oracle_ms, pd.RangeIndex(1, self._p.budget + 1, name="step"))
            }
            for method in _LEARNERS:
                blocks = self._rows(f"{workload} {method}")["blocks"][0]
                steps[method] = step_times(blocks, costs, self._p.budget)
                saved = (default_ms - steps[method]).cumsum()
                rows.append(
                    {"workload": workload, "method": method}
                    | _settled(blocks)
                    | {"lost_ms": (steps[method] - oracle_ms).sum()}
                    | {"lost_pct": 100 * (steps[method].mean() / oracle_ms - 1)}
                    | {"payback_step": payback_step(saved, default_ms - costs[chosen[method]])}
                )
            curves += [
                (1 - times / default_ms)
                .cumsum()
                .rename("saved_steps")
                .reset_index()
                .assign(workload=workload, method=method)
                for method, times in steps.items()
            ]
        return pd.DataFrame(rows), pd.concat(curves, ignore_index=True)

    def _answer(self) -> dict[str, str]:
        return {"evaluation": self._findings()[0]}

    def _lead(self) -> str:
        return (
            f"Over {_workload_count(len(self._workloads))}, tuning during the run made a step "
            f"{self._suite_ratio('default', 'online').value:.3f}x as fast on average, on "
            f"{self.hardware}. The suite has only proxies and small models, so your own job will "
            "gain more or less."
        )

    def _findings(self) -> list[str]:
        summary, learning = self.table("summary").set_index("method"), self.table("learning")
        online = self.table("speedups").query("method == 'online'").set_index("workload")
        ours, theirs = (learning[learning["method"] == m] for m in ("online", "epsilon-greedy"))
        others = [f"{m} {summary['speedup'][m]:.3f}x" for m in summary.index if m != "online"]
        gap = self._suite_ratio("online", "oracle")
        hindsight = self.table("speedups").groupby("workload")["speedup"].max()
        findings = [
            f"The online tuner's policies are {self._suite_ratio('default', 'online')} as fast as "
            f"the default, in the geometric mean over {_workload_count(len(online))}. Their steps "
            f"take {gap.value:.3f}x as long as under the best known policy, the oracle's. "
            f"Searching makes the first {self._p.budget} steps {ours['lost_pct'].mean():.1f}% "
            "longer than the oracle's.",
            f"The other methods' speed-ups: {', '.join(others)}.",
            f"The online tuner wins beyond noise on {(online['speedup_low'] > 1).sum()} of the "
            f"workloads. Its best is {online['speedup'].idxmax()} at "
            f"{online['speedup'].max():.3f}x, and its worst {online['speedup'].idxmin()} at "
            f"{online['speedup'].min():.3f}x.",
            f"It settles by step {ours['settled_step'].max():.0f}, on policies whose steps take "
            f"{gap} as long as the oracle's.",
            "Picking each workload's best method afterwards would give "
            f"{geometric_mean(hindsight):.3f}x. That figure also counts lucky timings.",
            f"Epsilon-greedy's search makes the first {self._p.budget} steps "
            f"{theirs['lost_pct'].mean():.1f}% longer than the oracle's, on average.",
            f"Once settled, the online tuner uses {ours['settled_host_pct'].max():.2f}% of the "
            f"time on the host, as measured on {self._p.workloads[0]}.",
        ]
        if len(paid := ours["payback_step"].dropna()):
            findings.append(
                f"It pays for itself on {_workload_count(len(paid))}: in the median by step "
                f"{paid.median():.0f}, and at the latest by step {paid.max():.0f}."
            )
        if "channel cap" in (mixed := self._finals.get("mixed", pd.DataFrame())):
            lead = pairs.ratio(mixed, "channel cap", "online")
            findings.append(
                f"On the mixed workload its policy is {lead} as fast as the best channel cap."
            )
        return findings


def _workload_count(count: int) -> str:
    return f"{count} workload{'s' * (count != 1)}"


def step_times(blocks: Sequence[Block], cost_ms: Mapping[str, float], horizon: int) -> pd.Series:
    """The time charged for each step up to `horizon`, with the last policy kept once blocks end.

    A step is charged its policy's time in paired blocks. The learner's own clock would not do,
    since the machine drifts by more between two runs than the learners differ.
    """
    times = [cost_ms["default"]]  # The first step has no start.
    for block in blocks:
        times += [cost_ms[block["policy"]]] * block["steps"]
    times += [cost_ms[blocks[-1]["policy"]]] * (horizon - len(times))
    return pd.Series(times[:horizon], index=pd.RangeIndex(1, horizon + 1, name="step"))


def payback_step(saved_ms: pd.Series, gain_ms: float) -> float:
    """The step from which the time saved stays above zero; NaN if the last policy saves none."""
    if gain_ms <= 0:
        return math.nan
    if saved_ms.iloc[-1] <= 0:
        return len(saved_ms) + math.floor(-float(saved_ms.iloc[-1]) / gain_ms) + 1
    return int(np.flatnonzero(saved_ms <= 0).max(initial=-1)) + 2


def _settled(blocks: Sequence[Block]) -> dict[str, float]:
    after = [block for block in blocks if block["stage"] == "settled"]
    whole = after[0] if after and after[0]["steps"] > 1 else None
    return {
        "settled_step": after[0]["step"] if after else math.nan,
        "learning_host_ms": sum(block["own_ms"] for block in blocks if block not in after),
        "settled_host_pct": 100 * whole["own_ms"] / whole["total_ms"] if whole else math.nan,
    }
