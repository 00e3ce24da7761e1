"""Workload files, which are JSON with a line for each op, and what makes a workload sound."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import NODEFAULT

from overlapse.core.collectives import COLLECTIVES, SHARDED
from overlapse.core.errors import OverlapseError
from overlapse.core.files import read_text, write_whole
from overlapse.workloads.workload import (
    OPS,
    Call,
    Compute,
    Op,
    Program,
    Wait,
    Workload,
    step_us,
    workload_from_json,
)

FORMAT = 1
_KIND = "overlapse workload"
_REMEDY = "`overlapse trace` writes one, as workload.json"
_HOUR_US = 3.6e9
_Time = Annotated[float, msgspec.Meta(ge=0, le=_HOUR_US)]
_Kernels = Annotated[int, msgspec.Meta(ge=0, le=10**7)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_StepTime = Annotated[float, msgspec.Meta(gt=0, le=_HOUR_US)]
_Ranks = Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]


def _schema(kind: Any, **stricter: Any) -> Any:
    """A dataclass as a type that msgspec checks. Ranks have no msgspec, so they keep the former."""
    fields = [
        (field.name, stricter.get(field.name, field.type), getattr(kind, field.name, NODEFAULT))
        for field in dataclasses.fields(kind)
        if field.name != "op"
    ]
    tag: dict[str, Any] = {"tag_field": "op", "tag": kind.op} if kind in OPS.values() else {}
    return msgspec.defstruct(kind.__name__, fields, kw_only=True, forbid_unknown_fields=True, **tag)


_OP = (
    _schema(
        Compute, matmul_us=_Time, other_us=_Time, idle_us=_Time, matmuls=_Kernels, others=_Kernels
    )
    | _schema(Call, size_bytes=_Bytes, traced_us=_Time)
    | _schema(Wait)
)
_PROGRAM = _schema(Program, ranks=_Ranks, ops=tuple[_OP, ...])  # type: ignore[valid-type]
_WORKLOAD = _schema(Workload, traced_us=_StepTime | None, programs=tuple[_PROGRAM, ...])  # type: ignore[valid-type]


def read_workload(path: str | os.PathLike[str]) -> Workload:
    """Read a workload file. One whose replay would hang is refused."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise OverlapseError(f"{file} is a folder, not a workload file. {_REMEDY}.")
    text = read_text(file, 2**26)
    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON ({error})" if _KIND in text else "is not a workload file"
        raise OverlapseError(f"{file} {cause}. {_REMEDY}.") from None
    if not isinstance(fields, dict) or fields.pop("kind", None) != _KIND:
        raise OverlapseError(f"{file} is not a workload file. {_REMEDY}.")
    if (version := fields.pop("format", None)) != FORMAT:
        raise OverlapseError(
            f"{file} has format {version!r}, and this overlapse reads format {FORMAT}. "
            "Upgrade overlapse, or make the file again."
        )
    try:
        workload = workload_from_json(msgspec.to_builtins(_typed(fields)))
        check(workload)
    except OverlapseError as error:
        raise OverlapseError(f"{file} is not a valid workload: {error}") from None
    return workload


def write_workload(path: str | os.PathLike[str], workload: Workload) -> None:
    """Write a workload file, replacing any that is there."""
    try:
        check(workload)
    except OverlapseError as error:
        raise OverlapseError(f"this is not a valid workload: {error}") from None
    head = {"kind": _KIND, "format": FORMAT, **vars(workload)}
    parts = {name: json.dumps(value) for name, value in head.items() if name != "programs"}
    parts["notes"] = _listed([json.dumps(note) for note in workload.notes], 2)
    parts["programs"] = _listed([_program_text(program) for program in workload.programs], 2)
    lines = ",\n".join(f'  "{name}": {text}' for name, text in parts.items())
    write_whole(Path(path).expanduser(), f"{{\n{lines}\n}}\n")


def _program_text(program: Program) -> str:
    def said(op: Op) -> dict[str, Any]:
        usual = {field.name: field.default for field in dataclasses.fields(op)}
        return {"op": op.op} | {n: value for n, value in vars(op).items() if value != usual[n]}

    ops = _listed([json.dumps(said(op)) for op in program.ops], 4)
    return f'{{"ranks": {json.dumps(program.ranks)}, "ops": {ops}}}'


def _listed(items: list[str], indent: int) -> str:
    lines = ",\n".join(" " * (indent + 2) + item for item in items)
    return f"[\n{lines}\n{' ' * indent}]" if items else "[]"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} is set twice")
        fields[name] = value
    return fields


def _typed(fields: dict[str, Any]) -> Any:
    try:
        return msgspec.convert(fields, _WORKLOAD)
    except (msgspec.ValidationError, UnicodeError) as error:
        fault = str(error)
    if re.search(r"\.op`$|required field `op`", fault):
        fault += f". An op is one of {', '.join(OPS)}"
    elif "unknown field" in fault:
        kinds = OPS.values() if ".ops[" in fault else [Program if "$" in fault else Workload]
        for kind in kinds:
            fault += f". A {kind.__name__.lower()} has {', '.join(kind.__annotations__)}"
    raise OverlapseError(fault)


def check(workload: Workload) -> None:
    """Refuse a workload that makes no sense, or whose replay would hang."""
    _typed(msgspec.to_builtins(workload, enc_hook=lambda numpy_number: numpy_number.item()))
    ranks = sorted(rank for program in workload.programs for rank in program.ranks)
    if len(ranks) < 2 or ranks != list(range(len(ranks))):
        raise OverlapseError("its programs must name each rank once, from 0 up, and at least two")
    for name, members in workload.groups.items():
        if not members or list(members) != sorted(set(members) & set(ranks)):
            raise OverlapseError(f"group {name!r} must list some of its ranks, in rising order")
    for program in workload.programs:
        for name in {call.group for call in program.calls()}:
            if not set(program.ranks) <= set(workload.groups.get(name, ())):
                raise OverlapseError(
                    f"the program of rank {program.ranks[0]} calls in group {name!r}, which does "
                    "not list all of its ranks"
                )
        started: set[int] = set()
        for place in range(len(program.ops)):
            if fault := _fault(workload, program, place, started):
                raise OverlapseError(f"op {place + 1} of rank {program.ranks[0]} {fault}")
    if not any(program.calls() for program in workload.programs):
        raise OverlapseError("it holds no call")
    step_us(workload)


def _fault(workload: Workload, program: Program, place: int, started: set[int]) -> str | None:
    op = program.ops[place]
    if isinstance(op, Compute):
        return None
    if isinstance(op, Wait):
        unknown = set(op.ids) - started
        return f"waits for call {min(unknown)}, which has not started" if unknown else None
    if op.id in started:
        return f"repeats the id {op.id}"
    started.add(op.id)
    if op.collective not in COLLECTIVES:
        return f"has the collective {op.collective!r}, which is none of {', '.join(COLLECTIVES)}"
    members = workload.groups[op.group]
    if op.collective in SHARDED and op.size_bytes % len(members):
        return f"has a size that its {len(members)} ranks cannot share evenly"
    peers = [peer for peer in (op.send_to, op.receive_from) if peer is not None]
    if op.collective != "send_recv":
        return "has a peer or a batch, as only send_recv can" if peers or op.batched else None
    if len(peers) != 1 or peers[0] not in members or peers[0] in program.ranks:
        return "needs either send_to or receive_from, naming another rank of its group"
    if len(program.ranks) > 1:
        return "is a send_recv, which needs a program of one rank"
    before = program.ops[place - 1] if place else None
    follows = isinstance(before, Call) and (before.collective, before.group) == (
        op.collective,
        op.group,
    )
    if op.batched and not follows:
        return "is batched, but follows no send_recv of its group"
    return None
