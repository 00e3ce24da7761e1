"""Phase 1: collectives on an idle device."""

import contextlib
import math
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from overlapse.benchmarks.stalls import CELL, stall_findings, stalled
from overlapse.core.collectives import COLLECTIVES, format_size
from overlapse.core.errors import OverlapseError, first_few
from overlapse.core.files import append_line
from overlapse.core.machine import Machine
from overlapse.doctor.gpus import check_links, nvidia_smi
from overlapse.launch.tasks import nccl_logs
from overlapse.plugin import nccl_debug
from overlapse.results import pairs
from overlapse.results.base import Figures, Tables
from overlapse.study import sweep_figures as figures
from overlapse.study.parameters import SweepParameters
from overlapse.study.phase import Phase
from overlapse.study.sweeps import (
    USED,
    check_findings,
    cut_short,
    described,
    import_files,
    under_main_setting,
    with_bandwidths,
)

_SINGLE = [*CELL[:2], "calls", "median_us", "p95_us", "rank_spread_us"]
_CHOICES = [*CELL[:2], "default_ran", "default_channels", "best", "loss", "loss_low", "loss_high"]


def _setting(label: str | None, _: Path) -> str:
    return "default" if label is None or label.lower() == "auto" else label.lower()


def _topology(logs: Path) -> list[dict[str, str]]:
    """The links between this machine's GPUs, and the transports that NCCL's logs name."""
    rows = []
    with contextlib.suppress(OverlapseError):  # Some containers hide the topology.
        links = check_links(nvidia_smi("topo", "-m"))
        rows += [{"what": "Links between GPUs", "found": link.text.rstrip(".")} for link in links]
    if transports := nccl_debug.transports(nccl_logs(logs)):
        rows.append({"what": "NCCL's transports", "found": ", ".join(transports)})
    return rows


class Baseline(Phase[SweepParameters]):
    """Time and bandwidth by size, for the default and each algorithm, protocol and channel count.

    Tables: summary, choices, model, single-calls, topology, samples. Figures: latency, bandwidth,
    and where there is more than the default, loss and ring-and-tree.
    """

    _name = "baseline"
    _title = "Baseline"
    _question = (
        "How fast are collectives on an idle device, and is the default the fastest setting?"
    )
    _caveats = (
        "Calls are timed back to back. A single call takes longer, because it also pays for its "
        "launch.",
        "Nothing else runs on the device here. In training, compute does.",
    )
    _optional_figures = ("loss", "ring-and-tree")
    _parameter_type = SweepParameters
    _task = "overlapse.study.sweep_in_ranks:baseline"

    def _import(self, asked: SweepParameters) -> tuple[Machine, list[dict[str, Any]]] | None:
        if asked.paths is None:
            return None
        return import_files(asked, "setting", _setting)

    def _launches(self) -> None:
        super()._launches()
        if self._machine.backend == "nccl" and self._rows("topology").empty:
            record = {"key": "topology", "rows": _topology(self._run.folder(self._name) / "logs")}
            append_line(self._run.samples_file(self._name), record)
            del self._records

    def _tables(self) -> Tables:
        return {
            "summary": self._summary,
            "choices": self._choices,
            "model": self._model,
            "single-calls": lambda: self._rows("single").reindex(columns=_SINGLE),
            "topology": lambda: self._rows("topology").reindex(columns=["what", "found"]),
            "samples": lambda: described(self._rows("block"), self._machine, self._p.dtype),
        }

    def _figures(self) -> Figures:
        samples, label = self.table("samples"), self.hardware
        makers = {
            "latency": lambda: figures.latency(samples, self.table("model"), label),
            "bandwidth": lambda: figures.bandwidth_by_setting(samples, label),
        }
        if len(choices := self.table("choices")):
            makers["loss"] = lambda: figures.loss(choices.assign(beaten=self._beaten()), label)
        if len(trees := self._tree_over_ring()):
            makers["ring-and-tree"] = lambda: figures.ring_and_tree(trees, label)
        return makers

    @cached_property
    def _times(self) -> dict[Any, pd.DataFrame]:
        """For each collective and size, a row for each block and a column for each setting."""
        groups = self.table("samples").groupby(["collective", "size_bytes"])
        ordered = sorted(
            groups, key=lambda group: (COLLECTIVES.index(str(group[0][0])), group[0][1])
        )
        return {key: pairs.by_block(rows, "setting", "time_us") for key, rows in ordered}

    @cached_property
    def _steady(self) -> dict[Any, pd.DataFrame]:
        """As `_times`, with gaps for what a stall has spoilt."""
        if self._machine.source:
            return self._times
        samples = self.table("samples")
        spoilt = samples[stalled(samples) | cut_short(samples)]
        steady = {key: times.copy() for key, times in self._times.items()}
        for collective, size_bytes, setting, block in spoilt[[*CELL, "block"]].to_numpy():
            steady[collective, size_bytes].at[block, setting] = math.nan
        return steady

    def _summary(self) -> pd.DataFrame:
        rows, paired = [], not self._machine.source
        for (collective, size_bytes), times in self._times.items():
            steady = self._steady[collective, size_bytes]
            for name, time_us in times.median().items():
                row = dict(zip(CELL, (collective, size_bytes, name), strict=True))
                row["time_us"] = time_us
                if "default" in times:
                    row |= pairs.compared("speedup", steady, "default", str(name), paired)
                rows.append(row)
        timed = with_bandwidths(pd.DataFrame(rows), self._machine.ranks)
        if self._machine.source:
            return timed.reindex(columns=[*timed, *USED]).assign(status="ok")
        return self._rows("check")[[*CELL, *USED]].merge(timed, how="left")

    def _defaults(self) -> dict[str, pd.DataFrame]:
        """Each collective's curve under the default, or under a file's first setting without it."""
        summary = self.table("summary").dropna(subset="time_us")
        groups = summary.groupby("collective", sort=False)
        return {str(collective): under_main_setting(rows) for collective, rows in groups}

    def _choices(self) -> pd.DataFrame:
        """What the default ran at each size, and its time over that of the best setting."""
        contested = {key: t for key, t in self._steady.items() if "default" in t and t.shape[1] > 1}
        logged = self.table("summary").set_index(CELL)[USED[1:4]].dropna()
        used = dict(zip(logged.index, logged.itertuples(index=False), strict=True))
        rows = []
        for key, times in contested.items():
            ran = used.get((*key, "default"), ())
            row = dict(zip(CELL[:2], key, strict=True)) | {"default_ran": "/".join(ran[:2])}
            row["default_channels"] = ran[2] if ran else math.nan
            if self._machine.source:
                best = str(times.median().idxmin())
                loss = pairs.compared("loss", times, "default", best, paired=False)
            else:  # The intervals are widened, since luck could win at any of the sizes.
                twins = [n for n in times if n != "default" and used.get((*key, n)) == ran]
                rivals = times.drop(columns=twins)
                best, gain = pairs.held_out_best(rivals, 1 - 0.05 / len(contested))
                loss = pairs.columns("loss", gain)
            rows.append(row | {"best": best} | loss)
        return pd.DataFrame(rows, columns=_CHOICES)

    def _model(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"collective": collective, "peak_busbw_gb_s": curve["busbw_gb_s"].max()}
            | latency_and_bandwidth(curve)
            | {"half_bandwidth_bytes": size_reaching(curve, 0.5)}
            for collective, curve in self._defaults().items()
        )

    def _tree_over_ring(self) -> pd.DataFrame:
        """For all-reduce, the time of each algorithm's best setting."""
        rows = self.table("summary").query("collective == 'all_reduce'").dropna(subset="time_us")
        algorithms = rows["setting"].str.partition("/")[0] if len(rows) else rows["setting"]
        best = rows.assign(algorithm=algorithms).pivot_table(
            index="size_bytes", columns="algorithm", values="time_us", aggfunc="min"
        )
        if not {"ring", "tree"} <= set(best.columns):
            return pd.DataFrame()
        return (best["tree"] / best["ring"]).dropna().rename("ratio").reset_index()

    def _answer(self) -> dict[str, str]:
        if not self._beaten().any():
            return {}
        return {
            "best": "The baseline times one collective on an idle device, so its best setting is "
            "the one that moves data fastest. Beside compute, that setting may slow the step."
        }

    def _findings(self) -> list[str]:
        findings = []
        for collective, curve in self._defaults().items():
            small, peak = curve.iloc[0], curve.sort_values("busbw_gb_s").iloc[-1]
            findings.append(
                f"{collective} takes {small.time_us:.1f} µs for {format_size(small.size_bytes)}, "
                f"and its bus bandwidth peaks at {peak.busbw_gb_s:.2f} GB/s at "
                f"{format_size(peak.size_bytes)}."
            )
        reply, *choices = self._choice_findings()
        advice, rest = self._bucket_advice(), [*choices[2:], *findings[1:]]
        findings = [" ".join([*findings[:1], reply]), *choices[:2], *advice, *rest]
        if len(trees := self._tree_over_ring()):
            ahead = [format_size(size) for size in trees.loc[trees["ratio"] < 0.95, "size_bytes"]]
            findings.append(
                f"For all-reduce, the tree algorithm takes {geometric_mean(trees['ratio']):.2f}x "
                "as long as the ring, averaged over all sizes. "
                + (
                    f"It is at least 5% faster at {', '.join(ahead)}."
                    if ahead
                    else "At no size is it 5% faster."
                )
            )
        if len(links := self.table("topology")):
            findings += [f"{row['what']}: {row['found']}." for row in links.to_dict("records")]
        findings += list(self._rows("notes").get("text", [])) + self._stall_findings()
        return findings + check_findings(self.table("summary"), self._rows("skipped"))

    def _beaten(self) -> "pd.Series[bool]":
        choices = self.table("choices")
        return choices["loss"] > 1.05 if self._machine.source else choices["loss_low"] > 1

    def _stall_findings(self) -> list[str]:
        if self._machine.source or self.table("choices").empty:
            return []
        samples = self.table("samples")
        findings = stall_findings(samples)
        cells = samples.loc[cut_short(samples), CELL].drop_duplicates().sort_values(CELL)
        if names := [f"{s} for {c} of {format_size(n)}" for c, n, s in cells.to_numpy()]:
            findings.append(
                f"Not compared with the default: {first_few(names, 5)}. A stall left them "
                "with too few calls, so their times may be too short."
            )
        return findings

    def _choice_findings(self) -> list[str]:
        choices = self.table("choices")
        if choices.empty:
            return ["No other setting was compared with the default."]
        findings = []
        for collective, rows in choices[choices["default_ran"] != ""].groupby(
            "collective", sort=False
        ):
            ran = list(zip(rows["size_bytes"], rows["default_ran"], strict=True))
            switches = [
                f"{b} from {format_size(size)}" for (_, a), (size, b) in pairwise(ran) if a != b
            ]
            runs = ", then ".join([ran[0][1], *switches])
            findings.append(f"At the sizes measured for {collective}, the default runs {runs}.")
        beaten = choices[self._beaten()]
        how = "by 5% or more" if self._machine.source else "on fresh blocks"
        finding = (
            f"Another setting beats the default {how} at {len(beaten)} of {len(choices)} sizes"
        )
        if len(beaten):
            worst = beaten.sort_values("loss").iloc[-1]
            where = f"{worst.collective} of {format_size(worst.size_bytes)}"
            most = (
                f"The largest win is for {where}, where {worst.best} is {worst.loss:.2f}x as fast"
            )
            findings.insert(0, f"{most} as the default.")
        if doubtful := int((~self._beaten() & ~(choices["loss"] <= 1.05)).sum()):
            findings.append(
                f"At {doubtful} more size{'s' * (doubtful > 1)} another setting may lead by over "
                "5%, but the blocks are too few or too noisy to confirm it."
            )
        return [f"{finding}.", *findings]

    def _bucket_advice(self) -> list[str]:
        curve = self._defaults().get("all_reduce")
        if curve is None or math.isnan(half := size_reaching(curve, 0.5)):
            return []
        # By the model, a message n times that size gets n / (n + 1) of the bandwidth.
        unit = 1024 ** int(math.log(half, 1024))
        about = format_size(float(f"{half / unit:.2g}") * unit)
        advice = (
            f"All-reduce reaches half its peak at about {about}, so gradient buckets of "
            f"{math.ceil(4 * half / 2**20)} MiB or more should get 80% of it."
        )
        if _still_rising(curve) or curve["size_bytes"].max() < 8 * half:
            advice += " Larger sizes may have a higher peak, so take these as lower bounds."
        return [advice]


def latency_and_bandwidth(curve: pd.DataFrame) -> dict[str, float]:
    """Fit time = latency + size / bandwidth, by relative error so that every size counts alike."""
    sizes, times = (curve[name].to_numpy(float) for name in ("size_bytes", "time_us"))
    unknown = dict.fromkeys(("latency_us", "model_algbw_gb_s", "model_error_pct"), math.nan)
    if len(sizes) < 3:
        return unknown
    terms = np.stack([1 / times, sizes / sizes.max() / times], axis=1)
    (latency, slope), *_ = np.linalg.lstsq(terms, np.ones(len(sizes)), rcond=None)
    if latency <= 0 or slope <= 0:  # The sizes reach only one of the two regimes.
        return unknown
    return {
        "latency_us": latency,
        "model_algbw_gb_s": sizes.max() / slope / 1e3,
        "model_error_pct": 100 * float(np.median(np.abs(terms @ [latency, slope] - 1))),
    }


def size_reaching(curve: pd.DataFrame, share: float) -> float:
    """The size from which bandwidth stays above a share of its peak, interpolated in log size."""
    curve = curve.sort_values("size_bytes")
    logs, rates = np.log(curve["size_bytes"].to_numpy(float)), curve["algbw_gb_s"].to_numpy(float)
    peak = int(rates.argmax())
    below = np.flatnonzero(rates[:peak] < share * rates[peak])
    if not len(below):
        return math.nan
    at = slice(below[-1], below[-1] + 2)
    return float(np.exp(np.interp(share * rates[peak], rates[at], logs[at])))


def _still_rising(curve: pd.DataFrame) -> bool:
    """Whether the largest size gained over 20% on the one before, so that the peak is not seen."""
    rates = curve.sort_values("size_bytes")["algbw_gb_s"]
    return len(rates) < 2 or bool(rates.iloc[-1] > 1.2 * rates.iloc[:-1].max())
