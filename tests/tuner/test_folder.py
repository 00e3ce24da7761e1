"""`overlapse tune` with a folder that is another job's, or that cannot be written to."""

import subprocess
import sys
from pathlib import Path

import pytest

from overlapse import TunedJob
from overlapse.cli import main
from overlapse.core.machine import Machine
from overlapse.core.runs import Run
from overlapse.plugin.policy_file import read_policy
from overlapse.plugin.settings import Policy
from overlapse.tuner.online.journal import FileJournal, claim_folder
from processes import OVERLAPSE, wait_until

PRELUDE = """
import os, resource, time, torch, torch.distributed as dist, overlapse

def attempt(steps):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(steps):
        overlapse.mark_step()
    dist.destroy_process_group()

def room(size_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))
"""


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Under a limit, half a .pyc would be left.
    monkeypatch.chdir(tmp_path)


def tuning(script):
    return ["tune", "--out=run", "--", sys.executable, "-c", PRELUDE + script]


@pytest.mark.slow
def test_two_jobs_keep_apart_and_neither_ends_for_a_full_disk():
    """The first restarts on a full disk. The second starts on one, which its stderr is on too."""
    first = "attempt(3); open('one', 'w'); input(); room(0); attempt(50); room(2**20); attempt(4)"
    second = "room(0); attempt(50); room(2**20); attempt(5)"
    with subprocess.Popen([*OVERLAPSE, *tuning(first)], stdin=subprocess.PIPE) as running:
        wait_until(Path("one").exists)
        with open("/dev/full", "w") as full, pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_JOB_ID", "7")
            assert subprocess.call([*OVERLAPSE, *tuning(second)], stderr=full) == 0
        running.communicate(b"\n")
    assert running.returncode == 0
    assert [TunedJob(out).findings()[1] for out in ("run", "run/job-7")] == [
        f"The job made {steps} steps and ended with status 0." for steps in (7, 5)
    ]


def test_a_command_runs_though_its_folder_cannot_be_made():
    assert main(["tune", "--out=/proc/run", "--", "sh", "-c", "exit 5"]) == 5


def test_a_policy_is_saved_once_its_folder_can_be_written_to(capsys):
    Path("policy.conf").write_text("allreduce,0,-1,ring,simple,4,-1,-1\n")
    policy, machine = read_policy("policy.conf"), Machine(backend="gloo", ranks=2)
    Path("disk").touch()
    journal = FileJournal(
        lambda: claim_folder(Path("disk/run"), ["a"], False), machine, Policy(), parameters={}
    )
    journal.decision(9, "adopt", "It won.", policy)
    assert capsys.readouterr().err.count("the job goes on, but its log is incomplete") == 1
    Path("disk").unlink()
    journal.decision(10, "end", "The job made 10 steps.")
    assert read_policy("disk/run/policy.conf") == policy
    assert Run("disk/run").parts()["tune"]["status"] == "unfinished"
