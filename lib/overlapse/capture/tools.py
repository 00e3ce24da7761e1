"""Finding NVIDIA's profiler plugins, and the variables that make each tool write."""

import os
import re
import resource
from collections.abc import Sequence
from pathlib import Path

from overlapse.capture.options import PLUGINS
from overlapse.core.errors import OverlapseError
from overlapse.core.machine import available_memory

_DEEPEST = 4  # Folders below NCCL_PATH.
_LONGEST_PATH = 254  # NCCL cuts a plugin's name there.
# Groups, calls, kernel channels and API events. Network steps take far more memory.
_EVENT_MASK = 1 | 2 | 4 | 64 | 256 | 512 | 1024 | 2048
_MOST_CALLS = 1024
_COMMUNICATORS = 16
# Cheap, and more than the calls: an API event without its call then shows that one was dropped.
_API_EVENTS = 16384
_CHANNELS = 32  # The example profiler writes past its arrays beyond that.


class Plugin:
    """A built plugin. Its version shows in the names that its file holds."""

    def __init__(self, tool: str, nccl_path: str | os.PathLike[str] | None) -> None:
        self.tool, self.path = tool, _find(tool, nccl_path)
        try:
            self._content = self.path.read_bytes()
        except OSError as error:
            raise OverlapseError(f"cannot read {self.path}: {error.strerror}") from None
        self.interface = max(
            map(int, re.findall(rb"ncclProfiler_v(\d+)\0", self._content)), default=0
        )
        if not self._content.startswith(b"\x7fELF") or not self.interface:
            raise OverlapseError(f"{self.path} is not a profiler plugin of NCCL. Build it again.")

    @property
    def keeps_only_the_latest(self) -> bool:
        return self.tool == "inspector" and b"DUMP_COLL_RING_SIZE" not in self._content

    def variables(self, folder: Path) -> dict[str, str]:
        """The user's own values stand, except for where the files go and in what form."""
        fixed = self._loading()
        # From 2.29.2 a broadcast otherwise takes a path that tells no profiler.
        wanted: dict[str, object] = {"NCCL_ALLGATHERV_ENABLE": 0}
        if self.tool == "inspector":
            always = {"ENABLE": "1", "DUMP_THREAD_ENABLE": "1", "PROM_DUMP": "0"}
            fixed |= {f"NCCL_INSPECTOR_{name}": value for name, value in always.items()}
            fixed["NCCL_INSPECTOR_DUMP_DIR"] = str(folder)
            interval_us = 20 if self.keeps_only_the_latest else 500
            wanted |= {
                "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS": interval_us,
                "NCCL_INSPECTOR_DUMP_VERBOSE": 1,
                "NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES": 0,
                # It times only calls on the first channels, and would drop the others unmarked.
                "NCCL_INSPECTOR_REQUIRE_KERNEL_TIMING": 0,
            }
        else:
            fixed["NCCL_PROFILE_DUMP_FILE"] = str(folder / "trace")
            wanted |= {
                f"NCCL_PROFILE_{name}_POOL_SIZE": size for name, size in self._pools().items()
            }
            wanted |= {
                "NCCL_PROFILE_EVENT_MASK": _EVENT_MASK,
                "NCCL_MAX_CTAS": _CHANNELS,
                "NCCL_MAX_P2P_NCHANNELS": _CHANNELS,
            }
        return {name: os.environ.get(name) or str(value) for name, value in wanted.items()} | fixed

    def _loading(self) -> dict[str, str]:
        """NCCL 2.27.3, whose interface is v4, takes only a name."""
        if self.interface != 4 and len(os.fsencode(self.path)) <= _LONGEST_PATH:
            return {"NCCL_PROFILER_PLUGIN": str(self.path)}
        folders = filter(None, [str(self.path.parent), os.environ.get("LD_LIBRARY_PATH")])
        return {"NCCL_PROFILER_PLUGIN": self.path.name, "LD_LIBRARY_PATH": ":".join(folders)}

    def _pools(self) -> dict[str, int]:
        """Pools are barely touched, but Linux will not fork once adjacent ones exceed its memory.

        Each communicator has its own.
        """
        call_bytes = 755 * 10**6 if self.interface == 5 else 24 * 10**6
        room_bytes = available_memory()
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            room_bytes = min(room_bytes, limit)
        calls = max(1, min(_MOST_CALLS, room_bytes // _COMMUNICATORS // call_bytes))
        cheap = ("GROUP", "GROUP_API", "COLL_API", "P2P_API", "KERNEL_LAUNCH")
        pools = dict.fromkeys(cheap, _API_EVENTS) | {"COLL": calls, "P2P": 4 * calls}
        # Before v5 a call hangs from its group, and is freed only when that is used again.
        return pools | ({"GROUP": calls} if self.interface < 5 else {})


def passes(tools: Sequence[str]) -> list[list[str]]:
    """NCCL loads one profiler plugin at a time. The other tools go with the first."""
    later = [tool for tool in tools if tool in PLUGINS][1:]
    return [[tool for tool in tools if tool not in later], *([tool] for tool in later)]


def log_variables(folder: Path, subsystems: str) -> dict[str, str]:
    return {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": subsystems,
        "NCCL_DEBUG_FILE": f"{str(folder).replace('%', '%%')}/nccl-%h-%p.log",
    }


def _find(tool: str, nccl_path: str | os.PathLike[str] | None) -> Path:
    name = f"libnccl-profiler-{tool}.so"
    root = nccl_path or os.environ.get("NCCL_PATH")
    if root:
        root = Path(root).expanduser().absolute()
        if not root.is_dir():
            raise OverlapseError(f"NCCL_PATH is {root}, which is not a folder")
        for depth in range(_DEEPEST + 1):
            # Up to 2.27.3 the example's file has no name of its own.
            for pattern in (name, f"{tool}/libnccl-profiler.so"):
                if found := sorted(root.glob("*/" * depth + pattern)):
                    return found[0]
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    for path in (
        Path(os.environ.get("NCCL_PROFILER_PLUGIN", "")),
        *(Path(f, name) for f in folders),
    ):
        if path.name == name and path.is_file():
            return path.absolute()
    cause = f"there is no {name} under {root}" if root else f"{tool} needs NVIDIA's {name}"
    raise OverlapseError(
        f"{cause}. In NCCL's source, run make in plugins/profiler/{tool} (ext-profiler/{tool} "
        "before 2.29.7), and set NCCL_PATH or --nccl-path to the source's folder."
    )
