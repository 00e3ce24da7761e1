"""A hang's diagnosis as tables, a figure and a report."""

import os
from collections import Counter
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

import pandas as pd

from overlapse.core.errors import OverlapseError
from overlapse.core.files import write_together
from overlapse.core.runs import fresh_path, make_folder
from overlapse.core.sources import Paths
from overlapse.hangs import verdict, wording
from overlapse.hangs.evidence import TRANSFERS, Call, Rank
from overlapse.hangs.read import Reading, fewer, read
from overlapse.results.base import Figures, Results, Tables
from overlapse.results.csv_export import csv_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"
_FILES = (REPORT, "ranks.csv", "waits.csv", "waits.png")
_MEANINGS = {
    "verdict": "`culprit` (at fault), `suspect` (may be), `waiting` (for others) or `unknown`.",
    "reason": "Why the rank has that verdict.",
    "fault": "The kind of fault, such as `absent`, `dead`, `mismatch`, `order` or `device`.",
    "host": "The node that the rank runs on.",
    "group": "The name of the call's process group. The default group is `0`.",
    "collective": "The operation that the rank is in, or that it is missing from.",
    "call": "That collective's number in its group.",
    "script_line": "Where the rank is in your script.",
    "waiting": "The ranks that have made the call, and not finished it.",
    "waits_for": "The ranks that the call waits for.",
}
_CALL = ("group", "collective", "call")


class HangAnalysis(Results):
    """Which ranks a hung job waits for, and why.

    `paths` are files, folders or patterns, in any mix: flight-recorder dumps, the job's output,
    NCCL's debug logs and its status report, or a folder that `overlapse watch` saved.
    The tables are `ranks` and `waits`, and the figure is `waits`.
    """

    _title = "Hang"
    _question = "Which ranks does this job wait for, and why?"
    _meanings = MappingProxyType(_MEANINGS)
    _optional_figures = ("waits",)

    def __init__(self, paths: Paths) -> None:
        self._reading = read(paths)

    @classmethod
    def _of(cls, reading: Reading) -> Self:
        analysis = cls.__new__(cls)
        analysis._reading = reading
        return analysis

    def __repr__(self) -> str:
        return verdict.text(self._reading.diagnosis)

    @property
    def hardware(self) -> str:
        """The job's size, and what was read."""
        kinds = Counter(
            "dump" if "dump" in kind else "status report" if "report" in kind else "log"
            for kind in self._reading.used.values()
        )
        files = wording.listed([f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in kinds.items()])
        return f"{self._reading.diagnosis.job.size:,} ranks, from {files}"

    @property
    def hung(self) -> bool:
        """Whether the files show a rank that waits, or one that is at fault."""
        return self._reading.diagnosis.hung

    @property
    def culprits(self) -> list[int]:
        """The ranks that the evidence shows to be at fault."""
        return self._reading.diagnosis.culprits

    @property
    def suspects(self) -> list[int]:
        """The ranks to look at where the evidence is not enough to be sure."""
        return self._reading.diagnosis.suspects

    def problems(self) -> list[str]:
        """A sentence for each file that was left out."""
        return list(self._reading.problems)

    def save(self, out: str | os.PathLike[str] | None = None, *, overwrite: bool = False) -> Path:
        """Write the report, tables and figure to a folder, by default a new one under ./runs."""
        from overlapse.results.report import Section, page
        from overlapse.results.style import png

        folder = fresh_path() if out is None else _free_folder(out, overwrite)
        diagnosis, used = self._reading.diagnosis, self._reading.used
        answer = {"What to try": verdict.advice(diagnosis), "Stack": verdict.stacks(diagnosis)}
        section = Section(
            title=self._title,
            question=self._question,
            lead=" ".join(verdict.answer(diagnosis)),
            findings=verdict.waiting(diagnosis),
            limits=self.limits(),
            answer={label: "\n".join(lines) for label, lines in answer.items() if lines},
            tables={name: self.table(name) for name in self.table_names},
            figures={name: self.figure(name) for name in self.figure_names},
        )
        images = {name: png(figure) for name, figure in section.figures.items()}
        files = {str(path): kind for path, kind in used.items()}
        left_out = [f"Left out: {problem}" for problem in fewer(self.problems())]
        text = page(folder.name, section, images, self.hardware, left_out, files)
        make_folder(folder)
        (folder / "waits.png").unlink(missing_ok=True)
        write_together(
            {folder / f"{name}.csv": csv_text(table) for name, table in section.tables.items()}
            | {folder / f"{name}.png": image for name, image in images.items()}
            | {folder / REPORT: text}
        )
        return folder

    def _tables(self) -> Tables:
        return {"ranks": self._ranks, "waits": self._waits}

    def _figures(self) -> Figures:
        return {"waits": self._picture} if self.hung and self._reading.diagnosis.verdicts else {}

    def _picture(self) -> "Figure":
        from overlapse.hangs.figures import waits

        return waits(self._reading.diagnosis, self.hardware)

    def _findings(self) -> list[str]:
        found = self._reading.diagnosis
        return [*verdict.answer(found), *verdict.waiting(found), *verdict.advice(found)]

    def _limits(self) -> list[str]:
        return verdict.limits(self._reading.diagnosis)

    def _ranks(self) -> pd.DataFrame:
        diagnosis, rows = self._reading.diagnosis, []
        faults = {rank: fault for fault in reversed(diagnosis.faults) for rank in fault.ranks}
        for rank, found in diagnosis.verdicts.items():
            fault = faults.get(rank)
            meeting = (fault and fault.meeting) or diagnosis.place(rank)
            call = meeting and meeting.calls.get(rank, meeting.call)
            line = wording.script_line(verdict.frames(diagnosis, rank))
            host = diagnosis.job.ranks.get(rank, Rank()).host
            where = _call_columns(call) if call else (None,) * 3
            rows.append(
                (rank, *found, fault and fault.kind, *where, line and str(line), host or None)
            )
        columns = ["rank", "verdict", "reason", "fault", *_CALL, "script_line", "host"]
        return pd.DataFrame(rows, columns=columns).astype({"call": "Int64"})

    def _waits(self) -> pd.DataFrame:
        diagnosis = self._reading.diagnosis
        rows = [
            (
                *_call_columns(meeting.call),
                _spaced(meeting.stuck),
                _spaced(diagnosis.awaited(meeting)),
            )
            for meeting in diagnosis.waits.meetings
        ]
        return pd.DataFrame(rows, columns=[*_CALL, "waiting", "waits_for"]).astype(
            {"call": "Int64"}
        )


def _call_columns(call: Call) -> tuple[str | None, str, int | None]:
    number = None if call.operation in TRANSFERS else call.number
    return call.group.name or None, call.operation, number


def _spaced(ranks: list[int]) -> str:
    return " ".join(map(str, sorted(ranks)))


def _free_folder(out: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuse if saving would destroy something."""
    folder = Path(out).expanduser().absolute()
    if os.path.exists(folder) and not folder.is_dir():
        raise OverlapseError(f"{folder} is a file. Name a folder for the report.")
    if not overwrite and (taken := [name for name in _FILES if os.path.lexists(folder / name)]):
        raise OverlapseError(
            f"{folder} already holds a {taken[0]}. Choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )
    return folder
