"""Running the user's command with the plugin in NCCL, and overlapse in each of its ranks."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from overlapse._errors import OverlapseError
from overlapse._machine import Machine, overrides
from overlapse.formats._policy import read_policy
from overlapse.launch._command import run_command
from overlapse.launch._detect import advice, detect, library_file
from overlapse.launch._shared_gpu import gpu_environment, preloading
from overlapse.online._options import VARIABLE, Effort, Options
from overlapse.tuner._build import plugin_path

_BOOT = Path(__file__).parents[1] / "online" / "boot"
_SHARING = ("gpu_uuid", "sharing", "mps", "channel_cap", "nccl_library")


class Ended(NamedTuple):
    status: int
    joined: bool  # Whether a rank on this node called init_process_group.
    owner: str  # What rank 0 writes to the manifest, if this command started it.


def run_attached(
    command: Sequence[str],
    *,
    policy_file: str | os.PathLike[str] | None,
    effort: Effort | None = None,
    out: Path | None = None,
    ranks_per_gpu: int | None = None,
    nccl_library: str | None = None,
) -> Ended:
    variables = _plugin_variables(policy_file)
    shared = _shared_gpu(command, ranks_per_gpu, nccl_library)
    if nccl_library and not shared:
        variables["LD_PRELOAD"] = preloading(library_file(nccl_library))
    notes = [] if effort else overrides()  # A tuned job logs its own.
    if shared:
        notes += [f"{shared.label}. Every rank gets LOCAL_RANK=0."]
        notes += [note for note in advice(shared) if note not in overrides()]
    for note in notes:
        print(f"overlapse: {note}", file=sys.stderr, flush=True)
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="overlapse-"))
        if shared:
            variables |= stack.enter_context(gpu_environment(shared))
        options = Options(
            plugin=variables["NCCL_TUNER_PLUGIN"],
            scratch=scratch,
            effort=effort,
            out=str(out or ""),
            sharing={name: getattr(shared, name) for name in _SHARING} if shared else {},
        )
        paths = filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")])
        variables |= {VARIABLE: options.to_text(), "PYTHONPATH": os.pathsep.join(paths)}
        status = run_command(command, os.environ | variables)
        return Ended(status, Path(scratch, "joined").exists(), Path(scratch).name)


def _plugin_variables(policy_file: str | os.PathLike[str] | None) -> dict[str, str]:
    """NCCL loads one tuner, so another in the environment is a conflict for the user to settle."""
    other = os.environ.get("NCCL_TUNER_PLUGIN", "")
    if other and other.lower() != "none" and "overlapse" not in os.path.basename(other):
        raise OverlapseError(
            f"another tuner plugin is set: NCCL_TUNER_PLUGIN={other}. NCCL loads only one, so "
            "unset it to use overlapse's, and compare against it in a separate run."
        )
    variables = {}
    if policy_file is None:
        policy_file = os.environ.get("NCCL_TUNER_CONFIG_FILE") or None
    if policy_file is not None:
        if any(rule.registered is not None for rule in read_policy(policy_file).rules):
            print(
                f"overlapse: {policy_file} depends on whether a buffer is registered, which each "
                "rank works out for itself. The job will HANG if they ever differ.",
                file=sys.stderr,
            )
        variables["NCCL_TUNER_CONFIG_FILE"] = os.path.abspath(policy_file)
    return variables | {"NCCL_TUNER_PLUGIN": str(plugin_path())}


def local_ranks(command: Sequence[str]) -> int:
    """How many ranks a torchrun command line starts on a single node; 1 if it does not say."""
    line = " ".join(command)
    nodes = re.search(r"--nnodes[= ](\S+)", line)
    ranks = re.search(r"--nproc[-_]per[-_]node[= ]([0-9]{1,6})\b", line)
    return int(ranks[1]) if ranks and (not nodes or nodes[1] in ("1", "1:1")) else 1


def _shared_gpu(command: Sequence[str], asked: int | None, library: str | None) -> Machine | None:
    """The machine, if the command's ranks have to share its one GPU."""
    if asked is not None and (type(asked) is not int or asked < 1):
        raise OverlapseError(f"ranks_per_gpu must be a whole number of at least 1, not {asked!r}")
    ranks = asked or local_ranks(command)
    if ranks < 2 or not (asked or os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi")):
        return None
    try:
        machine = detect(ranks=ranks, nccl_library=library)
    except OverlapseError:
        if asked:
            raise
        return None  # The job may not want a GPU at all, and will speak for itself if it does.
    if asked and not machine.sharing:
        raise OverlapseError(
            f"{asked} ranks can share a GPU only where torch sees exactly one. Name one in "
            "CUDA_VISIBLE_DEVICES, or leave out --ranks-per-gpu."
        )
    return machine if machine.sharing else None
