"""Scripts for `overlapse profile`, each as one rank by itself: profiled_job.py MODE."""

import sys
import threading

import psutil
import torch
import torch.distributed as dist

import overlapse


def train(steps, mark=False):
    weight = torch.ones(4, requires_grad=True)
    optimizers = [torch.optim.SGD([weight], 0.1), torch.optim.SGD([weight], 0.1)]
    for _ in range(steps):
        weight.sum().backward()
        dist.all_reduce(weight.grad)
        if mark:
            overlapse.mark_step()
        for optimizer in optimizers:
            optimizer.step()


def own_profiler():
    with torch.profiler.profile() as profile:
        train(8)
    print("its own saw", sum(event.name == "gloo:all_reduce" for event in profile.events()))


def own_warming_up():
    """Its warm-up begins between overlapse's two recordings, and ends within the second."""
    train(1)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profile:
        for steps in (3, 2):
            train(steps)
            profile.step()
    assert sum(event.name == "gloo:all_reduce" for event in profile.events()) == 2


def own_before_the_group():
    dist.destroy_process_group()
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profile:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for steps in (4, 2):
            train(steps)
            profile.step()
    assert sum(event.name == "gloo:all_reduce" for event in profile.events()) == 2


def own_ranges():
    """As `emit_nvtx` does on a GPU."""
    with torch.autograd.profiler.emit_itt():
        train(8)


def growth_mib(_=None):
    before, tensor = psutil.Process().memory_info().rss, torch.ones(4)
    for _ in range(100_000):
        tensor.add_(tensor)
    return (psutil.Process().memory_info().rss - before) / 2**20


def forking():
    train(4)
    forked = {"num_workers": 1, "multiprocessing_context": "fork"}
    (grown,) = torch.utils.data.DataLoader(range(1), collate_fn=growth_mib, **forked)
    assert grown < 16
    train(4)


def in_a_thread():
    thread = threading.Thread(target=train, args=[8])
    thread.start()
    thread.join()
    assert growth_mib() < 16


def in_backward():
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    for _ in range(9):
        dist.all_reduce(torch.ones(4))
        weight.sum().backward()
    assert not torch.autograd._profiler_enabled()


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def in_parts():
    """As DeepSpeed's ZeRO-3 steps, and with an optimizer that runs torch's hooks twice."""
    weights = [torch.ones(4, requires_grad=True) for _ in range(30)]
    torch.optim.SGD(weights)
    optimizer = Subclass(weights)
    for _ in range(8):
        dist.all_reduce(torch.ones(4))
        for weight in weights:
            optimizer.param_groups[0]["params"] = [weight]
            optimizer.step()
            optimizer.param_groups[0]["params"] = []


def idle():
    for _ in range(8):
        torch.ones(4).add_(1)
        overlapse.mark_step()


def endless(steps_before=0, steps_after=0):
    """A loop without steps, which goes on for as long as it is recorded."""
    from overlapse.capture import growth

    growth._SAMPLE_BYTES, growth._LEAST_OVERDUE_SECONDS = 2**20, 0
    train(steps_before)
    for _ in range(300_000):
        dist.all_reduce(torch.ones(4))
        if not torch.autograd._profiler_enabled():
            return train(steps_after)
    sys.exit("the recording has no end")


def cut_anywhere():
    """PyTorch crashes if its profiler is stopped while it asks a fake tensor for its shape."""
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    from overlapse.capture import growth

    answers = set()

    def ask(frame, event, _):
        if event == "call":
            answers.add((frame.f_code.co_name, growth._can_stop()))

    tensor = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)))
    model = torch.compiler.disable(torch.no_grad()(torch.nn.Linear(4, 4)))
    sys.setprofile(ask)
    tensor.addcdiv_(tensor, tensor)
    dist.all_reduce(model(torch.ones(4)))
    sys.setprofile(None)
    assert {("__torch_dispatch__", False), ("all_reduce", False), ("forward", True)} <= answers
    assert not {("__torch_dispatch__", True), ("all_reduce", True)} & answers


def from_meta(steps_before=0, steps_after=8):
    """FSDP2's usual start. Its parameters, like all subclasses of Tensor, are swapped in place."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    model = torch.nn.Linear(4, 4, device="meta")
    train(steps_before)
    model.to_empty(device="cpu")
    train(steps_after)


MODES = {
    "from-meta": from_meta,
    "from-meta-in-window": lambda: from_meta(steps_before=4),
    "from-meta-no-steps": lambda: from_meta(steps_after=0),
    "in-parts": in_parts,
    "idle": idle,
    "cut-anywhere": cut_anywhere,
    "endless": endless,
    "endless-in-window": lambda: endless(steps_before=4),
    "endless-first": lambda: endless(steps_after=8),
    "no-steps": lambda: dist.all_reduce(torch.ones(4)),
    "short": lambda: train(2),
    "cut": lambda: train(4),
    "marked": lambda: train(9, mark=True),
    "own-profiler": own_profiler,
    "own-warming-up": own_warming_up,
    "own-before-the-group": own_before_the_group,
    "own-ranges": own_ranges,
    "forking": forking,
    "in-a-thread": in_a_thread,
    "in-backward": in_backward,
}

for mode in sys.argv[1:]:
    if dist.is_initialized():  # The last group is never destroyed.
        dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    MODES[mode]()
