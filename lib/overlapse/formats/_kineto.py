"""PyTorch's profiler traces (Kineto), from NVIDIA and AMD GPUs. Only kernels and calls are kept."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from overlapse.formats._calls import KERNEL, KernelKind, Rank, Trace, damage_note
from overlapse.formats._json_array import FAULTS, Elements, mend
from overlapse.formats._kineto_calls import Calls, Group, HostOperation
from overlapse.formats._stream import Unreadable, check_length

T = TypeVar("T")

_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_COMM = re.compile(r"(?:void )?(?:\w+::)*(?:nccl|rccl|msccl)\w*kernel", re.IGNORECASE)
_KERNEL, _MEMORY, _RUNTIME, _HOST = range(4)
_CATEGORIES = (
    dict.fromkeys(("kernel", "Kernel"), _KERNEL)
    | dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), _MEMORY)
    | dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), _RUNTIME)
    | dict.fromkeys(("cpu_op", "user_annotation", "Operator"), _HOST)
)
_HOST_NAMES = ("nccl:", "record_param_comms", "c10d::_allgather_base_", "ProfilerStep#")
_LAUNCH = np.dtype([("correlation", "i8"), ("thread", "i4"), ("start_us", "f8")])
_NOTHING = msgspec.Raw(b"{}")


class _Event(msgspec.Struct, gc=False):
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = math.nan
    dur: float = math.nan
    args: msgspec.Raw = _NOTHING


class _Link(msgspec.Struct, gc=False):
    correlation: int = -1


class _Launch(_Link, gc=False):
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    stream: int | str | None = None


class _Distributed(msgspec.Struct):
    rank: Rank | None = None
    world_size: Rank | None = None
    pg_count: int | None = None
    pg_config: list[Group] | dict[str, Any] = []  # A mapping in a few releases of 2024.


class _Device(msgspec.Struct):
    name: str = ""


class _Header(msgspec.Struct, rename="camel"):
    trace_events: msgspec.Raw
    distributed_info: _Distributed | None = None
    device_properties: list[_Device] = []
    base_time_nanoseconds: int = 0


def read_kineto(path: Path, blocks: Iterator[bytes]) -> Trace:
    before, start = _find_events(blocks)
    elements, kept = Elements(_Event, start, blocks), _Kept()
    for events in elements:
        kept.add(events)
    header = _header(before + b"]" + elements.tail)
    if not kept.kernels:
        raise Unreadable(
            "has no GPU kernel. If PyTorch wrote it, profile with ProfilerActivity.CUDA"
        )
    info = header.distributed_info or _Distributed()
    process = str(path) if info.rank is None else f"rank {info.rank}"
    kernels = np.concatenate(kept.kernels)
    threads = kept.link_launches(kernels)
    comm = np.array([kind.work == "comm" for kind in kept.kinds])[kernels["kind"]]
    groups = info.pg_config if isinstance(info.pg_config, list) else []
    call_kinds, calls, external_ids = kept.calls.finish(
        process, info.rank, groups, info.pg_count, kept.kinds, kernels[comm], threads[comm]
    )
    notes = damage_note(path, elements.damaged, "event", elements.first_fault)
    notes += damage_note(path, kept.untimed, "kernel", "no sound ts and dur")
    notes += damage_note(path, kept.calls.damaged, "description", kept.calls.first_fault)
    return Trace(
        path=path,
        format="kineto",
        call_kinds=call_kinds,
        calls=calls,
        notes=notes,
        process=process,
        rank=info.rank,
        world_size=info.world_size,
        device=header.device_properties[0].name if header.device_properties else "",
        base_ns=header.base_time_nanoseconds,
        external_ids=external_ids,
        kernel_kinds=kept.kinds,
        kernels=kernels,
        steps=sorted(kept.steps, key=lambda step: step[1]),
    )


def _header(text: bytes) -> _Header:
    try:
        header = msgspec.json.decode(mend(text), type=_Header, strict=False)
    except FAULTS as error:
        if "truncated" in str(error):
            raise Unreadable("is truncated: its outer object never closes") from None
        if "`traceEvents`" in str(error):
            raise Unreadable("is JSON, but no trace: it has no traceEvents") from None
        raise Unreadable(f"is no sound PyTorch trace ({error})") from None
    if not 0 <= header.base_time_nanoseconds < 2**63:
        raise Unreadable("has a baseTimeNanoseconds that is no time")
    return header


def _find_events(blocks: Iterator[bytes]) -> tuple[bytes, bytes]:
    """The text up to the events' opening bracket, and what has been read after it."""
    text, searched = b"", 0
    for block in blocks:
        text += block
        check_length(text)
        for found in _EVENTS.finditer(text, max(0, searched - 1024)):
            try:  # This closes the document only if the key is at the top level.
                msgspec.json.decode(mend(text[: found.end()]) + b"]}", type=msgspec.Raw)
            except FAULTS:
                continue
            return text[: found.end()], text[found.end() :]
        searched = len(text)
    events = bytes(_header(text).trace_events)  # The key may be spelt with escapes.
    if not events.startswith(b"["):
        raise Unreadable("is no trace: its traceEvents is not a list")
    before, _, after = mend(text).partition(events)
    return before + b"[", events[1:] + after


def _arguments(events: list[_Event], kind: type[T]) -> list[T]:
    """The events' args in one call of the decoder. Those of another shape count as empty."""
    text = b"[%b]" % b",".join([event.args for event in events])
    try:
        return msgspec.json.decode(text, type=list[kind])  # type: ignore[valid-type]
    except FAULTS:
        if len(events) == 1:
            return [kind()]
        return [found for event in events for found in _arguments([event], kind)]


class _Kept:
    """The little of a trace that outlives its block."""

    def __init__(self) -> None:
        self.kinds: list[KernelKind] = []
        self.kernels: list[NDArray[np.void]] = []
        self.steps: list[tuple[int, float, float]] = []
        self.calls = Calls()
        self.untimed = 0
        self._known: dict[tuple[Any, ...], tuple[int, bool]] = {}
        self._correlations: list[NDArray[np.float64]] = []
        self._launches = [np.empty(0, _LAUNCH)]
        self._threads: dict[object, int] = {}

    def add(self, events: list[_Event]) -> None:
        kernels, launches = [], []
        category_of = _CATEGORIES.get
        for event in events:
            category = category_of(event.cat)  # type: ignore[arg-type]
            if category is None:
                continue
            if category == _HOST:
                if event.name.startswith(_HOST_NAMES):
                    self._add_host(event)
            elif category == _RUNTIME:
                if "Launch" in event.name:
                    launches.append(event)
            elif 0 <= event.dur < 1e15 and -1e17 < event.ts < 1e17:
                kernels.append(event)
            else:
                self.untimed += 1
        if kernels:
            self._add_kernels(kernels)
        if launches:
            rows = [
                (link.correlation % 2**53, self._thread(event), event.ts)
                for event, link in zip(launches, _arguments(launches, _Link), strict=True)
                if link.correlation >= 0
            ]
            self._launches.append(np.array(rows, _LAUNCH))

    def _thread(self, event: _Event) -> int:
        # Some releases write a thread as a number in one category and as text in another.
        return self._threads.setdefault(str(event.tid), len(self._threads))

    def _add_host(self, event: _Event) -> None:
        if not event.dur >= 0 or not math.isfinite(end_us := event.ts + event.dur):
            return
        if not event.name.startswith("ProfilerStep#"):
            operation = HostOperation(event.ts, end_us, event.name, event.args.copy())
            self.calls.host.setdefault(self._thread(event), []).append(operation)
        elif number := re.fullmatch(r"ProfilerStep#([0-9]{1,15})", event.name):
            self.steps.append((int(number[1]), event.ts, end_us))

    def _add_kernels(self, events: list[_Event]) -> None:
        rows, launches = [], _arguments(events, _Launch)
        for event, launch in zip(events, launches, strict=True):
            key = (event.name, launch.grid, launch.block, event.pid, event.tid)
            if (known := self._known.get(key)) is None:
                kind = _kernel_kind(event, launch)
                known = self._known[key] = len(self.kinds), kind.work == "comm"
                self.kinds.append(kind)
            rows.append((known[0], event.ts, event.dur, math.nan))
            if known[1]:
                self.calls.add(event.args, launch.correlation)
        self.kernels.append(np.array(rows, KERNEL))
        links = [link.correlation % 2**53 if link.correlation >= 0 else -1 for link in launches]
        self._correlations.append(np.array(links, float))

    def link_launches(self, kernels: NDArray[np.void]) -> NDArray[np.int32]:
        """Fill in when each kernel was launched, and return by which thread, or -1."""
        launches = np.concatenate(self._launches)
        if not len(launches):
            return np.full(len(kernels), -1, np.int32)
        launches = launches[np.argsort(launches["correlation"], kind="stable")]
        wanted = np.concatenate(self._correlations).astype(np.int64)
        places = np.searchsorted(launches["correlation"], wanted).clip(max=len(launches) - 1)
        found = launches[places]
        linked = found["correlation"] == wanted
        kernels["launch_us"] = np.where(linked, found["start_us"], math.nan)
        return np.where(linked, found["thread"], -1)


def _kernel_kind(event: _Event, launch: _Launch) -> KernelKind:
    if _CATEGORIES[event.cat or ""] == _MEMORY:
        work = "memory"
    else:
        work = "comm" if _COMM.match(event.name) else "compute"
    shape = " / ".join("x".join(map(str, part)) for part in (launch.grid, launch.block) if part)
    stream = event.tid if launch.stream is None else launch.stream
    return KernelKind(event.name, shape, str(event.pid), str(stream), work)
