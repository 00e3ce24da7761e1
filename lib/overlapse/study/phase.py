"""What the notebooks share: parameters in, and samples on disk that a stopped run keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import pandas as pd

from overlapse.core import conditions
from overlapse.core.claims import claimed, is_claimed
from overlapse.core.errors import OverlapseError, if_stopped
from overlapse.core.files import read_lines, read_samples, write_whole
from overlapse.core.machine import Machine
from overlapse.core.parameters import LaunchParameters, in_notebook
from overlapse.core.redaction import nccl_variables
from overlapse.core.runs import Run, recent_runs, shown
from overlapse.launch.allocation import current_allocation
from overlapse.launch.detect import advice
from overlapse.launch.multi_node import detect_all
from overlapse.launch.tasks import launch
from overlapse.results.base import Results
from overlapse.study.parameters import StepParameters
from overlapse.study.replay import read_step
from overlapse.tuner.online.journal import PART
from overlapse.workloads.workload import Workload, workload_from_json

P = TypeVar("P", bound=LaunchParameters)
_SET_FOR_RANKS = ("NCCL_TUNER_PLUGIN", "NCCL_TUNER_CONFIG_FILE")
_SET_FOR_SHARING = (
    "NCCL_MAX_CTAS",
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_DISABLE",
    "NCCL_MULTI_RANK_GPU_ENABLE",
)


def differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    shared = [name for name in was if name in now]
    return [f"{name} {was[name]}, not {now[name]}" for name in shared if was[name] != now[name]]


def _other_conditions(entry: Mapping[str, Any], machine: Machine) -> list[str]:
    if "conditions" in entry:
        return conditions.changes(entry["conditions"], conditions.conditions(machine))
    if "nccl_variables" not in entry:
        return []
    # Version 1 kept only NCCL's variables as the ranks had them, those that overlapse set included.
    ours = _SET_FOR_RANKS + _SET_FOR_SHARING * bool(machine.sharing)
    was, now = (
        {n: v for n, v in variables.items() if v and conditions.shapes_times(n) and n not in ours}
        for variables in (entry["nccl_variables"], nccl_variables(os.environ))
    )
    return conditions.changes(was, now)


def refuse_to_mix(run: Run, name: str, changes: list[str]) -> None:
    if changes:
        raise OverlapseError(
            f"{run.path} already holds a {name} run with {'; '.join(changes)}. "
            "Choose another folder, repeat its parameters and variables to resume it, or open it "
            "with --from (in Python, from_run)."
        )


def spare_tuned_job(run: Run, name: str) -> None:
    """A folder has one policy.conf, and a job's may have cost hours of training."""
    if name == "tuner" and PART in run.parts():
        raise OverlapseError(
            f"{run.path} holds a tuned job, whose policy.conf the tuner notebook would replace. "
            "Choose another folder."
        )


class Phase(Results, Generic[P]):
    """One notebook's work. Keyword arguments are the notebook's parameters."""

    _parameter_type: type[P]
    _task: str  # What its ranks run, as module:function. It gets the parameters as keywords.
    _source: Run | None = None  # The saved run that was opened in place of measuring.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if kind := vars(cls).get("_parameter_type"):
            cls.__signature__ = kind.signature()  # type: ignore[attr-defined]

    def __init__(self, **parameters: Any) -> None:
        asked = self._parameter_type.of(parameters)
        self._imported: list[dict[str, Any]] | None = None
        self._given: Workload | None = None
        if asked.from_run is None:
            if isinstance(asked, StepParameters) and asked.workload:
                self._given = read_step(asked.workload, asked.ranks)
                asked = dataclasses.replace(asked, ranks=self._given.ranks)
            if imported := self._import(asked):
                self._machine, self._imported = imported
            else:
                with if_stopped("Nothing has been measured."):
                    self._machine = detect_all(
                        asked.backend, asked.ranks, asked.nccl_library, asked.mps
                    )
            self._p = asked.resolved(self._machine)
        else:
            self._source = Run.existing(asked.from_run)
            entry = self._finished_entry(self._source)
            self._machine = Machine.from_json(entry["machine"])
            self._p = asked.as_saved(entry["parameters"])
        if asked.out:
            self._folder = Run.writable(asked.out)
            self._check_folder()
        elif not (self._source or self._imported):
            self._find_stopped_run()

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Take the parameters from a notebook's `globals()`."""
        return cls(**in_notebook(namespace, cls._parameter_type.names()))  # type: ignore[misc]

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters that shape the samples, with this machine's defaults filled in."""
        return self._p.measured()

    @property
    def out(self) -> Path:
        """The run folder. For an opened run, that one until `save` has made a copy."""
        return (self._folder or self._source or self._run).path

    def measure(self) -> pd.DataFrame:
        """Take the samples that the run folder lacks, and return them all.

        They are saved as they arrive. After a stop, the same parameters resume the run.
        """
        if not self._source:
            with if_stopped(
                f"The samples so far are kept in {shown(self._run.path)}. To resume, run this cell "
                "again, or Run All with the same parameters."
            ):
                self._fill(self._take)
        return self.table("samples")

    def save(self) -> Path:
        """Write tables and figures to the run folder, renew its report, and return the folder."""
        self._check_ready()
        with if_stopped(
            f"The samples are kept in {shown(self.out)}. To write the report, run this cell again."
        ):
            if source := self._source:
                self._fill(lambda: self._copy(source))
            self._save_more()
            return self._save_section()

    def _find_stopped_run(self) -> None:
        """Take up the newest run under ./runs that this same measurement left unfinished."""
        for run in recent_runs():
            with contextlib.suppress(OverlapseError):  # It is damaged, or another experiment's.
                entry = run.parts().get(self._name, {})
                if entry.get("status") == "unfinished" and not is_claimed(run.path / self._name):
                    self._folder = run
                    self._check_folder()
                    return
        self._folder = None

    def _fill(self, fill: Callable[[], None]) -> None:
        with claimed(self._run.path, shared=True), claimed(self._run.folder(self._name)):
            self._check_folder()
            if self._run.parts().get(self._name, {}).get("status") != "complete":
                fill()

    def _save_more(self) -> None:
        """Write what else the report refers to."""

    def _launches(self) -> None:
        self._launch(self._task)

    def _import(self, asked: P) -> tuple[Machine, list[dict[str, Any]]] | None:
        """The records of samples, where the parameters name files to read in place of measuring."""
        return None

    def _check_ready(self) -> None:
        if not (run := self._source or self._folder):
            raise OverlapseError("nothing has been measured yet: call measure() first")
        self._finished_entry(run)

    def _launch(self, task: str, policy_file: Path | None = None, /, **arguments: Any) -> None:
        if self._given:  # Other nodes may not see its file.
            arguments["replayed"] = dataclasses.asdict(self._given)
        variables = launch(
            self._machine,
            task,
            self.parameters | arguments,
            self._run.growing_samples_file(self._name),
            stall_seconds=self._p.stall_seconds,
            policy_file=policy_file,
        )
        self._run.record(self._name, nccl_variables=variables)
        self.__dict__.pop("_records", None)

    @property
    def _samples_file(self) -> Path:
        return (self._source or self._run).saved_samples_file(self._name)

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        path = self._samples_file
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

    def _finished_entry(self, run: Run) -> dict[str, Any]:
        entry = run.parts().get(self._name, {})
        if entry.get("status") != "complete":
            raise OverlapseError(f"{run.path} holds no finished {self._name} run: measure it first")
        return entry

    def _check_folder(self) -> None:
        """Samples of another experiment are never mixed in or overwritten."""
        spare_tuned_job(self._run, self._name)
        entry = self._run.parts().get(self._name)
        if entry is None:
            if self._run.saved_samples_file(self._name).exists():
                raise OverlapseError(f"{self.out / self._name} holds samples of an unknown run")
            return
        was = entry["parameters"] | {"hardware": Machine.from_json(entry["machine"]).label}
        now = self.parameters | {"hardware": self.hardware}
        changes = differences(was, now)
        if not (self._source or self._imported):
            changes += _other_conditions(entry, self._machine)
        if self._source and entry.get("started") != self._source.parts()[self._name].get("started"):
            changes.append("other samples")
        if self._imported and entry["status"] == "complete" and self._records != self._imported:
            changes.append("other contents in its files")
        refuse_to_mix(self._run, self._name, changes)
        if self._given and self._kept_workload() not in (None, self._given):
            raise OverlapseError(
                f"{self.out} already holds a {self._name} run of {now['workload']}, which has "
                "changed since. Choose another folder."
            )

    def _kept_workload(self) -> Workload | None:
        """The samples hold the workload, so that a run can be redrawn without its file."""
        records = read_lines(self._samples_file)
        found = (record["rows"][0] for record in records if record.get("key") == "workload")
        return next(map(workload_from_json, found), None)

    @cached_property
    def _replayed(self) -> Workload | None:
        if not self.parameters.get("workload"):
            return None
        if not (workload := self._kept_workload()):
            raise OverlapseError(f"{self._samples_file} has lost its workload")
        return workload

    def _take(self) -> None:
        resuming = self._name in self._run.parts()
        verb = "Reading" if self._imported else "Resuming on" if resuming else "Measuring on"
        print(f"{verb} {self.hardware}, into {shown(self.out)}", flush=True)
        for line in advice(self._machine):
            print(f"Note: {line}", flush=True)
        if not resuming:
            self._enter_in_manifest("unfinished", self.parameters)
        if self._imported:
            for note in self._imported[-1]["rows"]:
                print(f"Note: {note['text']}", flush=True)
            lines = "".join(json.dumps(record) + "\n" for record in self._imported)
            write_whole(self._run.samples_file(self._name), lines)
        else:
            self._run.record(self._name, conditions=conditions.conditions(self._machine))
            self._note_allocation()
            self._launches()
        self._run.record(self._name, status="complete")

    def _note_allocation(self) -> None:
        """A resumed run may have been measured by several jobs, on other nodes."""
        if allocation := current_allocation():
            earlier = self._run.parts()[self._name].get("allocations", [])
            self._run.record(self._name, allocations=[*earlier, allocation.description()])

    def _copy(self, source: Run) -> None:
        entry, samples = self._finished_entry(source), source.saved_samples_file(self._name)
        if not samples.is_file():
            raise OverlapseError(f"{samples} is missing")
        self._run.record(self._name, **entry | {"status": "unfinished"})
        write_whole(self._run.samples_file(self._name), read_samples(samples))
        self._run.record(self._name, status="complete", redrawn=True)
