"""What call a kernel of a PyTorch trace served: from its own args, the host's, or its name."""

import bisect
import math
import re
import sys
from collections import defaultdict
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import field
from numpy.typing import NDArray

from overlapse.core.dtypes import dtype_of
from overlapse.traces.readers.calls import (
    CALL,
    CallKind,
    Count,
    KernelKind,
    Rank,
    collective_of,
    role_of,
)
from overlapse.traces.readers.json_array import FAULTS
from overlapse.traces.readers.kernel_names import other_collective
from overlapse.traces.readers.kineto_events import Event, Threads

_SAME_CALL_US = 50  # NCCL runs a long group as several kernels, one right after the other.
_BATCH = "batch_op_issue"  # The sends and receives that torch's nccl2 launches together.
_DESCRIBING = ("nccl:", "record_param_comms", "c10d::_allgather_base_")
_Signed = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]  # PyTorch writes -1 for "none".
_Listed = str | tuple[int, ...]


class Group(msgspec.Struct):
    pg_name: str | int = ""
    backend_config: str | None = None
    pg_size: Rank | None = None
    ranks: list[int] | str | None = None


class _Description(msgspec.Struct, frozen=True, gc=False):
    name: str = field(default="", name="Collective name")
    inputs: Count | None = field(default=None, name="In msg nelems")
    outputs: Count | None = field(default=None, name="Out msg nelems")
    ranks: _Signed | None = field(default=None, name="Group size")
    dtype: str = ""
    input_splits: _Listed = field(default="", name="In split size")
    output_splits: _Listed = field(default="", name="Out split size")
    group: str | int | None = field(default=None, name="Process Group Name")
    group_id: str | int | None = field(default=None, name="Process Group ID")
    members: _Listed = field(default="", name="Process Group Ranks")
    source: _Signed | None = field(default=None, name="Src Rank")
    destination: _Signed | None = field(default=None, name="Dst Rank")


class _Numbers(msgspec.Struct, gc=False):
    sequence: _Signed = field(default=-1, name="Seq")
    external_id: float = field(default=math.nan, name="External id")


class _Shapes(msgspec.Struct, gc=False):
    dims: list[Any] = field(default=[], name="Input Dims")
    types: list[str] = field(default=[], name="Input type")


_DESCRIPTION = msgspec.json.Decoder(_Description, strict=False)
_NUMBERS = msgspec.json.Decoder(_Numbers, strict=False)
_SHAPES = msgspec.json.Decoder(_Shapes)


class Calls:
    def __init__(self, threads: Threads) -> None:
        self.host: list[Event] = []  # What the host did that may describe a call.
        self._threads = threads
        self.damaged, self.first_fault = 0, ""
        self._descriptions: dict[_Description, int] = {}
        self._rows: list[tuple[int, int, float, int]] = []

    def add(self, args: msgspec.Raw, correlation: int) -> None:
        """Take the args of the next kernel that communicates."""
        try:
            description, numbers = _DESCRIPTION.decode(args), _NUMBERS.decode(args)
        except FAULTS as error:
            self.damaged += 1
            self.first_fault = self.first_fault or str(error)
            description, numbers = _Description(), _Numbers()
        self._rows.append(
            (self._place(description), numbers.sequence, numbers.external_id, correlation)
        )

    def _place(self, description: _Description) -> int:
        return self._descriptions.setdefault(description, len(self._descriptions))

    def finish(
        self,
        process: str,
        rank: int | None,
        groups: list[Group],
        group_count: int | None,
        kernel_kinds: list[KernelKind],
        kernels: NDArray[np.void],
        threads: NDArray[np.int64],
    ) -> tuple[list[CallKind], NDArray[np.void], NDArray[np.float64]]:
        """The kinds, the calls in order of their start, and their external ids."""
        described = [given.name not in ("", "coalesced") for given in self._descriptions]
        others = np.array(
            [k.work == "comm" and other_collective(k.name) != "" for k in kernel_kinds]
        )
        threads = np.where(np.append(others, False)[kernels["kind"]], -1, threads)
        bare = [n for n, row in enumerate(self._rows) if not described[row[0]]]
        recovered = self._recover(bare, kernels, threads) if bare else {}
        batches = {
            place: [self._place(transfer) for transfer in _transfers(given)]
            for given, place in list(self._descriptions.items())
            if given.name == _BATCH
        }

        keys: dict[tuple[int, int], int] = {}
        calls: list[tuple[int, int, float, float, float]] = []
        external_ids: list[float] = []
        last: tuple[int, int, float, int] = (-1, -1, math.nan, -1)
        served = 0  # The first of the calls that the last kernel served.
        order = np.argsort(kernels["start_us"], kind="stable")
        for n, (kernel, start_us, time_us, launch_us) in zip(
            order.tolist(), kernels[order].tolist(), strict=True
        ):
            place, sequence, external_id, correlation = row = self._rows[n]
            if (
                external_id == last[2] > 0
                and row[:2] == last[:2]
                and described[place]
                and correlation != last[3]
                and 0 <= start_us - calls[-1][2] - calls[-1][3] < _SAME_CALL_US
            ):
                calls[served:] = [(*c[:3], start_us + time_us - c[2], c[4]) for c in calls[served:]]
                continue
            last, served = row, len(calls)
            found = recovered.get(n) or (place,)
            for one in [p for f in found for p in batches.get(f) or (f,)] if batches else found:
                kind = keys.setdefault((one, kernel), len(keys))
                calls.append((kind, sequence, start_us, time_us, launch_us))
                external_ids.append(external_id)

        descriptions = list(self._descriptions)
        named = {str(group.pg_name): group for group in groups}
        only = next(iter(named), "") if group_count == len(named) == 1 else ""
        for name, group in named.items():  # Every rank lists all of a group's: share one text.
            listed = isinstance(group.ranks, list) and group.ranks
            text = sys.intern(str(listed)) if listed else None
            named[name] = msgspec.structs.replace(group, ranks=text)
        kinds = [
            _kind(process, rank, descriptions[place], kernel_kinds[kernel], named, only)
            for place, kernel in keys
        ]
        table = np.array(calls, CALL)
        transfers = np.array([kind.collective == "send_recv" for kind in kinds], bool)
        table["sequence"][transfers[table["kind"]]] = -1  # Each rank counts these for itself.
        return kinds, table, np.array(external_ids)

    def _recover(
        self, bare: list[int], kernels: NDArray[np.void], threads: NDArray[np.int64]
    ) -> dict[int, list[int]]:
        """Descriptions for kernels that have none, from what their thread did at the launch."""
        recovered, by_thread = {}, defaultdict(list)
        for operation in sorted(self.host, key=lambda operation: (operation.ts, -operation.dur)):
            if operation.name.startswith(_DESCRIBING):
                by_thread[self._threads[operation.tid]].append(operation)
        for thread, operations in by_thread.items():
            starts = [operation.ts for operation in operations]
            launches = np.sort(kernels["launch_us"][threads == thread]).tolist()
            for n in np.array(bare)[threads[bare] == thread].tolist():
                launch_us = float(kernels["launch_us"][n])
                earlier = bisect.bisect_left(launches, launch_us)
                first = bisect.bisect_right(starts, launches[earlier - 1]) if earlier else 0
                end = bisect.bisect_right(starts, launch_us)
                around = [o for o in operations[max(0, end - 8) : end] if o.ts + o.dur >= launch_us]
                found = _from_host(around, operations[first:end])
                recovered[n] = [self._place(description) for description in found]
        return recovered


def _decoded(decoder: "msgspec.json.Decoder[Any]", operation: Event) -> Any:
    try:
        return decoder.decode(operation.args)
    except FAULTS:
        return decoder.type()


def _from_host(around: list[Event], since: list[Event]) -> list[_Description]:
    """From the operations around a launch, or those since the thread's previous NCCL launch."""

    def descriptions(operations: list[Event]) -> list[_Description]:
        found = [_decoded(_DESCRIPTION, o) for o in operations if o.name == "record_param_comms"]
        return [d for d in found if collective_of(d.name) or d.name == _BATCH]

    if enclosing := descriptions(around):
        return enclosing[-1:]
    annotations = [o for o in around if o.name.startswith("nccl:") and collective_of(o.name)]
    if annotations:
        return [_from_annotation(annotations[-1], around)]
    # A coalesced group is launched when it ends, after its calls have returned.
    batch = descriptions(since)
    if all(role_of(description.name) for description in batch):
        return batch
    if len({(d.name, d.dtype, d.group, d.group_id) for d in batch}) > 1 or not any(
        operation.name == "nccl:coalesced" for operation in around
    ):
        return []
    inputs, outputs = (sum(getattr(d, side) or 0 for d in batch) for side in ("inputs", "outputs"))
    return [msgspec.structs.replace(batch[0], inputs=inputs or None, outputs=outputs or None)]


def _transfers(batch: _Description) -> list[_Description]:
    """Its inputs are sent and its outputs received. A long list of their sizes is cut short."""
    transfers = []
    for name, total, listed in (
        ("send", batch.inputs, batch.input_splits),
        ("recv", batch.outputs, batch.output_splits),
    ):
        counts = [int(count) for count in re.findall(r"\d{1,15}", _text(listed))]
        transfers += [
            msgspec.structs.replace(
                batch, name=name, inputs=count, outputs=count, input_splits="", output_splits=""
            )
            for count in (counts if sum(counts) == total else [total] if total else [])
        ]
    return transfers


def _from_annotation(annotation: Event, around: list[Event]) -> _Description:
    shapes = _decoded(_SHAPES, annotation)
    name = annotation.name.removeprefix("nccl:").split(" ")[0]
    dtype = shapes.types[0] if len(set(shapes.types)) == 1 else ""
    inputs, outputs, ranks = elements(shapes.dims), None, None
    for operation in around:
        if operation.name.startswith("c10d::_allgather_base_"):
            outputs = elements(_decoded(_SHAPES, operation).dims[:1])
            ranks = outputs // inputs if inputs and outputs and not outputs % inputs else None
    return _Description(name=name, inputs=inputs, outputs=outputs, ranks=ranks, dtype=dtype)


def elements(dims: list[Any]) -> int | None:
    sound = all(
        type(shape) is list and all(type(size) is int and size >= 0 for size in shape)
        for shape in dims
    )
    total = sum(map(math.prod, dims)) if sound and dims else None
    return total if total is not None and total <= 2**53 else None


def _kind(
    process: str,
    rank: int | None,
    given: _Description,
    kernel: KernelKind,
    groups: dict[str, Group],
    only_group: str,
) -> CallKind:
    # A kernel named SendRecv also runs all-to-all, and in some builds every collective.
    from_kernel = re.search(r"Kernel_(?!SendRecv)([A-Za-z]+)", kernel.name)
    name = given.name or (from_kernel[1] if from_kernel else "")
    if not given.name and (collective := other_collective(kernel.name)):
        return CallKind(process, collective, kernel.name, stream=kernel.stream, by_name=True)
    group = next((str(g) for g in (given.group, given.group_id) if g is not None), only_group)
    known = groups.get(group, Group())
    members = sys.intern(_text(given.members))
    if (not members or "..." in members) and isinstance(known.ranks, str):
        members = known.ranks
    ranks = given.ranks if given.ranks and given.ranks > 0 else known.pg_size or None
    role = role_of(given.name)
    peer = {"send": given.destination, "recv": given.source}.get(role)
    if role and peer is None and ranks == 2:
        others = [int(other) for other in re.findall(r"\d{1,8}", members) if int(other) != rank]
        peer = others[0] if len(others) == 1 else None
    dtype, size = dtype_of(given.dtype)
    inputs, outputs = given.inputs, given.outputs
    if collective_of(name) == "all_gather" and inputs and outputs and inputs > outputs:
        inputs, outputs = outputs, inputs  # As nccl2 records the form that takes a list.
    return CallKind(
        process=process,
        collective=collective_of(name) or given.name or "unknown",
        name=name,
        group=group,
        ranks=ranks,
        members=members,
        dtype=dtype,
        dtype_name=given.dtype,
        input_bytes=None if size is None or inputs is None else size * inputs,
        output_bytes=None if size is None or outputs is None else size * outputs,
        role=role,
        peer=peer if peer is not None and peer >= 0 else None,
        input_splits=_text(given.input_splits),
        output_splits=_text(given.output_splits),
        stream=kernel.stream,
    )


def _text(listed: _Listed) -> str:
    text = listed if isinstance(listed, str) else str(list(listed))
    return "" if text == "[]" else text
