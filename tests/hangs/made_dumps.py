"""Dumps of made-up hangs: a small model of a job that runs until no call can finish.

It stands in for NCCL, whose hangs the tests cannot make. Entries are laid out as
FlightRecorderDetail.hpp and ProcessGroupNCCL.cpp write them.
"""

import json
import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

START_NS = 1_790_000_000 * 10**9
FRAMES = [
    {"name": "all_reduce", "filename": "/env/site-packages/torch/distributed/c10d.py", "line": 9},
    {"name": "step", "filename": "/job/train.py", "line": 40},
]


class Op(NamedTuple):
    group: str
    name: str  # A collective, or "send" or "recv".
    elements: int = 64
    dtype: str = "Float"
    peer: int | None = None  # As a global rank.


@dataclass
class MadeJob:
    groups: dict[str, list[int]]
    programs: list[list[Op]]
    backend: str = "nccl"
    ahead: int = 0  # How many calls a CPU enqueues beyond the one that its GPU is in.
    batched: bool = False  # Whether transfers are made as by batch_isend_irecv.
    timing: bool = False
    stuck_gpus: dict[int, int] = field(default_factory=dict)  # The first call that it never runs.
    # A rank whose GPU fails, and how many of its finished calls it no longer learns of.
    failed_gpus: dict[int, int] = field(default_factory=dict)
    broken: tuple[str, int] | None = None  # A group's collective that the network loses.

    def with_program(self, rank, program):
        return replace(self, programs=[*self.programs[:rank], program, *self.programs[rank + 1 :]])

    def run(self):
        """How many calls each rank finishes."""
        at, counts = [0] * len(self.programs), Counter()

        def current(rank):
            runs = at[rank] < min(len(self.programs[rank]), self.stuck_gpus.get(rank, 10**9))
            return self.programs[rank][at[rank]] if runs else None

        moved = True
        while moved:
            moved = False
            for rank in range(len(at)):
                if (op := current(rank)) is None or self.broken == (op.group, counts[op.group]):
                    continue
                if op.peer is None:
                    needed = dict.fromkeys(self.groups[op.group], op)
                else:
                    other = op._replace(name="recv" if op.name == "send" else "send", peer=rank)
                    needed = {rank: op, op.peer: other}
                if all(current(member) == call for member, call in needed.items()):
                    moved = True
                    counts[op.group] += op.peer is None
                    for member in needed:
                        at[member] += 1
        return at

    def dumps(self, ring=2000, only_active=False):
        known = (done - self.failed_gpus.get(rank, 0) for rank, done in enumerate(self.run()))
        return [self._dump(rank, done, ring, only_active) for rank, done in enumerate(known)]

    def _dump(self, rank, done, ring, only_active):
        own = [name for name, members in self.groups.items() if rank in members]
        gloo, entries, status = self.backend == "gloo", [], {}
        counts, made = defaultdict(Counter), done + 1 + self.ahead + self.failed_gpus.get(rank, 0)
        for at, op in enumerate(self.programs[rank][:made]):
            count, role, is_p2p = counts[op.group], own.index(op.group), op.peer is not None
            count.update(["op", "p2p" if is_p2p else "collective"])
            number = count["op" if gloo else "p2p" if is_p2p else "collective"]
            if is_p2p and gloo:
                continue
            counters = status.setdefault(str(role), {"last_completed_collective": -1})
            counters |= {"last_enqueued_collective": number, "last_started_collective": -1}
            counters |= {"last_completed_collective": number} if at < done else {}
            started = self.timing and at == done and rank not in self.stuck_gpus
            state = "completed" if at < done else "started" if started else "scheduled"
            entry = {
                "frames": FRAMES,
                "pg_id": role,
                "process_group": (op.group, "default_pg" if op.group == "0" else "undefined"),
                "collective_seq_id": count["collective"],
                "p2p_seq_id": count["p2p"] * (not gloo),
                "op_id": count["op"],
                "profiling_name": f"{self.backend}:{self._name(rank, op)}",
                "time_created_ns": START_NS + at * 10**6,
                "input_sizes": [[op.elements]],
                "input_dtypes": [op.dtype],
                "output_sizes": [[op.elements]],
                "output_dtypes": [op.dtype],
                "state": "scheduled" if gloo else state,
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": None,
                "retired": at < done,
                "timeout_ms": 600_000,
                "is_p2p": is_p2p,
            }
            if is_p2p and self.batched:
                entries.append(entry | {"state": "scheduled", "retired": False})
                entry |= {"profiling_name": "nccl:coalesced", "input_sizes": [], "is_p2p": False}
            entries.append(entry)
        entries = [entry | {"record_id": number} for number, entry in enumerate(entries)][-ring:]
        config = {
            name: {"name": name, "desc": "undefined", "ranks": str(self.groups[name])}
            for name in own
            if name in counts
        }
        return {
            "version": "2.10",
            "pg_config": {"": {"name": "", "desc": "", "ranks": "[]"}} if gloo else config,
            "pg_status": status,
            "entries": [e for e in entries if not (only_active and e["state"] == "completed")],
        }

    def _name(self, rank, op):
        if op.peer is None:
            return op.name
        place, arrow = self.groups[op.group].index, "->" if op.name == "send" else "<-"
        return f"{op.name} {place(rank)}{arrow}{place(op.peer)}"


def mesh(tensor=2, data=2, stages=1, steps=4, layers=2, **options):
    """A healthy job with tensor, data and pipeline parallelism. Stages differ in their layers."""
    size = tensor * data * stages
    groups, of = {"0": list(range(size))}, defaultdict(dict)
    axes = {"pp": (tensor * data, stages), "dp": (tensor, data), "tp": (1, tensor)}
    for axis, (stride, length) in axes.items():
        for first in (rank for rank in range(size) if rank // stride % length == 0 and length > 1):
            members = groups[name := str(len(groups))] = [first + stride * n for n in range(length)]
            for member in members:
                of[member][axis] = name
    programs = []
    for rank in range(size):
        stage, own = rank // (tensor * data), of[rank]
        before, after = (
            [peer] * (0 <= peer < size) for peer in (rank - tensor * data, rank + tensor * data)
        )
        sizes = [128 * (n + 1) for n in range(layers + stage)] * ("tp" in own)
        compute = [Op(own["tp"], "all_reduce", elements) for elements in sizes]
        step = []
        for sources, targets in ((before, after), (after, before)):
            step += [Op(own["pp"], "recv", peer=peer) for peer in sources] + compute
            step += [Op(own["pp"], "send", peer=peer) for peer in targets]
        for name in ("_reduce_scatter_base", "_all_gather_base") * ("dp" in own):
            step.append(Op(own["dp"], name, 1000 + stage))
        programs.append([*step, Op("0", "all_reduce", 1)] * steps)
    return MadeJob(groups, programs, **options)


def save(dumps, folder, as_json=False):
    folder.mkdir(exist_ok=True)
    for rank, dump in enumerate(dumps):
        if dump and as_json:
            (folder / f"rank_{rank}.json").write_text(json.dumps(in_json(dump)))
        elif dump:
            (folder / f"comm_lib_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    return folder


def in_json(dump):
    """No frames, counters as strings, and no key for no entries."""
    status = {i: {k: str(v) for k, v in row.items()} for i, row in dump["pg_status"].items()}
    entries = [{k: v for k, v in entry.items() if k != "frames"} for entry in dump["entries"]]
    rest = {"version": dump["version"], "pg_config": dump["pg_config"], "pg_status": status}
    return ({"entries": entries} if entries else {}) | rest
