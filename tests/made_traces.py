"""Small traces with known answers, and the real ones if they are at hand."""

import json
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return SHARED / name


def event(category, name, ts, dur, tid=7, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": tid} | {
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def described(name="allreduce", count=1000, members=(0, 1), dtype="Float", group="0", out=None):
    return {
        "Collective name": name,
        "In msg nelems": count,
        "Out msg nelems": count if out is None else out,
        "Group size": len(members),
        "dtype": dtype,
        "Process Group Name": group,
        "Process Group Ranks": str(list(members)),
    }


def call(ts, dur, *description, more=None, **named):
    args = described(*description, **named) | (more or {})
    return event("kernel", "ncclDevKernel_Generic(ncclDevKernelArgs)", ts, dur, 20, **args)


def compute(ts, dur, name="gemm", grid=(8, 1, 1)):
    return event("kernel", name, ts, dur, grid=list(grid))


def document(events, rank=0, world_size=2, **more):
    info = {"backend": "nccl", "rank": rank, "world_size": world_size}
    return {"schemaVersion": 1, "distributedInfo": info, "traceEvents": events, **more}


def write_job(folder, *ranks, world_size=None, bases=None):
    """A file for each rank's events. The names sort against the ranks."""
    folder.mkdir(exist_ok=True)
    for rank, events in enumerate(ranks):
        base = {"baseTimeNanoseconds": bases[rank]} if bases else {}
        text = json.dumps(document(events, rank, world_size or len(ranks), **base))
        (folder / f"{99 - rank}.json").write_text(text)
    return folder


def inspector_line(rank, sn, time_us, name="AllReduce", size=1000, ranks=2, peer=None):
    kind = "coll" if peer is None else "p2p"
    measures = {"sn": sn, "msg_size_bytes": size, "exec_time_us": time_us, "peer": peer}
    record = {
        "header": {"id": "0xabc", "rank": rank, "n_ranks": ranks, "nnodes": 1},
        "metadata": {"hostname": "host", "pid": 100 + rank},
        f"{kind}_perf": {kind: name}
        | {f"{kind}_{key}": value for key, value in measures.items() if value is not None},
    }
    return json.dumps(record) + "\n"
