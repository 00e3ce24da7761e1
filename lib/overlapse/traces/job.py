"""The files of one format as one job: who the ranks are, and their calls on one time axis."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.traces.read import FORMATS
from overlapse.traces.readers.calls import CallKind, Format, Trace, codes, split

_Window = tuple[int | None, int | None]
_NUMBERS = ("group_rank", "ranks", "input_bytes", "output_bytes", "peer", "channels")


@dataclass(kw_only=True)
class Process:
    name: str
    rank: int | None
    traces: list[Trace] = field(default_factory=list)  # Those with kernels, in order of time.

    @property
    def label(self) -> str:
        return self.name if self.rank is None else f"rank {self.rank}"


@dataclass(kw_only=True)
class Job:
    format: Format
    traces: list[Trace]
    processes: list[Process]
    kinds: list[CallKind]
    calls: NDArray[np.void]
    process_of: NDArray[np.int64]  # For each call, as are external_ids.
    external_ids: NDArray[np.float64]
    world_size: int | None
    notes: list[str]
    origin_ns: int  # The time since the epoch from which all times count.

    @cached_property
    def kind_table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.kinds, columns=list(CallKind._fields))
        return table.astype(dict.fromkeys(_NUMBERS, float))

    def shift_us(self, trace: Trace) -> float:
        """What to add to the times in a file."""
        return (trace.base_ns - self.origin_ns) / 1000

    @property
    def missing_ranks(self) -> list[int]:
        return _missing(self.processes, self.world_size)

    @property
    def hardware(self) -> str:
        gpus = dict.fromkeys(trace.gpu for trace in self.traces if trace.gpu)
        count = len(self.processes)
        source = f"{self.format.title} traces of {count} rank{'s' * (count != 1)}"
        return ", ".join([*gpus, source])


def jobs(traces: list[Trace], world_size: int | None = None) -> list[Job]:
    """One for each format, the richest first. Two profilers' records of a call must not add up."""
    richest_first = sorted(FORMATS, key=lambda known: not known.has_kernels)
    by_format = ([trace for trace in traces if trace.format == known] for known in richest_first)
    return [_job(found, world_size) for found in by_format if found]


def listing(numbers: list[int]) -> str:
    """Such as "0-3, 6"."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:12]]
    return ", ".join(texts + ["..."] * (len(runs) > 12))


def _job(traces: list[Trace], world_size: int | None) -> Job:
    file_format, notes = traces[0].format, list[str]()
    sizes = Counter(trace.world_size for trace in traces if trace.world_size)
    stated = sizes.most_common(1)[0][0] if sizes else None
    windows = {trace.path: _window(trace) for trace in traces}
    traces = _distinct(traces, windows, stated, notes)
    notes += dict.fromkeys(note for trace in traces for note in trace.notes)
    kinds = [kind for trace in traces for kind in trace.call_kinds]
    if file_format.has_kernels:
        processes = {t.process: Process(name=t.process, rank=t.rank) for t in traces}
        for trace in sorted(traces, key=lambda trace: windows[trace.path]):
            processes[trace.process].traces.append(trace)
        world_size = stated or world_size
    else:
        kinds, processes, world_size = _number_ranks(kinds, notes)
    ordered = sorted(processes.values(), key=lambda p: (p.rank is None, p.rank, p.name))
    if missing := _missing(ordered, world_size):
        notes.append(
            f"There is no {file_format.title} trace of rank {listing(missing)} of {world_size}."
        )

    starts = [windows[trace.path][0] for trace in traces]
    origin_ns = min((start for start in starts if start is not None), default=0)
    parts, first_kind = [], 0
    for trace in traces:
        part = trace.calls.copy()
        part["kind"] += first_kind
        for column in ("start_us", "launch_us"):
            part[column] += (trace.base_ns - origin_ns) / 1000
        parts.append(part)
        first_kind += len(trace.call_kinds)
    calls = np.concatenate(parts)
    external_ids = np.concatenate(
        [
            np.full(len(t.calls), np.nan) if t.external_ids is None else t.external_ids
            for t in traces
        ]
    )
    calls, external_ids = _without_copies(kinds, calls, external_ids)
    places = {process.name: place for place, process in enumerate(ordered)}
    return Job(
        format=file_format,
        traces=traces,
        processes=ordered,
        kinds=kinds,
        calls=calls,
        process_of=np.array([places[kind.process] for kind in kinds], np.int64)[calls["kind"]],
        external_ids=external_ids,
        world_size=world_size,
        notes=notes,
        origin_ns=origin_ns,
    )


def _missing(processes: list[Process], world_size: int | None) -> list[int]:
    present = {process.rank for process in processes}
    return [] if None in present else [n for n in range(world_size or 0) if n not in present]


def _without_copies(
    kinds: list[CallKind], calls: NDArray[np.void], external_ids: NDArray[np.float64]
) -> tuple[NDArray[np.void], NDArray[np.float64]]:
    """Drop what a rank sends to itself in an all-to-all, and close the gaps in its count."""
    local = np.array([k.peer is not None and k.peer == k.group_rank for k in kinds], bool)
    if not local.any():
        return calls, external_ids
    copies = local[calls["kind"]]
    owners = codes((k.process, k.group, bool(k.role)) for k in kinds)[calls["kind"]]
    for own in split(np.flatnonzero(calls["sequence"] >= 0), owners):
        numbers = calls["sequence"][own]
        calls["sequence"][own] -= np.searchsorted(np.unique(numbers[copies[own]]), numbers)
    return calls[~copies], external_ids[~copies]


def _window(trace: Trace) -> _Window:
    """The first and the last start in a file, in nanoseconds since the epoch."""
    starts = (trace.kernels if len(trace.kernels) else trace.calls)["start_us"]
    if np.isnan(starts).all():
        return None, None
    first, last = (trace.base_ns + 1000 * int(end(starts)) for end in (np.nanmin, np.nanmax))
    return first, last


def _distinct(
    traces: list[Trace], windows: dict[Path, _Window], world_size: int | None, notes: list[str]
) -> list[Trace]:
    """Leave out copies, and files of another job. Later windows of a rank's profile stay."""
    kept: dict[object, list[Trace]] = {}
    for trace in traces:
        if trace.world_size and trace.world_size != world_size:
            notes.append(
                f"{trace.path} is left out: it is from a job of {trace.world_size} ranks, and the "
                f"others are from one of {world_size}. Analyse one job at a time."
            )
            continue
        peers = kept.setdefault(trace.process or trace.call_kinds[0], [])
        if twin := next((other for other in peers if _repeats(trace, other, windows)), None):
            notes.append(f"{trace.path} is left out: {twin.path} covers the same rank and time.")
        else:
            peers.append(trace)
    return sorted((t for peers in kept.values() for t in peers), key=lambda t: t.rank or 0)


def _repeats(trace: Trace, other: Trace, windows: dict[Path, _Window]) -> bool:
    if not trace.format.has_kernels:
        return trace.calls.tobytes() == other.calls.tobytes()
    (first, last), (other_first, other_last) = windows[trace.path], windows[other.path]
    return (first or 0) <= (other_last or 0) and (other_first or 0) <= (last or 0)


def _number_ranks(
    kinds: list[CallKind], notes: list[str]
) -> tuple[list[CallKind], dict[str, Process], int]:
    """NCCL's plugins know ranks only within a communicator: take those of the largest."""
    sizes: dict[str, int] = {}
    held: dict[str, dict[str, set[int]]] = {}  # Group, process, and its ranks there.
    for kind in kinds:
        rank = kind.group_rank or 0
        size = kind.ranks or max(rank, kind.peer or 0) + 1
        sizes[kind.group] = max(size, sizes.get(kind.group, 0))
        held.setdefault(kind.group, {}).setdefault(kind.process, set()).add(rank)
    largest = max(sizes.values())
    several_gpus = {p for group in held.values() for p, ranks in group.items() if len(ranks) > 1}

    def renamed(kind: CallKind) -> CallKind:
        if kind.process not in several_gpus:
            return kind
        within = "" if sizes[kind.group] == largest else f" of {kind.group}"
        return kind._replace(process=f"{kind.process} rank {kind.group_rank}{within}")

    kinds = [renamed(kind) for kind in kinds]
    processes: dict[str, Process] = {}
    for kind in sorted(kinds, key=lambda k: (-sizes[k.group], -len(held[k.group]), k.group)):
        known = kind.group_rank if sizes[kind.group] == largest else None
        processes.setdefault(kind.process, Process(name=kind.process, rank=known))
    ranks = [process.rank for process in processes.values() if process.rank is not None]
    if len(set(ranks)) < len(ranks):
        notes.append(
            "No communicator spans all processes, so each rank is numbered within its own: "
            "tell them apart by the process column."
        )
    return kinds, processes, largest
