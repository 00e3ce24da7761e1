"""What every trace reader returns: calls and kernels as arrays, in one vocabulary."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from overlapse.core.collectives import COLLECTIVES, OPERATIONS

Places = NDArray[np.int64]
Times = NDArray[np.float64]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Rank = Annotated[int, msgspec.Meta(ge=0, le=2**24)]

CPU = "cpu"  # The device of what ran on the host.
CALL = np.dtype(
    [
        ("kind", "i4"),
        ("sequence", "i8"),  # -1 where the format has none.
        ("start_us", "f8"),
        ("time_us", "f8"),
        ("launch_us", "f8"),  # When the host launched it.
    ]
)
KERNEL = np.dtype([("kind", "i4"), ("start_us", "f8"), ("time_us", "f8"), ("launch_us", "f8")])
SPAN = np.dtype([("kind", "i4"), ("start_us", "f8"), ("time_us", "f8")])


class CallKind(NamedTuple):
    """All that calls of one rank can have in common. What is unknown is None or empty."""

    process: str
    collective: str
    name: str  # As the file spells it.
    group: str = ""
    group_rank: int | None = None
    ranks: int | None = None
    members: str = ""
    dtype: str = ""
    dtype_name: str = ""  # As the file spells it.
    input_bytes: int | None = None
    output_bytes: int | None = None
    role: str = ""  # send or recv.
    peer: int | None = None  # Numbered like group_rank if that is given, and else globally.
    input_splits: str = ""
    output_splits: str = ""
    stream: str = ""
    algorithm: str = ""
    protocol: str = ""
    channels: int | None = None
    by_name: bool = False  # Another library's kernel, of which only the name is known.


class KernelKind(NamedTuple):
    name: str
    shape: str  # Grid and block.
    device: str
    stream: str
    work: str  # compute, comm or memory.


class HostKind(NamedTuple):
    doing: str  # Such as input or sync: see kineto_host.py.
    name: str  # As the file spells it.


class Format(NamedTuple):
    """A profiler's files: how to tell them, how to read them, and what they hold."""

    name: str  # In the tables' format column.
    title: str
    recognises: Callable[[bytes], bool]  # From the start of a file, less leading white space.
    read: Callable[[Path, Iterator[bytes]], "Trace"]  # From all its blocks.
    has_kernels: bool = False  # And each file is of one rank, and gives its number in the job.
    has_group_sizes: bool = True
    sees_calls_late: bool = False  # Which looks like an offset between clocks.
    cause_of_gaps: str = ""  # In its sequence numbers, if a gap there shows a lost call.


@dataclass(kw_only=True)
class Trace:
    """One file. `kind` in its arrays is a place in the matching list of kinds."""

    path: Path
    format: Format
    call_kinds: list[CallKind]
    calls: NDArray[np.void]
    notes: list[str] = field(default_factory=list)
    # Only a format with kernels has the rest.
    process: str = ""
    rank: int | None = None
    world_size: int | None = None
    gpu: str = ""
    base_ns: int = 0
    external_ids: Times | None = None  # One for each call.
    kernel_kinds: list[KernelKind] = field(default_factory=list)
    kernels: NDArray[np.void] = field(default_factory=lambda: np.empty(0, KERNEL))
    steps: list[tuple[int, float, float]] = field(default_factory=list)  # Number, start and end.
    host_kinds: list[HostKind] = field(default_factory=list)
    host: NDArray[np.void] = field(default_factory=lambda: np.empty(0, SPAN))  # In order of start.
    # When the host made a stream wait, or waited itself.
    waits_us: Times = field(default_factory=lambda: np.empty(0))
    # The start and end of the host's work on each call.
    call_spans_us: Times = field(default_factory=lambda: np.empty((0, 2)))

    @property
    def on_cpu(self) -> bool:
        return bool(self.kernel_kinds) and all(kind.device == CPU for kind in self.kernel_kinds)


# Longest first, so that reduce_scatter is not taken for reduce.
_COLLECTIVES = {name.replace("_", ""): name for name in sorted(COLLECTIVES, key=len, reverse=True)}
_COLLECTIVES |= {"barrier": "all_reduce", "send": "send_recv", "recv": "send_recv"}


def collective_of(name: str) -> str:
    """Ours from a name such as _allgather_base, nccl:send 0->1 or ReduceScatter; else empty."""
    letters = name.lower().removeprefix("nccl:").replace("_", "")
    return next((ours for start, ours in _COLLECTIVES.items() if letters.startswith(start)), "")


def role_of(name: str) -> str:
    found = re.match(r"(?:nccl:)?(send|recv)(?!recv)", name.lower())
    return found[1] if found else ""


def plugin_call(process: str, name: str, part_bytes: int | None, **known: Any) -> CallKind:
    """As NCCL tells its plugins: the size is one rank's part of a buffer that ranks divide."""
    kind = CallKind(process, collective_of(name) or name, name, role=role_of(name), **known)
    whole = None if part_bytes is None or kind.ranks is None else part_bytes * kind.ranks
    split = OPERATIONS[kind.collective].split if kind.collective in COLLECTIVES else None
    return kind._replace(
        input_bytes=whole if split in ("send", "both") else part_bytes,
        output_bytes=whole if split in ("receive", "both") else part_bytes,
    )


def damage_note(path: Path, count: int, what: str, fault: str) -> list[str]:
    if not count:
        return []
    return [f"{path}: left out {count:,} damaged {what}{'s' * (count > 1)} ({fault})."]


def codes(values: Iterable[Hashable]) -> Places:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], np.int64)


def split(places: Places, by: NDArray[Any]) -> Iterator[Places]:
    """The places, in their order, for each value that `by` has at them."""
    places = places[np.argsort(by[places], kind="stable")]
    yield from filter(len, np.split(places, np.flatnonzero(np.diff(by[places])) + 1))
