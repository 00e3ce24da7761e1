"""Trains small models with a few habits each: first untouched, then under forced switches of knobs.

torchrun runs this file, on gloo or on NCCL, with a folder for the results and names like ddp+short.
"""

import contextlib
import copy
import json
import os
import random
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from overlapse import Policy
from overlapse.plugin.binding import Plugin
from overlapse.ranks.clock import HostClock
from overlapse.ranks.store import default_store
from overlapse.tuner.models.fsdp import Unit
from overlapse.tuner.online.director import Director
from overlapse.tuner.online.messages import Plan
from overlapse.tuner.online.schedule import Schedule
from overlapse.tuner.online.session import Session
from overlapse.tuner.online.watcher import Watcher

STEPS, LATE = 20, 9  # A late habit begins only after the observed steps.
VALUES = {
    "ddp_bucket_mb": [1, 2],
    "ddp_bucket_views": [1],
    "fsdp_keep_units": [1, 9],
    "fsdp_hold_units": [2, 9],
    "fsdp_prefetch": [1, 2],
    "reduce_once": [1, 1, 2],
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Shuffler(Director):
    """Sets every knob that is on offer, and then random ones, for a step or two each."""

    def __init__(self, seed):
        self.chance, self.used = random.Random(seed), set()
        super().__init__(Policy(), dist.get_world_size(), self)

    def block(self, record):
        pass

    def decision(self, *_, **__):
        pass

    def _life(self):
        self.refusals, share = self._job.survey.refusals, 1
        while True:
            offered = [name for name in self._job.survey.offers if self.chance.random() < share]
            knobs = {name: self.chance.choice(VALUES[name]) for name in offered}
            yield (
                Plan(stage="switch", policy=Policy(knobs=knobs), steps=self.chance.choice([1, 2])),
                None,
            )
            self.used.update(knobs)
            share = 0.7


class Net(nn.Module):
    def __init__(self, habits, width):
        super().__init__()
        self.habits, self.head = habits, nn.Linear(width, 1)
        norm = nn.BatchNorm1d if "buffers" in habits else nn.LayerNorm
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), norm(width), nn.Tanh()) for _ in range(3)
        )
        self.unused = nn.Linear(2, 2) if "unused" in habits else None

    def forward(self, x):
        for layer in self.layers:
            if "recompute" in self.habits:
                x = checkpoint(layer, x.requires_grad_(), use_reentrant="reentrant" in self.habits)
            else:
                x = layer(x)
        return {"prediction": self.head(x).float().sum(1)}


def with_error_feedback(errors, bucket):
    """Like PowerSGD, it keeps something for each bucket."""
    exact = bucket.buffer() + errors.get(len(bucket.buffer()), 0)
    bucket.buffer().copy_(exact.half())
    errors[len(exact)] = exact - bucket.buffer()
    return default_hooks.allreduce_hook(None, bucket)


def wrap(kind, habits):
    torch.manual_seed(0)
    net = Net(habits, 384 if kind == "ddp" else 16).to(DEVICE)  # DDP's needs several buckets.
    if kind == "ddp":
        model = DistributedDataParallel(
            net, find_unused_parameters="unused" in habits, static_graph="static-graph" in habits
        )
        if "hook" in habits:
            model.register_comm_hook(None, default_hooks.allreduce_hook)
        if "fp16-hook" in habits:
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if "stateful-hook" in habits:
            model.register_comm_hook({}, with_error_feedback)
        return torch.compile(model, backend="eager") if "compiled" in habits else model
    shape = (2, dist.get_world_size() // 2) if kind == "hsdp" else (dist.get_world_size(),)
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    precision = MixedPrecisionPolicy(
        torch.bfloat16 if habits & {"bf16", "bf16-sums"} else None,
        torch.float32 if "bf16" in habits else None,
    )
    for module in (*net.layers, net):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return net


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().float()


@contextlib.contextmanager
def syncing(model, on):
    if hasattr(model, "no_sync"):
        with contextlib.nullcontext() if on else model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(on)
        yield


def train(name):
    """Everything that the script sees, by name."""
    kind, *words = name.split("+")
    habits = set(words)
    model = wrap(kind, habits)
    optimizer = torch.optim.SGD(model.parameters(), 0.002, 0.5, foreach="foreach" in habits)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8, enabled="scaler" in habits)
    average = [p.detach().clone() for p in model.parameters()]
    seen = {name: [] for name in ("losses", "norms", "other")}
    data = torch.Generator().manual_seed(dist.get_rank())
    previous = None

    def loss_of(scale=1.0):
        rows = 4 + ("crowded" in habits) * step * (len(seen["losses"]) % 2)
        x = torch.randn(rows, 384 if kind == "ddp" else 16, generator=data).to(DEVICE)
        return (model(x)["prediction"] - x.mean(1)).square().mean() * scale

    for step in range(STEPS):
        late = step >= LATE
        passes = 1 if "no-accumulation" in habits else 3
        if "short" in habits and late and step % 3 == 0:
            passes = 1 + step % 2
        if "long" in habits and step % 5 == 4:
            passes = 5
        for number in range(passes):
            overflows = "scaler" in habits and step % 12 == 1 and dist.get_rank() == 0
            with syncing(model, "no-sync" not in habits or number == passes - 1):
                loss = loss_of(float("inf") if overflows and not number else 1 / passes)
                if "two-forwards" in habits:
                    loss = loss + loss_of()
                if "looks-at-weights" in habits:
                    seen["other"].append(sum(whole(p).norm() for p in model.parameters()))
                    assert all(isinstance(p, DTensor) for p in model.layers.parameters())
                scaler.scale(loss).backward()
            seen["losses"].append(loss.detach().nan_to_num(0, 0, 0))
            if "perturbs" in habits or ("perturbs-late" in habits and late):
                for parameter in model.parameters():
                    parameter.data.mul_(0.99)
            if "foreach" in habits and late and number == 0:
                torch._foreach_mul_([parameter.detach() for parameter in model.parameters()], 0.99)
            if "reads" in habits or ("reads-late" in habits and late):
                seen["other"].append(whole(next(model.parameters()).grad).norm())
        if "hand-clip" in habits:
            for parameter in model.parameters():
                parameter.grad.clamp_(-0.05, 0.05)
        if "long" not in habits:
            scaler.unscale_(optimizer)
            norm = whole(clip_grad_norm_(model.parameters(), 0.5))
            seen["norms"].append(norm.nan_to_num(-1, -1, -1))
        if "keeps-gradients" in habits or ("keeps-late" in habits and late):
            now = next(model.parameters()).grad
            now = now.detach_() if step % 2 else now[:]
            seen["other"] += [] if previous is None else [(now - previous).norm()]
            previous = now
        if "closure" in habits and late:
            optimizer.step(lambda: loss_of().backward())
        else:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none="zeroes" not in habits)
        if "zeroes" in habits:
            for parameter in model.parameters():
                parameter.grad.detach_()
        if "average" in habits:
            for mean, parameter in zip(average, model.parameters(), strict=True):
                mean.lerp_(parameter.detach(), 0.1)
        if habits & {"average", "evaluation"} and step % 3 == 0:
            swap(model, average if "average" in habits else [])
            with torch.set_grad_enabled("evaluation" in habits and step % 2 == 0):
                seen["other"].append(loss_of().detach())
            swap(model, average if "average" in habits else [])
        if "checkpoint" in habits and step % 4 == 0:
            saved = copy.deepcopy(model.state_dict())
            if kind == "ddp":
                torch.save(model, os.devnull)
        if "checkpoint" in habits and step % 4 == 2:
            model.load_state_dict(saved)
    seen["weights"] = [whole(t).flatten() for t in (*model.state_dict().values(), *average)]
    return {name: torch.cat([t.flatten() for t in own]) for name, own in seen.items() if own}


def swap(model, others):
    if hasattr(model, "reshard"):  # FSDP2 leaves its root whole after a forward.
        model.reshard()
    for other, parameter in zip(others, model.parameters(), strict=False):
        kept = parameter.data.clone()
        parameter.data.copy_(other)
        other.copy_(kept)


def tuned(name, plugin):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()  # An earlier job may have compiled.
    director = Shuffler(name) if dist.get_rank() == 0 else None
    rank, ranks, store = dist.get_rank(), dist.get_world_size(), default_store(name)
    schedule = Schedule()
    if "crowded" in name and rank == 1:  # As on a GPU that has no room for a larger batch.
        schedule._gauge.room_to_grow = lambda _: 1
    session = Session(store, rank, ranks, plugin, HostClock(), director, schedule=schedule)
    watcher = Watcher(session, plugin, lambda *_: None)
    with mock.patch.object(Unit, "spill", autospec=True, side_effect=Unit.spill) as spill:
        seen = train(name)
    assert not session.frozen
    assert spill.called == ("crowded" in name and rank == 1) or DEVICE == "cuda"
    dist.barrier()
    watcher.close()
    return seen, director


def main(out, names):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    plugin, results = Plugin(), {}
    untouched = {name: train(name) for name in names}
    for name in names:
        seen, director = tuned(name, plugin)
        errors = {
            what: (seen[what] - values).abs().max() / values.abs().max()
            for what, values in untouched[name].items()
        }
        worst = torch.stack(list(errors.values())).nan_to_num(1)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if director:
            results[name] = {"used": sorted(director.used), "refusals": director.refusals}
            results[name]["errors"] = dict(zip(errors, worst.tolist(), strict=True))
            Path(out, "habits.json").write_text(json.dumps(results))
    dist.barrier()
    time.sleep(0.2)  # A gloo thread that still holds the last tensors would abort the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
