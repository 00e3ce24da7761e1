"""A rank as its node's watcher knows it: from its own messages, its memory and the kernel."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from overlapse.hangs.watch.activity import Processes, Sample, activity_of, is_starved, status_of
from overlapse.hangs.watch.failure import Ending
from overlapse.hangs.watch.link import Channel
from overlapse.hangs.watch.options import Message, Watch
from overlapse.hangs.watch.reports import Report
from overlapse.hangs.watch.stacks import Layout, Stack, Stacks

ANSWER_SECONDS = 4
_SAMPLES = 256
_OUR_WRAPPERS = "/overlapse/hangs/watch/calls.py"


class Process:
    def __init__(
        self,
        options: Watch,
        channel: Channel,
        first: Message,
        memory: int | None,
        ended: Callable[[Ending], None],
    ) -> None:
        self.channel, self._options, self._ended, self._memory = channel, options, ended, memory
        is_visible = first.get("namespace") == os.readlink("/proc/self/ns/pid")
        self._pid: int | None = first["pid"] if is_visible else None
        self._stacks = Stacks(memory, Layout(**first["layout"])) if memory is not None else None
        self.hello: Message = {}
        self.moves = self._steps = self._reporter = 0
        self.is_gone = self._is_unwatched = self._is_closed = False
        self._ending: Ending | None = None
        self._moved_at = self._beat_at = self._stack_at = time.monotonic()
        self._yielded_at = self._missed_at = 0.0
        self._stack: Stack = []
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES)
        self._snapshot: Message = {}
        self._answered = asyncio.Event()

    @property
    def rank(self) -> int:
        return int(self.hello["rank"])

    @property
    def can_be_asked(self) -> bool:
        return self.hello["joined"] and not (self._ending or self.is_gone or self._is_unwatched)

    def hear(self, message: Message) -> None:
        now, kind = time.monotonic(), message["kind"]
        self._steps = message.get("steps", self._steps)
        if message.get("moves", self.moves) != self.moves:
            self.moves, self._moved_at, self._snapshot = message["moves"], now, {}
            self._samples.clear()
        if kind == "hello":
            self.hello = message
        elif kind == "beat":
            self._beat_at = now
            self._yielded_at = now if message["yields"] else self._yielded_at
        elif kind == "reporter":
            self._reporter = message["thread"]
        elif kind == "unwatched":
            self._is_unwatched = True
        elif kind == "snapshot" and not (self._ending and self._answered.is_set()):
            self._snapshot = message
            self._answered.set()
        elif kind == "error" and not self._ending:
            self._stack = [tuple(frame) for frame in message["stack"]]
            self._answered.clear()
            self._end(
                "from a peer" if message["from_a_peer"] else "error",
                error=message["error"],
                text=message["text"],
                stack=self._stack,
            )
        elif kind == "exit" and not self._ending:
            self._end("exit", code=message["code"])

    def _end(self, how: Any, **facts: Any) -> None:
        host = socket.gethostname()
        self._ending = Ending(rank=self.rank, host=host, how=how, steps=self._steps, **facts)
        self._ended(self._ending)

    async def closed(self) -> None:
        """Its socket closes as it dies, and its status shows until the launcher has read it."""
        self._is_closed = True
        for _ in range(100):
            self.check()
            if self.is_gone:
                return
            await asyncio.sleep(0.01)
        self._is_unwatched = True

    def check(self, at_once: bool = False) -> None:
        if self.is_gone or not self.hello or not (self._pid or self._is_closed):
            return
        status = status_of(self._pid) if self._pid else None
        if status and status.state not in "ZX" and not (self._is_closed and status.wait_status):
            return
        self._missed_at = self._missed_at or time.monotonic()
        # Until its socket closes its last words may be unread, but a child can keep that open.
        if not (self._is_closed or at_once or time.monotonic() - self._missed_at > 1):
            return
        self.is_gone, code = True, None
        if status and status.wait_status:
            with contextlib.suppress(ValueError):
                code = os.waitstatus_to_exitcode(status.wait_status)
        if not self._ending:
            self._end("death", code=code, stack=self._stack)
        elif self._ending.how == "exit" and code and code != -signal.SIGTERM:
            self._ending = replace(self._ending, code=code)
            self._ended(self._ending)
        self._answered.set()
        self._stacks = None
        if self._memory is not None:
            os.close(self._memory)

    def look(self, processes: Callable[[], Processes]) -> None:
        """At every tick. The kernel's counters are read only once the rank has gone quiet."""
        self.check()
        now = time.monotonic()
        self._read_stack()
        if self._pid and not self.is_gone and now - self._moved_at > self._window / 2:
            if sample := processes().sample(now, self._pid, self._reporter, self._stack):
                self._samples.append(sample)
            while len(self._samples) > 2 and self._samples[0].time < now - self._window:
                if is_starved(list(self._samples)[1:]):
                    break
                self._samples.popleft()

    @property
    def _window(self) -> float:
        """A rank is judged by what it did in this much time."""
        return self._options.stall_seconds / 2

    def _read_stack(self) -> None:
        has_raised = self._ending and self._ending.error
        if self._stacks and not has_raised and (stack := self._stacks.main()):
            self._stack = [frame for frame in stack if not frame[0].endswith(_OUR_WRAPPERS)]
            self._stack_at = time.monotonic()

    def signal(self, number: int) -> None:
        self.check(at_once=True)
        if self._pid and not self.is_gone:
            with contextlib.suppress(OSError):
                os.kill(self._pid, number)

    def _state(self) -> str:
        status = status_of(self._pid) if self._pid else None
        return status.state if status else ""

    async def report(self) -> Report:
        self.check(at_once=True)
        self._read_stack()
        now, others = time.monotonic(), self._stacks.others() if self._stacks else {}
        others.pop(self._reporter, None)
        since = self._samples[0].time if self._samples else now
        answers, yields = self._beat_at > since, self._yielded_at > since
        activity = activity_of(self._samples, answers=answers, yields=yields)
        if self.can_be_asked and self._state() not in ("T", "t"):
            self._answered.clear()
            self.channel.send(kind="snapshot")
            await self._answer()
        elif self._ending and self._ending.how == "from a peer":
            await self._answer()
        is_from_before = self._ending and self._ending.how == "death"
        condition, detail = self._condition(activity.doing)
        return Report(
            rank=self.rank,
            host=socket.gethostname(),
            pid=self._pid or 0,
            condition=condition,
            detail=detail,
            progress=activity.progress,
            transfers=activity.transfers,
            joined=self.hello["joined"],
            steps=self._steps,
            stack=self._stack if condition != "exited" else [],
            stack_age_s=math.ceil(now - self._stack_at) if is_from_before else 0,
            threads=list(others.values()),
            dump=self._snapshot.get("dump", {}),
            blocked_on=self._snapshot.get("blocked_on", []),
        )

    async def _answer(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._answered.wait(), ANSWER_SECONDS)

    def _condition(self, doing: str) -> tuple[Any, str]:
        ending = self._ending
        if ending and ending.how == "from a peer":
            return "running", ending.predicate(with_text=False)
        if ending:
            has_exited = ending.how == "exit" and not ending.code
            return "exited" if has_exited else "dead", ending.predicate(with_text=False)
        if self._state() in ("T", "t"):
            return "stopped", "is stopped by a signal or a debugger"
        if self._is_unwatched:
            return None, "is no longer watched"
        return "running" if self._answered.is_set() else "silent", doing
