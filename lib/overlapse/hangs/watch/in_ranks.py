"""What happens in a watched rank: a thread tells the node's watcher of its progress.

Nothing here may raise into the script, or make it wait for long. After any failure the rank simply
goes unwatched.
"""

import atexit
import contextlib
import ctypes
import functools
import json
import multiprocessing.util
import opcode
import os
import re
import select
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import asdict
from types import FrameType, TracebackType
from typing import Any

import torch.distributed as dist

from overlapse.hangs.watch import calls
from overlapse.hangs.watch.gloo_threads import let_gloo_finish
from overlapse.hangs.watch.options import (
    VARIABLE,
    Message,
    Watch,
    connect,
    encoded,
    start_watcher,
)
from overlapse.hangs.watch.stacks import MOST_FRAMES, own_layout
from overlapse.ranks import marks
from overlapse.ranks.steps import StepHook, from_the_script
from overlapse.ranks.store import default_store

_WATCHED = "_OVERLAPSE_WATCHED_PID"
_INVITATION = "overlapse/watch"
_PATIENCE_SECONDS = 5
_PROBES, _PROBE_SECONDS = 12, 0.001
_FROM_A_PEER = re.compile(r"gloo|NCCL|[Tt]imed out|monitoredBarrier|[Cc]onnection (closed|reset)")
_reporter: "_Reporter | None" = None


class _Harmless(contextlib.AbstractContextManager[None]):
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, Exception) and not from_the_script(error)


def prepare() -> None:
    """Before `init_process_group`, in which the others may wait for a rank that never comes."""
    with _Harmless():
        if not _options().stall_seconds:
            return
        calls.turn_recorder_on()
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ and not _reporter:
            _introduce(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None)


def join() -> None:
    with _Harmless():
        if _options().stall_seconds and dist.get_backend() != "fake":
            _introduce(dist.get_rank(), dist.get_world_size(), default_store())


def leave() -> None:
    """The watch goes on, since `destroy_process_group` can hang as well."""
    with _Harmless():
        if _reporter and os.environ[_WATCHED] == str(os.getpid()):
            _reporter.count_last_calls()


def _options() -> Watch:
    return Watch.from_text(os.environ[VARIABLE])


def _introduce(rank: int, ranks: int, store: Any) -> None:
    global _reporter
    if os.environ.setdefault(_WATCHED, str(os.getpid())) != str(os.getpid()):
        return  # A rank's child, such as a checkpoint writer.
    _reporter = _reporter or _Reporter(_options())
    _reporter.introduce(rank, ranks, store)


class _Reporter:
    def __init__(self, options: Watch) -> None:
        self._options, self._pid, self._script = options, os.getpid(), threading.get_ident()
        self._socket = _connect(options)
        self._busy = threading.RLock()  # Held around each message, and each look into torch.
        self._ended = self._has_told_error = False
        self._errand: threading.Thread | None = None
        self._steps = self._moves = self._started = 0
        self._status, self._moved_at = b"", time.monotonic()
        self._clock = time.pthread_getcpuclockid(self._script)
        self._leaving: tuple[int, BaseException | None, FrameType | None] = 0, None, None
        self._hand_over_memory()
        sys.excepthook = self._excepthook(sys.excepthook)
        self._step_hook = StepHook(self._count_step)
        sys.exit = self._exit(sys.exit)
        atexit.register(self._at_exit)
        if multiprocessing.parent_process():  # A forked one ends without atexit.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        os.register_at_fork(after_in_child=self._in_child)
        threading.Thread(target=self._run, name="overlapse-watch", daemon=True).start()

    def introduce(self, rank: int, ranks: int, store: Any) -> None:
        """Without a store, the rank has only just entered `init_process_group`."""
        if store is not None:
            self._moves += 1
            calls.follow_transfers()
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        self._send(
            kind="hello",
            rank=rank,
            ranks=ranks,
            local_ranks=int(local) if local.isdecimal() else None,
            joined=store is not None,
            store_host=getattr(getattr(store, "_underlying_non_prefix_store", None), "host", ""),
        )

    def count_last_calls(self) -> None:
        """Those since the last beat, whose groups are about to go."""
        self._moves += calls.started() > self._started

    def _hand_over_memory(self) -> None:
        """The first message, which lets the watcher read this process's stacks."""
        job = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
        message: Message = {"pid": self._pid, "job": job}
        with contextlib.ExitStack() as opened:
            handles = []
            with contextlib.suppress(OSError, ValueError, IndexError):
                message["namespace"] = os.readlink("/proc/self/ns/pid")
                memory = os.open("/proc/self/mem", os.O_RDONLY)
                opened.callback(os.close, memory)
                message["layout"], handles = asdict(own_layout(memory)), [memory]
            socket.send_fds(self._socket, [encoded(message)], handles)

    def _count_step(self, _: object) -> None:
        self._steps += 1

    def _send(self, **message: Any) -> None:
        if self._busy.acquire(timeout=_PATIENCE_SECONDS):
            try:
                if not self._ended:
                    self._socket.sendall(encoded(message), socket.MSG_NOSIGNAL)
            except OSError:
                self._ended = True
            finally:
                self._busy.release()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(Exception):
            self._send(kind="reporter", thread=threading.get_native_id())
            requests, unread = select.poll(), b""
            requests.register(self._socket, select.POLLIN)
            while not self._ended:
                if requests.poll(1000 * self._options.tick_seconds):
                    if not (received := self._socket.recv(2**16)):
                        return
                    *lines, unread = (unread + received).split(b"\n")
                    for line in lines:
                        self._answer(json.loads(line))
                self._beat()
        self._send(kind="unwatched")

    def _beat(self) -> None:
        with self._busy:
            if self._ended:
                return
            started, moves = calls.started(), self._moves
            if started > self._started:
                self._moves, self._status = moves + 1, b""
            else:
                status = calls.nccl_status()
                self._moves += bool(self._status) and status != self._status
                self._status = status
            self._started = started
        if self._moves != moves:
            self._moved_at = time.monotonic()
        is_quiet = time.monotonic() - self._moved_at > self._options.stall_seconds / 4
        yields = is_quiet and _yields_gil(self._clock)
        self._send(kind="beat", moves=self._moves, steps=self._step_count, yields=yields)

    @property
    def _step_count(self) -> int:
        return marks.count or self._steps

    def _answer(self, request: Message) -> None:
        if request["kind"] == "snapshot":
            with self._busy:
                if not self._ended:
                    self._send(kind="snapshot", **calls.snapshot(self._script))
        elif not (self._errand and self._errand.is_alive()):
            # The store serves one thread at a time, and the script's may be waiting in it.
            self._errand = threading.Thread(target=self._ask_store, args=[request], daemon=True)
            with self._busy:
                if not self._ended:
                    self._errand.start()

    def _ask_store(self, request: Message) -> None:
        with contextlib.suppress(Exception):
            store = default_store()
            if request["kind"] == "invite":
                store.set(_INVITATION, request["invitation"])
            elif store.check([_INVITATION]):
                self._send(kind="invited", invitation=store.get(_INVITATION).decode())

    def _excepthook(self, before: Any) -> Any:
        """torch's own hook, which comes later, calls this one."""

        def excepthook(kind: Any, error: BaseException, trace: TracebackType | None) -> None:
            if os.getpid() == self._pid:
                with contextlib.suppress(Exception):
                    self._tell_error(error, trace)
            before(kind, error, trace)

        return excepthook

    def _exit(self, before: Any) -> Any:
        """Hydra and torch.multiprocessing catch a script's error, and exit in its place."""

        @functools.wraps(before)
        def exit(status: Any = None, /) -> Any:
            if threading.get_ident() == self._script and not self._ended:
                code = status if isinstance(status, int) else int(status is not None)
                self._leaving = code, sys.exception() if code else None, _outermost_frame()
            return before(status)

        return exit

    def _tell_error(self, error: BaseException, trace: TracebackType | None) -> None:
        self._has_told_error = True
        frames = list(traceback.walk_tb(trace))[::-1][:MOST_FRAMES]
        text = next(iter(str(error).strip().splitlines()), "")[:400]
        is_torchs = type(error) is RuntimeError or isinstance(error, dist.DistError)
        from_a_peer = is_torchs and bool(_FROM_A_PEER.search(text))
        self._send(
            kind="error",
            error=type(error).__name__,
            text=text,
            from_a_peer=from_a_peer,
            steps=self._step_count,
            stack=[(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames],
        )
        if from_a_peer:
            self._send(kind="snapshot", **calls.after_failed_call())

    def _at_exit(self) -> None:
        """A thread that returns from torch while Python shuts down would abort the process."""
        if os.getpid() != self._pid:
            return
        with contextlib.suppress(Exception):
            # Frames that stayed here would keep the script's files from being flushed and closed.
            (code, error, script), self._leaving = self._leaving, (0, None, None)
            if script and _has_returned(script):  # It caught its SystemExit, and went on.
                code, error = 0, None
            error = error or getattr(sys, "last_value", None)  # The script may have its own hook.
            if isinstance(error, Exception) and not self._has_told_error:
                self._tell_error(error, error.__traceback__)
            self.count_last_calls()
            self._send(kind="exit", code=code, moves=self._moves, steps=self._step_count)
        self._ended = True
        if self._busy.acquire(timeout=_PATIENCE_SECONDS):
            self._busy.release()
        if self._errand and self._errand.is_alive():
            self._errand.join(_PATIENCE_SECONDS)
        let_gloo_finish()
        # The socket is to close only with the process, which is how the watcher learns of that.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._socket))

    def _in_child(self) -> None:
        self._ended = True
        self._socket.close()


def _outermost_frame() -> FrameType:
    """Of the script: multiprocessing's own frames are still running when a child's exit is told."""
    frame = sys._getframe()
    while frame.f_back and frame.f_back.f_code.co_name != "_bootstrap":
        frame = frame.f_back
    return frame


def _has_returned(frame: FrameType) -> bool:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _connect(options: Watch) -> socket.socket:
    """A launcher such as srun puts ranks on nodes where no overlapse runs. One starts a watcher."""
    with contextlib.suppress(OSError):
        return connect(options, _PATIENCE_SECONDS)
    try:
        start_watcher(options, wrapped=False).wait(_PATIENCE_SECONDS)
    except OSError:  # Another rank was first.
        time.sleep(0.1)
    return connect(options, _PATIENCE_SECONDS)


def _yields_gil(script_clock: int) -> bool:
    """A script does so while it computes in torch. A loop of plain Python has to be interrupted."""
    for _ in range(_PROBES):
        began, used_s = time.monotonic(), time.clock_gettime(script_clock)
        time.sleep(_PROBE_SECONDS)
        waited_s = time.monotonic() - began - _PROBE_SECONDS
        if time.clock_gettime(script_clock) - used_s > _PROBE_SECONDS / 2:  # Else it did not run.
            return waited_s < 0.9 * sys.getswitchinterval()
    return False
