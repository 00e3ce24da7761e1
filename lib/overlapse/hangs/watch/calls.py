"""Inside a rank: how far its collectives have come, and which of them it waits in."""

import contextlib
import functools
import os
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from overlapse.hangs.evidence import UNRECORDED

_c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DUMPS = ("_dump_nccl_trace", "_dump_fr_trace")  # NCCL has a ring of its own.
_LATEST, _LATEST_OF_A_GROUP = 64, 4  # Finished entries that are sent, of a ring's 2,000.
_UNUSED = ("thread_name", "thread_id")
_ANY_RANK = -1
_transfers: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()
_awaited: dict[int, tuple[str, int] | None] = {}  # By thread: a transfer's group and peer.


def turn_recorder_on() -> None:
    """It is on by default from torch 2.11. From 2.8, the older name draws a warning."""
    if torch.__version__ < "2.11" and not any(name in os.environ for name in _SIZE_VARIABLES):
        os.environ[_SIZE_VARIABLES[torch.__version__ < "2.8"]] = "2000"


@functools.cache
def follow_transfers() -> None:
    """Note the peer of each send and receive, for which gloo's recorder keeps no entry."""

    def noting(call: Callable[..., Any], has_peer: bool) -> Callable[..., Any]:
        @functools.wraps(call)
        def transfer(group: Any, *arguments: Any, **keywords: Any) -> Any:
            work = call(group, *arguments, **keywords)
            with contextlib.suppress(TypeError, IndexError, AttributeError):
                if arguments[0][0].is_cpu:
                    _transfers[work] = group.group_name, arguments[1] if has_peer else _ANY_RANK
                    _follow_waits()
            return work

        return transfer

    for name in ("send", "recv", "recv_anysource"):
        call = getattr(dist.ProcessGroup, name)
        setattr(dist.ProcessGroup, name, noting(call, name != "recv_anysource"))


@functools.cache
def _follow_waits() -> None:
    """A rank that has posted a transfer may be doing anything else."""
    wait = _native.Work.wait

    @functools.wraps(wait)
    def noting(work: Any, *arguments: Any, **keywords: Any) -> Any:
        _awaited[thread := threading.get_ident()] = _transfers.get(work)
        result = wait(work, *arguments, **keywords)
        del _awaited[thread]  # After an error it stays, and says what failed.
        return result

    _native.Work.wait = noting


def started() -> int:
    """How many calls the rank has made in the groups that it has now."""
    count = 0
    for group in list(_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # A backend that does not count.
            count += 1 + group._get_sequence_number_for_group()
    return count


def gloo_collectives() -> set[int]:
    """The recorder's numbers for those that have not ended."""
    dump = getattr(_native, "_dump_fr_trace", None)
    ring = pickle.loads(dump(True, False, False)) if dump else {}  # This process made it.
    return {entry["record_id"] for entry in ring.get("entries", []) if not entry["retired"]}


def gloo_transfers() -> weakref.WeakSet[Any]:
    """The sends and receives that the script holds, and has not waited for."""
    works = (reference() for reference in _transfers.keyrefs())
    return weakref.WeakSet(work for work in works if work and not work.is_completed())


def nccl_status() -> bytes:
    """Changes as the GPU works off its queue, and with sends, which `started` leaves out."""
    dump = getattr(_native, "_dump_nccl_trace_json", None)
    return bytes(dump(False, False)) if dump else b""


def _members() -> dict[str, list[int]]:
    names, ranks = dict(_c10d._world.pg_names), dict(_c10d._world.pg_group_ranks)
    return {name: list(ranks[group]) for group, name in names.items() if group in ranks}


def _dump(members: dict[str, list[int]]) -> dict[str, Any]:
    """Both rings as one short dump. Without frames, for which torch imports 800 modules."""
    whole: dict[str, Any] = {"entries": [], "pg_status": {}}
    for name in filter(functools.partial(hasattr, _native), _DUMPS):
        ring = pickle.loads(getattr(_native, name)(True, False, False))  # This process made it.
        whole["entries"] += _recent(ring.get("entries", []))
        if name == "_dump_nccl_trace":  # gloo's status counts its transfers too.
            whole["pg_status"] = ring["pg_status"]
        whole["version"] = ring["version"]
    described = dict(entry["process_group"] for entry in whole["entries"])
    whole["pg_config"] = {  # gloo's own names no members.
        name: {"name": name, "desc": described.get(name, ""), "ranks": str(ranks)}
        for name, ranks in members.items()
    }
    return whole


def _recent(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept, seen = [], Counter[str]()
    for age, entry in enumerate(reversed(entries)):
        seen[group := entry["process_group"][0]] += 1
        if age < _LATEST or seen[group] <= _LATEST_OF_A_GROUP or not entry["retired"]:
            kept.append({k: v for k, v in entry.items() if v is not None and k not in _UNUSED})
    return kept[::-1]


def snapshot(thread: int) -> dict[str, Any]:
    """What only the rank itself can tell of the calls that a thread waits in."""
    members, frame = _members(), sys._current_frames().get(thread)
    frames = [f for f, _ in traceback.walk_stack(frame)] if frame else []
    dump = _dump(members)
    is_recorded = any(not entry["retired"] for entry in dump["entries"])
    if not is_recorded and (call := _unrecorded_call(frames, members)):
        _add_entry(dump, *call)
    return {"dump": dump, "blocked_on": _peers(thread, members)}


def after_failed_call() -> dict[str, Any]:
    """gloo records a collective that failed as finished, so the last one is opened again."""
    dump, peers = _dump(members := _members()), _peers(threading.get_ident(), members)
    for entry in [] if peers else dump["entries"][-1:]:
        entry["retired"] &= not entry["profiling_name"].startswith("gloo")
    return {"dump": dump, "blocked_on": peers}


def _peers(thread: int, members: dict[str, list[int]]) -> list[int]:
    name, peer = _awaited.get(thread) or ("", 0)
    if name not in members:
        return []
    ranks = members[name] if peer == _ANY_RANK else [members[name][peer]]
    return [rank for rank in ranks if rank != dist.get_rank()]


def _unrecorded_call(
    frames: list[FrameType], members: dict[str, list[int]]
) -> tuple[str, str, list[int]] | None:
    """The call of torch.distributed that the rank is in, its group, and who else has to make it.

    The recorder has no entry while a group is made, in a monitored barrier, or while NCCL connects
    the ranks for a group's first collective.
    """
    own = [frame for frame in frames if frame.f_globals is vars(_c10d)]
    if not own or own[0] is not frames[0] or "object" in own[0].f_code.co_name:  # It may unpickle.
        return None
    call, variables = own[-1].f_code.co_name, own[0].f_locals
    if any(word in call for word in ("send", "recv", "destroy", "abort")):
        return None
    if "global_ranks_in_group" in variables:
        ranks = variables["global_ranks_in_group"] or members.get("0", [])
        return "new_group", str(variables["group_name"]), list(ranks)
    name = getattr(variables.get("group") or _c10d._world.default_pg, "group_name", "")
    return (call, name, members[name]) if name in members else None


def _add_entry(dump: dict[str, Any], call: str, group: str, ranks: list[int]) -> None:
    """As the first call of a group of its own, since it has no number among the real group's."""
    name = f"{group}{UNRECORDED}{call}"
    dump["pg_config"][name] = {"name": name, "desc": "", "ranks": str(ranks)}
    entry = {"process_group": (name, ""), "profiling_name": f"gloo:{call}", "collective_seq_id": 1}
    entry |= {"state": "scheduled", "retired": False, "time_created_ns": time.time_ns()}
    dump["entries"].append(entry)
