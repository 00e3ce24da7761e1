"""NCCL ranks that run a model 10,000 times and have no optimizer."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(8)]).cuda()
batch = torch.ones(4, 16).cuda()
with torch.no_grad():
    for _ in range(10_000):
        dist.all_reduce(model(batch))
dist.destroy_process_group()
