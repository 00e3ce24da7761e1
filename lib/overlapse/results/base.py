"""The base of every result: tables and figures by name, findings and limits.

Importing it loads no plotting.
"""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from overlapse.core.errors import OverlapseError, unknown_name
from overlapse.core.machine import Machine
from overlapse.core.runs import Run, shown
from overlapse.results.columns import explained
from overlapse.results.sentences import Sentences

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tables = dict[str, Callable[[], pd.DataFrame]]
Figures = dict[str, Callable[[], "Figure"]]


class Results:
    _optional_figures: ClassVar[tuple[str, ...]] = ()  # Those that only some data allows.
    _meanings: ClassVar[Mapping[str, str]] = {}  # Of columns that differ from `columns.MEANINGS`.
    # For a result that is a part of a run folder, and a section of its report.
    _name: ClassVar[str]
    _title: ClassVar[str]
    _question: ClassVar[str]
    _caveats: ClassVar[tuple[str, ...]] = ()  # The limits of the method, on any machine.
    _machine: Machine
    _folder: Run | None = None

    def __repr__(self) -> str:
        where = f", in {shown(self._folder.path)}" if self._folder else ""
        return f"{self._title} on {self.hardware}{where}"

    @property
    def hardware(self) -> str:
        """Where the times were measured. Every table and figure carries it."""
        return self._machine.label

    @property
    def table_names(self) -> list[str]:
        """The names that `table` and `columns` take."""
        self._check_ready()
        return list(self._tables())

    @property
    def figure_names(self) -> list[str]:
        """The figures that these samples allow."""
        self._check_ready()
        return list(self._figures())

    def table(self, name: str) -> pd.DataFrame:
        """One of `table_names`, as a DataFrame that is yours to change.

        `columns(name)` says what each column means. A column's name ends in its unit, as in
        `time_us`. `attrs["hardware"]` says where the times were measured.
        """
        table: pd.DataFrame = self._make("table", name, self._tables).rename_axis(columns=None)
        table.attrs["hardware"] = self.hardware
        return table

    def columns(self, name: str) -> dict[str, str]:
        """What each column of `table(name)` means. A notebook shows it as a table."""
        return explained(self.table(name).columns, self._meanings)

    def figure(self, name: str) -> "Figure":
        """One of `figure_names`, as a matplotlib figure. It is the one that the report shows.

        As a cell's last line it is drawn with its caption. `savefig` writes it to a file.
        """
        if self._lacks(name):
            raise OverlapseError(f"these samples hold no data for the figure {name!r}")
        figure: Figure = self._make("figure", name, self._figures)
        return figure

    def show(self, *names: str) -> None:
        """In a notebook, draw these figures, or else all. Those without data are passed over."""
        from IPython.display import display

        for name in names or self.figure_names:
            if not self._lacks(name):
                display(self.figure(name))

    def findings(self) -> list[str]:
        """What the data shows, as sentences computed from the tables. See also `limits`."""
        self._check_ready()
        return Sentences(self._findings())

    def limits(self) -> list[str]:
        """What this machine and this method cannot show, as sentences."""
        return Sentences(self._limits())

    # What each kind of result supplies.

    def _check_ready(self) -> None:
        """Raise if there is nothing to show yet."""

    def _tables(self) -> Tables:
        raise NotImplementedError

    def _figures(self) -> Figures:
        raise NotImplementedError

    def _findings(self) -> list[str]:
        raise NotImplementedError

    def _limits(self) -> list[str]:
        return [*self._machine.limits, *self._section_limits()]

    def _section_limits(self) -> list[str]:
        """Those of our method say nothing of times that another tool took."""
        return [] if self._machine.source else list(self._caveats)

    def _lead(self) -> str:
        """The report's opening, in plain sentences. Without one it opens with the first finding."""
        return ""

    def _answer(self) -> dict[str, str]:
        """Lines for the top of the report."""
        return {}

    # What they share.

    @property
    def _run(self) -> Run:
        """The run folder. If none was given, a new one is made when there is something to write."""
        self._folder = self._folder or Run.writable(None)
        return self._folder

    def _enter_in_manifest(self, status: str, parameters: dict[str, Any]) -> None:
        self._run.record(
            self._name,
            status=status,
            started=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            hardware=self.hardware,
            machine=dataclasses.asdict(self._machine),
            parameters=parameters,
        )

    def _save_section(self) -> Path:
        """Write tables and figures to the run folder, renew its report, and return the folder."""
        from overlapse.results.report import Section, save_section

        section = Section(
            title=self._title,
            question=self._question,
            findings=self.findings(),
            limits=self._section_limits(),
            lead=self._lead(),
            meanings=dict(self._meanings),
            answer=self._answer(),
            tables={name: self.table(name) for name in self._tables()},
            figures={name: self.figure(name) for name in self._figures()},
        )
        save_section(self._run, self._name, section, self.hardware)
        return self._run.path

    def _save_comparison(
        self,
        out: str | os.PathLike[str],
        tables: Sequence[str],
        sides: dict[str, str],
        notes: list[str],
    ) -> Path:
        """The files' names leave room for the runs' own reports in the same folder."""
        from overlapse.core.claims import claimed
        from overlapse.core.files import write_whole
        from overlapse.results.csv_export import csv_text
        from overlapse.results.report import Section, page
        from overlapse.results.style import png

        lead, *findings = self.findings()
        section = Section(
            title="Comparison",
            question="What accounts for it?",
            lead=lead,
            findings=findings,
            limits=self.limits(),
            answer=sides | {"Hardware": self.hardware},
            tables={f"comparison-{name}": self.table(name) for name in tables},
            figures={f"comparison-{name}": self.figure(name) for name in self.figure_names},
            meanings=dict(self._meanings),
        )
        images = {name: png(figure) for name, figure in section.figures.items()}
        folder = Path(out).expanduser().absolute()
        text = page(folder.name, section, images, self.hardware, notes, sides)
        with claimed(folder, "comparison"):
            for name, table in section.tables.items():
                write_whole(folder / f"{name}.csv", csv_text(table))
            for name, image in images.items():
                write_whole(folder / f"{name}.png", image)
            write_whole(folder / "comparison.html", text.encode(errors="backslashreplace"))
        return folder

    def _lacks(self, figure: str) -> bool:
        return figure in self._optional_figures and figure not in self.figure_names

    @cached_property
    def _made(self) -> dict[tuple[str, str], Any]:
        return {}

    def _make(
        self, kind: str, name: str, makers: Callable[[], Mapping[str, Callable[[], Any]]]
    ) -> Any:
        if (kind, name) not in self._made:
            self._check_ready()
            if name not in (known := makers()):
                raise unknown_name(kind, name, known)
            self._made[kind, name] = known[name]()
        return self._made[kind, name]
