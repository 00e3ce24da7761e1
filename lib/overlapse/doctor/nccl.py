"""The NCCL library that torch really loads, and variables that are misspelt, unread or harmful.

NCCL ignores the first two in silence. What it reads and accepts is in the library's own strings.
"""

import difflib
import mmap
import os
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from overlapse.core.conditions import configured
from overlapse.core.redaction import harmless_value
from overlapse.doctor.findings import Finding
from overlapse.plugin.build import SOURCE
from overlapse.plugin.settings import ALGORITHMS, PROTOCOLS

_INTERFACE = re.compile(rb"ncclTunerPlugin_v(\d+)")
_VARIABLE = re.compile(rb"NCCL_[A-Z0-9_]+(?=\0)")
# To find slips in spelling on a machine with no NCCL to ask, such as a cluster's login node.
_COMMON = """
    ALGO BUFFSIZE CHECK_POINTERS COLLNET_ENABLE COMM_ID CONF_FILE CROSS_NIC CTA_POLICY CUMEM_ENABLE
    CUMEM_HOST_ENABLE DEBUG DEBUG_FILE DEBUG_SUBSYS GRAPH_DUMP_FILE GRAPH_FILE HOSTID IB_DISABLE
    IB_GID_INDEX IB_HCA IB_QPS_PER_CONNECTION IB_RETRY_CNT IB_SL IB_TC IB_TIMEOUT
    IGNORE_CPU_AFFINITY LAUNCH_MODE MAX_CTAS MAX_NCHANNELS MIN_CTAS MIN_NCHANNELS MNNVL_ENABLE
    MULTI_RANK_GPU_ENABLE NCHANNELS_PER_NET_PEER NET NET_GDR_LEVEL NET_GDR_READ NET_PLUGIN
    NSOCKS_PERTHREAD NTHREADS NVLS_ENABLE P2P_DISABLE P2P_LEVEL PROFILER_PLUGIN PROTO PXN_DISABLE
    RAS_ENABLE SHM_DISABLE SOCKET_FAMILY SOCKET_IFNAME SOCKET_NTHREADS TOPO_DUMP_FILE TOPO_FILE
    TUNER_PLUGIN
"""
COMMON = frozenset(f"NCCL_{name}" for name in _COMMON.split())
# For plugins, nccl-tests, builds and container images.
_FOR_OTHERS = re.compile(
    r"NCCL_(TUNER_(CONFIG_FILE|POLICY_FILE|SITE_PLUGIN)|(TESTS|INSPECTOR|PROFILE|OFI|SHARP|FASTRAK|GPUDIRECTTCPX)_\w+"
    r"|VERSION|HOME|ROOT|DIR|PATH|(ROOT|LIB|INCLUDE)_DIR|LIBRARY)"
)
_TORCHS = ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DESYNC_DEBUG", "ENABLE_TIMING")
_WHEN_ON = {
    "NCCL_P2P_DISABLE": "keeps traffic off NVLink and direct PCIe, so it goes through host memory",
    "NCCL_SHM_DISABLE": "sends traffic over the network wherever two GPUs have no direct link",
    "NCCL_IB_DISABLE": "gives up InfiniBand and RoCE, so nodes may talk over sockets",
    "NCCL_CHECK_POINTERS": "checks every buffer at every call, which slows small calls",
    "CUDA_LAUNCH_BLOCKING": "makes every kernel finish before the next starts: nothing overlaps",
    "TORCH_NCCL_BLOCKING_WAIT": "makes the host wait for each collective, which hinders overlap",
}
_CAPS = ("NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
_CHOICES = {"NCCL_ALGO": ALGORITHMS, "NCCL_PROTO": PROTOCOLS}
_LEVELS = ("NONE", "VERSION", "WARN", "ATTN", "INFO", "ABORT", "TRACE")


@dataclass(frozen=True)
class Library:
    path: Path
    version: str
    variables: frozenset[str]  # A superset: the names of some constants are among them.
    interfaces: frozenset[int]

    @classmethod
    def scan(cls, path: Path, version: str) -> Self:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            variables = frozenset(name.decode() for name in _VARIABLE.findall(data))
            return cls(path, version, variables, frozenset(map(int, _INTERFACE.findall(data))))


def check_library(library: Library, built_with: str | None) -> list[Finding]:
    text = f"{library.version}, from {library.path}"
    if built_with in (None, library.version):
        loaded = Finding("ok", "NCCL", text)
    elif _numbers(library.version) > _numbers(built_with):
        text += f". torch and its traces report {built_with}, with which it was built."
        loaded = Finding("note", "NCCL", text)
    else:
        text += (
            f". That is older than the {built_with} with which torch was built. Look for another "
            "NCCL in LD_PRELOAD, LD_LIBRARY_PATH and the installed packages."
        )
        loaded = Finding("warning", "NCCL", text)
    theirs = ", ".join(f"v{number}" for number in sorted(library.interfaces)) or "none"
    ours = set(map(int, _INTERFACE.findall((SOURCE / "plugin.c").read_bytes())))
    if shared := library.interfaces & ours:
        text = f"NCCL accepts interfaces {theirs}, and will use v{max(shared)} of the plugin"
        return [loaded, Finding("ok", "Tuner", text)]
    text = (
        f"The plugin has none of the interfaces that this NCCL accepts ({theirs}), so no setting "
        "can be forced or tuned. Use NCCL 2.22 or later."
    )
    return [loaded, Finding("FAILED", "Tuner", text)]


def _numbers(version: str | None) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version or "")]


def check_variables(environment: Mapping[str, str], library: Library | None) -> list[Finding]:
    known = library.variables if library else COMMON
    findings, sound = [], []
    for name, (value, where) in sorted(configured(environment).items()):
        if _FOR_OTHERS.fullmatch(name):
            continue
        if name in known or name in _WHEN_ON:
            shown = harmless_value(name, value.strip())
            doubts = [
                finding._replace(text=f"{name}={shown}{where} {finding.text}")
                for finding in _of_value(name, value.strip())
            ]
            sound += [] if doubts else [name]
            findings += doubts
        elif finding := _of_name(name, known, library):
            # The value is left out: this may be anyone's variable, and hold a secret.
            findings.append(finding._replace(text=f"{name}{where} {finding.text}"))
    if sound or not findings:
        text = f"nothing against {', '.join(sound)}" if sound else "none of NCCL's is set"
        findings.insert(0, Finding("ok", "Variables", text))
    return findings


def _warning(text: str) -> Finding:
    return Finding("warning", "Variables", text)


def _of_name(name: str, known: frozenset[str], library: Library | None) -> Finding | None:
    prefix, _, rest = name.strip().removeprefix("export ").upper().partition("_")
    if not name.startswith("NCCL_"):
        slip = difflib.SequenceMatcher(None, prefix, "NCCL").ratio() >= 0.75
        if slip and prefix[0] in "NC" and prefix != "CCL" and f"NCCL_{rest}" in known:
            return _warning(
                f"is not a variable that NCCL or torch reads. Did you mean NCCL_{rest}?"
            )
        return None
    if rest in _TORCHS:
        return _warning(f"is not read by NCCL. It is torch's old name for TORCH_{name}.")
    if rest in ("TIMEOUT", "TIMEOUT_MS", "TIMEOUT_S", "SOCKET_TIMEOUT"):
        return _warning("is not read by NCCL. Pass timeout= to init_process_group.")
    stems = [other.removeprefix("NCCL_") for other in known]
    close = difflib.get_close_matches(rest, stems, 1, 0.8)
    start = sorted((s for s in stems if f"NCCL_{s}" in COMMON and rest.startswith(s)), key=len)
    close = close or [stem for stem in start if "_" not in rest[len(stem) :]][-1:]
    guess = f" Did you mean NCCL_{close[0]}?" if close else ""
    if library:
        return _warning(f"is not read by NCCL {library.version}, unless a plugin reads it.{guess}")
    text = f"is not a common name, and no NCCL is here to check it against.{guess}"
    return Finding("warning" if guess else "note", "Variables", text)


def _of_value(name: str, value: str) -> Iterator[Finding]:
    if not value:
        return
    number = re.match(r"[-+]?\d{1,18}", value)
    numeric = name.endswith(("_DISABLE", "_ENABLE", "_NCHANNELS", "_CTAS", "_BUFFSIZE"))
    if numeric and not re.fullmatch(r"[-+]?\d+|0x[0-9a-f]+", value, re.IGNORECASE):
        yield _warning(f"is read as {number[0] if number else 0}: NCCL takes only plain numbers.")
    elif name in _WHEN_ON and number and int(number[0]):
        yield _warning(f"{_WHEN_ON[name]}.")
    elif name in _CAPS and number and 0 < int(number[0]) < 64:
        yield _warning("caps the channels of every call, and no policy can exceed it.")
    elif name in _CHOICES:
        names = [choice.replace("_", "") for choice in _CHOICES[name]]
        asked = re.split(r"[,;]", re.sub(r"\w+:|\^", "", value))
        if unknown := [word for word in asked if word and word.lower() not in names]:
            text = f"fails from NCCL 2.24 on: {unknown[0]!r} is none of {', '.join(names)}."
            yield Finding("FAILED", "Variables", text)
        else:
            yield _warning("overrides NCCL's own choice and any policy, at every size.")
    elif name == "NCCL_DEBUG" and value.upper() not in _LEVELS:
        yield _warning(f"logs nothing: the levels are {', '.join(_LEVELS)}.")
    elif (name, value.upper()) in (("NCCL_P2P_LEVEL", "LOC"), ("NCCL_P2P_LEVEL", "0")):
        yield _warning(f"{_WHEN_ON['NCCL_P2P_DISABLE']}.")
    elif name == "NCCL_DEBUG_SUBSYS" and re.search(
        r"^(?!\^).*\b(ALL|COLL|TUNING)\b", value.upper()
    ):
        yield Finding("note", "Variables", "logs every call under NCCL_DEBUG=INFO, at a cost.")
    elif name == "NCCL_SOCKET_IFNAME" and not _interfaces(value):
        have = ", ".join(interface for _, interface in socket.if_nameindex())
        yield Finding("FAILED", "Variables", f"matches no interface here; there are {have}.")
    elif name.endswith(("_PLUGIN", "TOPO_FILE")) and _is_missing(value):
        yield _warning("names a file that does not exist.")


def _is_missing(value: str) -> bool:
    """Other forms are for the dynamic linker to find."""
    return value.startswith("/") and "," not in value and not os.path.exists(value)


def _interfaces(value: str) -> list[str]:
    """Entries are prefixes. A leading = makes them whole names, and ^ leaves them out."""
    exclude, value = value.startswith("^"), value.removeprefix("^")
    exact, wanted = value.startswith("="), value.removeprefix("=").split(",")
    starts = [entry.partition(":")[0] for entry in wanted if entry]
    return [
        name
        for _, name in socket.if_nameindex()
        if exclude != any(name == start if exact else name.startswith(start) for start in starts)
    ]
