"""Running a command under the tools, into a folder.

One srun or mpirun may have started several copies of overlapse. These tasks meet in that folder.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple

from overlapse.capture.options import VARIABLE, Options, Window
from overlapse.capture.tools import Plugin, log_variables, passes
from overlapse.core.claims import JobClaim, is_contested
from overlapse.core.errors import OverlapseError, say
from overlapse.core.files import write_json
from overlapse.core.machine import Machine
from overlapse.core.redaction import harmless_command, nccl_variables
from overlapse.core.runs import PROFILE_MARK, RESULTS_MARK, fresh_path_or_name, make_folder
from overlapse.core.version import __version__
from overlapse.hangs.watch.options import Watch
from overlapse.hangs.watch.wrap import run_watched
from overlapse.launch.wrap import rank_environment, sharing_fields
from overlapse.traces.folder import Folder

FORMAT = 1
_ABSENT_SECONDS = 60  # For a task that has not even shown itself: the folder is not shared.
_BEHIND_SECONDS = 900  # For one whose command still runs, such as to save a checkpoint.
_STOPPED_SECONDS = 20


class Task(NamedTuple):
    launch: str = ""  # The same for all copies, and for no other launch.
    number: int = 0
    of: int = 1

    def scratch(self, folder: Path) -> Path:
        return folder / f".launch-{self.launch or os.getpid()}"


def this_task() -> Task:
    variables = os.environ
    with contextlib.suppress(KeyError, ValueError):
        job = variables.get("PMIX_NAMESPACE") or variables["OMPI_MCA_ess_base_jobid"]
        return _task(f"mpi-{job}", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    with contextlib.suppress(KeyError, ValueError):
        if "SLURM_PTY_PORT" not in variables:  # A shell under srun --pty runs it once.
            step = f"slurm-{variables['SLURM_JOB_ID']}.{variables['SLURM_STEP_ID']}"
            restarts = variables.get("SLURM_RESTART_COUNT")
            launch = f"{step}-{restarts}" if restarts else step
            return _task(launch, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    return Task()


def _task(launch: str, number: str, count: str) -> Task:
    task = Task(re.sub(r"[^\w.-]", "-", launch), int(os.environ[number]), int(os.environ[count]))
    return task if task.of > 1 else Task()


class Meeting:
    """A task must not start the next pass while another's launcher still serves the last."""

    def __init__(self, task: Task, folder: Path) -> None:
        self._task, self._folder = task, folder
        self._passes = 0
        self.lost: set[int] = set()
        self._show("started", {})

    def after_pass(self, status: int, stopped: bool) -> tuple[int, bool]:
        """The first failing status among all tasks, and whether any was told to stop."""
        self._passes += 1
        self._show(f"pass{self._passes}", {"status": status, "stopped": stopped})
        if self._task.number in self.lost:  # It cannot write, so nobody will hear from it.
            return status, stopped
        began = time.monotonic()
        while True:
            there = set(os.listdir(self._folder))  # Unlike a look-up, NFS does not cache a miss.
            files = {n: f"pass{self._passes}-task{n}.json" for n in range(self._task.of)}
            behind = {n for n, name in files.items() if name not in there} - self.lost
            if not behind:
                break
            for number in behind:
                started = f"started-task{number}.json" in there
                patience = _BEHIND_SECONDS if started else _ABSENT_SECONDS
                if time.monotonic() - began > (_STOPPED_SECONDS if stopped else patience):
                    self.lost.add(number)
            time.sleep(0.2)
        ends = [json.loads((self._folder / f).read_text()) for f in files.values() if f in there]
        worst = next((end["status"] for end in ends if end["status"]), 0)
        return status or worst, any(end["stopped"] for end in ends)

    def _show(self, stage: str, facts: dict[str, Any]) -> None:
        try:
            write_json(self._folder / f"{stage}-task{self._task.number}.json", facts)
        except OverlapseError:
            self.lost.add(self._task.number)


@dataclass(frozen=True, kw_only=True)
class Plan:
    out: Path | None  # None is a new folder.
    tools: list[str]
    plugins: dict[str, Plugin]
    window: Window
    task: Task
    nccl_library: str | None
    watch: Watch
    shared: Machine | None = None


@dataclass(kw_only=True)
class Capture:
    """What the passes left."""

    path: Path
    scratch: Path
    command: list[str]
    plan: Plan
    passes: list[dict[str, Any]] = field(default_factory=list)
    status: int = 0
    failure: str = ""  # The user has been told of it.
    stopped: bool = False  # By a signal, whatever the status.
    problems: list[str] = field(default_factory=list)
    unwritten: bool = False

    def log_folder(self, tool: str) -> Path:
        """Where NCCL logged while a tool ran."""
        tools = next(tools for tools in passes(self.plan.tools) if tool in tools)
        return self.path / "debug" if "debug" in tools else self.scratch / "-".join(tools)

    def record(self, **facts: Any) -> None:
        if self.plan.task.number == 0:
            command = harmless_command(self.command)
            manifest = {"format": FORMAT, "overlapse": __version__, "command": command}
            manifest |= {"tools": self.plan.tools, "passes": self.passes, "finished": False}
            with self.writing():
                write_json(self.path / PROFILE_MARK, manifest | asdict(self.plan.window) | facts)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A folder that cannot be written to is no reason to end the job."""
        try:
            yield
        except OverlapseError as error:
            if not self.unwritten:
                say(f"the capture will be incomplete: {error}")
            self.unwritten = True


@contextlib.contextmanager
def own_folder(plan: Plan, names: Sequence[str]) -> Iterator[Path]:
    """The folder of this launch, in which nothing of these names would be overwritten."""
    task, out = plan.task, plan.out or fresh_path_or_name()
    has_met = os.path.exists(task.scratch(out) / f"started-task{task.number}.json")
    # A task makes the scratch folder first of all, so its fellows can tell it from an old run.
    is_ours = task.launch and task.scratch(out).name in _listing(out)
    if (taken := _taken(out, names)) and (has_met or not (is_ours or is_contested(out))):
        raise OverlapseError(taken)
    is_new = not os.path.lexists(out) or not plan.out
    with contextlib.ExitStack() as stack:
        if is_new and not task.launch:
            stack.callback(_remove_if_empty, out)
        try:
            claim = JobClaim(out, [task.launch or token_hex(8)], lambda f: bool(_taken(f, names)))
            folder = stack.enter_context(claim.held(keep=bool(task.launch)))
        except OverlapseError:  # Nothing can be written, as the capture will say.
            folder = out / "job-unwritten" if taken else out
        if folder != out and task.number == 0:
            say(f"{out} belongs to another job. This one writes to {folder}.")
        yield folder


def _listing(folder: Path) -> list[str]:
    """Unlike a look-up, NFS does not cache a miss."""
    try:
        return os.listdir(folder)
    except NotADirectoryError as error:
        raise OverlapseError(f"cannot use the folder {folder}: {error.strerror}") from None
    except OSError:
        return []


def _taken(folder: Path, names: Sequence[str]) -> str:
    """Why the folder will not do, if it will not."""
    if taken := set(_listing(folder)) & set(names):
        return f"{folder} already holds {min(taken)}. Choose another folder."
    try:
        if RESULTS_MARK in names:
            Folder(folder, overwrite=False)
    except OverlapseError as error:
        return str(error)
    return ""


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def capturing(command: Sequence[str], path: Path, plan: Plan) -> Iterator[Capture]:
    """Run every pass, or those up to the first that fails. The scratch folder lasts within."""
    scratch = plan.task.scratch(path)
    capture = Capture(path=path, scratch=scratch, command=list(command), plan=plan)
    with capture.writing():
        make_folder(scratch)
    try:
        _run_passes(capture)
        yield capture
    finally:
        if plan.task.of == 1:
            shutil.rmtree(scratch, ignore_errors=True)
            if not capture.passes:  # The command never started, so the folder can be used again.
                with contextlib.suppress(OSError):
                    (path / PROFILE_MARK).unlink()
            for folder in (*(path / tool for tool in plan.tools), path):
                _remove_if_empty(folder)


def _run_passes(capture: Capture) -> None:
    plan, signals = capture.plan, list[int]()
    meeting, planned = Meeting(plan.task, capture.scratch), passes(plan.tools)
    capture.record()
    with rank_environment(plan.shared, plan.nccl_library) as for_ranks:
        for number, tools in enumerate(planned, 1):
            if capture.status or capture.stopped:
                capture.problems.append(
                    f"{tools[0]} did not run, since the pass before it was cut short."
                )
                continue
            if len(planned) > 1 and plan.task.number == 0:
                say(f"pass {number} of {len(planned)}: {', '.join(tools)}")
            variables = _variables(capture, tools) | for_ranks
            job = run_watched(capture.command, variables, plan.watch, capture.path, signals)
            status, capture.failure = job.exit_status, job.saved_failure
            capture.status, capture.stopped = meeting.after_pass(status, bool(signals))
            nccl = nccl_variables(os.environ | variables)
            capture.passes += [
                {"tools": tools, "exit_status": capture.status, "nccl_variables": nccl}
            ]
            capture.record()
    if meeting.lost and plan.task.of > 1:
        capture.problems.append(
            f"{len(meeting.lost)} of {plan.task.of} tasks did not report to {capture.path}, so "
            "their files may be missing. All nodes must share that folder."
        )


def _variables(capture: Capture, tools: list[str]) -> dict[str, str]:
    plan = capture.plan
    options = Options(
        tools=tools,
        out=str(capture.path),
        scratch=str(capture.scratch),
        window=plan.window,
        sharing=sharing_fields(plan.shared),
    )
    variables, logs = {VARIABLE: options.to_text()}, capture.log_folder(tools[0])
    for folder in (logs, *(capture.path / tool for tool in tools)):
        with capture.writing():
            make_folder(folder)
    for tool in tools:
        if tool in plan.plugins:
            variables |= plan.plugins[tool].variables(capture.path / tool)
            if "NCCL_DEBUG" not in os.environ:  # Only this log says why a plugin did not load.
                variables |= log_variables(logs, "INIT")
    if "debug" in tools:
        variables |= log_variables(logs, "INIT,ENV,GRAPH,COLL,TUNING")
    return variables
