"""Running the overlapse command, and looking for what it leaves behind."""

import contextlib
import subprocess
import sys
import time

import psutil

OVERLAPSE = [sys.executable, "-m", "overlapse"]


def overlapse(*arguments, **options):
    command = [*OVERLAPSE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def alive(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def wait_until(condition):
    """The limit only keeps a broken test from waiting for ever."""
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
