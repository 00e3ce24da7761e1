"""A wrapped command gets the signals and variables, and gives the status, that it would alone."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGXCPU

import psutil
import pytest

from processes import OVERLAPSE, alive, wait_until

APPLY = [*OVERLAPSE, "apply", os.devnull, "--"]
SIGNALS = [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGTERM, SIGURG, SIGXCPU]
# It prints what it gets, up to an ALRM. That is sent last, so it also comes after any second copy.
LISTENER = f"""
import os, signal
reading, writing = os.pipe()
os.set_blocking(writing, False)
signal.set_wakeup_fd(writing)
for number in [*{list(map(int, SIGNALS))}, signal.SIGALRM]:
    signal.signal(number, handler := lambda *_: None)
    assert signal.getsignal(number) is handler
print(os.getpid(), flush=True)
while (number := os.read(reading, 1)[0]) != signal.SIGALRM:
    print(number, flush=True)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def started(*command):
    return subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0)


def showing_the_script(wrapper):
    """Those that `pkill -f` would find."""
    family = [psutil.Process(wrapper), *psutil.Process(wrapper).children()]
    return [process.pid for process in family if LISTENER in process.cmdline()]


@pytest.mark.parametrize(
    ("flags", "receivers"),
    [
        ([], lambda wrapper, job: [wrapper]),
        ([], lambda wrapper, job: [wrapper, job]),
        ([], lambda wrapper, job: [-wrapper]),
        (["-I"], lambda wrapper, job: [-wrapper]),  # As a job that is no Python gives no receipts.
        (["-I"], lambda wrapper, job: showing_the_script(wrapper)),
    ],
    ids=["wrapper", "both", "group", "group of any program", "pattern"],
)
def test_each_signal_arrives_once(flags, receivers):
    with started(*APPLY, sys.executable, *flags, "-c", LISTENER) as wrapper:
        pids = receivers(wrapper.pid, int(wrapper.stdout.readline()))
        got = []
        for _ in range(2):  # One that was passed on must not hold back the next.
            for number in SIGNALS:
                for pid in pids:
                    os.kill(pid, number)
            got += [int(wrapper.stdout.readline()) for _ in SIGNALS]
        wait_until(lambda: not is_pending(wrapper.pid))
        wrapper.send_signal(signal.SIGALRM)
        got += map(int, wrapper.stdout)
    assert (sorted(got), wrapper.returncode) == (sorted(SIGNALS * 2), 0)


def is_pending(pid):
    return "ShdPnd:\t0000000000000000" not in Path(f"/proc/{pid}/status").read_text()


@pytest.mark.parametrize("number", [SIGQUIT, SIGTERM, SIGKILL])
def test_a_signal_that_ends_the_job_ends_overlapse_alike(number):
    script = "ulimit -c 0; trap 'echo $$' URG; echo; while sleep 0.05; do :; done"
    with started(*APPLY, "sh", "-c", script) as wrapper:
        wrapper.stdout.readline()
        wrapper.send_signal(SIGURG)  # The answer shows that overlapse has the job in hand.
        job = int(wrapper.stdout.readline())
        wrapper.send_signal(number)
    assert wrapper.returncode == -number
    wait_until(lambda: not alive([job]), 20)


def test_a_job_under_nohup_still_ignores_a_hangup():
    with started("nohup", *APPLY, "sh", "-c", "kill -HUP $$; exit 5") as wrapper:
        assert wrapper.wait() == 5


@pytest.mark.parametrize(("numbers", "analysed"), [(SIGNALS, True), ([SIGINT] * 2, False)])
def test_a_signal_after_the_job_leaves_its_status(numbers, analysed):
    """The overlay holds overlapse at the start of its analysis."""
    Path("overlay").mkdir()
    Path("overlay/sitecustomize.py").write_text(
        "import sys\n"
        "def pause(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'overlapse.capture.analysis':\n"
        "        print('analysing', flush=True)\n"
        "        sys.stdin.read()\n"
        "sys.addaudithook(pause)\n"
    )
    job = "echo 'h:1:1 [0] NCCL INFO NCCL version 2.30.7+cuda13.0' > run/debug/nccl.log; exit 3"
    with subprocess.Popen(
        [*OVERLAPSE, "profile", "--with=debug", "--out=run", "--", "sh", "-c", job],
        env=os.environ | {"PYTHONPATH": f"overlay{os.pathsep}{os.environ['PYTHONPATH']}"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as wrapper:
        assert wrapper.stdout.readline() == b"analysing\n"
        assert b"failed with status 3" in wrapper.stderr.readline()
        for number in numbers:
            wrapper.send_signal(number)
            if number == SIGINT:
                wrapper.stderr.readline()
        wrapper.communicate()
    assert (wrapper.returncode, Path("run/debug.csv").exists()) == (3, analysed)


@pytest.mark.slow
def test_variables_reach_ranks_through_a_launcher_like_deepspeeds():
    """It passes on names with a few prefixes, between double quotes and unescaped."""
    Path("launcher.py").write_text(
        "import os, subprocess, sys\n"
        "kept = [item for item in os.environ.items() if item[0].startswith(('NCCL', 'PYTHON'))]\n"
        "exports = ''.join(f'export {name}=\"{value}\"; ' for name, value in kept)\n"
        "sys.exit(subprocess.call(f'{exports} {sys.executable} rank.py', shell=True, env={}))"
    )
    Path("rank.py").write_text(
        "import torch, torch.distributed as dist, overlapse\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "for _ in range(7):\n"
        "    dist.all_reduce(torch.ones(1))\n"
        "    overlapse.mark_step()\n"
    )
    inner = [*APPLY, sys.executable, "launcher.py"]
    command = [*OVERLAPSE, "profile", '--out=a "$b"', "--", *inner]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0
    assert "Captured with torch" in done.stderr
    assert "no process here called init_process_group" not in done.stderr
