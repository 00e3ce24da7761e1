"""Choosing where ranks run: a GPU each, one shared GPU, or CPUs."""

import contextlib
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from overlapse.core.errors import OverlapseError
from overlapse.core.files import cache_folder, write_json
from overlapse.core.machine import Machine, cores, cpu_name, overrides
from overlapse.launch import shared_gpu
from overlapse.launch.guard import MPS_CONTROL

PROBE_CACHE = "_OVERLAPSE_PROBE_CACHE"
_SHARES_A_GPU_FROM = (2, 30)


def detect(
    backend: str = "auto",
    ranks: int | None = None,
    nccl_library: str | None = None,
    mps: bool = True,
) -> Machine:
    library = None if nccl_library is None else library_file(nccl_library)
    machine = choose(probe(library), backend, ranks, library, mps)
    newer = _newer_nccl_folder() / "nvidia/nccl/lib/libnccl.so.2"
    if machine.sharing == "sockets" and library is None and newer.exists():
        machine = choose(probe(str(newer)), backend, ranks, str(newer), mps)
    return machine


def choose(
    found: dict[str, Any], backend: str, ranks: int | None, library: str | None, mps: bool
) -> Machine:
    """Decide from what `probe` found."""
    gpus = found["gpus"] if found["nccl"] else []
    host = {name: found[name] for name in ("torch", "cuda", "python")}
    host |= {"cpu": found.get("cpu") or cpu_name(), "cores": found.get("cores") or cores()}
    if backend == "gloo" or not gpus:
        if backend == "nccl" or library:
            cause = "sees no GPU" if found["nccl"] else "is built without NCCL"
            raise OverlapseError(
                f"NCCL was asked for, but {'the backend is gloo' if gpus else f'torch {cause}'}. "
                "Leave out backend and nccl_library to use what this machine has."
            )
        return Machine(backend="gloo", ranks=ranks or 2, **host)
    ranks = ranks or max(2, len(gpus))
    host |= {"gpu": gpus[0]["name"], "nccl": found["nccl"], "nccl_library": library}
    if ranks <= len(gpus):
        return Machine(backend="nccl", ranks=ranks, mps=shared_gpu.mps_is_running(), **host)
    if len(gpus) > 1:
        raise OverlapseError(
            f"{ranks} ranks do not fit on {len(gpus)} GPUs. Ask for fewer, or name one GPU in "
            "CUDA_VISIBLE_DEVICES for them all to share."
        )
    if ranks > shared_gpu.MOST_RANKS:
        raise OverlapseError(f"at most {shared_gpu.MOST_RANKS} ranks can share a GPU, not {ranks}")
    version = tuple(map(int, found["nccl"].split(".")))
    return Machine(
        backend="nccl",
        ranks=ranks,
        gpu_uuid=gpus[0]["uuid"],
        sharing="memory" if version >= _SHARES_A_GPU_FROM else "sockets",
        mps=shared_gpu.mps_is_running() or (mps and shutil.which(MPS_CONTROL) is not None),
        channel_cap=shared_gpu.channel_cap(ranks),
        **host,
    )


def advice(machine: Machine) -> list[str]:
    """What the user could do to get more telling times here."""
    lines = []
    if machine.backend == "gloo" and shutil.which("nvidia-smi") and not machine.cuda:
        lines.append(f"torch {machine.torch} is a CPU build. Install a CUDA build to use NCCL.")
    if machine.sharing == "sockets":
        package = f"nvidia-nccl-cu{(machine.cuda or '13').split('.')[0]}>=2.30"
        command = ["pip", "install", "--no-deps", "--target", str(_newer_nccl_folder()), package]
        lines.append(
            f"NCCL {machine.nccl} can share a GPU only over slow sockets. For 2.30 or later, which "
            f"overlapse then finds by itself: {shlex.join(command)}"
        )
    if machine.sharing and not machine.mps:
        lines.append(
            "Without MPS the ranks take turns on the GPU: the times mostly measure those turns."
        )
    return lines + (overrides() if machine.backend == "nccl" else [])


@contextlib.contextmanager
def shared_probe() -> Iterator[None]:
    """Within this, `probe` asks torch only once."""
    with tempfile.TemporaryDirectory(prefix="overlapse-") as folder:
        os.environ.setdefault(PROBE_CACHE, folder)
        try:
            yield
        finally:
            if os.environ[PROBE_CACHE] == folder:
                del os.environ[PROBE_CACHE]


def probe(library: str | None) -> dict[str, Any]:
    """What torch finds on this node."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return remembered(f"GPUs {visible}, {library}", lambda: ask_torch(library))


def remembered(key: str, ask: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Starting torch takes seconds, so a study's notebooks share one answer."""
    if PROBE_CACHE not in os.environ:
        return ask()
    path = Path(os.environ[PROBE_CACHE], hashlib.sha256(key.encode()).hexdigest())
    if not path.exists():
        write_json(path, ask())
    found: dict[str, Any] = json.loads(path.read_text())
    return found


def ask_torch(library: str | None) -> dict[str, Any]:
    """In a process of its own, which alone has `library` preloaded."""
    preload = {"LD_PRELOAD": shared_gpu.preloading(library)} if library else {}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "overlapse.ranks.probe"],
            env=python_environment() | preload,
            capture_output=True,
            errors="replace",
            timeout=300,
        )
    except subprocess.TimeoutExpired:
        raise OverlapseError("torch did not list the GPUs in 5 minutes; try nvidia-smi") from None
    if done.returncode or (library and "cannot be preloaded" in done.stderr):
        cause = "\n".join(done.stderr.strip().splitlines()[-3:])
        raise OverlapseError(
            f"torch does not start{f' with {library}' if library else ''}: {cause}"
        )
    found: dict[str, Any] = json.loads(done.stdout.strip().splitlines()[-1])
    return found


def python_environment() -> dict[str, str]:
    """This process's variables, in which a new Python finds this same copy of overlapse."""
    home = str(Path(__file__).parents[2])
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    if home not in paths and Path(home).name not in ("site-packages", "dist-packages"):
        paths.insert(0, home)
    return dict(os.environ) | ({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})


def library_file(name: str) -> str:
    path = Path(name).expanduser().absolute()
    places = [path, *(path / lib / "libnccl.so.2" for lib in (".", "lib", "nvidia/nccl/lib"))]
    found = next((place for place in places if place.is_file()), None)
    if found is None:
        raise OverlapseError(f"nccl_library: {path} is not a libnccl.so.2 or a folder with one")
    if " " in str(found) or ":" in str(found):
        raise OverlapseError(
            f"nccl_library: LD_PRELOAD cannot name {found}; drop spaces and colons"
        )
    return str(found)


def _newer_nccl_folder() -> Path:
    return cache_folder() / "nccl"
