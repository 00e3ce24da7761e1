"""PyTorch's flight recorder: a rank's ring of its latest calls, dumped as a pickle or as JSON."""

import contextlib
import json
import math
import operator
import re
from collections import Counter
from functools import lru_cache
from typing import Any, get_args

from overlapse.core.dtypes import dtype_named
from overlapse.core.sources import Unreadable
from overlapse.hangs.evidence import (
    MOST_RANKS,
    TRANSFERS,
    UNNAMED,
    Call,
    Condition,
    Counters,
    Frame,
    Group,
    Job,
    Rank,
)

Dump = dict[str, Any]
_Entry = dict[str, Any]

WATCHED = "overlapse"  # The key under which `watch` adds what it saw of the process.
# Blame needs only the calls around the place where a rank stands.
_KEPT_LATEST, _KEPT_UNFINISHED, _KEPT_FRAMES = 64, 32, 64
_FRAME_FIELDS = operator.itemgetter("filename", "line", "name")
_dtype = lru_cache(maxsize=64)(dtype_named)
_TRANSFER = re.compile(r"(send|recv)(?: \d+(?:->|<-)(\d{1,7}))?")
_OPERATIONS = {
    "barrier": "barrier",
    "sparse": "sparse_all_reduce",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
}
_SAME_SIZE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "send", "recv")


def is_dump(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    known = any(isinstance(value.get(key), dict) for key in ("pg_config", "pg_status", WATCHED))
    return known or {"version", "entries"} <= value.keys()


@lru_cache(maxsize=256)
def operation_named(name: str) -> str:
    """One name for `_all_gather_base`, `ALLGATHER_coalesced` and the like."""
    letters = name.lower().replace("_", "")
    known = (ours for part, ours in _OPERATIONS.items() if part in letters)
    return next(known, UNNAMED if letters == "coalesced" else letters.removesuffix("oop"))


def has_one_size(operation: str) -> bool:
    """Whether every rank must give this operation as many elements."""
    return operation in _SAME_SIZE


def add_dump(job: Job, number: int, dump: Dump) -> None:
    """Add one ring of a rank. A process has one for gloo and one for NCCL."""
    try:
        _add_groups(job, dump.get("pg_config") or {})
        if not dump.keys() <= {WATCHED, "pg_config", "version"}:
            _add_rings(job, number, dump)
        _add_watched(job, job.rank(number), dump.get(WATCHED) or {})
    except KeyError as error:
        raise Unreadable(f"is a damaged dump: it lacks the field {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise Unreadable(f"is a damaged dump: {error}") from None


def _rank_numbers(values: Any, field: str) -> list[int]:
    if not all(type(value) is int and 0 <= value < MOST_RANKS for value in values):
        raise ValueError(f"{field} holds something other than ranks")
    return list(values)


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str | int):
        raise ValueError(f"{field} is no text")
    return str(value)[:500]


def _count(value: Any, field: str) -> int:
    """JSON dumps have some numbers as strings."""
    if type(value) is int or (isinstance(value, str) and value.removeprefix("-").isdecimal()):
        return int(value)
    raise ValueError(f"{field} is no whole number")


@lru_cache(maxsize=64)
def _members(text: str) -> list[int]:
    """Every rank's dump lists the whole default group."""
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        return _rank_numbers(json.loads(text), "pg_config")
    raise ValueError("pg_config holds something other than ranks")


def _add_groups(job: Job, config: dict[str, Any]) -> None:
    for key, group in config.items():
        name, ranks = _text(key, "pg_config"), group.get("ranks", [])
        ranks = _members(ranks) if isinstance(ranks, str) else _rank_numbers(ranks, "pg_config")
        _describe(job, name, group.get("desc", ""))
        if ranks:
            job.members[name] = ranks
            # Gloo lists one group with no name, which is the default one if there is no other.
            if job.is_default(Group(name)) or (not name and ranks == list(range(len(ranks)))):
                job.world_size = max(job.world_size or 0, len(ranks))


def _describe(job: Job, name: str, description: Any) -> None:
    if description not in ("", "undefined"):
        job.descriptions[name] = _text(description, "the group's description")


def _add_watched(job: Job, rank: Rank, seen: dict[str, Any]) -> None:
    if seen.get("condition") not in (None, *get_args(Condition)):
        raise ValueError("the condition is unknown")
    rank.condition = seen.get("condition") or rank.condition
    rank.detail = _text(seen.get("detail") or rank.detail, "detail")
    rank.busy |= seen.get("busy") is True
    rank.host = _text(seen.get("host") or rank.host, "host")
    rank.stack = [_frame(*frame) for frame in seen.get("stack") or ()] or rank.stack
    rank.blocked_on = _rank_numbers(seen.get("blocked_on") or rank.blocked_on, "blocked_on")
    rank.doubt = _text(seen.get("doubt") or rank.doubt, "doubt")
    rank.stack_age_s = float(seen.get("stack_age_s") or rank.stack_age_s)
    if size := seen.get("world_size"):
        [job.world_size] = _rank_numbers([size], "world_size")


def _frame(file: Any, line: Any, function: Any) -> Frame:
    return Frame(_text(file, "filename"), _count(line or 0, "line"), _text(function, "name"))


def _add_rings(job: Job, number: int, dump: Dump) -> None:
    entries = dump.get("entries") or []
    on_gloo = [entry for entry in entries if entry["profiling_name"].startswith("gloo")]
    status = {
        _count(key, "pg_status"): Counters(
            *(_count(value[f"last_{x}_collective"], "pg_status") for x in Counters._fields)
        )
        for key, value in (dump.get("pg_status") or {}).items()
    }
    if on_gloo:
        _add_ring(job, number, on_gloo, {}, [], gloo=True)
    if len(on_gloo) < len(entries) or not entries:
        rest = [entry for entry in entries if not entry["profiling_name"].startswith("gloo")]
        names = [str(name) for name in dump.get("pg_config") or () if name]
        _add_ring(job, number, rest, {} if on_gloo else status, names, gloo=False)
    elif entries[0].get("record_id"):
        # Gloo's threads write the last completed call in any order, so it is only a hint.
        gone = status.keys() - {entry.get("pg_id") for entry in entries}
        if any(status[role].enqueued > status[role].completed for role in gone):
            job.rank(number).doubt = "its ring has wrapped, and may have lost an unfinished call"


def _add_ring(
    job: Job,
    number: int,
    entries: list[_Entry],
    status: dict[int, Counters],
    names: list[str],
    gloo: bool,
) -> None:
    rank = job.rank(number)
    last = {entry["process_group"][0]: entry for entry in entries}
    groups = {name: Group(_text(name, "process_group"), gloo) for name in last}
    wrapped = bool(entries) and _count(entries[0].get("record_id", 0), "record_id") > 0
    # Gloo only retires its entries, and NCCL also retires those that failed.
    done = [e["state"] == "completed" or (gloo and bool(e["retired"])) for e in entries]
    began = wrapped or any(counters.completed > 0 for counters in status.values())
    only_unfinished = began and not gloo and not any(done)
    if not gloo:
        _reopen_aborted(entries, done)
        _close_batches(entries, done, status if only_unfinished else None)

    calls = _calls([(entries[at], done[at]) for at in _kept(entries, done)], groups)
    rank.calls = sorted(rank.calls + calls, key=lambda c: c.created_ns) if rank.calls else calls
    rank.dumped = True
    rank.wrapped |= wrapped or only_unfinished
    rank.only_unfinished |= only_unfinished
    waiting = {call.group for call in calls if not call.finished}
    roles = {}
    for name, entry in last.items():
        group, latest = groups[name], _count(_number(entry), "collective_seq_id")
        _describe(job, group.name, entry["process_group"][-1])
        if group in waiting or not only_unfinished:
            rank.latest[group] = latest
        if "pg_id" in entry:
            roles[_count(entry["pg_id"], "pg_id")] = group
        rank.hides_transfers |= gloo and _count(entry.get("op_id", 0), "op_id") > latest
    rank.overflowed |= wrapped and _overflowed(entries, done, status, only_unfinished)
    for role, group in _all_roles(roles, sorted(status), names).items():
        rank.roles[group] = role
        if role in status:
            rank.counters[group] = status[role]


def _overflowed(
    entries: list[_Entry], done: list[bool], status: dict[int, Counters], only_unfinished: bool
) -> bool:
    """Whether the counters show an unfinished call that is older than any in the ring."""
    if only_unfinished and done[0]:  # It is left from a batch, so nothing later was pushed out.
        return False
    first = {entry.get("pg_id"): entry for entry in reversed(entries)}
    for role, (enqueued, completed) in status.items():
        if (entry := first.get(role)) is None:
            oldest = enqueued + 1
        elif entry["state"] == "completed":
            continue
        elif _is_transfer(entry) or _closes_transfers(entry):
            oldest = entry.get("p2p_seq_id", 0)
        else:
            oldest = _number(entry)
        if oldest > max(completed, 0) + 1:
            return True
    return False


def _closes_transfers(entry: _Entry) -> bool:
    return entry["profiling_name"].endswith(":coalesced") and bool(entry.get("p2p_seq_id"))


def _is_transfer(entry: _Entry) -> bool:
    return _TRANSFER.fullmatch(entry["profiling_name"].partition(":")[2]) is not None


def _all_roles(known: dict[int, Group], used: list[int], names: list[str]) -> dict[int, Group]:
    """The group behind each `pg_id`, also where no entry is left to name it.

    A process counts the groups that it belongs to in the order of their creation, as their names
    do. `pg_config` lists either those that were used, or all.
    """
    if all(name.isdecimal() for name in names):
        ordered = [Group(name) for name in sorted(names, key=int)]
        ids = used if len(used) == len(names) else range(len(names))
        guess = dict(zip(ids, ordered, strict=True))
        if known.items() <= guess.items() and guess.keys() >= set(used):
            return guess
    return ({0: Group("0")} if "0" in names and Group("0") not in known.values() else {}) | known


def _number(entry: _Entry) -> Any:
    """Up to torch 2.3 there was one count for all calls."""
    if "seq_id" in entry:
        return entry["seq_id"]
    return entry["collective_seq_id"]


def _batch(entry: _Entry) -> tuple[Any, ...]:
    return entry["process_group"][0], _number(entry), entry.get("p2p_seq_id")


def _reopen_aborted(entries: list[_Entry], done: list[bool]) -> None:
    """NCCL's kernels also end when a timeout aborts them, and so do all that were behind them."""
    ended = [entry.get("time_discovered_completed_ns") or 0 for entry in entries]
    late = [
        end
        for end, entry in zip(ended, entries, strict=True)
        if end
        and entry.get("retired")
        and 0 < entry.get("timeout_ms", 0) * 10**6 <= end - entry["time_created_ns"]
    ]
    if first := min(late, default=0):
        done[:] = [finished and end < first for finished, end in zip(done, ended, strict=True)]


def _close_batches(
    entries: list[_Entry], done: list[bool], status: dict[int, Counters] | None
) -> None:
    """Mark the calls of finished batches, whose own entries never change state.

    The entry that closes a batch speaks for them. A dump of unfinished entries, for which `status`
    is given, keeps them for ever and drops that one.
    """
    if all(done):
        return
    ends = [at for at, entry in enumerate(entries) if entry["profiling_name"].endswith("coalesced")]
    closed = {_batch(entries[at]): done[at] for at in ends}
    open_calls = {at: _batch(entry) for at, entry in enumerate(entries) if not done[at]}
    sizes = Counter(open_calls.values())
    for at, batch in open_calls.items():
        entry = entries[at]
        if batch in closed:
            done[at] = closed[batch]
        elif status is not None and entry.get("is_p2p"):
            alone = entries[at + 1 :][:1] and entries[at + 1]["record_id"] == entry["record_id"] + 1
            enqueued, completed = status.get(entry["pg_id"], (0, -1))
            through = completed == enqueued or (batch[2] != enqueued and completed >= batch[2])
            done[at] = sizes[batch] > 1 or (through and not alone)
        elif status is not None:
            done[at] = sizes[batch] > 1


def _kept(entries: list[_Entry], done: list[bool]) -> list[int]:
    """The latest entries, and in each group its last and the first that are unfinished."""
    kept = set(range(len(entries))[-_KEPT_LATEST:])
    kept.update({entry["process_group"][0]: at for at, entry in enumerate(entries)}.values())
    count: Counter[str] = Counter()
    for at in (at for at, finished in enumerate(done) if not finished):
        count[name := entries[at]["process_group"][0]] += 1
        if count[name] <= _KEPT_UNFINISHED:
            kept.add(at)
    return sorted(kept)


def _calls(entries: list[tuple[_Entry, bool]], groups: dict[Any, Group]) -> list[Call]:
    """A batch of collectives becomes the one call that closes it."""
    calls: dict[object, Call] = {}
    for at, (entry, done) in enumerate(entries):
        if not _closes_transfers(entry):
            group = groups[entry["process_group"][0]]
            may_have_failed = not done or group.gloo
            call = _call(entry, group, done, may_have_failed or at >= len(entries) - 2)
            calls[at if call.operation in TRANSFERS else (call.group, call.number)] = call
    return list(calls.values())


def _call(entry: _Entry, group: Group, done: bool, with_frames: bool) -> Call:
    name = entry["profiling_name"].partition(":")[2][:100]
    transfer = _TRANSFER.fullmatch(name)
    created = _count(entry.get("time_created_ns", 0), "time_created_ns")
    call = Call(
        group=group,
        number=_count(_number(entry), "collective_seq_id"),
        operation=transfer[1] if transfer else operation_named(name),
        finished=done,
        started=entry["state"] == "started",
        created_ns=created,
    )
    if transfer:  # In a group of two, both sides give a transfer about the same `op_id`.
        call.number = _count(entry.get("op_id", 0), "op_id")
        call.batch = _count(entry.get("p2p_seq_id", call.number), "p2p_seq_id")
        call.peer = int(transfer[2]) if transfer[2] else None
    elif group.gloo:
        call.transfers = _count(entry.get("op_id", call.number), "op_id") - call.number
    sizes, dtypes = entry.get("input_sizes"), entry.get("input_dtypes")
    if sizes and has_one_size(call.operation):
        call.elements = sum(math.prod(map(operator.index, shape[:64])) for shape in sizes[:4096])
    if dtypes and call.operation != "barrier":
        call.dtype = _dtype(_text(dtypes[0], "input_dtypes"))
    if with_frames and (frames := entry.get("frames")):
        call.frames = _stack(tuple(map(_FRAME_FIELDS, frames[:_KEPT_FRAMES])))
    return call


@lru_cache(maxsize=1024)
def _stack(frames: tuple[tuple[Any, Any, Any], ...]) -> tuple[Frame, ...]:
    """Ranks share the few stacks that a script has."""
    return tuple(_frame(*frame) for frame in frames)
