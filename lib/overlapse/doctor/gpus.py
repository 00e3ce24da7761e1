"""The GPUs, the links between them and MPS, as the driver's tools report them."""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping
from typing import Any

from overlapse.core.errors import OverlapseError
from overlapse.doctor.findings import Finding
from overlapse.launch.guard import MPS_CONTROL
from overlapse.launch.shared_gpu import mps_is_running

_FIELDS = (
    *("index", "uuid", "name", "driver_version", "memory.used", "memory.total"),
    *("utilization.gpu", "compute_mode", "pcie.link.width.current", "pcie.link.width.max"),
)
_LINKS = {
    "PIX": "one PCIe switch",
    "PXB": "several PCIe switches",
    "PHB": "a CPU's PCIe bridge",
    "NODE": "two of a CPU's PCIe bridges",
    "SYS": "the link between CPUs",
}
_BUSY_MIB, _BUSY_PCT = 2048, 10


def nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OverlapseError(f"nvidia-smi did not answer: {error}") from None
    if done.returncode:
        raise OverlapseError(f"nvidia-smi failed: {' '.join((done.stdout + done.stderr).split())}")
    return done.stdout


def list_gpus() -> str:
    return nvidia_smi(f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits")


def check_gpus(
    listing: str, found: Mapping[str, Any], environment: Mapping[str, str]
) -> list[Finding]:
    """Hold what the driver lists against what torch finds."""
    lines = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    gpus = [dict(zip(_FIELDS, line, strict=True)) for line in lines if len(line) == len(_FIELDS)]
    seen, visible = found["gpus"], environment.get("CUDA_VISIBLE_DEVICES")
    if not gpus and not seen:
        return [Finding("note", "GPUs", "none: collectives run on CPUs through gloo")]
    names = Counter(gpu["name"] for gpu in seen or gpus)
    text = ", ".join(f"{count} x {name}" for name, count in names.items())
    text += f", driver {gpus[0]['driver_version']}" if gpus else ""
    if not seen:
        cause = f"The driver may be too old for CUDA {found['cuda']}."
        if not found["cuda"]:
            cause = "It is a CPU build; install a CUDA build."
        elif visible is not None:
            cause = f"Check CUDA_VISIBLE_DEVICES, which is {visible!r}. {cause}"
        return [Finding("FAILED", "GPUs", f"{text}, and torch sees none. {cause}")]
    findings = [Finding("ok", "GPUs", text)]
    if len(seen) < len(gpus):
        cause = "" if visible is None else f", since CUDA_VISIBLE_DEVICES is {visible!r}"
        findings.append(Finding("note", "GPUs", f"torch sees {len(seen)} of {len(gpus)}{cause}"))
    doubts = ["They are of different kinds, and the slowest sets the pace."] * (len(names) > 1)
    if visible and len(visible.split(",")) > len(seen):
        doubts.append(
            f"CUDA_VISIBLE_DEVICES names {len(visible.split(','))} and torch sees {len(seen)}: "
            "CUDA stops at the first entry that is not a GPU."
        )
    for gpu in gpus:
        if gpu["uuid"] in {device["uuid"] for device in seen}:
            doubts += _doubts(gpu, alone=len(seen) == 1)
    return findings + [Finding("warning", "GPUs", doubt) for doubt in doubts]


def _doubts(gpu: Mapping[str, str], alone: bool) -> list[str]:
    number = {name: int(value) if value.isdecimal() else 0 for name, value in gpu.items()}
    name, doubts = f"GPU {gpu['index']}", []
    if number["memory.used"] > _BUSY_MIB or number["utilization.gpu"] > _BUSY_PCT:
        doubts.append(
            f"{name} is in use ({gpu['memory.used']} of {gpu['memory.total']} MiB, "
            f"{gpu['utilization.gpu']}% busy). Other work on it distorts every timing."
        )
    width, most = number["pcie.link.width.current"], number["pcie.link.width.max"]
    if 0 < width < most:
        doubts.append(f"{name} has {width} of its {most} PCIe lanes. Check this under load.")
    if gpu["compute_mode"] == "Prohibited" or (alone and "Exclusive" in gpu["compute_mode"]):
        doubts.append(f"{name} is in compute mode {gpu['compute_mode']}, which can refuse ranks.")
    return doubts


def check_links(matrix: str) -> list[Finding]:
    """From the output of `nvidia-smi topo -m`, which covers hidden GPUs too."""
    rows = [line.split() for line in re.findall(r"^GPU\d+\s.*", matrix, re.MULTILINE)]
    rows = [row[1:] for row in rows if "X" in row]
    links = Counter(link for index, row in enumerate(rows) for link in row[:index])
    if not links:
        return [Finding("note", "Links", "none to compare, with fewer than two GPUs")]
    text = "; ".join(
        f"{count} of {links.total()} pairs over "
        + (f"{link[2:]} NVLinks" if link.startswith("NV") else _LINKS.get(link, link))
        + f" ({link})"
        for link, count in links.most_common()
    )
    if all(link.startswith("NV") for link in links):
        return [Finding("ok", "Links", text)]
    return [Finding("note", "Links", f"{text}. A ring runs at the speed of its slowest link.")]


def check_mps(gpus: int, environment: Mapping[str, str]) -> Finding:
    if mps_is_running():
        pipes = environment["CUDA_MPS_PIPE_DIRECTORY"]
        return Finding("ok", "MPS", f"ranks use the daemon whose pipes are in {pipes}")
    if control := shutil.which(MPS_CONTROL):
        return Finding("ok", "MPS", f"{control}; started when ranks share a GPU")
    if gpus == 1:
        text = f"{MPS_CONTROL} is not on PATH, so ranks on this one GPU will only take turns"
        return Finding("warning", "MPS", text)
    return Finding("note", "MPS", "not installed; it matters only when ranks share a GPU")
