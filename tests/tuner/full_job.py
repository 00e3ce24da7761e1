"""An FSDP2 job on NCCL that fills its GPU: from the start, little by little, or in one batch.

Its parameters take more than what is left, so keeping them whole would end it.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

mode, steps = sys.argv[1], int(sys.argv[2])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
total, ballast = torch.cuda.mem_get_info()[1], []
sharers = dist.get_world_size() if torch.cuda.device_count() == 1 else 1
with torch.device("cuda"):
    count = round(0.06 * total / sharers / 2**26)
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(count)))
for module in (*model, model):
    fully_shard(module)
optimizer = torch.optim.SGD(model.parameters())
spare = 0

for step in range(steps):
    sudden = mode == "sudden" and step == 20
    loss = model(torch.ones(1024 if sudden else 8, 4096, device="cuda")).sum()
    if sudden:  # Stands for this batch's activations.
        torch.cuda.empty_cache()  # A rank that shares the GPU cannot free the other's cache.
        dist.barrier()
        torch.empty(int(spare + 0.035 * total / sharers), dtype=torch.uint8, device="cuda")
        dist.barrier()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 2:  # What the script takes when it is left alone.
        torch.cuda.synchronize()
        dist.barrier()
        spare = (torch.cuda.mem_get_info()[0] - 0.05 * total) / sharers
        dist.barrier()
    shares = {"full": step == 2, "filling": 0.8 * (step == 20) + 0.002 * (20 < step <= 120)}
    if share := shares.get(mode):
        ballast.append(torch.empty(int(share * spare), dtype=torch.uint8, device="cuda"))
torch.cuda.synchronize()
dist.barrier()
print(f"filled {1 - torch.cuda.mem_get_info()[0] / total:.3f}", flush=True)
dist.barrier()
dist.destroy_process_group()
