"""The traces of a job as tables, figures, findings and a saved report."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from overlapse.core.errors import OverlapseError
from overlapse.core.runs import RESULTS_MARK, fresh_path, is_example
from overlapse.core.sources import Paths
from overlapse.results import base
from overlapse.results.base import Results
from overlapse.results.columns import explained
from overlapse.results.csv_export import csv_pieces
from overlapse.results.sentences import Sentences
from overlapse.traces import findings
from overlapse.traces.baseline import against_idle, other_gpus
from overlapse.traces.causes import COLUMNS, Causes
from overlapse.traces.folder import FIGURES, GROUPS, REPORT, TABLES, TIMELINE, WORKLOAD, Folder
from overlapse.traces.job import jobs
from overlapse.traces.meanings import MATCHED, ONE_RANKS
from overlapse.traces.overlap import SLOWDOWN_COLUMNS
from overlapse.traces.read import read_traces
from overlapse.traces.steps import STEP_COLUMNS, Steps
from overlapse.traces.tables import Tables, long_groups, shortened
from overlapse.traces.timeline import has_timeline, timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from overlapse.workloads.workload import Workload

EXAMPLE = Path(__file__).parents[1] / "data" / "trace"
_MEANINGS = {"steps": STEP_COLUMNS, "causes": COLUMNS, "calls": ONE_RANKS}
_MOST_NOTES = 12  # At the top of the report. The folder's manifest has them all.


class TraceAnalysis(Results):
    """Where a step's time goes and why, from PyTorch, NCCL Inspector or example-profiler traces.

    `paths` names files, folders or patterns; without it, a shipped trace is read. `baseline` is a
    run folder or nccl-tests output from idle GPUs. `all_ranks` vouches that no rank's file is
    missing, so that the example profiler's groups, whose size it does not write, can be counted.

    Tables: steps, causes, collectives, summary, ranks, slowdown, baseline, calls.
    Figures: steps, causes, timeline, cost, bandwidth, overlap, slowdown, waiting, baseline.
    """

    _optional_figures = FIGURES

    def __init__(
        self, paths: Paths | None = None, *, baseline: Paths | None = None, all_ranks: bool = False
    ) -> None:
        paths = None if is_example(paths) else paths
        self._shared_gpu = paths is None  # A trace does not say so.
        self._benchmarks, self._baseline_notes = None, list[str]()
        if baseline is not None:
            from overlapse.benchmarks.read import read_with_notes

            self._benchmarks, self._baseline_notes = read_with_notes(baseline)
        traces, self._skipped = read_traces(EXAMPLE if paths is None else paths)
        self._jobs = [Tables(job, all_ranks) for job in jobs(traces)]
        # Findings and figures come from the richest format that saw a call.
        self._main = next((t for t in self._jobs if len(t.job.calls)), self._jobs[0])
        self._workloads: dict[int | None, Workload | OverlapseError] = {}

    def __repr__(self) -> str:
        return f"{len(self._main.collectives):,} calls in {self.hardware}"

    @property
    def hardware(self) -> str:
        return self._main.job.hardware + " sharing one GPU" * self._shared_gpu

    def columns(self, name: str) -> dict[str, str]:
        return explained(self.table(name).columns, _MEANINGS.get(name, MATCHED))

    def _tables(self) -> base.Tables:
        return {name: partial(self._table, name) for name in TABLES}

    def _table(self, name: str) -> pd.DataFrame:
        if name == "steps":
            return self._steps.table
        if name == "causes":
            return self._causes.table if self._causes else pd.DataFrame(columns=list(COLUMNS))
        if name in ("slowdown", "baseline"):
            return self._slowdown if name == "slowdown" else self._against_idle
        parts: list[pd.DataFrame] = [getattr(tables, name) for tables in self._jobs]
        return pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)

    def _figures(self) -> base.Figures:
        main = self._main
        calls, ranks, idle = main.collectives, main.ranks, self._against_idle
        steps, causes = self._steps.table, self._table("causes")
        timed = np.append((calls["start_us"] + calls["time_us"]).notna(), len(steps) > 0)
        drawn: dict[
            str, tuple[object, Any]
        ] = {  # What each figure is drawn from, and the rows that have data for it.
            "steps": (steps, steps["step_us"] > 0),
            "causes": (causes, causes["saving_us"] > 0),
            "timeline": (self._steps, timed),
            "cost": (main.summary, main.summary["total_us"] > 0),
            "bandwidth": (calls, calls["busbw_gb_s"] > 0),
            "overlap": (ranks, ranks["overlap_pct"].notna()),
            "slowdown": (self._slowdown, self._slowdown["slowdown"].notna()),
            "waiting": (ranks, ranks["caused_wait_us"] > 0),
            "baseline": (idle, idle["idle_us"].notna()),
        }
        return {
            name: partial(self._figure, name, source)
            for name, (source, has_data) in drawn.items()
            if has_data.any()
        }

    def _figure(self, name: str, source: object) -> "Figure":
        from overlapse.traces import figures

        figure: Figure = getattr(figures, name)(source, self.hardware)
        return figure

    def timeline(self, *, step: int | None = None, ranks: Sequence[int] | None = None) -> "Figure":
        """The figure of a whole step: by default the median one, on up to 16 ranks."""
        from overlapse.traces import figures

        if "timeline" not in self.figure_names:
            return self.figure("timeline")  # It says why there is none.
        return figures.timeline(self._steps, self.hardware, step, ranks)

    def _findings(self) -> list[str]:
        answers = [
            f"{label}: {text}" if label.startswith("Cause ") else text
            for label, text in self._answers.items()
        ]
        return [*answers, *(text for text in self._details if text not in answers)]

    def problems(self) -> list[str]:
        """Files that were left out, and what is missing from the others."""
        return Sentences(self._problems)

    def _limits(self) -> list[str]:
        return [*self._problems, *self._method_limits()]

    def workload(self, *, step: int | None = None) -> "Workload":
        """One step, to replay and tune: the ProfilerStep of that number, or else a typical one."""
        from overlapse.traces.workload import workload_of

        if step not in self._workloads:
            try:
                self._workloads[step] = replace(
                    workload_of(self._steps, step), hardware=self.hardware
                )
            except OverlapseError as error:  # It takes as long to find as a workload does.
                self._workloads[step] = error
        if isinstance(found := self._workloads[step], OverlapseError):
            raise found
        return found

    def save(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        report: bool = True,
        overwrite: bool = False,
        step: int | None = None,
        ranks: Sequence[int] | None = None,
    ) -> Path:
        """Write to a folder, by default a new one under ./runs. Return it.

        Without the report there are no figures and no calls.csv, and plotting is never loaded.
        With it comes the workload of a typical step, if the traces give one. A `step` asks for the
        workload of that one, report or not. `step` and `ranks` also choose what the timeline shows.
        """
        chosen = {}
        if report and (step is not None or ranks is not None):
            chosen["timeline"] = self.timeline(step=step, ranks=ranks)
        workload = None if report or step is None else self.workload(step=step)
        if report:
            with contextlib.suppress(OverlapseError):
                workload = self.workload(step=step)
        folder = Folder(fresh_path() if out is None else out, overwrite)
        files = {str(t.path): t.format.name for tables in self._jobs for t in tables.job.traces}
        problems = self.problems()
        with folder.saving(files=files, findings=self.findings(), problems=problems):
            for name in TABLES:
                if name != "calls" or report:
                    table = self._table(name)  # Not kept, since it can be long.
                    if name == "calls" and len(groups := long_groups(table)):
                        folder.write(GROUPS, csv_pieces(groups))
                        table["members"] = shortened(table["members"])
                    if len(table) or name in TABLES[:3]:
                        folder.write(f"{name}.csv", csv_pieces(table))
            if timed := [tables for tables in self._jobs if has_timeline(tables)]:
                folder.write(TIMELINE, timeline(timed))
            if workload:
                from overlapse.workloads.workload_file import write_workload

                write_workload(folder.path / WORKLOAD, workload)
            if report:
                self._write_report(folder, files, problems, chosen)
        return folder.path

    @cached_property
    def _problems(self) -> list[str]:
        notes = [*self._skipped, *self._baseline_notes]
        if self._benchmarks is not None:
            notes += other_gpus(self._benchmarks, [t.gpu for t in self._main.job.traces])
        for tables in self._jobs:
            named = f"{tables.job.format.title}: " * (len(self._jobs) > 1)
            notes += [named + note for note in tables.notes()]
        if len(self._jobs) > 1:
            notes.append(
                "The files have several formats, which the tables keep apart in their format "
                f"column. Findings and figures are from {self.hardware}."
            )
        return notes

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self._main)

    @cached_property
    def _causes(self) -> Causes | None:
        if not (self._steps.table["step_us"] > 0).any():
            return None
        return Causes(self._steps, self._against_idle, self._slowdown)

    @cached_property
    def _slowdown(self) -> pd.DataFrame:
        overlap = self._main.overlap
        return overlap.slowdown() if overlap else pd.DataFrame(columns=SLOWDOWN_COLUMNS)

    @cached_property
    def _against_idle(self) -> pd.DataFrame:
        return against_idle(self._main.collectives, self._benchmarks)

    @cached_property
    def _answers(self) -> dict[str, str]:
        if not self._causes:
            return {"Costliest": self._details[0]}
        causes = self._causes
        step = findings.step(self._steps.table, causes.unprofiled_us)
        return {"Step": step, **causes.answers(), "Tuning": causes.tuning()}

    @cached_property
    def _details(self) -> list[str]:
        """Of the communication."""
        main = self._main
        found = findings.costliest(main.summary)
        if main.overlap and len(main.collectives):
            found.append(findings.overlap(main.ranks))
            found += [findings.slowdown(self._slowdown)] if len(self._slowdown) else []
        # Some rank always comes last, which is no news unless it holds up the step.
        if not self._causes or self._causes.ranks_wait or main.job.missing_ranks:
            found.append(
                findings.straggler(main.ranks, main.job.missing_ranks, main.unseen_wait_us)
            )
        if self._benchmarks is not None:
            found.append(findings.idle_speed(self._against_idle))
        return [text for text in found if not text.startswith("Unknown")]

    def _method_limits(self) -> list[str]:
        own = findings.KERNEL_LIMITS if self._main.overlap else findings.PLUGIN_LIMITS
        idle = findings.BASELINE_LIMITS if self._benchmarks is not None else ()
        return [*findings.LIMITS, *own, *idle]

    def _write_report(
        self,
        folder: Folder,
        files: dict[str, str],
        problems: list[str],
        chosen: dict[str, "Figure"],
    ) -> None:
        from overlapse.results.report import Section, page
        from overlapse.results.style import png

        answers = dict(self._answers)
        section = Section(
            title="Trace analysis",
            question="What does the communication cost?",
            findings=self._details,
            limits=self._method_limits(),
            lead=answers.pop("Step", ""),
            answer={**answers, "Traces": self.hardware},
            tables={name: self.table(name) for name in TABLES if name != "calls"},
            figures={name: chosen.get(name) or self.figure(name) for name in self.figure_names},
        )
        images = {name: png(figure) for name, figure in section.figures.items()}
        for name, image in images.items():
            folder.write(f"{name}.png", [image])
        text = page(folder.path.name, section, images, self.hardware, fewer(problems), files)
        folder.write(REPORT, [text.encode(errors="backslashreplace")])


def workload_lines(analysis: TraceAnalysis, folder: Path, step: int | None = None) -> list[str]:
    """For a command's end: where the workload is, or why a GPU's trace gives none."""
    try:
        analysis.workload(step=step)
    except OverlapseError as error:
        return [] if analysis._main.job.traces[0].on_cpu else [f"Note: {error}."]
    return [f"Workload: {folder / WORKLOAD}"]


def fewer(problems: list[str]) -> list[str]:
    """Those about single files come first and can be many, so the middle is cut."""
    if len(problems) <= _MOST_NOTES + 1:
        return problems
    half = _MOST_NOTES // 2
    more = f"{len(problems) - _MOST_NOTES:,} more problems are listed in {RESULTS_MARK}."
    return [*problems[:half], more, *problems[-half:]]
