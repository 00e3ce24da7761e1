"""Where a measurement ran. Every figure and table carries its label."""

import contextlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from overlapse.core.errors import OverlapseError


@dataclass(frozen=True, kw_only=True)
class Machine:
    backend: str  # nccl or gloo; a user's job may have another.
    ranks: int
    nodes: int = 1
    gpu: str | None = None
    gpu_uuid: str | None = None  # Of the GPU that the ranks share.
    sharing: str | None = None  # How ranks on one GPU reach each other: memory or sockets.
    mps: bool = False
    channel_cap: int | None = None
    nccl: str | None = None  # As the loaded library reports it, which torch may not.
    nccl_library: str | None = None  # Set when it replaces torch's own.
    torch: str = ""
    cuda: str | None = None
    python: str = ""
    cpu: str = ""
    cores: int = 0
    source: str | None = None  # The files that were read in place of measuring.
    recorded: str | None = None  # The date, if the samples came with overlapse.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        try:
            if type(fields.get("ranks")) is not int:
                raise TypeError("ranks is missing or not a whole number")
            return cls(**fields)
        except TypeError as error:
            raise OverlapseError(f"the manifest's machine is damaged: {error}") from None

    @property
    def label(self) -> str:
        return f"{self._name}, recorded {self.recorded}" if self.recorded else self._name

    @property
    def _name(self) -> str:
        if self.source:
            return f"{self.ranks} x {self.gpu or 'unnamed device'}, from {self.source}"
        spread = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        if self.backend != "nccl":
            ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
            return f"{self.gpu or 'CPU'}, {self.backend}, {ranks}{spread}"
        if not self.sharing:
            return f"{self.ranks} x {self.gpu or 'GPU'}{spread}, NCCL {self.nccl}"
        label = f"{self.ranks} ranks sharing one GPU ({self.gpu}), NCCL {self.nccl}"
        if self.sharing == "sockets":
            label += " over sockets"
        return label if self.mps else f"{label}, time slices only"

    @property
    def device_name(self) -> str:
        """What was timed, at any rank count. A CPU or a shared GPU must not pass for a GPU."""
        name = self.gpu or ("unknown" if self.source else "CPU-gloo")
        return f"{name}-shared" if self.sharing else name

    @property
    def limits(self) -> list[str]:
        """What a reader must know before trusting times from this machine."""
        if self.source:
            return [
                "These times were read from files. Their runs were not shuffled or paired, so "
                "they carry no intervals, and any drift between them counts as a difference."
            ]
        if self.backend == "gloo" and not self.gpu:
            return [
                "The collectives and the overlap are real, but they ran on CPUs through gloo. "
                "They say nothing about NCCL or its settings."
            ]
        if not self.sharing:
            return []
        limits = [
            "The ranks share one GPU, so they share its SMs and no NVLink is involved. The results "
            "show how NCCL's kernels and compute contend, and say nothing certain about several "
            f"GPUs. 'Default' is NCCL's own choice under a cap of {self.channel_cap} channels."
        ]
        if self.sharing == "sockets":
            limits.append(
                f"NCCL {self.nccl} refuses two ranks on one GPU, so they pose as separate nodes "
                "and talk over loopback sockets. That link is slow, and channels matter little."
            )
        if not self.mps:
            limits.append(
                "Without MPS the ranks take turns on the GPU. The times mostly measure that: "
                "good for checking that things work, and for nothing else."
            )
        return limits


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    """Bytes of main memory, within the limit of a container or a batch job."""
    known = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError, IndexError):
        info = Path("/proc/meminfo").read_text()
        known.append(1024 * int(info.partition("MemAvailable:")[2].split()[0]))
    with contextlib.suppress(OSError, ValueError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        known.append(int(Path(f"/sys/fs/cgroup{group}/memory.max").read_text()))
    return min(known)


def spare_memory() -> int:
    """A rank's share of half the available main memory."""
    return available_memory() // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def overrides() -> list[str]:
    """A sentence for each variable in this process that takes a choice away from any tuner."""
    return [
        f"{name}={os.environ[name]} is set and overrides overlapse: NCCL uses no other {what}, "
        "whatever a policy says. Channel counts still apply."
        for name, what in (("NCCL_ALGO", "algorithm"), ("NCCL_PROTO", "protocol"))
        if os.environ.get(name)
    ]


def nccl_version(code: int) -> str:
    """From the number that NCCL gives, which had a digit less before 2.9."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
