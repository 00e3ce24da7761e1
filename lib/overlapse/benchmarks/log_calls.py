"""The calls in a log, counted by kind, each with what NCCL chose for it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import pandas as pd

from overlapse.benchmarks.rows import UNKNOWN
from overlapse.core.collectives import SHARDED, collective_named
from overlapse.core.dtypes import ELEMENT_BYTES, NCCL_NUMBERS
from overlapse.core.errors import OverlapseError
from overlapse.plugin import nccl_debug
from overlapse.plugin.nccl_debug import Call, Decision

_Key = TypeVar("_Key")
Step = Callable[[], None]  # What to do each time that a message appears.
_COUNTS = dict.fromkeys(("ranks", "size_bytes", "calls", "channels", "logged_bytes"), "Int64")


class _Kind(NamedTuple):
    collective: str
    dtype: str | None
    ranks: int | None
    size_bytes: int | None


class Message(NamedTuple):
    file: Path
    host: str
    process: str
    thread: str
    level: str
    text: str
    source: str

    @property
    def writers(self) -> tuple[object, object]:
        return (self.process, self.thread), self.process

    def damaged(self) -> OverlapseError:
        return OverlapseError(f"{self.file} has a damaged line: {self.text[:80]}")

    def check(self, *counts: int | None) -> None:
        """No table can hold a count beyond 64 bits."""
        if any(count is not None and not 0 <= count < 2**63 for count in counts):
            raise self.damaged()


class Calls:
    def __init__(self) -> None:
        self._sizes: dict[str, set[int]] = defaultdict(set)  # Of each process's communicators.
        # A caller is one process's calls of one kind. Numbers stand for callers and for the ways
        # that a choice can name a call, since a step would take longest to hash the tuples.
        self._callers: dict[tuple[_Kind, object], int] = {}
        self._names: dict[object, int] = {}
        self._latest: dict[int, int] = {}  # The caller that each name last meant.
        self._calls: dict[int, int] = defaultdict(int)
        self._chosen: dict[tuple[int, Decision], int] = defaultdict(int)
        # By process and communicator: its size and group, and a hash of its collectives in order.
        self._groups: dict[tuple[str, str], tuple[int, str | None]] = {}
        self._orders: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0])

    def step_for(self, message: Message) -> Step | None:
        try:
            call, decision = nccl_debug.call(message.text), nccl_debug.decision(message.text)
        except ValueError:
            raise message.damaged() from None
        if call:
            return self._call(message, call)
        if decision:
            return self._decision(message, decision)
        if member := nccl_debug.member(message.text):
            if member.group:
                self._groups[message.process, member.communicator] = member.ranks, member.group
            return partial(self._sizes[message.process].add, member.ranks)
        return None

    def may_differ(self) -> bool:
        """Whether ranks that could share a communicator logged different collectives in it."""
        orders = defaultdict(set)
        for key, group in self._groups.items():
            orders[group].add(self._orders[key][0])
        return any(len(found) > 1 for found in orders.values())

    def _call(self, message: Message, call: Call) -> Step:
        collective, dtype = _collective(call.name), NCCL_NUMBERS.get(call.datatype)
        share, size = None, None
        if dtype:
            share = call.count * ELEMENT_BYTES[dtype]
            size = share * (call.ranks if collective in SHARDED else 1)
        message.check(size)
        kind = _Kind(collective, dtype, call.ranks, size)
        caller = _number(self._callers, (kind, (message.process, call.communicator, call.name)))
        names = {
            _number(self._names, (writer, logged)): caller
            for writer in message.writers
            for logged in ((call.name, share, True), (call.name, size, False), (None, size, False))
        }
        key = message.process, call.communicator
        self._groups.setdefault(key, (call.ranks, None))
        order = [0] if collective == "send_recv" else self._orders[key]
        mark = hash((call.name, call.count, call.datatype))

        counts, remember = self._calls, self._latest.update

        def step() -> None:
            counts[caller] += 1
            order[0] = hash((order[0], mark))
            remember(names)

        return step

    def _decision(self, message: Message, decision: Decision) -> Step:
        """A choice names no communicator, so it goes to the latest call that it could be for."""
        message.check(decision.logged_bytes, decision.channels)
        logged = (decision.name, decision.logged_bytes, decision.per_rank)
        in_thread, in_process = (_number(self._names, (w, logged)) for w in message.writers)
        sizes = self._sizes[message.process]

        @cache
        def without_call(ranks: int | None) -> int:
            kind = _kind_without_call(decision, ranks)
            message.check(kind.size_bytes)
            return _number(self._callers, (kind, message.process))

        def step() -> None:
            caller = self._latest.get(in_thread) or self._latest.get(in_process)
            caller = caller or without_call(min(sizes) if len(sizes) == 1 else None)
            self._chosen[caller, decision] += 1

        return step

    def table(self) -> pd.DataFrame:
        kinds = {caller: kind for (kind, _), caller in self._callers.items()}
        busiest: Counter[_Kind] = Counter()
        choices: dict[_Kind, Counter[Decision]] = defaultdict(Counter)
        for caller, count in self._calls.items():
            busiest[kinds[caller]] = max(count, busiest[kinds[caller]])
        for (caller, choice), count in self._chosen.items():
            choices[kinds[caller]][choice] = max(count, choices[kinds[caller]][choice])
        rows: list[tuple[object, ...]] = []
        for kind in dict.fromkeys([*busiest, *choices]):
            calls, chosen = busiest[kind], choices[kind]
            if not chosen:
                rows.append((*kind, calls, None, None, None, None))
            for choice, times in chosen.items():
                count = max(times, calls if len(chosen) == 1 else 0)
                setting = (choice.algorithm, choice.protocol, choice.channels)
                rows.append((*kind, count, *setting, choice.logged_bytes))
        columns = [*_Kind._fields, "calls", "algorithm", "protocol", "channels", "logged_bytes"]
        table = pd.DataFrame(rows, columns=columns, dtype=object).astype(_COUNTS)
        return table.sort_values(["collective", "ranks", "size_bytes"], ignore_index=True)


def _number(known: dict[_Key, int], key: _Key) -> int:
    return known.setdefault(key, len(known) + 1)


def _kind_without_call(decision: Decision, ranks: int | None) -> _Kind:
    collective = _collective(decision.name) if decision.name else UNKNOWN
    if decision.per_rank and collective in SHARDED:
        return _Kind(collective, None, ranks, ranks and ranks * decision.logged_bytes)
    return _Kind(collective, None, ranks, decision.logged_bytes)


def _collective(name: str) -> str:
    name = name.removeprefix("mscclFunc")  # RCCL's, for a call that MSCCL carries out.
    return "send_recv" if name in ("Send", "Recv") else collective_named(name) or name.lower()
