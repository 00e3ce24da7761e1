"""One job as a node's watcher follows it: its ranks here, and its watchers on other nodes."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from overlapse.hangs.watch.activity import Processes
from overlapse.hangs.watch.failure import Ending, first_cause
from overlapse.hangs.watch.judge import Judge
from overlapse.hangs.watch.link import Channel, Door, follow
from overlapse.hangs.watch.options import Ended, Message, Watch
from overlapse.hangs.watch.process import ANSWER_SECONDS, Process
from overlapse.hangs.watch.reports import Report

_LINK_SECONDS = 2  # On top of the time that a node's ranks have to answer.
_JOINING_SECONDS = 2  # For ranks whose launcher does not say how many of them are on this node.
_SURVIVAL_MOVES = 30  # A job that is seen to move so often after a rank's end has got over it.
_GRACE_SECONDS = 10  # Between SIGTERM and SIGKILL.


@dataclass(eq=False)
class _Peer:
    """The watcher of another node."""

    channel: Channel
    host: str = ""
    ranks: list[int] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    is_lost: bool = False


class Job:
    def __init__(self, options: Watch) -> None:
        self._options, self.judge = options, Judge(options)
        self.processes: list[Process] = []
        self._endings: dict[int, tuple[float, Ending]] = {}
        self._peers: list[_Peer] = []  # On rank 0's node.
        self._door: Door | None = None
        self._head: Channel | None = None  # On the others, the way to rank 0's node.
        self._head_host = ""
        self._head_at = self._joined_at = self._ticked_at = time.monotonic()
        self._ask_at = self._quiet_s = self._due_s = 0.0
        self._moves = self._moves_since_ending = self._rounds = 0
        self._has_killed = False
        self._tasks: dict[str, asyncio.Task[Any]] = {}

    def admit(self, process: Process) -> None:
        """A rank that is here already has been restarted, and its attempt is over."""
        for other in self.processes:
            other.check(at_once=True)
        if any(p is not process and p.is_gone and p.rank == process.rank for p in self.processes):
            self.processes = [other for other in self.processes if not other.is_gone]
            self._endings.clear()
            self._has_killed = False
            self._peers = [peer for peer in self._peers if not peer.is_lost]
            self._tasks.pop("failure", None)
            self.judge.restart()
        if process not in self.processes:
            self.processes.append(process)
        self._joined_at = self._ask_at = time.monotonic()
        self._moved()

    def ended(self, ending: Ending) -> None:
        when = self._endings.get(ending.rank, (time.monotonic(), None))[0]
        before = self._cause()
        self._endings[ending.rank], self._moves_since_ending = (when, ending), 0
        if self._head and any(process.rank == ending.rank for process in self.processes):
            self._head.send(kind="ended", ending=asdict(ending))
        if (cause := self._cause()) and cause != before and not self._head:
            for peer in self._peers:
                peer.channel.send(kind="ended", ending=asdict(replace(cause, text="", stack=[])))
            if not before and not self.judge.hang:  # The launcher is about to end the others.
                self._due_s = self._quiet_s + self._options.stall_seconds
                if cause.how not in ("error", "lost"):
                    self._start("failure", self._reports)

    async def outcome(self, ended: Ended) -> Message:
        """What went wrong, once the command has ended. A script may hide that from its status."""
        for process in self.processes:
            process.check(at_once=True)
        cause = self._cause()
        has_signs = any(end.is_bad for _, end in self._endings.values()) or self._has_killed
        if ended in ("well", None) and not has_signs:
            self._resume()
            return {}
        if ended == "by a signal" and not self.judge.hang:
            return {}
        reports = await self._tasks["failure"] if "failure" in self._tasks else []
        several = bool(self._peers or self._head_host)
        shown, saved = self.judge.failure(cause, reports, self._size, with_host=several)
        return {"shown": shown, "saved": saved}

    def tick(self, processes: Callable[[], Processes]) -> None:
        now = time.monotonic()
        self._quiet_s += min(now - self._ticked_at, 3)  # A suspended job has not been quiet.
        self._ticked_at = now
        for process in self.processes:
            process.look(processes)
        has_moved = self._has_moved()
        if self._head:
            ranks = [process.rank for process in self.processes]
            self._head.send(kind="beat", moved=has_moved, ranks=ranks, host=self.judge.host)
        for peer in self._peers:
            peer.channel.send(kind="beat", host=self.judge.host, hang=self.judge.hang)
        self._find_other_nodes(now)
        hears_head = self._head and now - self._head_at < self._options.stall_seconds / 2 + 3
        is_due = self._quiet_s >= max(self._due_s, self._options.stall_seconds)
        if is_due and not hears_head and not all(process.is_gone for process in self.processes):
            self._start("stall", self._examine_stall)

    def _cause(self) -> Ending | None:
        return first_cause(self._endings.values())

    def _start(self, name: str, work: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = asyncio.create_task(work())

    def _has_moved(self) -> bool:
        before, self._moves = self._moves, sum(process.moves for process in self.processes)
        if self._moves != before:
            self._moved()
        return self._moves != before

    def _moved(self) -> None:
        self._moves_since_ending += 1
        if self._cause() and self._moves_since_ending < _SURVIVAL_MOVES * (1 + len(self._peers)):
            # The others may move only as far as their own errors.
            self._due_s = max(self._due_s, self._quiet_s + self._options.stall_seconds)
            return
        if self._cause():
            self._endings.clear()
            self._tasks.pop("failure", None)
        self._resume()

    def _resume(self) -> None:
        self.judge.moved(self._quiet_s)
        self._quiet_s = self._due_s = 0

    @property
    def _size(self) -> int:
        return int(self.processes[-1].hello["ranks"])

    async def _examine_stall(self) -> None:
        quiet_s, news = self._quiet_s, (self._moves_since_ending, self._cause())
        reports = await self._reports()
        self._has_moved()
        if news != (self._moves_since_ending, self._cause()) or len(
            {report.rank for report in reports}
        ) < len(reports):
            return  # It has moved or failed meanwhile, or these are the ranks of two jobs.
        if cause := self._cause():  # Ranks that have died of it, or since, are not to blame.
            reports = [r for r in reports if r.rank == cause.rank or r.condition != "dead"]
        if not reports:
            return
        if self._head:  # Open and silent. A closed one means only that a watcher has ended.
            self.judge.cut_off(reports, self._size, quiet_s, self._head_host)
        else:
            self.judge.stalled(reports, self._size, quiet_s)
        self._due_s = self._quiet_s + max(2, self._options.stall_seconds / 2, quiet_s / 8)
        if self.judge.hang:
            self._due_s = math.inf
            for peer in self._peers:
                peer.channel.send(kind="beat", host=self.judge.host, hang=self.judge.hang)
            self._start("kill", self._kill)

    async def _kill(self) -> None:
        doomed = list(self.processes) if self._options.kill else []  # Not those of a restart.
        self._has_killed = bool(doomed)
        for number in (signal.SIGTERM, signal.SIGCONT):
            for process in doomed:
                process.signal(number)
        await asyncio.sleep(_GRACE_SECONDS)
        for process in doomed:
            process.signal(signal.SIGKILL)

    async def _own_reports(self) -> list[Report]:
        return list(await asyncio.gather(*(process.report() for process in self.processes)))

    async def _reports(self) -> list[Report]:
        self._rounds += 1
        own, *others = await asyncio.gather(self._own_reports(), *map(self._ask, self._peers))
        return own + [report for reports in others for report in reports]

    async def _ask(self, peer: _Peer) -> list[Report]:
        peer.reports = []
        if not peer.is_lost:
            peer.answered.clear()
            peer.channel.send(kind="report", round=self._rounds)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(peer.answered.wait(), ANSWER_SECONDS + _LINK_SECONDS)
        if peer.reports:
            return peer.reports
        if not peer.is_lost:
            return [Report.of_silent_node(rank, peer.host) for rank in peer.ranks]
        endings = [self._endings[rank][1] for rank in peer.ranks if rank in self._endings]
        return [Report.of_ending(end) for end in endings if end.how in ("error", "death")]

    def _find_other_nodes(self, now: float) -> None:
        asked = [process for process in self.processes if process.can_be_asked]
        if not asked:
            return
        first, waited_s = min(asked, key=lambda process: process.rank), now - self._joined_at
        known = {process.rank for process in self.processes}
        known.update(rank for peer in self._peers if not peer.is_lost for rank in peer.ranks)
        local = first.hello["local_ranks"]
        is_spread = local < self._size if local else waited_s > _JOINING_SECONDS
        if self._door and (len(known) >= self._size or first.rank):
            self._door.close()
            self._door = None
            first.channel.send(kind="invite", invitation="")
        elif len(known) < self._size and is_spread and now >= self._ask_at:
            self._ask_at = now + min(10, waited_s / 4)
            if first.rank == 0:
                self._start("invite", lambda: self._invite(first))
            elif not self._head and 0 not in known:
                first.channel.send(kind="find")

    async def _invite(self, rank_0: Process) -> None:
        if self._head:  # A restart has numbered the nodes anew.
            self._head.close()
        with contextlib.suppress(OSError):
            self._door = self._door or await Door.opened(self._serve, rank_0.hello["store_host"])
            rank_0.channel.send(kind="invite", invitation=self._door.invitation)

    async def _serve(self, channel: Channel) -> None:
        self._peers.append(peer := _Peer(channel))
        try:
            async for message in channel.messages():
                self._hear_peer(peer, message)
        finally:
            peer.is_lost = True
            peer.answered.set()
            for rank in set(peer.ranks) - self._endings.keys():
                self.ended(Ending(rank=rank, host=peer.host, how="lost"))

    def _hear_peer(self, peer: _Peer, message: Message) -> None:
        if message["kind"] == "beat":
            if peer.ranks != message["ranks"]:
                for other in self._peers:
                    other.ranks = [rank for rank in other.ranks if rank not in message["ranks"]]
            peer.host, peer.ranks = message["host"], message["ranks"]
            if message["moved"]:
                self._moved()
        elif message["kind"] == "ended":
            self.ended(Ending(**message["ending"]))
        elif message["round"] == self._rounds:
            peer.reports = [Report(**fields) for fields in message["reports"]]
            peer.answered.set()

    def invited(self, invitation: str) -> None:
        if invitation:
            self._start("follow", lambda: self._follow(invitation))

    async def _follow(self, invitation: str) -> None:
        if not (channel := await follow(invitation)):
            return
        for peer in self._peers:  # A restart has numbered the nodes anew.
            peer.channel.close()
        self._head, self._head_at, self._peers = channel, time.monotonic(), []
        try:
            async for message in channel.messages():
                self._hear_head(channel, message)
        finally:
            self._head = None
            channel.close()

    def _hear_head(self, channel: Channel, message: Message) -> None:
        async def report() -> None:
            reports = [vars(report) for report in await self._own_reports()]
            channel.send(kind="reports", round=message["round"], reports=reports)

        self._head_at = time.monotonic()
        if message["kind"] == "beat":
            self._head_host = message["host"]
            if message["hang"] and not self.judge.hang:
                self._start("kill", self._kill)
            self.judge.hang = message["hang"]
        elif message["kind"] == "ended":
            if (ending := Ending(**message["ending"])).rank not in self._endings:
                self._endings[ending.rank] = time.monotonic() - _LINK_SECONDS, ending
        else:
            self._start(f"report {message['round'] % 2}", report)
