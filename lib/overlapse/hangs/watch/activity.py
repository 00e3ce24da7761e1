"""Whether a rank that makes no collective is at work, from the kernel's counters and its stacks."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from overlapse.hangs.watch.stacks import Stack

# `advancing` is never a hang. `patient` may be a long call or a stuck one, and gets more time.
Progress = Literal["advancing", "patient", "stuck"]

_BUSY_CORES = 0.03
_LOGGING_A_SECOND = 2**14  # In bytes: more than a loop that only says that it waits.
_GROWTH_A_SECOND = 2**21  # Of files or memory: more than a thread that collects metrics.
_VARIED_FUNCTIONS = 3
_SPIN_CPU_SECONDS = 0.3  # On a crowded machine a rank may have got less than shows what it does.
_POLLING_THREADS = re.compile(r"gloo_|pt_gloo|pt_nccl|pt_tcpstore|NCCL")
_LIBRARY_PHASES = {
    "is writing a profile": re.compile(r"/torch/profiler/"),
    "is compiling": re.compile(
        r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile)|utils/cpp_extension)"
        r"|/triton/(compiler/|runtime/(autotuner|build))"
    ),
    "is at a checkpoint": re.compile(
        r"/torch/(serialization|distributed/checkpoint/)|/safetensors/"
    ),
}
_FUNCTION_PHASES = {
    "is compiling": re.compile(r"(?<![a-z])compil(e|ing|ation)(?![a-z])"),
    "is at a checkpoint": re.compile(
        r"(?<![a-z])(checkpoints?|ckpt|sav(e|ing))(?![a-z]|.*forward)"
    ),
    "is evaluating": re.compile(r"(?<![a-z])(eval(uat[a-z]+)?|val(idat[a-z]+)?)(?![a-z])"),
}


class Status(NamedTuple):
    """A process or a thread, as /proc gives it."""

    name: str
    state: str
    parent: int
    cpu_s: float
    children_cpu_s: float  # Of those that have ended.
    memory_bytes: int
    wait_status: int  # Known from its end until its parent has collected it.


def status_of(path: str | int) -> Status | None:
    try:
        name, _, rest = Path(f"/proc/{path}/stat").read_text(errors="replace").rpartition(")")
        state, *words = rest.split()
        numbers, hertz = list(map(int, words)), os.sysconf("SC_CLK_TCK")
        return Status(
            name.partition("(")[2],
            state,
            numbers[0],
            sum(numbers[10:12]) / hertz,
            sum(numbers[12:14]) / hertz,
            numbers[20] * os.sysconf("SC_PAGE_SIZE"),
            numbers[48] if len(numbers) > 48 else 0,
        )
    except (OSError, ValueError, IndexError):
        return None


def threads_of(pid: int | str) -> dict[int, Status]:
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return {int(t): status for t in threads if (status := status_of(f"{pid}/task/{t}"))}
    return {}


class Sample(NamedTuple):
    time: float
    state: str
    cpu_s: float
    children_cpu_s: float
    file_bytes: int
    memory_bytes: int
    stack: Stack


class Processes:
    """One look at all of the node's, since a rank's children do some of its work."""

    def __init__(self) -> None:
        pids = map(int, filter(str.isdecimal, os.listdir("/proc")))
        self._all = {pid: status for pid in pids if (status := status_of(pid))}
        self._children = defaultdict(list)
        for pid, status in self._all.items():
            self._children[status.parent].append(pid)

    def sample(self, now: float, pid: int, reporter: int, stack: Stack) -> Sample | None:
        if not (own := self._all.get(pid)):
            return None
        below = list(self._children[pid])
        for child in below:  # The list grows by a generation at a time.
            below += self._children[child]
        children = sum(self._all[p].cpu_s + self._all[p].children_cpu_s for p in below)
        return Sample(
            now,
            own.state,
            own.cpu_s - _polling_cpu_s(pid, reporter),
            children + own.children_cpu_s,
            sum(map(_file_bytes, [pid, *below])),
            own.memory_bytes,
            stack,
        )


def _polling_cpu_s(pid: int, reporter: int) -> float:
    return sum(
        status.cpu_s
        for thread, status in threads_of(pid).items()
        if thread == reporter or _POLLING_THREADS.match(status.name)
    )


def _file_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        counts = re.findall(r"^[rw]char: (\d+)", Path(f"/proc/{pid}/io").read_text(), re.MULTILINE)
        return sum(map(int, counts))
    return 0


def phase_of(stack: Stack) -> str:
    """What the names on a stack say that it is doing, if that is known to take long."""
    for file, _, function in stack:
        in_torch = "/torch/" in file
        for phase, pattern in _LIBRARY_PHASES.items():
            if pattern.search(file):
                return phase
        for phase, pattern in {} if in_torch else _FUNCTION_PHASES.items():
            if pattern.search(function.lower()):
                return phase
    return ""


class Activity(NamedTuple):
    progress: Progress
    doing: str  # To follow "Rank 3".
    transfers: bool = False  # It reads or writes, as also in a long collective of gloo's.


def _is_busy(samples: Sequence[Sample]) -> bool:
    first, last = samples[0], samples[-1]
    wants_core = 2 * sum(sample.state == "R" for sample in samples) > len(samples)
    return wants_core or last.cpu_s - first.cpu_s > _BUSY_CORES * (last.time - first.time)


def is_starved(samples: Sequence[Sample]) -> bool:
    return samples[-1].state == "R" and samples[-1].cpu_s - samples[0].cpu_s < _SPIN_CPU_SECONDS


def activity_of(samples: Sequence[Sample], *, answers: bool, yields: bool) -> Activity:
    """`answers`: its Python threads take turns. `yields`: the script leaves the GIL by itself."""
    if len(samples) < 2:
        return Activity("patient", "has not been seen for long enough")
    first, last = samples[0], samples[-1]
    seconds, phase = last.time - first.time, phase_of(last.stack)
    stacks = [sample.stack for sample in samples if sample.stack]
    is_busy = _is_busy(samples)
    has_moved = len(set(map(tuple, stacks))) > 1
    if (rate := (last.file_bytes - first.file_bytes) / seconds) > _LOGGING_A_SECOND:
        progress: Progress = "advancing" if has_moved or rate > _GROWTH_A_SECOND else "patient"
        return Activity(progress, phase or "reads or writes data", transfers=True)
    if (last.children_cpu_s - first.children_cpu_s) / seconds > _BUSY_CORES:
        return Activity("patient", phase or "has child processes at work")
    if is_busy:
        grows = (last.memory_bytes - first.memory_bytes) / seconds > _GROWTH_A_SECOND
        is_varied = len({stack[0][::2] for stack in stacks}) >= _VARIED_FUNCTIONS
        if grows or is_varied or (yields and has_moved):
            return Activity("advancing", phase or "computes")
        if yields or is_starved(samples):
            return Activity("patient", phase or "computes")
    if phase:
        return Activity("patient", phase)
    if last.state == "D":
        return Activity("patient", "waits in the kernel, as for a disk or a network file system")
    if not answers:
        return Activity("stuck", "holds the GIL")
    return Activity("stuck", "spins in a loop of Python" if is_busy else "does no work")
