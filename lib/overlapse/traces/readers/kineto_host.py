"""What the host was doing in a PyTorch trace, and its operators where they are the compute."""

import re
from array import array
from typing import Any

import msgspec
import numpy as np

from overlapse.traces.readers.calls import CPU, KERNEL, SPAN, HostKind, KernelKind, Trace
from overlapse.traces.readers.kineto_events import Category, Event, Threads, arguments

# Names of operators, annotations, the runtime's functions and, under with_stack, Python's.
_DOINGS = {
    "input": r"enumerate\(Data(?:Loader|Pipe)\)|.*dataloader\.py\(\d+\): __next__$",
    "garbage collection": r"garbage collection$|Python GC$|<built-in function collect>",
    "checkpoint": r"torch\.save$|.*torch/(?:serialization|.*state_dict_saver)\.py\(\d+\): save$",
    "logging": r"logging$|<built-in function print>|.*logging/__init__\.py\(\d+\): _log$"
    r"|.*(?:wandb|tensorboard|mlflow)/.*\(\d+\): (?:log|add_)\w*$",
    "compiling": r"(?:_compile\.compile_inner|entire_frame_compile|compile_fx\S*) \(dynamo_timed",
    "allocator": r"(?:cuda|hip)(?:Malloc|Free|Host(?:Alloc|Malloc)|FreeHost)$",
    "sync": r"(?:cu|hip)\w*Synchronize",
    "read": r"aten::(?:_local_scalar_dense|nonzero)$",
    "forward": r"DistributedDataParallel\.forward$|FSDP::root_pre_forward"
    r"|FullyShardedDataParallel\._root_pre_forward$",
    "backward": r"FSDP::pre_backward|FullyShardedDataParallel\._pre_backward_hook$",
    "gradient": r"autograd::engine::evaluate_function: torch::autograd::AccumulateGrad$",
    "reduce": r"FSDP::post_backward_reduce|FullyShardedDataParallel\._post_backward_hook$"
    r"|torch\W+distributed\W+(?:ddp\.)?reducer::",
    "gather": r"FSDP::all_gather|FullyShardedDataParallel\._(?:pre_forward|\w+_prefetch)$",
    "call": r"c10d::",
    "gloo": r"gloo:(?!send|recv)",  # On its workers' threads.
    "optimizer": r"Optimizer\.step#",
}
# What scripts and trainers call their own annotations. Activation checkpointing saves nothing.
_LABELS = {
    "input": r"data.?load|load.?(?:data|batch)|(?:get|next|fetch).?batch|batch.generator",
    "garbage collection": r"(?<![a-z])gc(?![a-z])",
    "checkpoint": r"sav(?:e|ing).?(?:checkpoint|ckpt|model|state)|(?:checkpoint|ckpt).?sav",
    "logging": r"^\W*log(?:ging|.?metrics)?\W*$",
}
PAUSES = (*_LABELS, "compiling")
_NO_LABEL = ("ProfilerStep#", "nccl:", "gloo:")
_COMPUTE = re.compile(r"(?!autograd|torch::|profiler|_?c10d|FSDP)\w+::|Compiled|Torch-Compiled")
_KNOWN = re.compile("|".join(f"({pattern})" for pattern in _DOINGS.values()))


class _Shapes(msgspec.Struct, gc=False):
    dims: list[Any] = msgspec.field(default=[], name="Input Dims")


class Host:
    """`operators` says whether the job may have run on the CPU."""

    def __init__(self, threads: Threads, operators: bool) -> None:
        self.operators, self._threads = operators, threads
        self._kinds = [HostKind("sync", "a blocking copy")]
        self._places: dict[str, int] = {}
        self._spans, self._work = array("d"), array("d")  # Kind, start, time and thread, by turns.
        self._work_kinds: dict[tuple[str, str], int] = {}

    def place_of(self, event: Event) -> int:
        """Among the kinds of span, or 0 if it is none."""
        if (name := event.name) in self._places:
            return self._places[name]
        if found := _KNOWN.match(name[-300:]):
            doing = list(_DOINGS)[(found.lastindex or 1) - 1]
        elif event.cat is Category.ANNOTATION and not name.startswith(_NO_LABEL):
            fitting = (doing for doing, words in _LABELS.items() if re.search(words, name.lower()))
            doing = next(fitting, "label")
        else:
            return 0
        self._kinds.append(HostKind(doing, name))
        return self._places.setdefault(name, len(self._kinds) - 1)

    def add(self, spans: list[tuple[int, Event]]) -> None:
        threads = self._threads
        self._spans.fromlist(
            [x for place, e in spans for x in (place, e.ts, e.dur, threads[e.tid])]
        )

    def add_copies(self, blocking: list[Event]) -> None:
        self.add([(0, event) for event in blocking])

    def add_operators(self, events: list[Event]) -> None:
        """Keep those that compute. Most of those within another are dropped here already."""
        outer, start, end, thread = [], 0.0, 0.0, None
        for event in events:
            inside = start < event.ts < end and event.tid == thread
            if not inside and event.cat is Category.OPERATOR and _COMPUTE.match(event.name):
                outer.append(event)
                start, end, thread = event.ts, event.ts + event.dur, event.tid
        for event, shapes in zip(outer, arguments(outer, _Shapes), strict=True):
            key = event.name, str([dims for dims in shapes.dims if dims] or "")[:200]
            kind = self._work_kinds.setdefault(key, len(self._work_kinds))
            self._work.extend((kind, event.ts, event.dur, self._threads[event.tid]))

    def finish(self, trace: Trace, main_thread: int | None) -> None:
        """Give the trace the host's spans, and the operators as its kernels if it has none."""
        spans = _sound(self._spans)
        if main_thread is not None:  # Another thread's loading or saving does not hold up a step.
            aside = np.array(
                [kind.doing in ("input", "checkpoint", "logging") for kind in self._kinds]
            )
            spans = spans[~aside[spans[:, 0].astype(int)] | (spans[:, 3] == main_thread)]
        trace.host_kinds, trace.host = self._kinds, np.empty(len(spans), SPAN)
        trace.host["kind"], trace.host["start_us"], trace.host["time_us"], _ = spans.T
        if trace.kernel_kinds or not self.operators:
            return
        # What a loader, a checkpoint or gloo computes is no part of the model's work.
        paused = np.array([k.doing in (*PAUSES, "gloo") for k in self._kinds])[trace.host["kind"]]
        rows = np.concatenate([spans[paused] * [0, 1, 1, 1] - [1, 0, 0, 0], _sound(self._work)])
        rows = rows[np.lexsort((-rows[:, 2], rows[:, 1]))]
        outer = rows[:, 0] >= 0
        for thread in np.unique(rows[:, 3]):
            own = rows[:, 3] == thread
            ends = rows[own, 1] + rows[own, 2]
            outer[own] &= ends > np.append(-np.inf, np.maximum.accumulate(ends)[:-1])
        kind, start_us, time_us, _ = rows[outer].T
        trace.kernels = kernels = np.empty(len(kind), KERNEL)
        kernels["kind"], kernels["time_us"] = kind, time_us
        kernels["start_us"] = kernels["launch_us"] = start_us
        trace.kernel_kinds = [
            KernelKind(*key, CPU, "operators", "compute") for key in self._work_kinds
        ]


def _sound(values: "array[float]") -> Any:
    """As rows in order of their start, without those whose times are damaged."""
    rows = np.asarray(values).reshape(-1, 4)
    rows = rows[(abs(rows[:, 1]) < 1e17) & (rows[:, 2] >= 0) & (rows[:, 2] < 1e15)]
    return rows[np.argsort(rows[:, 1], kind="stable")]
