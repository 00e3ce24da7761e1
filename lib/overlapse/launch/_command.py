"""Running the user's own command, with its output, signals and exit status passed through."""

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from types import FrameType

from overlapse._errors import OverlapseError

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run_command(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the exit status as a shell would give it."""
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise OverlapseError(f"cannot run {command[0]!r}: {error.strerror}") from None

    def forward(number: int, _: FrameType | None) -> None:
        if number != signal.SIGINT or not _in_foreground():  # The terminal tells the child itself.
            child.send_signal(number)

    numbers = _FORWARDED if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
