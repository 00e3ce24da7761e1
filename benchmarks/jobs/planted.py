"""A rank of planted_causes.py: each job is timed with its cause and without, and then recorded."""

import contextlib
import gc
import json
import logging
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from planted_cases import CASES, Case, Job
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from overlapse.capture.options import Options, Window
from overlapse.capture.recorder import Recorder

OUT, BACKEND, SECONDS, *NAMES = sys.argv[1:]
RANK, ON_GPU = int(os.environ["RANK"]), BACKEND == "nccl"
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE, SEQUENCE = (torch.bfloat16, 512) if ON_GPU else (torch.float32, 64)
ROUNDS, BLOCK = 3 if ON_GPU else 5, 4  # An even block, since some causes come every other step.
WINDOW = Window(skip=2, steps=4)


def channels(count: int):
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas, options.config.max_ctas = 1, count
    return options


def spin(ms: float) -> None:
    until = time.perf_counter() + ms / 1000
    while time.perf_counter() < until:
        pass


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, job: Job) -> None:
        self.rows, self.ms = job.rows[RANK], job.loader_ms[RANK]

    def __iter__(self):
        while True:
            spin(self.ms)
            yield torch.randint(256, (self.rows, SEQUENCE))


class SlowHandler(logging.Handler):
    """As one that writes to a server."""

    def __init__(self, ms: float) -> None:
        super().__init__()
        self.ms = ms

    def emit(self, record) -> None:
        spin(self.ms)


class Model(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, width = job, job.width
        self.embedding = nn.Embedding(256, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, max(1, width // 64), 4 * width, 0, batch_first=True
                )
                for _ in range(job.layers)
            )
        )

    def forward(self, tokens):
        out = self.layers(self.embedding(tokens))
        pieces = out.flatten(0, 1).chunk(self.job.loss_pieces)
        return sum(piece.square().mean() for piece in pieces) / len(pieces)


class Training:
    def __init__(self, job: Job, groups: dict) -> None:
        self.job, self.steps, self.group = job, 0, groups.get(job.narrow_link, dist.group.WORLD)
        with DEVICE:
            model = Model(job).to(DTYPE)
        self.model = self.parallel(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        # A longer queue would fill up while the other arm runs, and hide a slow loader.
        workers = {"num_workers": job.loader_workers, "prefetch_factor": 1}
        loading = workers if job.loader_workers else {"pin_memory": ON_GPU}
        self.data = iter(torch.utils.data.DataLoader(Batches(job), None, **loading))
        self.pageable = torch.ones(job.upload_mib * 2**18)
        self.log = logging.Logger("training")
        self.log.addHandler(SlowHandler(job.log_ms))
        self.garbage = [[n] for n in range(job.collected_objects[RANK])]

    def parallel(self, model: Model) -> nn.Module:
        job = self.job
        if job.parallel == "ddp":
            return DistributedDataParallel(
                model,
                process_group=self.group,
                bucket_cap_mb=job.bucket_mb,
                find_unused_parameters=job.find_unused,
                gradient_as_bucket_view=True,
            )
        if job.parallel == "fsdp2":
            mesh = DeviceMesh.from_group(self.group, DEVICE.type)
            for part in [*model.layers[: job.layers * job.shard_layers], model]:
                fully_shard(part, mesh=mesh, reshard_after_forward=job.reshard)
            return model
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        stage = PipelineStage(model.layers, RANK, 2, DEVICE)
        self.schedule = ScheduleGPipe(stage, job.micro_batches, nn.functional.mse_loss)
        self.inputs = torch.randn(job.rows[RANK], SEQUENCE, job.width)
        return model.layers

    def passes(self) -> None:
        job, model = self.job, self.model
        for left in reversed(range(job.micro_batches)):
            reduces = job.reduce_each or not left
            if job.parallel == "fsdp2":
                model.set_requires_gradient_sync(reduces)
                model.set_reshard_after_backward(job.reshard or not left)
            with contextlib.nullcontext() if reduces or job.parallel != "ddp" else model.no_sync():
                self.loss = model(next(self.data).to(DEVICE, non_blocking=True))
                self.loss.backward()

    def step(self) -> None:
        job, self.steps = self.job, self.steps + 1
        if job.upload_mib:
            self.pageable.to(DEVICE)
        if job.parallel != "pipeline":
            self.passes()
        elif RANK:
            self.schedule.step(target=self.inputs)
        else:
            self.schedule.step(self.inputs)
        if job.norms:
            norms = (parameter.grad.norm() for parameter in self.model.parameters())
            self.norms = [norm.item() if job.norms == "item" else norm for norm in norms]
        self.optimizer.step()
        self.optimizer.zero_grad()
        if job.read_loss:
            self.loss.item()
        spin(job.python_ms[RANK])
        if job.log_ms and not RANK:
            self.log.info("step %d", self.steps)
        if job.empty_cache:
            torch.cuda.empty_cache()
        if self.garbage and self.steps % 2:
            gc.collect()
        if job.save_layers and not RANK and self.steps % 2:
            with tempfile.TemporaryFile() as file:
                torch.save(self.model.module.layers[: job.save_layers].state_dict(), file)

    def run(self, steps: int) -> float:
        """Milliseconds a step, after one that fills the GPU's queue."""
        torch.set_num_threads(self.job.threads[RANK])
        self.step()
        started = now()
        for _ in range(steps):
            self.step()
        return elapsed_ms(started, now()) / steps


def now():
    if not ON_GPU:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def elapsed_ms(start, end) -> float:
    if not ON_GPU:
        return 1000 * (end - start)
    end.synchronize()
    return start.elapsed_time(end)


def write_baseline(folder: Path) -> None:
    """The usual link, with nothing beside it."""
    lines = ["collective,dtype,ranks,size_bytes,time_us"]
    for size in (2**power for power in range(16, 29, 2)):
        whole = torch.zeros(size // 2, dtype=torch.bfloat16, device=DEVICE)
        part = whole[: size // 4].clone()
        calls = {
            "all_reduce": (dist.all_reduce, whole),
            "all_gather": (dist.all_gather_into_tensor, whole, part),
            "reduce_scatter": (dist.reduce_scatter_tensor, part, whole),
        }
        for name, (call, *tensors) in calls.items():
            for _ in range(2):  # The second counts.
                started = now()
                for _ in range(10):
                    call(*tensors)
                time_us = 100 * elapsed_ms(started, now())
            lines.append(f"{name},bf16,2,{size},{time_us:.1f}")
    if not RANK:
        (folder / "baseline.csv").write_text("\n".join(lines) + "\n")


def measure(case: Case, groups: dict) -> None:
    folder = Path(OUT, case.name)
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {"planted": replace(case.healthy, **case.planted), "removed": case.healthy}
    arms = {arm: Training(jobs[arm], groups) for arm in list(jobs)[: 1 + bool(case.planted)]}
    times = {arm: [] for arm in arms}
    for training in arms.values():
        training.run(2)
    for _ in range(ROUNDS):
        for arm, training in arms.items():
            times[arm].append(training.run(BLOCK))
    options = Options(tools=["torch"], out=str(folder), scratch=str(folder), window=WINDOW)
    recorder = Recorder(options, RANK)  # What `overlapse profile` starts in a rank.
    arms["planted"].run(WINDOW.skip + WINDOW.steps + 5)  # It times those after its window.
    recorder.close()
    if case.cause == "link":
        write_baseline(folder)
    if not RANK:
        (folder / "times.json").write_text(json.dumps(times))


def main() -> None:
    deadline = time.monotonic() + float(SECONDS)
    groups = {}
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl", pg_options=channels(16))
        groups[True] = dist.new_group(pg_options=channels(1))
    else:
        dist.init_process_group("gloo")
    for case in (case for case in CASES if case.name in NAMES):
        late = torch.tensor(float(time.monotonic() > deadline), device=DEVICE)
        dist.all_reduce(late)
        if late.item():
            break
        started = time.monotonic()
        measure(case, groups)
        gc.collect()
        if not RANK:
            print(f"{case.name}: {time.monotonic() - started:.1f} s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
