"""Phase 1: all-reduce on an idle device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from overlapse._collectives import bus_factor, format_size
from overlapse._machine import Machine
from overlapse.plots import _sweeps
from overlapse.study import _pairs
from overlapse.study._parameters import Parameters, check_order, parameter, positive, size, whole
from overlapse.study._phase import Phase

USED = ["status", "used_algorithm", "used_protocol", "used_channels", "wrong"]


@dataclass(frozen=True, kw_only=True)
class SweepParameters(Parameters):
    min_size: int = parameter("1KiB", size)
    max_size: int | None = parameter(None, size)
    size_factor: int = parameter(4, whole(2))
    blocks: int = parameter(10, whole(4))
    block_ms: float | None = parameter(None, positive)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order("min_size", self.min_size, "max_size", self.max_size)

    def defaults_for(self, machine: Machine) -> dict[str, Any]:
        largest = 2**28 if machine.backend == "nccl" and machine.sharing != "sockets" else 2**24
        return {
            "max_size": max(largest, self.min_size),
            "block_ms": 4 if machine.backend == "nccl" else 40,
        }

    def sweep(self) -> dict[str, Any]:
        """Arguments for the ranks."""
        assert self.max_size is not None
        sizes = [self.min_size]
        while sizes[-1] < self.max_size:
            sizes.append(min(self.max_size, sizes[-1] * self.size_factor))
        return {"sizes": sizes, "blocks": self.blocks, "block_ms": self.block_ms}


def with_bandwidths(table: pd.DataFrame, ranks: int) -> pd.DataFrame:
    algbw = table["size_bytes"] / table["time_us"] / 1e3
    return table.assign(algbw_gb_s=algbw, busbw_gb_s=algbw * bus_factor("all_reduce", ranks))


def check_findings(checks: pd.DataFrame) -> list[str]:
    findings = []
    for status, words in (("wrong", "gave WRONG sums"), ("unavailable", "unavailable here")):
        if names := list(checks.loc[checks["status"] == status, "setting"].unique()):
            findings.append(f"Not timed, since {words}: {', '.join(names)}.")
    return findings


class Baseline(Phase[SweepParameters]):
    """All-reduce latency and bandwidth by size, for the default and each algorithm and protocol.

    Tables: summary, samples. Figures: latency, bandwidth.
    """

    _name = "baseline"
    _title = "Baseline"
    _question = "How fast is all-reduce on an idle device, and is the default the fastest setting?"
    _method_limits = (
        "Calls run back to back on one buffer, in place, so small ones stay in cache.",
        "Nothing else runs on the device, which is never so in training.",
    )
    _parameter_type = SweepParameters

    def _launches(self) -> None:
        self._launch("_sampling:sweep", **self._p.sweep(), loads={"idle": 0}, matrix_size=0)

    def _tables(self) -> dict[str, Callable[[], pd.DataFrame]]:
        return {
            "summary": self._summary,
            "samples": lambda: self._rows("block").drop(columns=["stress", "load_pct"]),
        }

    def _figures(self) -> dict[str, Callable[[], Figure]]:
        samples = with_bandwidths(self.table("samples"), self._machine.ranks)
        return {
            "latency": lambda: _sweeps.latency(samples, self.hardware),
            "bandwidth": lambda: _sweeps.bandwidth(samples, self.hardware),
        }

    def _times(self) -> dict[Any, pd.DataFrame]:
        groups = self.table("samples").groupby("size_bytes")
        return {size: _pairs.by_block(rows, "setting", "time_us") for size, rows in groups}

    def _summary(self) -> pd.DataFrame:
        timed = pd.DataFrame(
            {"size_bytes": size_bytes, "setting": name, "time_us": times[name].median()}
            | _pairs.columns("speedup", _pairs.ratio(times, "default", name))
            for size_bytes, times in self._times().items()
            for name in times.columns
        )
        checks = self._rows("check")[["size_bytes", "setting", *USED]]
        table = checks.merge(with_bandwidths(timed, self._machine.ranks), how="left")
        return table.assign(collective="all_reduce", ranks=self._machine.ranks)

    def _findings(self) -> list[str]:
        summary, times = self.table("summary"), self._times()
        default = summary[summary["setting"] == "default"]
        small, peak = default.iloc[0], default.sort_values("busbw_gb_s").iloc[-1]
        findings = [
            f"By default, {format_size(small.size_bytes)} takes {small.time_us:.1f} µs, and bus "
            f"bandwidth peaks at {peak.busbw_gb_s:.3g} GB/s at {format_size(peak.size_bytes)}."
        ]
        if summary["setting"].nunique() > 1:
            # The intervals are widened for the number of sizes, at each of which luck could win.
            bests = {s: _pairs.held_out_best(t, 1 - 0.05 / len(times)) for s, t in times.items()}
            wins = [
                f"{format_size(size_bytes)} ({name}, {gain.value:.2f}x)"
                for size_bytes, (name, gain) in bests.items()
                if gain.wins
            ]
            findings.append(
                f"Chosen on half of the blocks and checked on the rest, a forced setting beats the "
                f"default at {len(wins)} of {len(times)} sizes"
                f"{': ' if wins else ''}{', '.join(wins)}."
            )
        return findings + check_findings(summary)
