"""Phase 3: a training step whose all-reduces overlap its compute."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from overlapse._machine import Machine
from overlapse._settings import MAX_CHANNELS
from overlapse._workloads import ProxyShape
from overlapse.plots import _steps
from overlapse.study import _pairs
from overlapse.study._parameters import Parameters, parameter, positive, several, size, whole
from overlapse.study._phase import Phase
from overlapse.study._sweeps import USED, check_findings, with_bandwidths

_PARTS = ("compute alone", "communication alone", "in series", "default")


@dataclass(frozen=True, kw_only=True)
class ProxyParameters(Parameters):
    layers: int = parameter(12, whole(1, 512))
    matrix_size: int | None = parameter(None, whole(16, 32768))
    products: int = parameter(1, whole(1, 512))
    size: int | None = parameter(None, size)

    def defaults_for(self, machine: Machine) -> dict[str, Any]:
        if machine.backend == "nccl":
            return {"matrix_size": 4096, "size": "4MiB"}
        return {"matrix_size": 384, "size": "256KiB"}

    def shape(self) -> dict[str, Any]:
        assert self.matrix_size is not None
        assert self.size is not None
        shape = ProxyShape(
            layers=self.layers,
            matrix_size=self.matrix_size,
            products=self.products,
            size_bytes=self.size,
        )
        return dataclasses.asdict(shape)


@dataclass(frozen=True, kw_only=True)
class IterationParameters(ProxyParameters):
    channels: tuple[int, ...] = parameter((2, 4, 8, 16, 32), several(whole(1, MAX_CHANNELS)))
    blocks: int = parameter(8, whole(4))
    block_ms: float = parameter(100.0, positive)


class IterationProxy(Phase[IterationParameters]):
    """Step time by setting and bucket size, beside each one's bandwidth on an idle device.

    Tables: parts, settings, samples. Figures: parts, bandwidth-and-step, buckets, and with NCCL
    channels.
    """

    _name = "iteration-proxy"
    _title = "Iteration proxy"
    _question = "Does the setting with the best bandwidth give the shortest training step?"
    _method_limits = (
        "The proxy has equal layers, no optimizer and no data loading, so a real step dilutes it.",
        "These blocks are short. On a GPU at its power limit they overstate a gain, which the "
        "tuner's longer blocks do not.",
    )
    _parameter_type = IterationParameters

    def _launches(self) -> None:
        effort = {"blocks": self._p.blocks, "block_ms": self._p.block_ms}
        self._launch(
            "_iteration:iteration", shape=self._p.shape(), channels=self._p.channels, **effort
        )

    def _tables(self) -> dict[str, Callable[[], pd.DataFrame]]:
        return {
            "parts": self._parts,
            "settings": self._settings,
            "samples": lambda: self._rows("block"),
        }

    def _figures(self) -> dict[str, Callable[[], Figure]]:
        timed, label = self._timed(), self.hardware
        compute_ms = self._times()["compute alone"].median()
        figures = {
            "bandwidth-and-step": lambda: _steps.bandwidth_and_step(timed, compute_ms, label),
            "parts": lambda: _steps.parts(self.table("parts"), label),
            "buckets": lambda: _steps.buckets(timed, label),
        }
        if timed["channels"].notna().any():
            figures["channels"] = lambda: _steps.channels(timed, label)
        return figures

    def _times(self) -> pd.DataFrame:
        return _pairs.by_block(self.table("samples"), "setting", "step_ms")

    def _parts(self) -> pd.DataFrame:
        times = self._times()[list(_PARTS)].rename(columns={"default": "overlapped"})
        return pd.DataFrame({"part": list(times.columns), "step_ms": list(times.median())})

    def _settings(self) -> pd.DataFrame:
        times = self._times()
        table = self._rows("check")[
            ["setting", "algorithm", "protocol", "channels", "size_bytes", *USED]
        ]
        isolated = self._rows("isolated").groupby("setting")["time_us"].median().reset_index()
        steps = pd.DataFrame(
            {"setting": name, "step_ms": times[name].median()}
            | _pairs.columns("speedup", _pairs.ratio(times, "default", name))
            for name in times.columns
        )
        table = with_bandwidths(table.merge(isolated, how="left"), self._machine.ranks)
        return table.merge(steps, how="left").sort_values("step_ms", ignore_index=True)

    def _timed(self) -> pd.DataFrame:
        table = self.table("settings")
        return table[table["status"] == "ok"]

    def _answer(self) -> dict[str, str]:
        return {"cost": _pairs.communication_cost(self._times())}

    def _findings(self) -> list[str]:
        times, timed = self._times(), self._timed()
        compute, alone, series, step = times[list(_PARTS)].median()
        findings = [
            f"Compute alone takes {compute:.2f} ms and communication alone {alone:.2f} ms. In "
            f"series they take {series:.2f} ms, and overlapped {step:.2f} ms.",
            f"What communication costs the step: {self._answer()['cost']}",
        ]
        knobs = {
            "NCCL setting": timed[timed["size_bytes"] == self._p.size],
            "bucket size": timed[timed["channels"].isna()],
        }
        for knob, rows in knobs.items():
            if len(rows) > 1:
                widest = rows.sort_values("busbw_gb_s").iloc[-1]
                name, gain = _pairs.held_out_best(times[list(rows["setting"])])
                best = rows.set_index("setting")["busbw_gb_s"][name]
                verdict = (
                    f"The shortest step comes from {name} ({best:.3g} GB/s): {gain} as fast as the "
                    "default, on blocks that played no part in choosing it."
                    if gain.wins
                    else f"No {knob} shortens the default's step beyond noise."
                )
                findings.append(
                    f"The {knob} with the best isolated bandwidth is {widest.setting} "
                    f"({widest.busbw_gb_s:.3g} GB/s), whose step runs {widest.speedup:.3f}x as "
                    f"fast as the default's. {verdict}"
                )
        return findings + check_findings(self.table("settings"))
