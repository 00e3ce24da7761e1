"""A script on NCCL with four all-reduces a step. Its one argument says what it does besides."""

import os
import sys

import torch
import torch.distributed as dist

mode, steps = sys.argv[1], int(sys.argv[2])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
weight = torch.randn(1024, 1024, device=device, requires_grad=True)
optimizer = torch.optim.SGD([weight])
data = torch.ones(2**20, device=device)
if mode == "non-blocking":
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    dist.new_group(pg_options=options)
if mode == "no-sync":
    torch.cuda.set_sync_debug_mode("error")
    torch.cuda.synchronize = torch.cuda.Event.synchronize = None

for step in range(steps):
    for _ in range(4):
        dist.all_reduce(data, dist.ReduceOp.AVG)
    optimizer.step()
    if mode == "workers" and step == 20:  # They are forked, and must leave CUDA alone.
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2))) == 4
    if mode == "graph" and step == 20:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            data.mul_(1)
            optimizer.step()
        graph.replay()

torch.cuda.set_sync_debug_mode("default")
assert bool((data == 1).all())
dist.destroy_process_group()
