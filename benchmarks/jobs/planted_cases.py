"""The jobs of planted_causes.py. Each is a healthy transformer job, and one change to it."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Job:
    """A pair has a value for each rank."""

    backend: str
    width: int
    rows: tuple[int, int]  # Sequences in a micro-batch.
    parallel: str = "ddp"
    layers: int = 4
    micro_batches: int = 1
    reduce_each: bool = False  # In every micro-batch.
    bucket_mb: float = 25
    find_unused: bool = False
    shard_layers: bool = True  # Or else only the whole model.
    reshard: bool = True
    narrow_link: bool = False  # One of NCCL's channels, in place of 16.
    loader_ms: tuple[float, float] = (0, 0)
    threads: tuple[int, int] = (1, 1)
    loss_pieces: int = 1  # Computed in a Python loop.
    norms: str = ""  # Of each gradient: "tensor" or "item".
    read_loss: bool = False
    collected_objects: tuple[int, int] = (0, 0)  # Every other step.
    save_layers: int = 0  # On rank 0, every other step.
    loader_workers: int = 0
    python_ms: tuple[float, float] = (0, 0)  # Of the script's own, after the optimizer.
    log_ms: float = 0  # That a handler of rank 0's log takes.
    empty_cache: bool = False
    upload_mib: int = 0  # From pageable memory, in every step.


@dataclass(frozen=True)
class Case:
    title: str
    healthy: Job
    cause: str = ""  # As the table of causes names it.
    planted: dict[str, Any] = field(default_factory=dict)
    ranks: str = ""  # If it is not on both.
    held_out: bool = False

    @property
    def name(self) -> str:
        return f"{self.healthy.backend}-{self.healthy.parallel}-{self.title}"


GPU, CPU = Job("nccl", 2048, (16, 16)), Job("gloo", 128, (16, 16), bucket_mb=1)
GPU_FSDP, CPU_FSDP = replace(GPU, parallel="fsdp2"), replace(CPU, parallel="fsdp2", rows=(64, 64))
CPU_WIDE = replace(CPU, width=384, layers=2, rows=(1, 1), micro_batches=4, bucket_mb=25)
CPU_DEEP = replace(CPU, width=64, layers=12, rows=(8, 8))

CASES = [
    Case("healthy", GPU),
    Case("healthy", GPU_FSDP),
    Case("healthy-accumulating", replace(GPU, micro_batches=2, read_loss=True)),
    Case("healthy", CPU),
    Case("healthy", CPU_FSDP),
    Case("healthy-accumulating", replace(CPU, micro_batches=2, read_loss=True)),
    Case("loader", GPU, "input", {"loader_ms": (60, 60)}),
    Case("one-loader", GPU_FSDP, "input", {"loader_ms": (0, 60)}, "1"),
    Case(
        "item",
        replace(GPU, width=1024, layers=12, rows=(32, 32), norms="tensor"),
        "sync",
        {"norms": "item"},
    ),
    Case("python-loop", GPU, "host", {"loss_pieces": 512}),
    Case("checkpoint", GPU, "checkpoint", {"save_layers": 1}, "0"),
    Case("more-rows", GPU, "more work", {"rows": (16, 24)}, "1"),
    Case(
        "no-no_sync",
        replace(GPU, narrow_link=True, rows=(8, 8), micro_batches=4),
        "repeated reductions",
        {"reduce_each": True},
    ),
    Case(
        "reshard",
        replace(GPU_FSDP, narrow_link=True, rows=(8, 8), micro_batches=4, reshard=False),
        "repeated gathers",
        {"reshard": True},
    ),
    Case(
        "one-unit",
        replace(GPU_FSDP, narrow_link=True, reshard=False, layers=8),
        "exposed gather",
        {"shard_layers": False},
    ),
    Case("one-channel", replace(GPU, rows=(8, 8)), "link", {"narrow_link": True}),
    Case("one-loader", CPU, "input", {"loader_ms": (0, 50)}, "1"),
    Case("collect", CPU, "garbage collection", {"collected_objects": (0, 500_000)}, "1"),
    Case(
        "one-thread",
        replace(CPU, width=256, threads=(2, 2)),
        "slower kernels",
        {"threads": (2, 1)},
        "1",
    ),
    Case("no-no_sync", CPU_WIDE, "repeated reductions", {"reduce_each": True}),
    Case("tiny-buckets", CPU_DEEP, "small buckets", {"bucket_mb": 0.0001}),
    Case("find-unused", CPU_DEEP, "unused parameters", {"find_unused": True}),
    Case(
        "reshard",
        replace(CPU_WIDE, parallel="fsdp2", reshard=False),
        "repeated gathers",
        {"reshard": True},
    ),
    Case(
        "two-micro-batches",
        replace(CPU, parallel="pipeline", layers=2, rows=(64, 64), micro_batches=16),
        "bubbles",
        {"micro_batches": 2},
    ),
]

# Written after the rules had been fixed, and scored before any was changed.
_HELD_OUT = [
    Case("healthy-accumulating", replace(GPU_FSDP, micro_batches=2, reshard=False)),
    Case("healthy-workers", replace(CPU, loader_workers=2, loader_ms=(30, 30))),
    Case(
        "reduce-each",
        replace(GPU_FSDP, narrow_link=True, rows=(8, 8), micro_batches=3, reshard=False),
        "repeated reductions",
        {"reduce_each": True},
    ),
    Case("slow-log", replace(GPU, read_loss=True), "logging", {"log_ms": 25}, "0"),
    Case("empty-cache", GPU, "allocator", {"empty_cache": True}),
    Case("read-loss", replace(GPU_FSDP, python_ms=(15, 15)), "sync", {"read_loss": True}),
    Case("upload", GPU, "copies", {"upload_mib": 256}),
    Case("more-rows", replace(CPU_FSDP, rows=(32, 32)), "more work", {"rows": (56, 32)}, "0"),
    Case("python-pause", CPU, "pause", {"python_ms": (0, 40)}, "1"),
    Case(
        "one-worker",
        replace(CPU, loader_workers=3, loader_ms=(180, 180)),
        "input",
        {"loader_workers": 1},
    ),
    Case(
        "collect",
        replace(CPU_FSDP, rows=(32, 32)),
        "garbage collection",
        {"collected_objects": (500_000, 0)},
        "0",
    ),
]
CASES = [*(replace(case, held_out=True) for case in _HELD_OUT), *CASES]
