"""Bare, this job often aborts as it exits: gloo's threads get a core only if the script pauses."""

import os

import torch
import torch.distributed as dist

from overlapse.hangs.watch.gloo_threads import gloo_workers

dist.init_process_group("gloo")
torch.optim.SGD([torch.ones(4, requires_grad=True)], 0.1).step()  # Its imports keep the group.
core = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, core)
assert gloo_workers()
for thread in gloo_workers():
    os.sched_setaffinity(thread, core)
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
