"""Two versions of a job: how the step time changed, and what accounts for it."""

import math
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from overlapse.comparing import findings
from overlapse.comparing.intervals import Change, change
from overlapse.comparing.launches import RECORDED, Launch, NoTrace, launches_of, pace
from overlapse.core.errors import NoResultError, OverlapseError
from overlapse.core.sources import Paths
from overlapse.results.base import Figures, Results, Tables
from overlapse.results.sentences import Sentences

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from overlapse.benchmarks.comparison import Comparison

# The least standard deviation between launches of one job, as a share of the time. Launches of jobs
# that kept a GPU busy differed by up to 2.4% (docs/results.md). That for CPUs is a guess.
GPU_SPREAD, CPU_SPREAD = 0.015, 0.025
_LOOSE_SPREAD = 0.15  # Of idling, waiting and transfer, which depend on how the ranks fall in step.
_WIDEST = 0.1  # Of the step. Two runs are the same only if so large a change is ruled out.
_BY_WAITING = 0.2  # Of the change. With one late rank of two, waiting is up to half of it.
_KINDS = ("step", "part", "cause", "collective", "kernel")
_WAIT = "part", "wait"


def compare(
    before: Paths,
    after: Paths,
    *,
    collective: str | None = None,
    only: Mapping[str, Any] | None = None,
) -> "StepComparison | Comparison":
    """Did a change help? Both sides are traces or profiles, tuned jobs, or benchmarks.

    Each is a path, a pattern or a list of them, and several folders count as repeated launches.
    Traces, profiles and tuned jobs give a `StepComparison`. Benchmarks and study runs give a
    `Comparison`, for which `collective` and `only` are.
    """
    sides = {"before": before, "after": after}
    sides = {n: p if isinstance(p, str | os.PathLike) else list(p) for n, p in sides.items()}
    launches, faults = {}, {}
    for name, paths in sides.items():
        try:
            launches[name] = launches_of(paths)
        except NoTrace as error:
            faults[name] = error
    if not faults:
        if collective or only:
            raise OverlapseError("collective and only choose among benchmarks, and these are jobs")
        return StepComparison(launches["before"], launches["after"])

    from overlapse.benchmarks.comparison import Comparison
    from overlapse.benchmarks.read import read_with_notes

    try:
        if not launches:
            return Comparison(sides, collective=collective, only=only)
        read_with_notes(sides[next(iter(faults))], collective)
    except NoResultError as error:
        lines = dict.fromkeys(f"{faults[next(iter(faults))]}\n{error}".splitlines())
        raise OverlapseError("\n  ".join(["there is nothing to compare:", *lines])) from None
    raise OverlapseError(
        f"{next(iter(launches))} is a job's steps, and {next(iter(faults))} is a benchmark. "
        "Compare two of one kind."
    )


class StepComparison(Results):
    """What `compare` returns for traces, profiles and tuned jobs.

    `verdict` is faster, slower, same or unclear. Tables: changes, steps. Figures: steps, and for
    traces, changes.
    """

    _optional_figures = ("changes",)
    _meanings = {  # noqa: RUF012
        "kind": "`step`, or what it is split by: `part`, `cause`, `collective` or `kernel`.",
        "name": "Which part, cause, collective or kernel. A step is `recorded` or `unprofiled`.",
        "process": "The rank that the row is of. Empty for the mean of the ranks.",
        "before_us": "Its time in a mean step before. For a collective, with no compute beside it.",
        "after_us": "The same, after.",
        "change_us": "After less before. Negative is faster.",
        "change_low_us": "The low end of the change's 95% interval.",
        "change_high_us": "The high end of the change's 95% interval.",
        "change_pct": "The change, as a share of the whole step before, profiled or not.",
        "verdict": "`faster` or `slower` if the interval lacks zero; else `same` or `unclear`.",
        "before_count": "How often it runs in a step, before.",
        "after_count": "How often it runs in a step, after.",
        "before_bytes": "The calls' buffers in a step, added up, before.",
        "after_bytes": "The calls' buffers in a step, added up, after.",
        "side": "`before` or `after`.",
        "launch": "The folder or file that the step is from.",
        "step": "The number of a step that the verdict rests on, or of a block's first step.",
        "step_us": "The step's time, as the mean of the ranks.",
    }

    def __init__(self, before: list[Launch], after: list[Launch]) -> None:
        self._sides = {"before": before, "after": after}
        self._launches = [*before, *after]
        if len({launch.policy is None for launch in self._launches}) > 1:
            raise OverlapseError(
                "one side is a tuned job and the other is traced, and a profiler slows the steps "
                "that it records. Profile both, one under `overlapse apply`."
            )
        self._pace, self._spread = pace(before, after), GPU_SPREAD
        if any(launch.on_cpu for launch in self._launches):
            # Other processes share a CPU. The same work at another pace shows how far they can
            # move a launch, so that much of a change is not taken for the job's.
            self._spread = max(CPU_SPREAD, abs(math.log(self._pace)) / 2)
        self._traced = self._launches[0].policy is None
        self._unprofiled = all(len(launch.unprofiled_us) for launch in self._launches)

    def __repr__(self) -> str:
        return self.findings()[0]

    @property
    def hardware(self) -> str:
        return "; ".join(dict.fromkeys(launch.hardware for launch in self._launches))

    @property
    def verdict(self) -> str:
        return str(self._changes["verdict"].iloc[0])

    def problems(self) -> list[str]:
        """Files that were left out, and what is missing from the others."""
        return Sentences(dict.fromkeys(p for launch in self._launches for p in launch.problems))

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Write the tables, the figures and `comparison.html` to a folder, and return it."""
        sides = {n.title(): ", ".join(x.name for x in side) for n, side in self._sides.items()}
        return self._save_comparison(out, self.table_names, sides, self.problems())

    def _tables(self) -> Tables:
        return {"changes": lambda: self._changes, "steps": lambda: self._steps}

    def _figures(self) -> Figures:
        changes: Figures = {"changes": lambda: self._figure("changes", self._changes)}
        steps: Figures = {"steps": lambda: self._figure("steps", self._steps)}
        return steps | changes if len(self._changes) > 1 else steps

    def _figure(self, name: str, table: pd.DataFrame) -> "Figure":
        from overlapse.comparing import figures

        figure: Figure = getattr(figures, name)(table, self.hardware)
        return figure

    def _findings(self) -> list[str]:
        return findings.of_comparison(self._changes, self._steps, self._sides, self._pace)

    def _limits(self) -> list[str]:
        limits = [
            "The runs were not interleaved, so a change holds everything that differed between "
            "them: clocks, neighbours and data as well as the change of interest."
        ]
        if any(len(side) == 1 for side in self._sides.values()):
            limits.append(
                "One launch cannot show how launches differ. The interval takes them to differ by "
                f"{self._spread:.1%}, and by more where steps vary. A job that waits for "
                "its host, or shares its machine, can differ by far more: repeat it."
            )
        if self._traced:
            limits.append("The recorded steps ran under a profiler, which slows the host.")
        return limits

    @cached_property
    def _steps(self) -> pd.DataFrame:
        tables = [
            _each_step(launch.unprofiled_us if self._unprofiled else launch.times_us[[RECORDED]])
            .set_axis(["step_us"], axis=1)
            .reset_index()
            .assign(side=name, launch=launch.name)
            for name, side in self._sides.items()
            for launch in side
        ]
        return pd.concat(tables, ignore_index=True)[["side", "launch", "step", "step_us"]]

    @cached_property
    def _changes(self) -> pd.DataFrame:
        """The first row is the one that the verdict rests on."""
        tables = [self._rows("unprofiled_us")] if self._unprofiled else []
        if self._traced:
            mean = self._rows("times_us")
            if late := self._awaited(mean.set_index(["kind", "name"])["change_us"]):
                own = self._rows("times_us", late)
                mean = pd.concat([mean[mean["kind"].isin(["step", "part"])], own.iloc[1:]])
            tables.append(mean)
        table = pd.concat(tables, ignore_index=True)
        whole_us = table["before_us"].where(table["kind"] == "step").ffill()
        low_us, high_us = table["change_low_us"], table["change_high_us"]
        verdicts = [low_us > 0, high_us < 0, np.maximum(high_us, -low_us) < _WIDEST * whole_us]
        table.insert(8, "change_pct", 100 * table["change_us"] / whole_us)
        table.insert(9, "verdict", np.select(verdicts, ["slower", "faster", "same"], "unclear"))
        return table.round(3)

    def _awaited(self, changes_us: "pd.Series[float]") -> str:
        """The rank that the others wait for in the slower run, if that waiting made it slower."""
        if not (changes_us[RECORDED] and changes_us[_WAIT] / changes_us[RECORDED] > _BY_WAITING):
            return ""
        slower = self._sides["after" if changes_us[RECORDED] > 0 else "before"]
        waits = pd.concat(x.times_us[_WAIT] for x in slower).groupby("process").mean()
        late = str(waits.idxmin())
        everywhere = all(late in x.times_us.index for x in self._launches)
        return late if everywhere and waits.min() < waits.mean() / 2 else ""

    def _rows(self, source: str, process: str = "") -> pd.DataFrame:
        """From one of the launches' tables: of one process, or of the mean of all."""
        keys = list(dict.fromkeys(key for x in self._launches for key in getattr(x, source)))
        sides = [
            [
                _each_step(getattr(x, source), process).reindex(columns=keys).fillna(0).to_numpy()
                for x in side
            ]
            for side in self._sides.values()
        ]
        rows = []
        for place, key in enumerate(keys):
            before, after = ([steps[:, place] for steps in side] for side in sides)
            steady = key[0] in ("step", "kernel") or key[1] == "compute"
            spread = self._spread if steady else _LOOSE_SPREAD
            rows.append((*key, process, *change(before, after, spread, key[0] == "step")))
        table = pd.DataFrame(rows, columns=["kind", "name", "process", *Change._fields])
        for column, amounts, kinds in (
            ("count", "counts", ["collective", "kernel"]),
            ("bytes", "sizes_bytes", ["collective"]),
        ):
            for name, side in self._sides.items():
                means = [_means(getattr(launch, amounts), process) for launch in side]
                mean = pd.Series([fmean(own.get(key, 0) for own in means) for key in keys])
                table[f"{name}_{column}"] = mean.where(table["kind"].isin(kinds))
        return table.iloc[np.lexsort((-table["change_us"].abs(), table["kind"].map(_KINDS.index)))]


def _each_step(table: pd.DataFrame, process: str = "") -> pd.DataFrame:
    own = table[table.index.get_level_values("process") == process] if process else table
    return own.groupby(level="step").mean()


def _means(table: pd.DataFrame, process: str) -> dict[Any, float]:
    return dict(_each_step(table, process).mean()) if table.size else {}
