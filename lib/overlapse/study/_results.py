"""One part of a run folder as tables, figures and findings, and as a section of the report."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

from overlapse._errors import OverlapseError
from overlapse._machine import Machine
from overlapse._runs import Run
from overlapse.report._html import write_report
from overlapse.report._sections import Section, save_section
from overlapse.report._sentences import Sentences
from overlapse.study._parameters import unknown_name


class Results:
    _name: ClassVar[str]
    _title: ClassVar[str]
    _question: ClassVar[str]
    _method_limits: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Run, machine: Machine) -> None:
        self._run, self._machine = run, machine
        self._made: dict[tuple[str, str], Any] = {}

    def __repr__(self) -> str:
        return f"{self._title} on {self.hardware}, in {self.out}"

    @property
    def out(self) -> Path:
        """The run folder."""
        return self._run.path

    @property
    def hardware(self) -> str:
        return self._machine.label

    @property
    def figure_names(self) -> list[str]:
        """The figures that these samples allow."""
        self._check_ready()
        return list(self._figures())

    def table(self, name: str) -> pd.DataFrame:
        table: pd.DataFrame = self._make("table", name, self._tables())
        return table.rename_axis(columns=self.hardware)

    def figure(self, name: str) -> Figure:
        figure: Figure = self._make("figure", name, self._figures())
        return figure

    def findings(self) -> list[str]:
        self._check_ready()
        return Sentences(self._findings())

    def limits(self) -> list[str]:
        return Sentences([*self._machine.limits, *self._method_limits])

    def save(self) -> Path:
        """Write the tables and figures to the run folder, and return its renewed report."""
        section = Section(
            title=self._title,
            question=self._question,
            findings=self.findings(),
            limits=list(self._method_limits),
            answer=self._answer(),
            tables={name: self.table(name) for name in self._tables()},
            figures={name: self.figure(name) for name in self._figures()},
        )
        save_section(self._run.folder(self._name), section, self.hardware)
        return write_report(self._run)

    # What each part supplies.

    def _check_ready(self) -> None:
        """Raise if there is nothing to show yet."""

    def _tables(self) -> dict[str, Callable[[], pd.DataFrame]]:
        raise NotImplementedError

    def _figures(self) -> dict[str, Callable[[], Figure]]:
        raise NotImplementedError

    def _findings(self) -> list[str]:
        raise NotImplementedError

    def _answer(self) -> dict[str, str]:
        """Lines for the top of the report."""
        return {}

    def _make(self, kind: str, name: str, makers: Mapping[str, Callable[[], Any]]) -> Any:
        if (kind, name) not in self._made:
            self._check_ready()
            if name not in makers:
                raise OverlapseError(str(unknown_name(name, makers)).replace("parameter", kind, 1))
            self._made[kind, name] = makers[name]()
        return self._made[kind, name]
