"""A rank with every habit that `profile` should see, under DDP and under FSDP2."""

import gc
import io
import logging
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.01 * dist.get_rank())
            yield torch.randn(4, 8)


def layers(count):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))


dist.init_process_group("gloo")
replicated = nn.parallel.DistributedDataParallel(
    layers(9), bucket_cap_mb=1e-6, find_unused_parameters=True
)
sharded = fully_shard(layers(1), reshard_after_forward=True)
optimizer = torch.optim.SGD(replicated.parameters(), 0.01)
data, untouched = iter(torch.utils.data.DataLoader(Slow(), None)), logging.Logger.callHandlers
for _ in range(9):
    for _ in range(2):
        replicated(next(data)).sum().backward()
    sharded(torch.randn(4, 8)).sum().backward()
    gc.collect(1)
    torch.save(replicated.state_dict(), io.BytesIO())
    logging.getLogger("job").warning("")
    optimizer.step()
assert logging.Logger.callHandlers is untouched and not gc.callbacks
dist.barrier()
dist.destroy_process_group()
