"""The threads on which gloo runs a rank's collectives."""

from overlapse.hangs.watch.activity import threads_of
from overlapse.ranks.store import until

_LONGEST_SECONDS = 2


def gloo_workers() -> dict[int, bool]:
    """Each thread's id, and whether it is running or waiting for a core."""
    return {
        thread: status.state == "R"
        for thread, status in threads_of("self").items()
        if status.name.startswith("pt_gloo_runloop")
    }


def let_gloo_finish() -> None:
    """A thread drops a call's tensors after the script has gone on, and needs the GIL for that.

    If Python has begun to shut down by then, the process aborts.
    """
    until(lambda: not any(gloo_workers().values()), _LONGEST_SECONDS)
