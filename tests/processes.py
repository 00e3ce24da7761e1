"""Running the overlapse command, and looking for what it leaves behind."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

OVERLAPSE = [sys.executable, "-m", "overlapse"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
EXAMPLES = Path(__file__).parents[1] / "examples"


def overlapse(*arguments, **options):
    command = [*OVERLAPSE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def torchrun(*words, ranks=2):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [*TORCHRUN, *rendezvous, f"--nproc-per-node={ranks}", *map(str, words)]


def alive(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def wait_until(condition, seconds=180):
    """The limit only keeps a broken test from waiting for ever."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
