"""python gloo_hangs.py FOLDER: hang real gloo ranks in each way of CASES, and save their dumps.

The ranks are forked, so torch is imported once. Each dumps from a second thread, once it has made
the call that it cannot finish.
"""

import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

from made_dumps import Op, mesh


def changed(job, rank, at, calls, replaced=1):
    program = job.programs[rank]
    return job.with_program(rank, program[:at] + calls + program[at + replaced :])


def _cases():
    small, large = mesh(2, 2, backend="gloo"), mesh(2, 4, backend="gloo")
    reduce_scatter, all_gather, loss = small.programs[2][11:14]
    return {
        "stops": large.with_program(5, large.programs[5][:8]),
        "operation": changed(small, 1, 13, [Op("0", "broadcast", 1)]),
        "pair": changed(small, 3, 8, [small.programs[3][8]._replace(name="broadcast")]),
        "order": changed(small, 2, 11, [reduce_scatter, loss, all_gather], 3),
        "timeout": small.with_program(0, small.programs[0][:13]),
    }


CASES = _cases()


def _call(op, groups):
    tensor, group = torch.ones(op.elements), groups[op.group]
    if op.name == "broadcast":
        dist.broadcast(tensor, group=group, group_src=0)
    elif op.name == "_all_gather_base":
        dist.all_gather([tensor.clone() for _ in range(group.size())], tensor, group)
    else:
        dist.all_reduce(tensor, group=group)


def _dump_at(folder, rank, calls, done):
    def retired():
        return [e["retired"] for e in json.loads(c10d._dump_fr_trace_json()).get("entries", ())]

    while len(now := retired()) < calls or not all(now[:done]):
        time.sleep(0.02)
    (folder / "json" / f"{rank}.json").write_bytes(c10d._dump_fr_trace_json())
    (folder / "pickle" / f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
    (folder / f"dumped_{rank}").touch()


def _rank(folder, job, rank):
    size, program, done = len(job.programs), job.programs[rank], job.run()[rank]
    os.dup2(os.open(folder / "job.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    groups = {name: dist.new_group(ranks) for name, ranks in job.groups.items() if name != "0"}
    groups["0"] = dist.group.WORLD
    if folder.name == "timeout" and done < len(program):
        for op in program[:done]:
            _call(op, groups)
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.5)
        try:
            groups[program[done].group].allreduce([torch.ones(1)], options).wait()
        except RuntimeError:
            sys.excepthook(*sys.exc_info())
        _dump_at(folder, rank, done + 1, done + 1)
    else:
        where = (folder, rank, min(done + 1, len(program)), done)
        threading.Thread(target=_dump_at, args=where).start()
        for op in program:
            _call(op, groups)
    threading.Event().wait()


def _hang(folder, job):
    for kind in ("json", "pickle"):
        (folder / kind).mkdir(parents=True)
    children = []
    try:
        for rank in range(len(job.programs)):
            if not (child := os.fork()):
                try:
                    signal.alarm(300)
                    _rank(folder, job, rank)
                finally:
                    os._exit(1)
            children.append(child)
        while len(list(folder.glob("dumped_*"))) < len(children):
            assert os.waitpid(-1, os.WNOHANG)[0] == 0, f"a rank ended: see {folder}/job.log"
            time.sleep(0.05)
    finally:
        for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none logs another's end.
            for child in children:
                os.kill(child, number)
        for child in children:
            os.waitpid(child, 0)


if __name__ == "__main__":
    os.environ.update(TORCH_FR_BUFFER_SIZE="2000", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    import torch
    import torch.distributed as dist
    from torch.utils._traceback import CapturedTraceback

    c10d = torch._C._distributed_c10d
    CapturedTraceback.extract().summary()  # The first stack imports hundreds of modules.
    for name, job in CASES.items():
        _hang(Path(sys.argv[1]).absolute() / name, job)
