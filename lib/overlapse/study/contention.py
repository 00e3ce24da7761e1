"""Phase 2: collectives and other work on one device, and what each costs the other."""

import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd

from overlapse.benchmarks.stalls import CELL, stall_findings, stalled
from overlapse.core.collectives import format_size
from overlapse.core.errors import OverlapseError
from overlapse.core.machine import Machine
from overlapse.core.parameters import one_of
from overlapse.results import pairs
from overlapse.results.base import Figures, Tables
from overlapse.study import sweep_figures as figures
from overlapse.study.parameters import LOADS, STRESS_KINDS, STRESS_SOURCES, ContentionParameters
from overlapse.study.phase import Phase
from overlapse.study.sweeps import (
    check_findings,
    described,
    import_files,
    under_main_setting,
    with_bandwidths,
)

_TELEMETRY = ["time_s", "utilisation_pct", "clock_mhz", "power_w"]


def _level(name: str | None, path: Path) -> str:
    """A file's level of stress, from its label or else from a word in its name."""
    if name is not None:
        return str(one_of("idle", *LOADS)(name))
    found = set(re.split(r"[^a-z]+", path.stem.lower())) & {"idle", *LOADS}
    if len(found) != 1:
        raise OverlapseError(
            f"the name of {path} does not say its stress. "
            f"Write idle={path}, or low, medium or high."
        )
    return found.pop()


class Contention(Phase[ContentionParameters]):
    """Collectives under low, medium and high stress, and what they cost that stress.

    Tables: summary, telemetry, samples. Figures: bandwidth, slowdown, and where they were measured,
    work-slowdown and telemetry.
    """

    _name = "contention"
    _title = "Contention"
    _question = "How much do a collective and other work on the same device slow each other?"
    _caveats = (
        "The stress is square matrix products, or copies of one large buffer into another. Its "
        "times are those of rank 0.",
        "Collectives run back to back here, so the work is slowed for all of the time. In training "
        "it is slowed only while one runs, which the iteration proxy shows.",
    )
    _optional_figures = ("work-slowdown", "telemetry")
    _parameter_type = ContentionParameters
    _task = "overlapse.study.sweep_in_ranks:contention"

    def _import(self, asked: ContentionParameters) -> tuple[Machine, list[dict[str, Any]]] | None:
        if asked.paths is None:
            return None
        machine, records = import_files(asked, "stress", _level)
        cells: dict[bool, set[tuple[Any, ...]]] = {True: set(), False: set()}
        for row in (row for record in records[:-1] for row in record["rows"]):
            cells[row["stress"] == "idle"].add(tuple(row[name] for name in CELL))
        if not cells[True] & cells[False]:
            raise OverlapseError(
                "a slowdown needs an idle file and a stressed one that share a collective and size"
            )
        return machine, records

    def _section_limits(self) -> list[str]:
        limits = super()._section_limits()
        if self._machine.backend == "nccl":
            limits.append(
                "Stress in the same process pauses by running a one-thread kernel, which the GPU "
                "counts as utilisation. `load_pct` and the power show the real load."
            )
        return limits

    def _tables(self) -> Tables:
        return {"summary": self._summary, "telemetry": self._telemetry, "samples": self._samples}

    def _figures(self) -> Figures:
        summary, label = self.table("summary"), self.hardware
        makers = {
            "bandwidth": lambda: figures.bandwidth_by_stress(self.table("samples"), label),
            "slowdown": lambda: figures.slowdown(summary, label),
        }
        if summary["work_slowdown"].notna().any():
            makers["work-slowdown"] = lambda: figures.work_slowdown(summary, label)
        if len(telemetry := self.table("telemetry")):
            makers["telemetry"] = lambda: figures.telemetry(telemetry, label)
        return makers

    def _samples(self) -> pd.DataFrame:
        rows = self._rows("block")
        if self._machine.source:
            stressor: Any = "stress"
        else:
            kinds = rows["stress_kind"].map(STRESS_KINDS)
            stressor = (kinds + " stress " + rows["stress_source"].map(STRESS_SOURCES)).fillna("")
        rows = rows.assign(stressor=stressor).astype({"size_bytes": int})
        rows.loc[rows["stress"] == "idle", "stressor"] = ""
        return described(rows.reset_index(drop=True), self._machine, self._p.dtype)

    def _telemetry(self) -> pd.DataFrame:
        rows = self._rows("telemetry").reindex(
            columns=["stress", "stress_kind", "stress_source", *_TELEMETRY]
        )
        return rows.assign(time_s=rows["time_s"] - rows["time_s"].min())

    def _summary(self) -> pd.DataFrame:
        samples = self.table("samples")
        work = samples.reindex(columns=["load_pct", "work_ms", "work_alone_ms"]).astype(float)
        samples = samples.assign(
            load_pct=work["load_pct"],
            work_slowdown=work["work_ms"] / work["work_alone_ms"],
            condition=samples["stressor"] + samples["stress"],
        )
        medians = samples.groupby([*CELL, "stressor", "stress", "condition"]).agg(
            load_pct=("load_pct", "mean"),
            time_us=("time_us", "median"),
            work_slowdown=("work_slowdown", "median"),
        )
        rows, paired = [], not self._machine.source
        if paired:  # Under stress, a long timing is what is being measured.
            spoilt = stalled(samples[samples["stress"] == "idle"])
            samples = samples.drop(spoilt.index[spoilt])
        for cell, timed in samples.groupby(CELL):
            times = pairs.by_block(timed, "condition", "time_us")
            own = (
                pd.DataFrame(medians.xs(cell)).reset_index().set_index("condition").to_dict("index")
            )
            if idle := own.pop("idle", None):
                rows += [
                    dict(zip(CELL, cell, strict=True))
                    | {name: row[name] for name in ("stressor", "stress", "load_pct")}
                    | {"idle_us": idle["time_us"], "time_us": row["time_us"]}
                    | pairs.compared("slowdown", times, str(condition), "idle", paired)
                    | {"work_slowdown": row["work_slowdown"]}
                    for condition, row in own.items()
                ]
        table = with_bandwidths(pd.DataFrame(rows), self._machine.ranks)
        return table.sort_values(
            "stress", key=lambda s: s.map(LOADS), kind="stable", ignore_index=True
        )

    def _findings(self) -> list[str]:
        summary = self.table("summary")
        main = under_main_setting(summary)
        findings = [_reply(main)]
        for (collective, stressor), rows in main.groupby(["collective", "stressor"]):
            largest = rows[rows["size_bytes"] == rows["size_bytes"].max()]
            overall = [
                geometric_mean(own["slowdown"]) for _, own in rows.groupby("stress", sort=False)
            ]
            loads = _listed([f"{load:.0f}%" for load in largest["load_pct"].dropna()])
            finding = (
                f"Under {_listed(list(largest['stress']))} {stressor}"
                f"{f' (busy {loads} of the time)' if loads else ''}, {collective} takes "
                f"{_each(overall)} its idle time, averaged over all sizes. At "
                f"{format_size(largest['size_bytes'].iloc[0])} it takes "
                f"{_each(largest['slowdown'])}"
            )
            if largest["work_slowdown"].notna().all():
                finding += f", and the work takes {_each(largest['work_slowdown'])} its time alone"
            findings.append(f"{finding}.")
        findings += self._gentlest(summary)
        if "process" in self._p.stress_sources and self._machine.gpu and not self._machine.source:
            state, how = ("on", "ran beside") if self._machine.mps else ("off", "took turns with")
            findings.append(
                f"MPS, which lets processes use a GPU at once, was {state}. So the other process "
                f"{how} the ranks."
            )
        if self._machine.source:
            return findings + list(self._rows("notes").get("text", []))
        findings += stall_findings(self.table("samples").query("stress == 'idle'"))
        return findings + check_findings(self._rows("check"), self._rows("skipped"))

    def _gentlest(self, summary: pd.DataFrame) -> list[str]:
        findings = []
        hardest = summary[summary["stress"] == "high"].dropna(subset="work_slowdown")
        for (collective, stressor), rows in hardest.groupby(["collective", "stressor"]):
            rows = rows[rows["size_bytes"] == rows["size_bytes"].max()].sort_values("work_slowdown")
            if len(rows) > 1:
                least, most = rows.iloc[0], rows.iloc[-1]
                findings.append(
                    f"Beside the largest {collective}, high "
                    f"{stressor} takes {least.work_slowdown:.2f}x as long as alone under "
                    f"{least.setting}, and {most.work_slowdown:.2f}x under {most.setting}."
                )
        return findings


def _reply(main: pd.DataFrame) -> str:
    """For the first collective, under the highest stress."""
    rows = main[main["stress"] == main["stress"].iloc[-1]]
    rows = rows[rows["collective"] == rows["collective"].iloc[0]]
    worst = rows.sort_values("slowdown").iloc[-1]
    largest = rows[rows["size_bytes"] == rows["size_bytes"].max()]
    text = (
        f"Under {worst.stress} stress, {worst.collective} of "
        f"{format_size(largest['size_bytes'].iloc[0])} takes {_span(largest['slowdown'])} as long "
        "as on an idle device"
    )
    if largest["work_slowdown"].notna().all():
        text += f", and the work beside it takes {_span(largest['work_slowdown'])} as long as alone"
    if worst.size_bytes < largest["size_bytes"].iloc[0]:
        text += f". The collective's largest slowdown is {worst.slowdown:.1f}x, at "
        text += format_size(worst.size_bytes)
    return f"{text}."


def _span(ratios: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{ratio:.1f}x" for ratio in (ratios.min(), ratios.max())))


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _each(ratios: Any) -> str:
    return _listed([f"{ratio:.2f}x" for ratio in ratios])
