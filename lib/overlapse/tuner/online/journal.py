"""What rank 0 writes to the run folder as the job goes, so that an early end loses nothing."""

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from overlapse.core.claims import JobClaim
from overlapse.core.errors import OverlapseError, say
from overlapse.core.files import append_line, mend_last_line, read_lines
from overlapse.core.machine import Machine
from overlapse.core.runs import Run
from overlapse.plugin.policy_file import read_policy, write_policy
from overlapse.plugin.settings import Policy
from overlapse.tuner.describe import in_a_line
from overlapse.tuner.knobs.variables import Probed

PART = "tune"
DECISIONS = "decisions.jsonl"
_BLOCKS, _POLICY = "samples.jsonl", "policy.conf"
_UNSPOKEN = ("start", "step", "missed", "recheck", "end", "stop")


class SpokenJournal:
    """For `apply`, which writes no file."""

    def __init__(self) -> None:
        self._applied = False

    def block(self, record: dict[str, Any]) -> None:
        pass

    def decision(
        self, step: int, event: str, text: str, policy: Policy | None = None, **figures: Any
    ) -> None:
        self._applied |= event == "apply"
        if event not in _UNSPOKEN:
            say(f"step {step}, {event}: {text}")
        elif event == "end" and not self._applied and not hasattr(sys, "last_value"):
            say(f"the policy's knobs were never set. That happens after 8 observed steps. {text}")


def claim_folder(out: Path, launches: list[str], resume: bool) -> Run:
    """Rank 0 does this, since only the ranks know which commands make up one job."""
    claim = _claim(out.absolute(), frozenset(launches), resume)
    claim.sign()
    return Run(claim.folder)


@cache  # A script may open one process group after another.
def _claim(out: Path, launches: frozenset[str], resume: bool) -> JobClaim:
    claim = JobClaim(out, launches, _is_used, resume)
    if claim.folder != out:
        say(f"{out} belongs to another job. This one writes to {claim.folder}.")
    return claim


def _is_used(folder: Path) -> bool:
    run = Run(folder)
    return any(map(os.path.exists, (run.manifest_file, run.policy_file, run.report_file)))


class FileJournal:
    """No failure to write ends the job. Every write tries again for the folder and the policy."""

    def __init__(
        self, claim: Callable[[], Run], machine: Machine, start: Policy, **entry: Any
    ) -> None:
        self._claim, self._machine, self.start = claim, machine, start
        self._variables = start.variables  # They hold for the whole job, whatever else is chosen.
        self._run: Run | None = None
        self._offset, self._failed, self._restarted = 0, False, False
        self._entry = _describe(machine) | entry | {"status": "unfinished", "exit_status": None}
        self._policies: dict[str, tuple[Policy, list[str]]] = {}  # Like the entry, yet to be saved.
        self._save()
        verb = "restarted" if self._restarted else "started"
        text = f"The job has {verb}, and its ranks agree on: {in_a_line(self.start)}."
        self.decision(0, "start", text)

    def describe(self, machine: Machine) -> None:
        self._machine = machine
        self._entry |= _describe(machine)
        self._save()

    def block(self, record: dict[str, Any]) -> None:
        self._save(_BLOCKS, record)

    def probed(self, probed: Probed) -> None:
        if probed.variables:
            names = " ".join(f"{name}={value}" for name, value in sorted(probed.variables.items()))
            over = f" over {probed.link}" * bool(probed.link)
            text = (
                f"{names} made all-reduces{over} {probed.speedup:.2f}x as fast. That was measured "
                "on collectives alone, and not on the step."
            )
            self.decision(0, "probe", text, collectives_speedup=probed.speedup)

    def decision(
        self, step: int, event: str, text: str, policy: Policy | None = None, **figures: Any
    ) -> None:
        if event not in _UNSPOKEN:
            say(f"step {step + self._offset}, {event}: {text}")
        record = {"time": round(time.time(), 3), "step": step, "event": event, "text": text}
        if speedup := figures.pop("speedup", None):
            figures["speedup"] = vars(speedup)
        if policy is not None:
            step += self._offset
            notes = [f"Tuned on {self._machine.label}.", f"Step {step}: {text}"]
            whole = dataclasses.replace(policy, variables=self._variables)
            self._policies[_POLICY] = whole, notes
            if policy != Policy():  # Kept, should the job later return to the default.
                self._policies[f"{PART}/step-{step}.conf"] = whole, notes
        self._save(DECISIONS, record | figures)

    def _save(self, log: str = "", record: dict[str, Any] | None = None) -> None:
        with self._harmless():
            self._run = self._run or self._open()
        if not (run := self._run):
            return
        with self._harmless():
            for name, (policy, notes) in list(self._policies.items()):
                write_policy(run.path / name, policy, notes=notes)
                del self._policies[name]
            if self._entry:
                self._claim().record(PART, **self._entry)  # Signed, now that there is room.
                self._entry = {}
        with self._harmless():
            if record:
                append_line(run.path / PART / log, record | {"step": record["step"] + self._offset})

    def _open(self) -> Run:
        """A restarted or resumed job goes on in the same folder, from the policy that it had."""
        run = self._claim()
        decisions = run.folder(PART) / DECISIONS
        self._restarted = PART in run.parts() and run.policy_file.exists()
        if self._restarted:
            with self._harmless():
                earlier = read_policy(run.policy_file)
                self.start = earlier if earlier.rules or earlier.knobs else self.start
        else:
            self._entry["started"] = time.strftime("%Y-%m-%dT%H:%M:%S%z")
            self._policies.setdefault(_POLICY, (self.start, ["Not confirmed on this job."]))
        with self._harmless():
            blocks = run.growing_samples_file(PART)
            ends = [block["step"] + block["steps"] for block in read_lines(blocks)]
            self._offset = max([0, *ends, *(line["step"] for line in read_lines(decisions))])
            mend_last_line(decisions)
            mend_last_line(blocks)
        return run

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except (OSError, OverlapseError, KeyError, TypeError) as error:  # Or a foreign record.
            if not self._failed:
                say(f"the job goes on, but its log is incomplete: {error}")
            self._failed = True


def _describe(machine: Machine) -> dict[str, Any]:
    return {"hardware": machine.label, "machine": dataclasses.asdict(machine)}
