"""The watcher: one process on each node, apart from the job so that no fault of its own harms that.

It needs only the standard library. `options.start_watcher` starts it.
"""

import asyncio
import contextlib
import functools
import gc
import json
import os
import resource
import signal
import socket
import sys
import time

from overlapse.core.errors import say
from overlapse.hangs.watch.activity import Processes
from overlapse.hangs.watch.job import Job
from overlapse.hangs.watch.link import MOST_BYTES, Channel
from overlapse.hangs.watch.options import VARIABLE, Ended, Message, Watch, is_own
from overlapse.hangs.watch.process import Process

_FIRST_RANK_SECONDS = 30


class _Node:
    def __init__(self, options: Watch) -> None:
        self._options = options
        self._jobs: dict[str, Job] = {}  # A script may start one after another. The latest is last.
        self._has_complained = False

    async def run(self, listener: socket.socket, wrapped: bool) -> None:
        loop, released, began = asyncio.get_running_loop(), asyncio.Event(), time.monotonic()
        loop.set_exception_handler(lambda _, context: self._complain(context.get("exception")))
        accepting = asyncio.create_task(self._accept(listener))
        if wrapped:
            loop.add_reader(0, released.set)
        while not released.is_set() and not accepting.done():
            await asyncio.sleep(self._options.tick_seconds)
            processes = functools.cache(Processes)
            for job in self._jobs.values():
                try:
                    job.tick(processes)
                except Exception as error:
                    self._complain(error)
            ranks = [process for job in self._jobs.values() for process in job.processes]
            has_begun = ranks or time.monotonic() - began > _FIRST_RANK_SECONDS
            if not wrapped and has_begun and all(process.is_gone for process in ranks):
                listener.close()
                has_rank_0 = any(process.rank == 0 for process in ranks)
                if has_rank_0 and (failure := (await self._outcome(None)).get("shown")):
                    say(f"the job failed: {failure}")
                return

    def _complain(self, error: BaseException | None) -> None:
        if error and not self._has_complained:
            say(f"the job goes on, but the watch for hangs has failed in part: {error!r}")
            self._has_complained = True

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        serving = set()
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            if is_own(connection):
                serving.add(task := asyncio.create_task(self._serve(connection)))
                task.add_done_callback(serving.discard)
            else:
                connection.close()

    async def _serve(self, connection: socket.socket) -> None:
        """A rank, or a wrapping command that asks how the job ended."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(connection, readable.set)
        await readable.wait()
        loop.remove_reader(connection)
        received, handles, _, _ = socket.recv_fds(connection, 2**16, 1)
        line, _, rest = received.partition(b"\n")
        reader = asyncio.StreamReader(MOST_BYTES)
        reader.feed_data(rest)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.create_unix_connection(lambda: protocol, sock=connection)
        channel = Channel(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
        with contextlib.closing(channel):
            if "ended" in (first := json.loads(line or "{}")):
                channel.send(**await self._outcome(first["ended"]))
            elif first:
                await self._follow(channel, first, next(iter(handles), None))

    async def _follow(self, channel: Channel, first: Message, memory: int | None) -> None:
        job = self._jobs.pop(first["job"], None) or Job(self._options)
        self._jobs[first["job"]] = job
        process = Process(self._options, channel, first, memory, job.ended)
        async for message in channel.messages():
            process.hear(message)
            if message["kind"] == "hello":
                job.admit(process)
            elif message["kind"] == "invited":
                job.invited(message["invitation"])
        await process.closed()

    async def _outcome(self, ended: Ended) -> Message:
        if not self._jobs:
            return {"joined": False}
        await asyncio.sleep(0.05)  # For the ranks' last words.
        return await list(self._jobs.values())[-1].outcome(ended)


def main() -> None:
    listener, wrapped = socket.socket(fileno=int(sys.argv[2])), sys.argv[3] == "1"
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_IGN)  # SLURM sends the job's to all of its processes.
    if not wrapped and os.fork():
        os._exit(0)
    with contextlib.suppress(OSError, ValueError):  # Each other watcher takes a descriptor.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.set_threshold(100_000)  # A large job's reports are a million objects, with no cycles.
    node = _Node(Watch.from_text(os.environ[VARIABLE]))
    try:
        asyncio.new_event_loop().run_until_complete(node.run(listener, wrapped))
    except Exception as error:
        say(f"the job goes on, but the watch for hangs has failed: {error!r}")
    os._exit(0)  # Without waiting for connections to close.
