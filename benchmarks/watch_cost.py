"""What `overlapse watch` costs a healthy step, from paired blocks in one launch.

    overlapse watch --stall-seconds 1 -- torchrun --nproc-per-node 2 benchmarks/watch_cost.py

Launches of one job differ by more than the watch costs. So this job turns the watch off for one
block of each pair: its thread is held, its step hook is removed, and its watcher is stopped. With
that stall limit the watch looks ten times as often as by default, which makes the figure an upper
bound. The job ends with two healthy pauses, one with a rank waiting and one with none.
"""

import argparse
import contextlib
import math
import os
import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from overlapse.hangs.watch import in_ranks
from overlapse.hangs.watch.options import VARIABLE
from overlapse.ranks.steps import StepHook


def own_watcher() -> int:
    """The process that was started as this job's watcher."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_watcher = b"hangs.watch.node" in (folder / "cmdline").read_bytes()
            if is_watcher and os.environ[VARIABLE].encode() in (folder / "environ").read_bytes():
                return int(folder.name)
    raise SystemExit("Run this under overlapse watch.")


@contextlib.contextmanager
def unwatched(watcher: int) -> Iterator[None]:
    reporter = in_ranks._reporter
    with reporter._busy:
        reporter._step_hook.remove()
        if dist.get_rank() == 0:
            os.kill(watcher, signal.SIGSTOP)
        try:
            yield
        finally:
            if dist.get_rank() == 0:
                os.kill(watcher, signal.SIGCONT)
            reporter._step_hook = StepHook(reporter._count_step)


def training_step(device: torch.device, width: int, tokens: int) -> Callable[[], None]:
    layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device, torch.bfloat16))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    batch = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)

    def step() -> None:
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # The host cannot run ahead, so none of the watch's time is hidden.

    return step


def step_ms(step: Callable[[], None], steps: int) -> float:
    step()  # The ranks are level after it.
    began = time.perf_counter()
    for _ in range(steps):
        step()
    return 1000 * (time.perf_counter() - began) / steps


def report(pairs: list[dict[bool, float]]) -> None:
    logs = [math.log(pair[True] / pair[False]) for pair in pairs]
    mean, margin = statistics.mean(logs), 1.96 * statistics.stdev(logs) / math.sqrt(len(logs))
    low, cost, high = (100 * math.expm1(mean + sign * margin) for sign in (-1, 0, 1))
    usual_ms = statistics.median(pair[False] for pair in pairs)
    print(
        f"The watch costs {cost:+.2f}% of a {usual_ms:.2f} ms step (95% interval {low:+.2f}% to "
        f"{high:+.2f}%; median {100 * math.expm1(statistics.median(logs)):+.2f}%; "
        f"{len(pairs)} pairs of blocks).",
        flush=True,
    )


def save_checkpoint(seconds: float) -> None:
    time.sleep(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=40, help="of timed blocks")
    parser.add_argument("--block-seconds", type=float, default=0.1)
    parser.add_argument("--pause", type=float, default=4, help="seconds")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    step = training_step(device, *((2048, 8192) if on_gpu else (64, 64)))
    watcher, usual = own_watcher(), torch.tensor(step_ms(step, 40), device=device)
    dist.broadcast(usual, 0)
    steps = math.ceil(1000 * options.block_seconds / usual.item())
    chance, pairs = random.Random(0), []
    for _ in range(max(2, round(500 * options.seconds / ((steps + 1) * usual.item())))):
        pairs.append({})
        for is_watched in chance.sample([True, False], 2):
            with contextlib.nullcontext() if is_watched else unwatched(watcher):
                pairs[-1][is_watched] = step_ms(step, steps)
    if dist.get_rank() == 0:
        report(pairs)
        save_checkpoint(options.pause)
    step()
    time.sleep(options.pause)
    step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
