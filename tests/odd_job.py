"""One rank with loops that make steps hard to find. It makes 90 of them, or 5 when compiled."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

from nccl_caller import Communicator

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
communicator = Communicator(os.environ["NCCL_TUNER_PLUGIN"], ranks=1)
weight = torch.zeros(1, requires_grad=True)
weight.grad = torch.ones(1)


class Wrapped(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Plain(torch.optim.Optimizer):
    def step(self):
        weight.data.sub_(1)


def train(optimizer, steps, local_steps=1):
    for _ in range(steps):
        for _ in range(3):
            communicator.call("all_reduce", 2**22)
        for _ in range(local_steps):
            optimizer.step()


if "compiled" in sys.argv:
    for fullgraph in (True, False):  # Under fullgraph no step can be seen, and none may fail.
        torch._dynamo.reset()
        optimizer = Plain([weight], {})
        optimizer.step = torch.compile(optimizer.step, backend="eager", fullgraph=fullgraph)
        train(optimizer, 5)
elif "child" not in sys.argv:
    torch.optim.SGD([weight])  # From now on, Wrapped runs the step hook twice.
    train(Wrapped([weight]), 30)
    subprocess.run([sys.executable, __file__, "child"], check=True)
    train(Plain([weight], {}), 30, local_steps=4)
    for _ in range(6):
        train(Plain([weight], {}), 5)
