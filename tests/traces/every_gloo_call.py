"""Four gloo ranks that make every kind of call under PyTorch's profiler: FOLDER."""

import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from overlapse import mark_step
from overlapse.capture.options import Options, Window
from overlapse.capture.recorder import Recorder

RANKS = 4


def calls(rank, pair):
    def parts(count=1200):
        return [torch.ones(count) for _ in range(RANKS)]

    x = torch.ones(1200)
    for work in [dist.all_reduce(torch.ones(n), async_op=True) for n in (10, 20, 20, 30)]:
        work.wait()
    for _ in range(2):
        dist.all_reduce(torch.ones(77), group=pair)
    dist.broadcast(x, 1)
    dist.reduce(x, 1)
    dist.all_gather(parts(), x)
    dist.reduce_scatter(torch.ones(100), parts(100))
    dist.all_to_all_single(torch.ones(1200), x)
    dist.gather(x, parts() if rank == 0 else None, 0)
    dist.scatter(x, parts() if rank == 0 else None, 0)
    if rank < 2:
        dist.recv(x, 0) if rank else dist.send(x, 1)
    dist.barrier()


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=RANKS)
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    for name in ("shapes", "bare"):
        (folder / name).mkdir(exist_ok=True)
        with torch.profiler.profile(record_shapes=name == "shapes") as profile:
            for step in range(2):
                with torch.profiler.record_function(f"ProfilerStep#{step}"):
                    calls(rank, pair)
        profile.export_chrome_trace(str(folder / name / f"{rank}.json"))

    # A grid, as in HSDP, in which the world's group makes no call.
    across = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    window = Window(skip=0, steps=1)
    Recorder(Options(tools=["torch"], out=str(folder), scratch=str(folder), window=window), rank)
    for group in (pair, across, across):
        dist.all_reduce(torch.ones(5), group=group)
    mark_step()
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(n, Path(sys.argv[1]))) for n in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
