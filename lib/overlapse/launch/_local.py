"""Running a task on this machine's ranks, under torchrun."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from overlapse._errors import LaunchError
from overlapse._files import mend_last_line, write_json, write_whole
from overlapse._jobs import Job
from overlapse._machine import Machine
from overlapse.formats import _nccl_debug
from overlapse.launch import _blame
from overlapse.launch._detect import python_environment
from overlapse.launch._guard import guard_command
from overlapse.launch._shared_gpu import gpu_environment
from overlapse.tuner._build import plugin_path

_START_SECONDS = 120  # Importing torch from a cold network disk is slow, and is no hang.
_PROGRESS_SECONDS = 5


def launch(
    machine: Machine,
    task: str,
    arguments: Mapping[str, Any],
    samples: Path,
    *,
    stall_seconds: float = 120,
    policy_file: Path | None = None,
    tuned: bool = True,
) -> dict[str, str]:
    """Run `task` (module:function) in every rank, and return the NCCL variables that they had.

    The ranks append to `samples`, and log to a folder beside it. However this ends, no process
    that it started is left. Without `tuned`, NCCL is left as the user's environment has it.
    """
    samples = samples.absolute()
    logs = samples.parent / "logs" / task.partition(":")[2]
    logs.mkdir(parents=True, exist_ok=True)
    mend_last_line(samples)
    with tempfile.TemporaryDirectory(prefix="overlapse-") as scratch:
        job = Job(
            task=task,
            arguments=dict(arguments),
            machine=machine,
            samples=str(samples),
            logs=str(logs),
            scratch=scratch,
            stall_seconds=stall_seconds,
        )
        environment = _environment(machine, policy_file, tuned)
        try:
            with gpu_environment(machine) as variables:
                environment |= variables
                _run(job, environment)
        finally:
            _keep_nccl_logs(job)
    return {name: value for name, value in environment.items() if name.startswith("NCCL_")}


def _environment(machine: Machine, policy_file: Path | None, tuned: bool) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": "1"} | python_environment() | {"PYTHONUNBUFFERED": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    environment.pop("LOGLEVEL", None)  # It can silence torchrun's word on which ranks it ended.
    if machine.backend == "nccl" and tuned:
        environment.pop("NCCL_TUNER_CONFIG_FILE", None)
        environment["NCCL_TUNER_PLUGIN"] = str(plugin_path())
        # NCCL's log is the witness that a setting took effect.
        environment |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,TUNING"}
        if policy_file:
            environment["NCCL_TUNER_CONFIG_FILE"] = str(policy_file.absolute())
    return environment


def _run(job: Job, environment: dict[str, str]) -> None:
    job_file, log_file = Path(job.scratch, "job.json"), Path(job.logs, "torchrun.log")
    write_json(job_file, dataclasses.asdict(job))
    for rank in range(job.machine.ranks):
        if job.log_file(rank).exists():
            os.replace(job.log_file(rank), job.log_file(rank).with_suffix(".previous.log"))
    torchrun = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1"),
        *(f"--nproc-per-node={job.machine.ranks}", f"--log-dir={job.scratch}/torchrun"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "overlapse.measure._main", str(job_file)),
    ]
    with log_file.open("wb") as log:
        guard = subprocess.Popen(
            guard_command(*torchrun),
            env=environment,
            cwd=job.scratch,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        problem = _watch(job, guard, log_file)
    finally:
        guard.communicate()  # Closes the pipe, on which the guard ends whatever still runs.
    if problem:
        raise LaunchError(f"{problem}\nThe samples so far are kept. Logs: {job.logs}")


def _watch(job: Job, guard: "subprocess.Popen[bytes]", log_file: Path) -> str | None:
    """Wait for the ranks and show their progress. Returns what went wrong, if anything."""
    ranks = range(job.machine.ranks)
    began = changed = shown = time.monotonic()
    last, last_shown = None, ""
    while guard.poll() is None:
        time.sleep(0.1)
        now, beats = time.monotonic(), [job.last_beat(rank) for rank in ranks]
        if beats != last:
            last, changed = beats, now
        joined = all(beat and beat.number > 1 for beat in beats)
        limit = job.stall_seconds if joined else max(job.stall_seconds, _START_SECONDS)
        if now - changed > limit:
            failed = any(job.error_file(rank).exists() for rank in ranks)
            return _blame.failure(job, log_file) if failed else _blame.hang(job, limit)
        if beats[0] and beats[0].doing != last_shown and now - shown > _PROGRESS_SECONDS:
            shown, last_shown = now, beats[0].doing
            print(f"  {now - began:4.0f} s  {last_shown}", flush=True)
    return _blame.failure(job, log_file) if guard.returncode else None


def nccl_logs(folder: Path) -> str:
    """All that NCCL logged in the launches whose logs are kept under a folder."""
    return "\n".join(path.read_text(errors="replace") for path in folder.rglob("nccl-rank*.log"))


def _keep_nccl_logs(job: Job) -> None:
    """Keep NCCL's logs, with each kind of call once: there is a line for every call."""
    for rank in range(job.machine.ranks):
        if (path := job.nccl_log(rank)).exists():
            seen, kept = set(), []
            with path.open(errors="replace") as file:
                for line in file:
                    message = line.partition("NCCL INFO")[2]
                    if not (_nccl_debug.is_choice(line) and message in seen):
                        seen.add(message)
                        kept.append(line)
            write_whole(Path(job.logs, path.name), "".join(kept))
