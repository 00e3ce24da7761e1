"""`overlapse tune`: run a training command under the tuner, and report on it when it has ended."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from overlapse.core.claims import is_contested, job_folders
from overlapse.core.errors import LaunchError, OverlapseError, labelled, no_report, say, tell
from overlapse.core.runs import Run, fresh_path_or_name, make_folder
from overlapse.hangs.watch.options import Watch
from overlapse.launch.signals import standing_in
from overlapse.tuner.attach import Ended, run_attached
from overlapse.tuner.online.journal import PART
from overlapse.tuner.options import Effort
from overlapse.tuner.outcome import Outcome

if TYPE_CHECKING:
    from overlapse.tuner.tuned_job import TunedJob

PathLike = str | os.PathLike[str]


def tune(
    command: str | Sequence[str],
    *,
    out: PathLike | None = None,
    start: PathLike | None = None,
    budget: int | None = Effort.budget,
    searches: int = Effort.searches,
    recheck: int = Effort.recheck,
    strategy: str = Effort.strategy,
    channels_only: bool = Effort.channels_only,
    reduce_once: bool = Effort.reduce_once,
    skip: Sequence[str] = Effort.skip,
    probe: bool = Effort.probe,
    seed: int = Effort.seed,
    resume: bool = False,
    stall_seconds: float = Watch.stall_seconds,
    kill: bool = Watch.kill,
    ranks_per_gpu: int | None = None,
    nccl_library: str | None = None,
) -> TunedJob:
    """Tune a training command while it trains, as `overlapse tune` does with the same options.

    A search and its confirmation take at most `budget` steps, by default as many as the step time
    calls for, and there are at most `searches`. An adopted policy meets the default again every
    `recheck` steps. `start` is a policy file to begin with. `reduce_once` allows the knob of that
    name, `skip` names knobs to leave alone, and `probe` chooses NCCL's launch-time variables. The
    result's `exit_status` is the command's; if rank 0 left no result on this node, LaunchError says
    why. `stall_seconds` and `kill` are those of `watch`.
    """
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    if not words:
        raise OverlapseError("the command is empty")
    effort = Effort(
        budget=budget,
        searches=searches,
        recheck=recheck,
        strategy=strategy,
        channels_only=channels_only,
        reduce_once=reduce_once,
        skip=(skip,) if isinstance(skip, str) else tuple(skip),
        probe=probe,
        seed=seed,
    )
    watch = Watch(stall_seconds=stall_seconds, kill=kill)
    status, result = tune_command(
        words, effort, watch, out, start, resume, ranks_per_gpu, nccl_library
    )
    if isinstance(result, str):
        raise LaunchError(f"the command ended with status {status}, and {result}")
    return result


def tune_command(
    command: Sequence[str],
    effort: Effort,
    watch: Watch,
    out: PathLike | None,
    start: PathLike | None,
    resume: bool,
    ranks_per_gpu: int | None,
    nccl_library: str | None,
) -> tuple[int, TunedJob | str]:
    """The command's exit status, and the job or else the reason why there is none."""
    path = fresh_path_or_name() if out is None else Run(out).path
    is_new = out is None or not os.path.exists(path)
    _check_folder(Run(path), resume)
    with contextlib.suppress(OverlapseError):  # Rank 0 says so if it cannot write, and goes on.
        make_folder(path)
    with standing_in():
        try:
            ended = run_attached(
                command,
                policy_file=start,
                watch=watch,
                effort=effort,
                out=path,
                resume=resume,
                ranks_per_gpu=ranks_per_gpu,
                nccl_library=nccl_library,
            )
        finally:
            if is_new:
                with contextlib.suppress(OSError):  # It goes only if it is still empty.
                    path.rmdir()
        result = _result(path, ended)
        if isinstance(result, str):
            say(result)
    return ended.status, result


def _check_folder(run: Run, resume: bool) -> None:
    """Refuse a user's mistake. Where jobs meet in one folder, rank 0 finds this one its own."""
    if files := [path for path in (run.path, *run.path.parents) if os.path.isfile(path)]:
        raise OverlapseError(f"{files[0]} is a file. Name a folder for the results.")
    try:
        run.check_nothing_is_overwritten()
        if run.parts():
            remedy = "--resume" if PART in run.parts() else f"--start {run.policy_file}"
            raise OverlapseError(
                f"{run.path} already holds a run. Choose another folder; "
                f"{remedy} goes on from its policy."
            )
    except OverlapseError:
        if not (os.path.isdir(run.path / PART) and (resume or is_contested(run.path))):
            raise
    except OSError:
        pass  # What cannot be read will not be written either.


def redraw_job(source: Run, run: Run) -> None:
    """Draw a job's report in `run`, which may be its own folder."""
    from overlapse.tuner.tuned_job import TunedJob

    TunedJob(source.path)
    if not run.path.samefile(source.path):
        if run.parts():
            raise OverlapseError(f"{run.path} already holds a run. Choose another folder.")
        try:
            shutil.copytree(source.path / PART, run.path / PART, copy_function=shutil.copyfile)
            shutil.copyfile(source.policy_file, run.policy_file)
        except OSError as error:
            raise OverlapseError(f"cannot copy the job in {source.path}: {error}") from None
        run.record(PART, **source.parts()[PART] | {"redrawn": True})
    TunedJob(run.path).save()


def _result(out: Path, ended: Ended) -> TunedJob | str:
    if run := _written_by(ended.owner, out):
        try:
            return _report(run, ended)
        except Exception as error:  # The command's own status matters more.
            return no_report(error, "run", "--from", run.path, "--out", run.path)
    if ended.joined:
        return (
            "no result was written here. Rank 0 writes it, if it can, once all ranks have agreed "
            "to start."
        )
    if ended.status:
        return "no process here called init_process_group."
    return (
        "no step was ever seen, since no process here called init_process_group. It must be "
        "a Python that reads PYTHONPATH; in a container, run overlapse inside."
    )


def _written_by(owner: str, out: Path) -> Run | None:
    for run in map(Run, job_folders(out)):
        with contextlib.suppress(OverlapseError, OSError):
            if run.parts().get(PART, {}).get("owner") == owner:
                return run
    return None


def _report(run: Run, ended: Ended) -> TunedJob:
    try:
        run.record(PART, status="complete", exit_status=ended.status, failure=ended.failure)
    finally:  # On a full disk, these lines are all that the user gets.
        hardware = {"Hardware": run.parts()[PART]["hardware"]}
        outcome = Outcome(run)
        if lines := (outcome.salvage() if ended.failure else hardware | outcome.answer()):
            tell(f"\n{labelled(lines)}")
    from overlapse.tuner.tuned_job import TunedJob

    job = TunedJob(run.path)
    job.save()
    tell(f"\nThe report is {run.report_file}")
    return job
