"""What a capture gave, and why a tool gave nothing. This needs only the standard library."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from overlapse.capture.options import PLUGINS, told
from overlapse.capture.passes import Capture
from overlapse.results.sentences import Sentences

if TYPE_CHECKING:
    from overlapse.benchmarks.nccl_log import NcclLog
    from overlapse.traces.analysis import TraceAnalysis

LOG_TABLE = "debug.csv"
_OPENED = re.compile(r"PROFILER/Plugin: init .*commHash: (\d+) nranks: (\d+)")
_REFUSED = re.compile(
    r"NCCL INFO (PROFILER/Plugin: (?:Could not|.*\.so\b.*: ).*"
    r"|.*[Pp]rofiler.*(?:unsupported|failed).*|.*Inspector.*(?:[Ff]ailed|Cannot open).*)"
)
_NO_EVENTS = "[\n{}]\n"  # The example profiler's file for a communicator without any.
_LOG_BYTES = 2**22  # Start-up comes first.


@dataclass(kw_only=True, eq=False)
class Profile:
    """What `profile` captured, in the folder `out`.

    `captured` names the tools that gave something. `analysis` is None without traces, and
    `log` without the tool debug.
    """

    out: Path
    exit_status: int
    captured: list[str] = field(default_factory=list)
    analysis: TraceAnalysis | None = None
    log: NcclLog | None = None
    _findings: list[str] = field(default_factory=list, init=False, repr=False)
    _problems: list[str] = field(default_factory=list, init=False, repr=False)
    _no_report: str = field(default="", init=False, repr=False)

    def findings(self) -> list[str]:
        return Sentences(self._findings)

    def problems(self) -> list[str]:
        """Why a tool gave nothing, and what is missing from the traces."""
        return Sentences(filter(None, [*self._problems, self._no_report]))


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What only the machine that ran the job knows. profile.json keeps it for the analysis."""

    exit_status: int
    captured: list[str]
    traced: list[str]  # The tools whose files are to be analysed.
    all_ranks: bool
    shared_gpu: bool
    findings: list[str]
    problems: list[str]

    def profile(self, folder: Path) -> Profile:
        """As it stands before any analysis."""
        result = Profile(out=folder, exit_status=self.exit_status, captured=self.captured)
        result._findings, result._problems = list(self.findings), list(self.problems)
        return result


def outcome_of(capture: Capture) -> Outcome:
    problems = [f"The command ended with status {capture.status}."] if capture.status else []
    if capture.failure:
        problems = [capture.failure]
    problems += [*capture.problems, *told(capture.scratch, "problem")]
    problems += told(capture.scratch, "empty")
    ran = [tool for done in capture.passes for tool in done["tools"]]
    captured = [tool for tool in capture.plan.tools if files_of(capture.path, tool)]
    problems += [_why_empty(capture, tool) for tool in ran if tool not in captured]
    if "inspector" in captured and capture.plan.plugins["inspector"].keeps_only_the_latest:
        problems.append(
            "This Inspector keeps only the latest collective between dumps, so it loses calls that "
            "end close together. That of NCCL 2.30 or later does not."
        )
    traced = [tool for tool in captured if tool != "debug"]
    return Outcome(
        exit_status=capture.status,
        captured=captured,
        traced=traced,
        all_ranks=_every_rank_wrote(capture),
        shared_gpu=bool(capture.plan.shared),
        findings=told(capture.scratch, "finding"),
        problems=problems,
    )


def files_of(folder: Path, tool: str) -> list[Path]:
    found = (folder / tool).glob("[!.]*")
    return sorted(path for path in found if path.stat().st_size > len(_NO_EVENTS))


def _without_nccl(capture: Capture) -> bool:
    backends = told(capture.scratch, "backend")
    return bool(backends) and not any("nccl" in backend for backend in backends)


def _start_up_log(capture: Capture, tool: str) -> str:
    texts = []
    for path in sorted(capture.log_folder(tool).glob("nccl-*.log")):
        with path.open(errors="replace") as file:
            texts.append(file.read(_LOG_BYTES))
    return "\n".join(texts)


def _every_rank_wrote(capture: Capture) -> bool:
    """The example profiler tells a communicator's size to NCCL's log, and not to its files."""
    if "example" not in capture.plan.tools:
        return False
    sizes = dict(_OPENED.findall(_start_up_log(capture, "example")))
    wanted = {f"trace_{name}_{n}.json" for name, size in sizes.items() for n in range(int(size))}
    return bool(wanted) and wanted == {path.name for path in capture.path.glob("example/*")}


def _why_empty(capture: Capture, tool: str) -> str:
    log = _start_up_log(capture, tool)
    if capture.unwritten:
        cause = f"{capture.path} could not be written to."
    elif tool == "torch":
        if told(capture.scratch, "empty"):
            return "torch captured nothing: no rank's recording held any of the job's work."
        if told(capture.scratch, "backend"):
            return "torch captured nothing: no rank came to the end of its recording."
        cause = (
            "no process called init_process_group. It must be a Python that reads PYTHONPATH; in "
            "a container, run overlapse inside."
        )
    elif _without_nccl(capture):
        cause = "the job's backend is not NCCL."
    elif refused := tool in PLUGINS and _REFUSED.search(log):
        cause = f"NCCL says: {refused[1].strip()}"
    elif tool in PLUGINS and _OPENED.search(log):
        cause = "the plugin was loaded, and "
        cause += (
            "no collective was timed." if tool == "inspector" else "no communicator was closed."
        )
    elif log:
        cause = "NCCL did not load the plugin. Build it from the source of the job's NCCL."
    elif tool in PLUGINS and "NCCL_DEBUG" in os.environ:
        cause = "NCCL_DEBUG=INFO, or leaving NCCL_DEBUG unset, will show why."
    else:
        cause = "the command never started NCCL, or it did not pass its environment on."
    return f"{tool} captured nothing: {cause}"
