"""Standing in for a wrapped job, which gets the signals and gives the status that it would alone.

A signal does not say whom else it was sent to, and the job must not get it twice. So it is passed
on only if no receipt for it comes within a moment. Receipts come from two places: an idle shell
beside the job, which gets whatever a terminal, SLURM or `pkill -f` sends to both, and the job
itself if it is Python (boot/sitecustomize.py).
"""

import contextlib
import math
import os
import re
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from overlapse.core.errors import say

_RECEIPTS = "_OVERLAPSE_RECEIPTS"  # boot/sitecustomize.py reads it.
_RECEIPT_SECONDS = 0.25
_POLL_MS = 50
_ALWAYS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_HARMLESS = (signal.SIGURG, signal.SIGWINCH, signal.SIGCONT)  # By default they end no process.
# Faults, and the terminal's job control, concern this process itself.
_OWN = "KILL STOP TSTP TTIN TTOU CHLD PIPE XFSZ SEGV BUS FPE ILL TRAP SYS"
_PASSED = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _OWN.split()}
# It is told the job's pid. If its input closes, overlapse got a KILL that was meant for the job.
_WITNESS = f"""
for n in {" ".join(f"{number:d}" for number in _PASSED)}; do trap "echo witness $n; woke=1" $n; done
echo >&2
while woke=; read line || [ "$woke" ]; do job=${{line:-$job}}; done
kill -9 $job
"""


class _StandIn:
    def __init__(self) -> None:
        self.before: dict[int, Any] = {}  # The handlers that were displaced.
        self.returncode: int | None = None  # Of the last command.
        self._running = False
        self._held: deque[int] = deque()  # Those that come between two commands go to the next.

    def run(self, command: Sequence[str], environment: Mapping[str, str], came: list[int]) -> int:
        for number in _PASSED - self.before.keys():
            if number in _ALWAYS or isinstance(signal.getsignal(number), signal.Handlers):
                self.before[number] = signal.signal(number, self._receive)
        with _pipe() as (reading, writing), _witness(command, writing) as witness:
            address = f"{os.getpid()} {writing} {os.fstat(writing).st_ino}"
            with self._ignoring_as_before():
                child = _start(command, {**environment, _RECEIPTS: address})
            self._running = True
            self.returncode = _Forwarder(child, witness, came).serve(self._held, reading)
            self._running = False
        return self.returncode

    def _receive(self, number: int, _: object) -> None:
        self._held.append(number)
        has_ended = self.returncode is not None and not self._running
        if has_ended and number in (signal.SIGINT, signal.SIGTERM):
            if self._held.count(number) > 1:
                raise KeyboardInterrupt
            say("the job has ended. Send that signal again to skip its report.")

    @contextlib.contextmanager
    def _ignoring_as_before(self) -> Iterator[None]:
        """The job inherits that, as under nohup. It may yet set a handler, so we do listen."""
        ignored = [number for number, was in self.before.items() if was == signal.SIG_IGN]
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        try:
            yield
        finally:
            for number in ignored:
                signal.signal(number, self._receive)


class _Forwarder:
    """Passes on to a running job the signals that it has not got."""

    def __init__(
        self, child: "subprocess.Popen[bytes]", witness: "subprocess.Popen[bytes]", came: list[int]
    ) -> None:
        self._child, self._witness, self._came = child, witness, came
        self._due: deque[tuple[float, int]] = deque()
        self._receipts: dict[int, float] = {}  # The time of each signal's latest.
        self._sent = Counter[int]()  # The job's receipts for these are of our own making.

    def serve(self, held: deque[int], pipe: int) -> int:
        """It polls, since Python runs no handler during a wait that its signal did not cut."""
        self._wake_witness()
        for _ in range(len(held)):  # From before the job was there, whatever the witness says.
            self._send(self._take(held))
        receipts = select.poll()
        receipts.register(pipe, select.POLLIN)
        while True:
            returncode = self._child.poll()
            while held:
                self._due.append((time.monotonic() + _RECEIPT_SECONDS, self._take(held)))
                self._wake_witness()
            if returncode is not None:
                return returncode
            if receipts.poll(_POLL_MS):
                for source, number in re.findall(rb"(job|witness) (\d+)", os.read(pipe, 2**16)):
                    self._hear(source, int(number))
            while self._due and self._due[0][0] < time.monotonic():
                due, number = self._due.popleft()
                if self._receipts.get(number, -math.inf) < due - 2 * _RECEIPT_SECONDS:
                    self._send(number)

    def _take(self, held: deque[int]) -> int:
        if (number := held.popleft()) not in (*_HARMLESS, *self._came):
            self._came.append(number)
        return number

    def _send(self, number: int) -> None:
        self._sent[number] += 1
        with contextlib.suppress(PermissionError):  # As for a job under sudo.
            self._child.send_signal(number)

    def _hear(self, source: bytes, number: int) -> None:
        if source == b"job" and self._sent[number]:
            self._sent[number] -= 1
        elif source == b"job" or self._is_in_our_group():
            self._receipts[number] = time.monotonic()

    def _is_in_our_group(self) -> bool:
        with contextlib.suppress(ProcessLookupError):
            return os.getpgid(self._child.pid) == os.getpgrp()
        return False

    def _wake_witness(self) -> None:
        """A shell may put off a trap until its `read` returns."""
        assert self._witness.stdin
        with contextlib.suppress(OSError):
            self._witness.stdin.write(b"%d\n" % self._child.pid)


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    os.set_inheritable(writing, True)
    try:
        yield reading, writing
    finally:
        os.close(reading)
        os.close(writing)


@contextlib.contextmanager
def _witness(command: Sequence[str], pipe: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Its command line shows the job's, so that a pattern which finds the job finds it too."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WITNESS, *command],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=pipe,
        stderr=subprocess.PIPE,
    ) as witness:
        assert witness.stderr
        witness.stderr.readline()  # Its traps are set.
        try:
            yield witness
        finally:
            witness.kill()


def _start(command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(command, env=environment, close_fds=False)


_current: _StandIn | None = None


@contextlib.contextmanager
def standing_in(for_good: bool = False) -> Iterator[_StandIn]:
    """From the start of a job to the end of this block, no signal ends this process.

    So one that comes late costs neither the job's status nor its report. `for_good` extends that to
    the end of the process.
    """
    global _current
    if threading.current_thread() is not threading.main_thread():
        yield _StandIn()
    elif _current:
        yield _current
    else:
        _current = stand_in = _StandIn()
        try:
            yield stand_in
        finally:
            _current = None
            for number, handler in stand_in.before.items():
                signal.signal(number, signal.SIG_IGN if for_good else handler)


def run_job(command: Sequence[str], environment: Mapping[str, str], came: list[int]) -> int:
    """Its exit status as a shell would give it. Signals that end a process are added to `came`."""
    if threading.current_thread() is not threading.main_thread():  # Which alone has the signals.
        return _status(_start(command, environment).wait())
    with standing_in() as stand_in:
        return _status(stand_in.run(command, environment, came))


def end_as_the_job(action: Callable[[], int], own_process: bool) -> int:
    """Run a command of ours that wraps a job. If a signal ended that, it ends an `own_process`."""
    with standing_in(for_good=own_process) as stand_in:
        try:
            status = action()
        except KeyboardInterrupt:
            if stand_in.returncode is None:
                raise
            status = _status(stand_in.returncode)
    number = status - 128
    if own_process and number > 0 and stand_in.returncode == -number:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the job's core file.
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    return status


def _status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode
