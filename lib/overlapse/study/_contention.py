"""Phase 2: all-reduce beside matrix products."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from overlapse._collectives import format_size
from overlapse._machine import Machine
from overlapse.plots import _sweeps
from overlapse.study import _pairs
from overlapse.study._baseline import SweepParameters, check_findings, with_bandwidths
from overlapse.study._parameters import parameter, whole
from overlapse.study._phase import Phase

# The share of the time for which matrix products run.
LOADS = {"idle": 0.0, "low": 0.25, "medium": 0.5, "high": 1.0}


@dataclass(frozen=True, kw_only=True)
class ContentionParameters(SweepParameters):
    blocks: int = parameter(6, whole(4))
    stress_matrix_size: int | None = parameter(None, whole(16, 32768))

    def defaults_for(self, machine: Machine) -> dict[str, Any]:
        matrix_size = 4096 if machine.backend == "nccl" else 384
        return super().defaults_for(machine) | {"stress_matrix_size": matrix_size}


class Contention(Phase[ContentionParameters]):
    """All-reduce under low, medium and high matrix-product stress, beside an idle device.

    Tables: summary, samples. Figures: bandwidth, slowdown.
    """

    _name = "contention"
    _title = "Contention"
    _question = "How much does compute on the same device slow all-reduce?"
    _method_limits = (
        "The stress is one kind of work: square matrix products in the ranks' own processes.",
        "This times the collective alone. What it costs the compute shows in the iteration proxy.",
    )
    _parameter_type = ContentionParameters

    def _launches(self) -> None:
        stress = {"loads": LOADS, "matrix_size": self._p.stress_matrix_size}
        self._launch("_sampling:sweep", **self._p.sweep(), **stress)

    def _tables(self) -> dict[str, Callable[[], pd.DataFrame]]:
        return {"summary": self._summary, "samples": lambda: self._rows("block")}

    def _figures(self) -> dict[str, Callable[[], Figure]]:
        samples = with_bandwidths(self.table("samples"), self._machine.ranks)
        return {
            "bandwidth": lambda: _sweeps.bandwidth_under_stress(samples, self.hardware),
            "slowdown": lambda: _sweeps.slowdown(self.table("summary"), self.hardware),
        }

    def _summary(self) -> pd.DataFrame:
        samples, rows = self.table("samples"), []
        load = samples.groupby("stress")["load_pct"].median()
        for (size_bytes, setting), cell in samples.groupby(["size_bytes", "setting"]):
            times = _pairs.by_block(cell, "stress", "time_us")
            rows += [
                {"size_bytes": size_bytes, "setting": setting, "stress": level}
                | {"load_pct": load[level], "time_us": times[level].median()}
                | _pairs.columns("slowdown", _pairs.ratio(times, level, "idle"))
                for level in LOADS
            ]
        table = with_bandwidths(pd.DataFrame(rows), self._machine.ranks)
        return table.assign(collective="all_reduce", ranks=self._machine.ranks)

    def _findings(self) -> list[str]:
        summary, findings = self.table("summary"), []
        for level in list(LOADS)[1:]:
            rows = summary[(summary["setting"] == "default") & (summary["stress"] == level)]
            last = rows.iloc[-1]
            findings.append(
                f"Under {level} stress (products running {last.load_pct:.0f}% of the time) the "
                f"default takes {statistics.geometric_mean(rows['slowdown']):.2f}x its idle time "
                f"over all sizes, and {last.slowdown:.2f}x at {format_size(last.size_bytes)} "
                f"(95% interval {last.slowdown_low:.2f} to {last.slowdown_high:.2f})."
            )
        return findings + check_findings(self._rows("check"))
