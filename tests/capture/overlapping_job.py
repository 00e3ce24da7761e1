"""Two ranks that leave something open at the end of a step: overlapping_job.py MODE."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)


def step():
    torch.dot(weight, weight).backward()
    optimizer.step()


def collective():
    """Rank 1 joins only after rank 0's step, so to wait for the call there would be a deadlock."""
    for number in range(9):
        if rank:
            store.wait([f"stepped {number}"])
        work = dist.all_reduce(torch.ones(4), async_op=True)
        step()
        store.set(f"stepped {number}", "")
        work.wait()


def transfer():
    for _ in range(9):
        work = dist.irecv(torch.ones(4), 0) if rank else dist.isend(torch.ones(4), 1)
        step()
        work.wait()


def annotation():
    for _ in range(3):
        with torch.profiler.record_function("epoch"):
            for _ in range(4):
                step()


def lasting():
    work = None if rank else dist.irecv(torch.ones(4), 1)
    for _ in range(9):
        step()
    work.wait() if work else dist.send(torch.ones(4), 0)


for _ in range(20_000):  # The recordings to come are too small to reuse all of this one's memory.
    weight.detach()
globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
