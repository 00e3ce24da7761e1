"""The threads on which gloo runs a rank's collectives."""

import contextlib
import time
from pathlib import Path

_POLL_SECONDS, _LONGEST_SECONDS = 0.005, 2


def gloo_workers() -> dict[int, bool]:
    """Each thread's id, and whether it is running or waiting for a core."""
    workers = {}
    for file in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            name, _, rest = file.read_bytes().rpartition(b") ")
            if b"(pt_gloo_runloop" in name:
                workers[int(file.parent.name)] = rest.startswith(b"R")
    return workers


def let_gloo_finish() -> None:
    """A thread drops a call's tensors after the script has gone on, and needs the GIL for that.

    If Python has begun to shut down by then, the process aborts.
    """
    deadline = time.monotonic() + _LONGEST_SECONDS
    while any(gloo_workers().values()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
