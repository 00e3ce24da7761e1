"""What the notebooks share: parameters in, samples on disk, then tables, figures and findings."""

from __future__ import annotations

import dataclasses
import html
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from overlapse._errors import OverlapseError
from overlapse._files import read_lines, write_whole
from overlapse._machine import Machine
from overlapse._runs import Run
from overlapse.launch._detect import advice, detect
from overlapse.launch._local import launch
from overlapse.report._html import write_report
from overlapse.report._sections import Section, save_section
from overlapse.study._parameters import Parameters, in_notebook, unknown_name

P = TypeVar("P", bound=Parameters)


class Sentences(list[str]):
    """A list that a notebook shows as bullet points."""

    def _repr_html_(self) -> str:
        return "<ul>" + "".join(f"<li>{html.escape(line)}</li>" for line in self) + "</ul>"


class Phase(Generic[P]):
    """One notebook's work. Keyword arguments are the notebook's parameters."""

    _name: ClassVar[str]
    _title: ClassVar[str]
    _question: ClassVar[str]
    _method_limits: ClassVar[tuple[str, ...]] = ()
    _parameter_type: type[P]

    def __init__(self, **parameters: Any) -> None:
        asked = self._parameter_type.of(parameters)
        if asked.from_run is None:
            self._machine = detect(asked.backend, asked.ranks, asked.nccl_library, asked.mps)
            self._p = asked.resolved(self._machine)
            self._source = None
        else:
            self._source = Run.existing(asked.from_run)
            entry = self._finished_entry(self._source)
            self._machine = Machine.from_json(entry["machine"])
            self._p = self._parameter_type.of(entry["parameters"])
        self._run = Run.writable(asked.out)
        self._made: dict[tuple[str, str], Any] = {}
        self._check_folder()

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Take the parameters from a notebook's `globals()`."""
        known = cls._parameter_type.names()  # type: ignore[misc]
        return cls(**in_notebook(namespace, known))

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
    def parameters(self) -> dict[str, Any]:
        """The parameters that shape the samples, with this machine's defaults filled in."""
        return self._p.measured()

    def measure(self) -> pd.DataFrame:
        """Take the samples that the run folder lacks, and return them all."""
        with self._run.measuring(self._name):
            self._check_folder()
            if self._run.parts().get(self._name, {}).get("status") != "complete":
                self._copy(self._source) if self._source else self._take()
        return self.table("samples")

    def table(self, name: str) -> pd.DataFrame:
        table: pd.DataFrame = self._make("table", name, self._tables())
        return table.rename_axis(columns=self.hardware)

    def figure(self, name: str) -> Figure:
        figure: Figure = self._make("figure", name, self._figures())
        return figure

    def findings(self) -> list[str]:
        self._finished_entry(self._run)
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

    # What each notebook supplies.

    def _launches(self) -> None:
        raise NotImplementedError

    def _tables(self) -> dict[str, Callable[[], pd.DataFrame]]:
        raise NotImplementedError

    def _figures(self) -> dict[str, Callable[[], Figure]]:
        raise NotImplementedError

    def _findings(self) -> list[str]:
        raise NotImplementedError

    def _answer(self) -> dict[str, str]:
        """Lines for the top of the report."""
        return {}

    # What they build on.

    def _launch(self, task: str, policy_file: Path | None = None, /, **arguments: Any) -> None:
        variables = launch(
            self._machine,
            f"overlapse.measure.{task}",
            {**arguments, "seed": self._p.seed},
            self._run.samples_file(self._name),
            stall_seconds=self._p.stall_seconds,
            policy_file=policy_file,
        )
        self._run.record(self._name, nccl_variables=variables)
        self.__dict__.pop("_records", None)

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        path = self._run.samples_file(self._name)
        records = read_lines(path)
        if not records or not all({"key", "rows"} <= record.keys() for record in records):
            raise OverlapseError(f"{path} is missing or damaged")
        return records

    def _rows(self, prefix: str) -> pd.DataFrame:
        """The rows stored under keys that begin with these words, with a number for each block."""
        found = [r for r in self._records if f"{r['key']} ".startswith(f"{prefix} ")]
        return pd.DataFrame(
            [{"block": n, **row} for n, record in enumerate(found, 1) for row in record["rows"]]
        )

    def _make(self, kind: str, name: str, makers: Mapping[str, Callable[[], Any]]) -> Any:
        if (kind, name) not in self._made:
            self._finished_entry(self._run)
            if name not in makers:
                raise OverlapseError(str(unknown_name(name, makers)).replace("parameter", kind, 1))
            self._made[kind, name] = makers[name]()
        return self._made[kind, name]

    def _finished_entry(self, run: Run) -> dict[str, Any]:
        entry = run.parts().get(self._name, {})
        if entry.get("status") != "complete":
            raise OverlapseError(f"{run.path} holds no finished {self._name} run: measure it first")
        return entry

    def _check_folder(self) -> None:
        """Samples of another experiment are never mixed in or overwritten."""
        entry = self._run.parts().get(self._name)
        if entry is None:
            if self._run.samples_file(self._name).exists():
                raise OverlapseError(f"{self.out / self._name} holds samples of an unknown run")
            return
        was = entry["parameters"] | {"hardware": Machine.from_json(entry["machine"]).label}
        now = self.parameters | {"hardware": self.hardware}
        changes = [f"{name} {was[name]}, not {now[name]}" for name in was if was[name] != now[name]]
        if self._source and entry.get("started") != self._source.parts()[self._name].get("started"):
            changes.append("other samples")
        if changes:
            raise OverlapseError(
                f"{self.out} already holds a {self._name} run with {'; '.join(changes)}. "
                "Choose another folder, or repeat its parameters to resume it."
            )

    def _take(self) -> None:
        resuming = self._name in self._run.parts()
        print(f"{'Resuming' if resuming else 'Measuring'} on {self.hardware}", flush=True)
        for line in advice(self._machine):
            print(f"Note: {line}", flush=True)
        if not resuming:
            self._run.record(
                self._name,
                status="unfinished",
                started=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
                hardware=self.hardware,
                machine=dataclasses.asdict(self._machine),
                parameters=self.parameters,
            )
        self._launches()
        self._run.record(self._name, status="complete")

    def _copy(self, source: Run) -> None:
        entry, samples = self._finished_entry(source), source.samples_file(self._name)
        if not samples.is_file():
            raise OverlapseError(f"{samples} is missing")
        self._run.record(self._name, **entry | {"status": "unfinished"})
        write_whole(self._run.samples_file(self._name), samples.read_bytes())
        self._run.record(self._name, status="complete", redrawn=True)
