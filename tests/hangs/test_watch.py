"""`overlapse watch` on real gloo jobs that hang, fail and pause. benchmarks/hangs.py has more."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from overlapse import HangAnalysis, OverlapseError, watch
from overlapse.hangs.watch.failure import Ending
from overlapse.hangs.watch.link import Door, follow
from processes import OVERLAPSE, alive, overlapse, torchrun, wait_until

HERE = Path(__file__).parent
JOB = HERE.parents[1] / "benchmarks/jobs/hanging.py"
HANGS = {  # The number of nodes and the job's arguments, the culprit, and what is said of it.
    "gil": ("2 gil_in_thread 3 --fork=4", 3, r"holds the GIL.*other threads at \S+ in gil\."),
    "stop": ("1 stop,scoring 1,2 --fork=4 --pause=900", 1, r"is stopped.*hanging.py:\d+ in stop\n"),
    "spin": ("1 spin 0 --fork=2", 0, r"spins in a loop of Python.*hanging.py:\d+ in spin\n"),
    "skip": ("1 skip 2 --fork=4", 2, r"while rank 0 waits in all-reduce number 7 .* of group 3"),
    "send": ("1 send 1 --fork=4", 1, "while rank 2 waits in a send or receive"),
    "new_group": ("1 new_group 1 --fork=4", 1, r"ranks 0, 2 and 3 wait in new_group\(\)"),
}
OTHERS = {
    "error": "1 error 1 --fork=2",
    "kill": "1 kill 1 --fork=2",
    "writing": "1 writing 0 --fork=2 --pause=4",
    "checkpoint": "1 save_checkpoint 1 --fork=2 --pause=4",
    "first_watcher_lost": "2 lose_watcher 0 --fork=2",
    "second_watcher_lost": "2 lose_watcher 1 --fork=2",
    "nap": "1 nap 1 --fork=2 --pause=4",
}
ACCUSATION = "the job hangs|at fault:|to look at"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    cases = {name: case[0] for name, case in HANGS.items()} | OTHERS
    words = [HERE / "watched_jobs.py", folder, *map(" ".join, cases.items())]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_TOKEN": "hunter2"}
    overlapse("watch", "--stall-seconds=1", "--", sys.executable, *words, env=environment)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", HANGS)
def test_the_culprit_is_named_alone_and_the_evidence_says_the_same(jobs, name):
    _, culprit, said = HANGS[name]
    output = (jobs / name / "output").read_text()
    assert re.findall(r"^(Ranks? .*?), on node .* (?:at fault|to look at):", output, re.M) == [
        f"Rank {culprit}"
    ]
    assert re.search(said, output, re.S)
    assert f"The stack of rank {culprit}," in output
    assert f"the job failed: it hung. Rank {culprit}," in output
    assert output.endswith("status 1\n")
    saved = Path(re.findall(r"overlapse hang (\S+)", output)[-1])
    table = HangAnalysis(saved).table("ranks")
    assert table.query("verdict in ('culprit', 'suspect')")["rank"].tolist() == [culprit]
    assert not any("hunter2" in file.read_text() for file in saved.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["writing", "checkpoint"])
def test_a_long_pause_is_no_hang(jobs, name):
    output = (jobs / name / "output").read_text()
    assert not re.search(ACCUSATION + "|the job failed", output)
    assert output.endswith("status 0\n")
    assert "a pause" not in output or "the job moves again" in output.partition("a pause")[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["first_watcher_lost", "second_watcher_lost"])
def test_the_loss_of_a_nodes_watcher_ends_no_job_even_with_kill(jobs, name):
    output = (jobs / name / "output").read_text()
    assert not re.search(ACCUSATION + "|the job failed", output)
    assert output.endswith("status 0\n")


@pytest.mark.slow
def test_a_job_is_left_running_and_said_to_move_again(jobs):
    """On a crowded machine the nap may be over before the watch has looked."""
    output = (jobs / "nap/output").read_text()
    assert output.endswith("status 0\n")
    if "the job hangs" in output:
        assert re.search("left running.*moves again.*no rank was at fault", output, re.S)


@pytest.mark.slow
def test_the_first_error_is_named_and_not_those_that_follow(jobs):
    expected = (
        r"failed: rank 1 raised ValueError: no such token: hunter2. .* in error, after 6 steps"
    )
    assert re.search(expected, (jobs / "error/output").read_text())


@pytest.mark.slow
def test_a_rank_that_is_killed_is_named(jobs):
    """Its status shows only until the launcher has collected it."""
    output = (jobs / "kill/output").read_text()
    assert re.search(r"failed: rank 1 (was killed by SIGKILL|died without a Python error)", output)
    assert HangAnalysis(re.findall(r"overlapse hang (\S+)", output)[-1]).culprits == [1]


@pytest.mark.parametrize(("how", "words"), [("exit", "while Python shut down"), ("death", "gloo")])
def test_an_abort_after_the_script_is_told_from_one_within_it(how, words):
    ending = Ending(rank=0, host="node", how=how, code=-signal.SIGABRT)
    assert words in ending.predicate(with_text=False)


def test_the_evidence_of_a_healthy_nccl_job_is_read():
    """Saved by `watch` from two ranks on an H200, while both slept."""
    hang = HangAnalysis(HERE.parent / "data/watched-nccl")
    assert (hang.hung, hang.problems(), len(hang.table("ranks"))) == (False, [], 2)


@pytest.mark.slow
def test_tune_leads_with_the_failure_and_saves_no_error_text():
    done = overlapse("tune", "--out=run", "--", *torchrun(JOB, "error", 1))
    ours = done.stderr[done.stderr.index("overlapse: the job failed") :]
    assert done.returncode == 1
    assert ours.startswith("overlapse: the job failed with status 1: rank 1 raised ValueError: no")
    assert not re.search("Speed-up|Hardware|too few", ours)
    report = Path("run/report.html").read_text()
    assert "rank 1 raised ValueError" in report
    assert not re.search(r"too few|made [0-57-9] steps", report)
    assert "hunter2" not in report + Path("run/manifest.json").read_text()


@pytest.mark.parametrize("command", [["watch"], ["apply", os.devnull], ["profile"], ["tune"]])
def test_the_first_line_says_that_the_job_failed(command):
    done = overlapse(*command, "--", "sh", "-c", "echo out; exit 5")
    assert (done.returncode, done.stdout) == (5, "out\n")
    assert done.stderr.startswith("overlapse: the job failed with status 5.\n")


def test_a_command_without_ranks_leaves_nothing(capfd):
    ended = watch("true")
    assert (ended.exit_status, ended.failure, os.listdir()) == (0, "", [])
    assert "nothing was watched" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *(({"stall_seconds": s}, "at least 1, or 0") for s in (-1, 0.5, float("nan"), "60", True)),
        ({"stall_seconds": 0, "kill": True}, "--kill needs the watch"),
        ({"out": __file__}, "is a file"),
    ],
)
def test_a_mistake_is_refused_before_the_job_starts(options, reason):
    with pytest.raises(OverlapseError, match=reason):
        watch("touch started", **options)
    assert not os.listdir()


@pytest.mark.slow
def test_a_job_outlives_its_watcher_and_one_node_opens_no_port():
    script = (
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "print(flush=True); sys.stdin.read(); dist.all_reduce(torch.ones(1)); sys.exit(3)"
    )
    command = [*OVERLAPSE, "watch", "--stall-seconds=1", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as wrapper:
        wrapper.stdout.readline()
        children = psutil.Process(wrapper.pid).children()
        [watcher] = [child for child in children if "watch.node" in " ".join(child.cmdline())]
        assert not watcher.net_connections()
        watcher.send_signal(signal.SIGKILL)
        wait_until(lambda: not alive([watcher.pid]))
    assert wrapper.returncode == 3


def test_the_port_between_nodes_answers_only_the_invited():
    async def visit():
        served = []

        async def serve(channel):
            served.append([message async for message in channel.messages()])

        door = await Door.opened(serve, "127.0.0.1")
        invitation = json.loads(door.invitation)
        assert await follow(json.dumps(invitation | {"key": "00" * 32})) is None
        channel = await follow(door.invitation)
        door.close()
        channel.send(kind="beat")
        channel.close()
        while not served:
            await asyncio.sleep(0.01)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((invitation["host"], invitation["port"]))
        return invitation["host"], served

    assert asyncio.run(visit()) == ("127.0.0.1", [[{"kind": "beat"}]])


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_a_healthy_nccl_job_is_not_accused_and_its_dumps_are_read(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    library = os.environ.get("OVERLAPSE_TEST_NCCL", "").split(":")[0]
    job = torchrun(HERE.parents[1] / "benchmarks/watch_cost.py", "--seconds=1")
    options = ["--stall-seconds=1", *(["--nccl-library", library] if library else [])]
    done = overlapse("watch", *options, "--", *job)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert not re.search(ACCUSATION, done.stderr)
    assert re.search(r"Rank 0 is at a checkpoint.* Rank 1 waits\.", done.stderr)
    saved = Path(re.findall(r"overlapse hang (\S+)", done.stderr)[-1])
    assert "nccl:all_reduce" in (saved / "rank_1.json").read_text()
    assert "No hang shows" in overlapse("hang", saved).stdout


@pytest.mark.slow
def test_a_gloo_thread_that_lags_does_not_abort_the_exit():
    assert watch(torchrun(HERE / "starved_job.py")).exit_status == 0


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(4)", 4)])
def test_an_exit_is_the_jobs_only_if_uncaught_and_leaves_its_files_whole(capfd, ending, status):
    script = f"""
import sys, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
log = open("log", "w")
log.write("unflushed")
try:
    sys.exit(3)
except SystemExit:
    {ending}
"""
    ended = watch([sys.executable, "-c", script])
    assert (ended.exit_status, Path("log").read_text()) == (status, "unflushed")
    assert re.findall(r"exited with status (\d)", capfd.readouterr().err) == ["4"] * bool(status)
