"""The training script of a model and a step function that a notebook defines.

    torchrun ... training_job_in_ranks.py PICKLE WRAP [STEPS]

It is an ordinary job, which `profile`, `tune` and `apply` wrap like any other. Without STEPS, it
trains until the tuner has settled.
"""

import itertools
import linecache
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from overlapse.ranks import marks
from overlapse.ranks.store import default_store
from overlapse.tuner.online.watcher import Watcher

_ASK_EVERY = 20  # Steps.


def _layers(module: nn.Module) -> list[nn.Module]:
    """What FSDP2 gathers at a time: each member of the outermost lists that has parameters."""
    if not isinstance(module, nn.Sequential | nn.ModuleList):
        return [layer for child in module.children() for layer in _layers(child)]
    return [
        layer
        for child in module.children()
        for layer in (_layers(child) if isinstance(child, nn.ModuleList) else [child])
        if list(layer.parameters())
    ]


def _wrapped(model: nn.Module, wrap: str) -> nn.Module:
    if wrap == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if wrap == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for unit in dict.fromkeys([*_layers(model), model]):
            fully_shard(unit)
    return model


def _until_settled() -> Iterator[None]:
    """All ranks obey the first one to answer, so they stop together without a collective."""
    store, watcher = default_store("training-job"), marks.watcher
    for number in itertools.count():
        yield from [None] * _ASK_EVERY
        goes_on = isinstance(watcher, Watcher) and watcher.is_searching
        if store.compare_set(str(number), "", str(goes_on)) == b"False":
            return


def main(file: str, wrap: str, steps: str = "") -> None:
    with Path(file).open("rb") as stream:
        sys.path[:0], cells = pickle.load(stream)  # The notebook's imports, and its source lines.
        linecache.cache.update(cells)
        model, step, optimizer = pickle.load(stream)
    sys.excepthook = traceback.print_exception  # The default one looks for source only in files.
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)  # FSDP2 takes it for granted that every rank builds the same weights.
    model = _wrapped((model if isinstance(model, nn.Module) else model()).to(device), wrap)
    optimizer = (optimizer or torch.optim.AdamW)(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(int(steps)) if steps else _until_settled():
        step(model, optimizer, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
