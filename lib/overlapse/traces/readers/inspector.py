"""NCCL Inspector's logs, plain or verbose: a JSON object for each call, one to a line."""

import itertools
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from overlapse.core.sources import Unreadable, check_length
from overlapse.traces.readers.calls import (
    CALL,
    CallKind,
    Count,
    Format,
    Rank,
    Trace,
    damage_note,
    plugin_call,
)
from overlapse.traces.readers.json_array import FAULTS, Elements, is_array, mend

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Size = Annotated[int, msgspec.Meta(ge=0)]
_MOST_BYTES = 2**53
_OWN_KEY = re.compile(rb'"(?:coll|p2p)_perf"\s*:|"inspector_output_format_version"\s*:')


class _Header(msgspec.Struct, frozen=True, gc=False):
    id: str
    rank: Rank
    n_ranks: Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class _Metadata(msgspec.Struct, frozen=True, gc=False):
    hostname: str = ""
    pid: int | None = None


class _Channel(msgspec.Struct, gc=False):
    kernel_stop_ts: _Time = 0


class _Times(msgspec.Struct, gc=False):
    kernel_events: list[_Channel] = []


def _spelling(prefix: str) -> dict[str, str]:
    fields = ("sn", "msg_size_bytes", "exec_time_us", "timing_source", "peer", "algo", "proto")
    return {"name": prefix} | {field: f"{prefix}_{field}" for field in fields}


class _Collective(msgspec.Struct, gc=False, rename=_spelling("coll")):
    name: str
    sn: Count
    msg_size_bytes: _Size
    exec_time_us: _Time
    timing_source: str = ""
    peer: Rank | None = None
    algo: str = ""  # With proto, in newer formats only.
    proto: str = ""
    event_trace_ts: _Times | None = None


class _Transfer(_Collective, gc=False, rename=_spelling("p2p")):
    # Declared again, since an inherited field keeps its spelling.
    name: str
    sn: Count
    msg_size_bytes: _Size
    exec_time_us: _Time
    timing_source: str = ""
    peer: Rank | None = None


class _Dump(msgspec.Struct, gc=False):
    """Opens each dump of a communicator, from format v4.1."""

    coll_dropped_total: Count = 0
    p2p_dropped_total: Count = 0


class _Record(msgspec.Struct, gc=False):
    header: _Header
    metadata: _Metadata = _Metadata()
    coll_perf: _Collective | None = None
    p2p_perf: _Transfer | None = None
    dump_stats: _Dump | None = None


_DECODER = msgspec.json.Decoder(_Record, strict=False)
_Key = tuple[_Header, _Metadata, str, int, int | None, str, str, str]


def _recognises(head: bytes) -> bool:
    is_text = b"\0" not in head and (is_array(head) or not head.startswith(b"["))
    return bool(is_text and _OWN_KEY.search(head)) and b'"traceEvents"' not in head


def _read(path: Path, blocks: Iterator[bytes]) -> Trace:
    keys: dict[_Key, int] = defaultdict(itertools.count().__next__)
    places, numbers, starts, times = array("q"), array("q"), array("d"), array("d")
    faults: list[str] = []
    dropped: dict[tuple[_Header, _Metadata], int] = {}
    for records in _records(blocks, faults):
        found = [call for record in records if (call := record.coll_perf or record.p2p_perf)]
        if len(found) < len(records):
            for record in records:
                if dump := record.dump_stats:
                    total = dump.coll_dropped_total + dump.p2p_dropped_total
                    dropped[record.header, record.metadata] = total
                elif not (record.coll_perf or record.p2p_perf):
                    faults.append("it has neither coll_perf nor p2p_perf")
            records = [record for record in records if record.coll_perf or record.p2p_perf]
        places.fromlist(
            [
                keys[
                    r.header,
                    r.metadata,
                    c.name,
                    c.msg_size_bytes,
                    c.peer,
                    c.algo,
                    c.proto,
                    c.timing_source,
                ]
                for r, c in zip(records, found, strict=True)
            ]
        )
        numbers.fromlist([call.sn for call in found])
        starts.fromlist([_start_us(call) if call.event_trace_ts else math.nan for call in found])
        times.fromlist([call.exec_time_us for call in found])
    if not keys and dropped and not faults:
        raise Unreadable("is a log in which Inspector recorded no call")
    if not keys:
        raise Unreadable(f"has no whole Inspector record ({faults[0] if faults else 'empty'})")
    calls = np.empty(len(places), CALL)
    calls["kind"], calls["sequence"] = places, numbers
    calls["start_us"], calls["time_us"], calls["launch_us"] = starts, times, math.nan
    notes = damage_note(path, len(faults), "record", faults[0] if faults else "")
    if lost := sum(dropped.values()):
        notes.append(
            f"{path}: Inspector dropped {lost:,} calls between its dumps. To keep them, raise "
            "NCCL_INSPECTOR_DUMP_COLL_RING_SIZE and NCCL_INSPECTOR_DUMP_P2P_RING_SIZE."
        )
    enqueue_only = np.array([key[-1] == "collective_cpu" for key in keys])[calls["kind"]]
    if enqueue_only.any():
        calls["time_us"][enqueue_only] = math.nan
        notes.append(
            f"{path}: {enqueue_only.sum():,} calls were timed only while being enqueued "
            "(collective_cpu), so their time is left empty."
        )
    kinds = [_kind(path, *key[:-1]) for key in keys]
    return Trace(path=path, format=FORMAT, call_kinds=kinds, calls=calls, notes=notes)


FORMAT = Format(
    "inspector",
    "NCCL Inspector",
    _recognises,
    _read,
    sees_calls_late=True,
    cause_of_gaps="Inspector overwrites records between its dumps, and from NCCL 2.30 skips those "
    "under NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES",
)


def _start_us(call: _Collective) -> float:
    """The host notices a kernel's start late, so count back from when it saw the end."""
    channels = call.event_trace_ts.kernel_events if call.event_trace_ts else []
    end_us = max([channel.kernel_stop_ts for channel in channels], default=0)
    return end_us - call.exec_time_us if end_us else math.nan


def _kind(
    path: Path,
    header: _Header,
    metadata: _Metadata,
    name: str,
    part_bytes: int,
    peer: int | None,
    algorithm: str,
    protocol: str,
) -> CallKind:
    if 0 < 2**64 - part_bytes <= _MOST_BYTES:  # Inspector takes a uint8 to be -1 bytes long.
        part_bytes = 2**64 - part_bytes
    return plugin_call(
        str(path) if metadata.pid is None else f"{metadata.hostname} pid {metadata.pid}",
        name,
        part_bytes if part_bytes <= _MOST_BYTES else None,
        group=header.id,
        group_rank=header.rank,
        ranks=header.n_ranks,
        peer=peer,
        algorithm=algorithm.lower(),
        protocol=protocol.lower(),
    )


def _records(blocks: Iterator[bytes], faults: list[str]) -> Iterator[list[_Record]]:
    """Records start a line. That also holds after a tool such as jq has indented them."""
    text = next(blocks, b"")
    if text.startswith(b"["):  # Gathered into one array, as by jq -s.
        elements = Elements(_Record, text[1:], blocks)
        yield from elements
        faults += [elements.first_fault] * elements.damaged
        return
    for block in blocks:
        text += block
        check_length(text)
        if (cut := text.rfind(b"\n{", -len(block) - 1)) > 0:
            yield _decode(text[:cut], faults)
            text = text[cut:]
    yield _decode(text, faults)


def _decode(text: bytes, faults: list[str]) -> list[_Record]:
    try:
        return _DECODER.decode_lines(text)
    except FAULTS:
        records = []
    for line in re.split(rb"[\r\n](?=\{)", text):
        try:
            records += _DECODER.decode_lines(mend(line))
        except FAULTS as error:
            cut_short = "truncated" in str(error)
            faults.append("the log is truncated" if cut_short else str(error)[:200])
    return records
