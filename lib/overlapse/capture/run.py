"""`overlapse profile`: run a command or the built-in patterns under profilers, and analyse them."""

from __future__ import annotations

import csv
import io
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from overlapse.capture.options import PATTERNS, PLUGINS, TOOLS, Window, obstacles, told
from overlapse.capture.passes import Capture, Meeting, Plan, capturing, own_folder, this_task
from overlapse.capture.result import LOG_TABLE, Profile, outcome_of
from overlapse.capture.tools import Plugin
from overlapse.core.delimited import no_formula
from overlapse.core.errors import OverlapseError, no_report, say
from overlapse.core.files import write_whole
from overlapse.core.runs import PROFILE_MARK, RESULTS_MARK, make_folder
from overlapse.hangs.watch.options import Watch
from overlapse.launch.detect import detect, library_file
from overlapse.launch.signals import standing_in
from overlapse.launch.torchrun import ON_LOOPBACK
from overlapse.launch.wrap import shared_gpu, tell_of_sharing

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
Names = str | Sequence[str]
_PROGRAM = Path(__file__).with_name("patterns.py")
_TABLE = "patterns.csv"
_COLUMNS = ("pattern", "status", "tools", "note", "folder")


def profile(
    command: Names,
    *,
    tools: Names = "torch",
    out: PathLike | None = None,
    skip: int = Window.skip,
    steps: int = Window.steps,
    nccl_path: PathLike | None = None,
    ranks_per_gpu: int | None = None,
    nccl_library: str | None = None,
    report: bool = True,
    stall_seconds: float = Watch.stall_seconds,
    kill: bool = Watch.kill,
) -> Profile:
    """Capture a command's traces and analyse them, as `overlapse profile` does.

    `tools` are any of torch, inspector, example and debug. With both plugins the command runs
    twice. They are looked for under `nccl_path`, by default $NCCL_PATH. PyTorch's profiler records
    `steps` steps after the first `skip`; 0 steps is all the rest. `stall_seconds` and `kill` are
    those of `watch`.
    """
    words = _words(command)
    if not words:
        raise OverlapseError("the command is empty")
    plan = plan_of(tools, out, skip, steps, nccl_path, nccl_library, stall_seconds, kill)
    plan = replace(plan, shared=shared_gpu(words, ranks_per_gpu, plan.nccl_library))
    with standing_in(), own_folder(plan, [PROFILE_MARK, RESULTS_MARK, LOG_TABLE, *TOOLS]) as path:
        tell_of_sharing(plan.shared)
        with capturing(words, path, plan) as capture:
            return _conclude(capture, report, path)


def profile_patterns(
    patterns: Names = "all",
    *,
    tools: Names = "torch",
    launcher: Names | None = None,
    out: PathLike | None = None,
    skip: int = Window.skip,
    steps: int = Window.steps,
    nccl_path: PathLike | None = None,
    ranks_per_gpu: int | None = None,
    nccl_library: str | None = None,
    report: bool = True,
    stall_seconds: float = Watch.stall_seconds,
    kill: bool = Watch.kill,
) -> pd.DataFrame:
    """Profile built-in patterns, each into a folder of its own. The options are `profile`'s.

    They run on this machine's GPUs, or under `launcher`: a command such as "torchrun --nnodes 2
    ..." or "mpirun -np 8 python", to which a script is added. Returns a row for each: pattern,
    status (captured, unavailable or failed), tools, note and folder.
    """
    import pandas as pd

    plan = plan_of(tools, out, skip, steps, nccl_path, nccl_library, stall_seconds, kill)
    return pd.DataFrame(run_patterns(patterns, launcher or [], plan, ranks_per_gpu, report))


def plan_of(
    tools: Names,
    out: PathLike | None,
    skip: int,
    steps: int,
    nccl_path: PathLike | None,
    nccl_library: str | None,
    stall_seconds: float,
    kill: bool,
) -> Plan:
    task, names = this_task(), _chosen(tools, TOOLS, "tool")
    if not out and task.launch:  # Tasks on several nodes would each read another time.
        out = f"runs/{task.launch}"
    return Plan(
        out=Path(out).expanduser().absolute() if out else None,
        tools=names,
        window=Window(skip=skip, steps=steps),
        plugins={name: Plugin(name, nccl_path) for name in names if name in PLUGINS},
        task=task,
        nccl_library=nccl_library and library_file(nccl_library),
        watch=Watch(stall_seconds=stall_seconds, kill=kill),
    )


def run_patterns(
    patterns: Names, launcher: Names, plan: Plan, ranks_per_gpu: int | None, report: bool
) -> list[dict[str, str]]:
    """The rows of patterns.csv."""
    chosen, task = _chosen(patterns, PATTERNS, "pattern"), plan.task
    if not (words := _words(launcher)) and task.of > 1:
        raise OverlapseError("on several nodes, patterns need a launcher: add -- torchrun ...")
    machine = shared_gpu(words, ranks_per_gpu, plan.nccl_library)
    if not words:
        machine = machine or detect(nccl_library=plan.nccl_library)
        words = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={machine.ranks}"]
        words += ON_LOOPBACK
    known = {}  # Why some patterns need not even be started.
    if machine:
        known = obstacles(on_gpu=machine.backend == "nccl", shared=bool(machine.sharing))
        plan = replace(plan, shared=machine if machine.sharing else None)
    with standing_in(), own_folder(plan, [_TABLE, *chosen]) as path:
        tell_of_sharing(plan.shared)
        return _run_each(chosen, known, words, path, plan, report)


def _run_each(
    chosen: list[str], known: dict[str, str], words: list[str], path: Path, plan: Plan, report: bool
) -> list[dict[str, str]]:
    task, rows, undrawn = plan.task, [], ""
    make_folder(task.scratch(path) if task.launch else path)
    if task.launch:
        Meeting(task, task.scratch(path))
    for name in chosen:
        row = dict.fromkeys(_COLUMNS, "") | {"pattern": name, "status": "unavailable"}
        rows.append(row)
        stopped = False
        if name in known:
            row["note"] = known[name]
        else:
            if task.number == 0:
                say(f"pattern {name}")
            with capturing([*words, str(_PROGRAM), name], path / name, plan) as capture:
                undrawn = _fill(row, capture, report) or undrawn
                stopped = capture.stopped
        if task.number == 0:
            csv.writer(table := io.StringIO(), lineterminator="\n").writerows(
                [_COLUMNS, *(map(no_formula, row.values()) for row in rows)]
            )
            write_whole(path / _TABLE, table.getvalue())
        if stopped:
            break
    if undrawn:
        say(undrawn)
    return rows


def _fill(row: dict[str, str], capture: Capture, report: bool) -> str:
    """Say in its row how a pattern went. Returns why it has no report, if that failed."""
    if reasons := told(capture.scratch, "unavailable"):
        outcome = replace(outcome_of(capture), captured=[], traced=[], problems=reasons)
        capture.record(finished=True, problems=reasons, outcome=asdict(outcome))
        row["note"] = "; ".join(reasons)
        return ""
    result = _conclude(capture, report, capture.path.parent)
    worked = not result.exit_status and (result.captured or capture.plan.task.number)
    row |= {"status": "captured" if worked else "failed", "tools": ",".join(result.captured)}
    row |= {"note": next(iter(result._problems), ""), "folder": str(result.out)}
    return result._no_report


def _conclude(capture: Capture, report: bool, out: Path) -> Profile:
    """Only the first task analyses, for all. `out` is the folder that the user knows."""
    result = Profile(out=capture.path, exit_status=capture.status)
    if capture.plan.task.number:
        return result
    try:
        outcome = outcome_of(capture)
        result = outcome.profile(capture.path)
        said = {"findings": outcome.findings, "problems": outcome.problems}
        capture.record(finished=True, **said, outcome=asdict(outcome))
        if not outcome.captured:
            return result
        from overlapse.capture.analysis import analyse

        return analyse(capture.path, report)
    except Exception as error:  # The command's own status matters more.
        result._no_report = no_report(error, "profile", "--from", out)
        return result


def _words(command: Names) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


def _chosen(given: Names, known: Sequence[str], what: str) -> list[str]:
    given = given.split(",") if isinstance(given, str) else given
    names = [name.strip().lower().replace("_", "-") for name in given]
    for name in names or [""]:
        if name not in (*known, "all"):
            raise OverlapseError(f"unknown {what} {name!r}; choose from {', '.join(known)} or all")
    return [name for name in known if name in names or "all" in names]
