"""Ending a recording that outgrows its room, also in a script that never comes to a step's end.

PyTorch's profiler neither limits nor counts its events. They show only as a steady growth of the
process, by about 550 bytes each, and take six times as much once the recording stops.
"""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from overlapse.core.machine import available_memory
from overlapse.ranks.steps import in_backward, is_capturing

_MIB = 2**20
_SAMPLE_BYTES = 16 * _MIB  # Of a loop that has no steps.
_LOOP_COLLECTIVES = 32  # Before so many, the script may still be starting.
_START_BYTES = 128 * _MIB
_MOST_BYTES = 1024 * _MIB
_TICK_SECONDS = 0.02
_RETRY_SECONDS = 0.002  # Most moments are unsafe in a script that spends its time within torch.
_FASTEST_BYTES_PER_SECOND = 400 * _MIB  # A faster change is the script's own, such as a tensor.
_OVERDUE = 10  # A step so many times as long as the last is something else, such as an evaluation.
_LEAST_OVERDUE_SECONDS = 1
_TORCH = f"{os.path.dirname(torch.__file__)}/"
# The parts of torch that stay on the stack while a script's own code runs.
_CALLERS = ("nn/", "utils/", "amp/", "multiprocessing/", "distributed/elastic/", "_dynamo/eval_")


class GrowthLimit:
    """Calls `cut` on the main thread, which alone can stop its profiler, until `end` is called."""

    def __init__(self, cut: Callable[[], None], in_steps: bool) -> None:
        self._cut, self._in_steps, self._ended = cut, in_steps, threading.Event()
        self._most_bytes = _START_BYTES
        if in_steps:  # Every rank of a node stops its recording at the same time.
            self._most_bytes = max(_START_BYTES, min(_MOST_BYTES, available_memory() // 64))
        self._overdue_at = math.inf if in_steps else 0.0
        self._is_asking = False
        threading.Thread(target=self._watch, name="overlapse", daemon=True).start()

    def expect_step(self, seconds: float) -> None:
        self._overdue_at = time.monotonic() + max(_LEAST_OVERDUE_SECONDS, _OVERDUE * seconds)

    def end(self) -> None:
        if threading.current_thread() is not threading.main_thread() and not self._ended.is_set():
            _on_main_thread(_record_no_more)
        self._ended.set()

    def _watch(self) -> None:
        resident, then, first = _resident_bytes(), time.monotonic(), _collectives()
        grown, in_loop, is_due = 0, 0, False
        while not self._ended.wait(_RETRY_SECONDS if is_due else _TICK_SECONDS):
            change, now = _resident_bytes() - resident, time.monotonic()
            if abs(change) < _FASTEST_BYTES_PER_SECOND * (now - then) and not _is_importing():
                grown = max(0, grown + change)
                in_loop = max(0, in_loop + change)
            resident, then = resident + change, now
            is_starting = not self._in_steps and _collectives() - first < _LOOP_COLLECTIVES
            if is_starting or now < self._overdue_at:
                in_loop = 0
            is_due = grown > self._most_bytes or in_loop > _SAMPLE_BYTES
            if is_due and not self._is_asking:
                self._is_asking = True
                _on_main_thread(self._ask)

    def _ask(self) -> bool:
        self._is_asking = False
        if not self._ended.is_set() and _can_stop():
            self._cut()
        return False


def _record_no_more() -> bool:
    """No other thread can stop the main one's profiler, which would grow without a limit."""
    torch._C._autograd._enable_record_function(False)
    return False


def _resident_bytes() -> int:
    if sys.platform != "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _collectives() -> int:
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # Not every backend counts.
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def _is_importing() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def _can_stop() -> bool:
    """A backward pass puts the profiler back as it found it, also one that has been stopped."""
    return not (
        is_capturing() or in_backward() or torch.compiler.is_compiling() or _in_an_operator()
    )


def _in_an_operator() -> bool:
    """There the profiler may be halfway through an event, and would go on to write to freed memory.

    An operator can call back into Python, as a DTensor's do, and gloo's run beside Python.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        _, in_torch, part = frame.f_code.co_filename.partition(_TORCH)
        if frame.f_code.co_name == "__torch_dispatch__" or (
            in_torch and not part.startswith(_CALLERS)
        ):
            return True
    return False


def _on_main_thread(action: Callable[[], bool]) -> None:
    """Between two of its instructions, as a signal handler runs, but taking none of its signals.

    Python calls a C function there. Unlike a callback from ctypes, `PyObject_IsTrue` hands on an
    exception, such as one from the script's own handlers.
    """
    if "torch._dynamo.eval_frame" in sys.modules:
        action = torch.compiler.disable(action)
    call = ctypes.py_object(type("Call", (), {"__bool__": staticmethod(action)})())
    ctypes.pythonapi.Py_IncRef(call)
    ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, call)
