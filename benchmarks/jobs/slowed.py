"""A rank of compare_jobs.py: a small DDP job on gloo. Arguments: STEPS LOADER_MS EXTRA_LAYERS."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

STEPS, LOADER_MS, EXTRA_LAYERS = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
WIDTH, ROWS, LAYERS = 256, 1024, 10


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        batch = torch.randn(ROWS, WIDTH)
        for _ in range(STEPS):
            time.sleep(LOADER_MS / 1000)
            yield batch


dist.init_process_group("gloo")
layers = [nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS + EXTRA_LAYERS)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for batch in torch.utils.data.DataLoader(Batches(), None):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
time.sleep(0.2)  # A gloo thread that still holds the last tensors would abort the exit.
dist.destroy_process_group()
