"""PyTorch's profiler traces (Kineto), from NVIDIA and AMD GPUs and from the CPU."""

import math
import re
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from overlapse.core.sources import Unreadable, check_length
from overlapse.traces.readers import kineto_gloo
from overlapse.traces.readers.calls import KERNEL, Format, KernelKind, Rank, Trace, damage_note
from overlapse.traces.readers.json_array import FAULTS, Elements, mend
from overlapse.traces.readers.kernel_names import is_nccl, other_collective
from overlapse.traces.readers.kineto_calls import Calls, Group
from overlapse.traces.readers.kineto_events import Category, Event, Threads, arguments
from overlapse.traces.readers.kineto_host import Host

_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_HOST_NAMES = ("nccl:", "record_param_comms", *kineto_gloo.NAMES, "ProfilerStep#")
_NCCL = re.compile(rb'"backend"\s*:\s*"nccl"')
_BLOCKING_COPY_US = 100.0  # A copy to pageable memory waits for the GPU within its launch.
_MOST_NAMES = 2**16  # Python's functions can have an address in their name.
_RUNTIME = Category.RUNTIME, Category.DRIVER
_ON_HOST = Category.OPERATOR, Category.ANNOTATION, *_RUNTIME, Category.PYTHON
_Id = Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)]


class _Link(msgspec.Struct, gc=False):
    correlation: _Id = -1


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
    name: str | None = None


class _Header(msgspec.Struct, rename="camel"):
    trace_events: msgspec.Raw
    distributed_info: _Distributed | None = None
    device_properties: list[_Device] = []
    gloo_workers: list[int] = []  # From overlapse profile.
    base_time_nanoseconds: int | float = 0  # Tools such as jq write it back as 1.79e+18.


class _Runtime(dict[str, str]):
    """What a function of the GPU's runtime does, by its name: launch, wait or nothing of note."""

    def __missing__(self, name: str) -> str:
        does = "wait" if re.search("StreamWaitEvent|Synchronize", name) else ""
        self[name] = "launch" if re.search("Launch|Memcpy|Memset", name) else does
        return self[name]


def _recognises(head: bytes) -> bool:
    """Any amount of text may come before the events, so every JSON object is tried."""
    return head.startswith(b"{")


def _read(path: Path, blocks: Iterator[bytes]) -> Trace:
    before, start = _find_events(blocks)
    elements, kept = Elements(Event, start, blocks), _Kept(may_be_cpu=not _NCCL.search(before))
    for events in elements:
        kept.add(events)
    header = _header(before + b"]" + elements.tail)
    seen = kept.kinds or any(map(kineto_gloo.is_call, kept.calls.host))
    if not seen and elements.damaged:
        raise Unreadable(f"has no GPU kernel, and damaged events ({elements.first_fault})")
    if not seen:
        raise Unreadable(
            "has no GPU kernel and no call of gloo. If the job ran on a GPU, profile it "
            "with ProfilerActivity.CUDA"
        )
    info = header.distributed_info or _Distributed()
    process = str(path) if info.rank is None else f"rank {info.rank}"
    kernels, threads = kept.kernels()
    comm = np.array([kind.work == "comm" for kind in kept.kinds], bool)[kernels["kind"]]
    groups = info.pg_config if isinstance(info.pg_config, list) else []
    call_kinds, calls, external_ids = kept.calls.finish(
        process, info.rank, groups, info.pg_count, kept.kinds, kernels[comm], threads[comm]
    )
    notes = damage_note(path, elements.damaged, "event", elements.first_fault)
    notes += damage_note(path, kept.untimed, "kernel", "no sound ts and dur")
    notes += damage_note(path, kept.calls.damaged, "description", kept.calls.first_fault)
    spans = [(o.ts, o.ts + o.dur) for o in kept.calls.host if o.name == "record_param_comms"]
    trace = Trace(
        path=path,
        format=FORMAT,
        call_kinds=call_kinds,
        calls=calls,
        notes=notes,
        process=process,
        rank=info.rank,
        world_size=info.world_size,
        gpu=next((device.name for device in header.device_properties if device.name), ""),
        base_ns=int(header.base_time_nanoseconds),
        external_ids=external_ids,
        kernel_kinds=kept.kinds,
        kernels=kernels,
        steps=sorted(kept.steps, key=lambda step: step[1]),
        waits_us=np.asarray(kept.waits),
        call_spans_us=np.array(spans).reshape(-1, 2),
    )
    kept.host.finish(trace, kept.main_thread)
    kineto_gloo.add_calls(trace, kept.calls.host, groups, header.gloo_workers)
    return trace


FORMAT = Format("kineto", "PyTorch", _recognises, _read, has_kernels=True)


def _header(text: bytes) -> _Header:
    try:
        header = msgspec.json.decode(mend(text), type=_Header, strict=False)
    except FAULTS as error:
        if "truncated" in str(error):
            raise Unreadable("is truncated: its outer object never closes") from None
        if isinstance(error, RecursionError):
            raise Unreadable("is nested too deeply") from None
        if "`traceEvents`" in str(error):
            raise Unreadable("is JSON, but no trace: it has no traceEvents") from None
        raise Unreadable(f"is no sound PyTorch trace ({error})") from None
    if not 0 <= header.base_time_nanoseconds < 2**63:
        raise Unreadable("has a baseTimeNanoseconds that is no time")
    return header


def _find_events(blocks: Iterator[bytes]) -> tuple[bytes, bytes]:
    """The text up to the events' opening bracket, and what has been read after it."""
    seen, searched = bytearray(), 0  # It grows in place, through a large file of other JSON too.
    for block in blocks:
        seen += block
        check_length(seen)  # type: ignore[arg-type]
        for found in _EVENTS.finditer(seen, max(0, searched - 1024)):
            text = bytes(seen)
            try:  # This closes the document only if the key is at the top level.
                msgspec.json.decode(mend(text[: found.end()]) + b"]}", type=msgspec.Raw)
            except FAULTS:
                continue
            return text[: found.end()], text[found.end() :]
        searched = len(seen)
    text = bytes(seen)
    events = bytes(_header(text).trace_events)  # The key may be spelt with escapes.
    if not events.startswith(b"["):
        raise Unreadable("is no trace: its traceEvents is not a list")
    before, _, after = mend(text).partition(events)
    return before + b"[", events[1:] + after


class _Kept:
    """The little of a trace that outlives its block, in columns."""

    def __init__(self, may_be_cpu: bool) -> None:
        self.kinds: list[KernelKind] = []
        self.steps: list[tuple[int, float, float]] = []
        self.threads = Threads()
        self.calls = Calls(self.threads)
        self.host = Host(self.threads, may_be_cpu)
        self.main_thread: int | None = None
        self.untimed = 0
        self.waits = array("d")
        self._runtime = _Runtime()
        self._launching: set[str] = set()
        self._of_no_interest: set[str] = set()
        self._known: dict[tuple[Any, ...], int] = {}
        self._comm: set[int] = set()
        self._kernels = array("q"), array("q"), array("d"), array("d")  # Link, kind, start, time.
        self._launches = array("q"), array("q"), array("d")  # Link, thread, start.

    def add(self, events: list[Event]) -> None:
        """This loop sees every event of a trace."""
        kernels, launches, others = [], [], []
        flow, kernel, passed_over = Category.FLOW, Category.KERNEL, self._of_no_interest
        copy, fill = Category.COPY, Category.FILL
        runtime, driver, launching = Category.RUNTIME, Category.DRIVER, self._launching
        for event in events:
            if (category := event.cat) is flow:
                continue
            if category is kernel or category is copy or category is fill:
                kernels.append(event)
            elif event.name in passed_over:
                continue
            elif (category is runtime or category is driver) and event.name in launching:
                launches.append(event)
            else:
                others.append(event)
        self._add_others(others, launches)
        self._add_kernels(kernels)
        self.host.add_copies(
            [e for e in launches if e.dur > _BLOCKING_COPY_US and "Memcpy" in e.name]
        )
        if self.host.operators and not self.kinds:
            self.host.add_operators(events)
        links, threads, starts = self._launches
        links.fromlist([link.correlation for link in arguments(launches, _Link)])
        threads.fromlist([self.threads[event.tid] for event in launches])
        starts.fromlist([event.ts for event in launches])

    def _add_others(self, events: list[Event], launches: list[Event]) -> None:
        """The rarer events, and the first of each name."""
        spans, calls = [], []
        for event in events:
            category, name = event.cat, event.name
            if category in _ON_HOST:
                does = self._runtime[name] if category in _RUNTIME else ""
                if does == "launch":
                    self._launching.add(name)
                    launches.append(event)
                    continue
                if does:
                    self.waits.append(event.ts)
                if of_call := name.startswith(_HOST_NAMES) and category is not Category.PYTHON:
                    calls.append(event)
                if place := self.host.place_of(event):
                    spans.append((place, event))
                elif not (does or of_call) and len(self._of_no_interest) < _MOST_NAMES:
                    self._of_no_interest.add(name)
        self._add_host(calls)
        self.host.add(spans)

    def _add_host(self, events: list[Event]) -> None:
        for event in events:
            if not (0 <= event.dur < 1e15 and -1e17 < event.ts < 1e17):
                continue
            if event.name[0] != "P":
                event.name, event.args = sys.intern(event.name), event.args.copy()
                self.calls.host.append(event)
            elif number := re.fullmatch(r"ProfilerStep#([0-9]{1,15})", event.name):
                self.steps.append((int(number[1]), event.ts, event.ts + event.dur))
                self.main_thread = self.threads[event.tid]

    def _add_kernels(self, events: list[Event]) -> None:
        timed = [event for event in events if 0.0 <= event.dur < 1e15 and -1e17 < event.ts < 1e17]
        self.untimed += len(events) - len(timed)
        events, (links, kinds, starts, times) = timed, self._kernels
        launches, known, comm = arguments(events, _Launch), self._known, self._comm
        for event, launch in zip(events, launches, strict=True):
            key = (event.name, launch.grid, launch.block, event.pid, event.tid)
            if (kind := known.get(key)) is None:
                kind = known[key] = len(self.kinds)
                self.kinds.append(_kernel_kind(event, launch))
                if self.kinds[kind].work == "comm":
                    comm.add(kind)
            kinds.append(kind)
            if kind in comm:
                self.calls.add(event.args, launch.correlation)
        links.fromlist([launch.correlation for launch in launches])
        starts.fromlist([event.ts for event in events])
        times.fromlist([event.dur for event in events])

    def kernels(self) -> tuple[NDArray[np.void], NDArray[np.int64]]:
        """The kernels, and for each the thread that launched it, or -1."""
        wanted, *columns = map(np.asarray, self._kernels)
        links, threads, starts = map(np.asarray, self._launches)
        order = np.argsort(links, kind="stable")
        places = np.searchsorted(links[order], wanted)
        places[(np.append(links[order], -1)[places] != wanted) | (wanted < 0)] = -1
        kernels = np.empty(len(wanted), KERNEL)
        kernels["kind"], kernels["start_us"], kernels["time_us"] = columns
        kernels["launch_us"] = np.append(starts[order], math.nan)[places]
        return kernels, np.append(threads[order], -1)[places]


def _kernel_kind(event: Event, launch: _Launch) -> KernelKind:
    if event.cat is not Category.KERNEL:
        work = "memory"
    else:
        work = "comm" if is_nccl(event.name) or other_collective(event.name) else "compute"
    shape = " / ".join("x".join(map(str, part)) for part in (launch.grid, launch.block) if part)
    stream = event.tid if launch.stream is None else launch.stream
    return KernelKind(event.name, shape, str(event.pid), str(stream), work)
