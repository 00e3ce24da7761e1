"""A log's warnings and errors: like ones counted together, and what they mean."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from overlapse.core.commands import inert
from overlapse.core.log_lines import ENDED, FAILED, REPEATED

_MOST_NAMES, _MOST_QUOTES, _MOST_ADDRESSES, _LONGEST_QUOTE = 4, 3, 4096, 400
_ADDRESS = r"(?:\d{1,3}\.){3}\d{1,3}|[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){2,7}(?:%[\w.]+)?(?![\w.:])"
# What differs between like warnings. An error's code is matched first, so that it stays.
_DETAIL = re.compile(
    r"(?=[-:\da-fsr]|(?<=/nccl-))(?:"  # Only for speed.
    r"((?:error|err|status|failure|retcode|returned|errno|exitcode:)[ =]-?\d+\b)"
    rf"|(?<![\w.])((?:::ffff:)?{_ADDRESS})"
    r"|((?<=/nccl-)[\w-]+|\b0x[0-9a-f]+|(?<![\w.])-?\d[\da-f.]*\b))"
)
_PEER = re.compile(
    r"(?:peer|[Cc]onnect to|from) (?:\[\d+\] )?([\w.:%-]+?)(?:<\d+>|(?<=\d)(?= with| failed|$))"
)


class Cause(NamedTuple):
    """Something that a log shows to be wrong."""

    kind: Literal["failure", "effect", "slow"]  # An effect is a failure whose cause is not logged.
    text: str
    advice: str
    quotes: tuple[str, ...] = ()  # The warnings that show it.

    def paragraph(self, *, quoted: bool) -> str:
        quotes = [f"  NCCL said: {quote}" for quote in self.quotes] if quoted else []
        return inert("\n".join([self.text, *quotes, f"  Next: {self.advice}"]))


class _Meaning(NamedTuple):
    pattern: str
    text: str  # {on} is " on HOSTS", {peer} the peers named, and {detail} the pattern's group.
    advice: str
    follows: bool = False  # Whether it is usually the result of another failure.


_COMPLETION = r"Got completion.*?(?:error |status=(?:\w+\()?)"
# The first that matches a message gives its meaning.
_MEANINGS = (
    _Meaning(
        r"^Error\b.*(?:/dev/shm|shared memory)|posix_fallocate failed|shm_open failed",
        "NCCL could not set up shared memory in /dev/shm{on}.",
        "Make /dev/shm larger: give Docker --shm-size=1g, or mount an emptyDir in memory there "
        "in Kubernetes.",
    ),
    _Meaning(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "Two ranks chose the same GPU{on}.",
        "Start one process for each GPU, and call torch.cuda.set_device(LOCAL_RANK) first.",
    ),
    _Meaning(
        r"(?:async|fatal) (?:error )?event.*: (port error|.*(?:fatal|catastrophic).*)",
        "A network adapter{on} reported a fault ({detail}).",
        "Check that host's link with ibstat and dmesg, and leave the host out until it is stable.",
    ),
    _Meaning(
        rf"{_COMPLETION}(1[23])\b",
        "RDMA transfers{on} got no answer from {peer} (completion error {detail}).",
        "Check that the peer's process was alive and its link up. If this happens at the start, "
        "test the path with ib_write_bw, and on RoCE check NCCL_IB_GID_INDEX and NCCL_IB_HCA.",
    ),
    _Meaning(
        rf"{_COMPLETION}(4|10|11)\b",
        "An adapter was denied access to memory in a transfer{on} with {peer} "
        "(completion error {detail}).",
        "PCIe ACS or the IOMMU often blocks GPUDirect RDMA. If NCCL_NET_GDR_LEVEL=LOC cures it, "
        "turn ACS off on both hosts.",
    ),
    _Meaning(
        rf"{_COMPLETION}5\b",
        "RDMA transfers{on} with {peer} were cancelled by an earlier error (completion error 5).",
        "Look for the first error in the logs of both hosts.",
        follows=True,
    ),
    _Meaning(
        rf"{_COMPLETION}(\d+)",
        "An RDMA transfer{on} with {peer} failed (completion error {detail}).",
        "Test the path between these hosts with ib_write_bw.",
    ),
    _Meaning(
        r"(ibv_(?:reg|create)_\w+) failed.*(?:Cannot allocate memory|temporarily unavailable)",
        "The network adapter could not lock memory{on} ({detail}).",
        "Make `ulimit -l` unlimited inside the job. Give Docker --ulimit memlock=-1.",
    ),
    _Meaning(
        r"ibv_modify_qp failed",
        "An RDMA connection could not be set up{on}.",
        "Name only adapters that reach each other in NCCL_IB_HCA. On RoCE, check "
        "NCCL_IB_GID_INDEX against show_gids.",
    ),
    _Meaning(
        r"Call to (ibv_(?:reg|create|alloc)_\w+) failed",
        "The network adapter's driver refused a request{on} ({detail}).",
        "Check `ulimit -l` inside the job and dmesg on the host. If NCCL_NET_GDR_LEVEL=LOC cures "
        "it, GPUDirect RDMA is at fault.",
    ),
    _Meaning(
        r"message truncated|Message truncated|collective mismatch",
        "A message{on} had another size than its receiver expected.",
        "Check that all ranks make the same calls with the same sizes, NCCL version and NCCL_* "
        "variables.",
    ),
    _Meaning(
        r"wrong (?:type|magic)|Mismatched NCCL version|mismatch in (?:rank count|info)",
        "A rank{on} met a peer that does not match it.",
        "Use the same NCCL version, network and rank count on every host.",
    ),
    _Meaning(
        r"no (?:socket )?interface found|No (?:IP|usable listening) interface",
        "NCCL found no network interface{on}.",
        "Set NCCL_SOCKET_IFNAME to an interface that `ip address` lists there, or unset it.",
    ),
    _Meaning(
        r"[Cc]onnect to \S+ (?:failed|returned)(?!.*retrying)|Connect: exceeded|connect timed out",
        "NCCL{on} could not connect to {peer}.",
        "If the peer was still running, set NCCL_SOCKET_IFNAME to an interface that joins all "
        "hosts, and open the firewall between them.",
    ),
    _Meaning(
        r"(?:Cuda|CUDA|HIP) failure.*out of memory|Failed to CUDA [cm]alloc",
        "NCCL ran out of GPU memory{on}.",
        "NCCL allocates outside PyTorch's pool. Lower the batch size, or stop other processes "
        "on the GPU.",
    ),
    _Meaning(
        r"Failed to find CUDA library",
        "NCCL could not find the driver's library (libcuda.so){on}.",
        "Add its folder to LD_LIBRARY_PATH, or start the container with its GPUs.",
    ),
    _Meaning(
        r"driver version is insufficient|driver is a stub|no kernel image|named symbol not found",
        "This build of NCCL does not suit the GPU or its driver{on}.",
        "Install a build for a CUDA version that the driver and the GPU support.",
    ),
    _Meaning(
        r"NVLink SHARP|\nnvls\.cc|system not yet initialized",
        "NCCL could not use the NVSwitch{on}.",
        "Check nvidia-fabricmanager on that host. NCCL_NVLS_ENABLE=0 avoids NVLink SHARP.",
    ),
    _Meaning(
        r"peer access is not supported|failed to peer with|P2P is disabled between NVLINK"
        r"|(?:cuda|hip)IpcGetMemHandle failed",
        "GPUs{on} could not reach each other directly.",
        "Check `nvidia-smi topo -p2p r`. NCCL_P2P_DISABLE=1 avoids direct transfers, at a cost.",
    ),
    _Meaning(
        r"(?:Cuda|CUDA|HIP) failure.*?'(.*(?:illegal|launch failure|device-side|ECC|NVLink).*?)'",
        "A GPU{on} had a fault: {detail}.",
        "NCCL may only have been the first to notice. Look for Xid lines in dmesg, and run with "
        "CUDA_LAUNCH_BLOCKING=1 to find the kernel.",
    ),
    _Meaning(
        r"(?:Cuda|CUDA|HIP) failure.*?'(.+?)'",
        "A call to the GPU's driver failed{on}: {detail}.",
        "Run `overlapse doctor` there, in the job's environment.",
    ),
    _Meaning(
        r"Too many open files",
        "NCCL ran out of file descriptors{on}.",
        "Raise `ulimit -n` inside the job.",
    ),
    _Meaning(
        r"(?:Error: )?[Nn]etwork (.+) not found|Failed to initialize any NET plugin",
        "NCCL could not start the network that it was told to use{on}.",
        "Unset NCCL_NET, or give the job that network's adapters and plugin.",
    ),
    _Meaning(
        r"Connection (?:closed|reset) by|Broken pipe|remote process exit",
        "NCCL{on} lost its connection to {peer}.",
        "The peer probably ended first. Read the end of its output, and its dmesg.",
        follows=True,
    ),
)
# Jobs that run well log these, or else they only repeat the warning before them.
_NO_FAILURE = re.compile(
    r"libibverbs|NET/OFI .*(?:initializ|provider|supported)|NET plugin|real path|NUMA auto|"
    r"^Missing \"|non-fatal|async (?:error )?event|retrying|Unable to open device|lib wrapper|"
    r"\[(?:Proxy )?Service|Socket recv failed|Attempt to use communicator"
)
_RERUN = "Run it again with NCCL_DEBUG=INFO, and read the output of every host."


@dataclass
class Alike:
    """Messages that differ only in numbers and addresses."""

    first: str
    source: str  # The file of NCCL's code that logged it.
    parts: list[str | None]  # The first one's, with * for those that differ in others.
    hosts: Counter[str] = field(default_factory=Counter)
    peers: Counter[str] = field(default_factory=Counter)

    def match(self, meaning: _Meaning) -> re.Match[str] | None:
        return re.search(meaning.pattern, f"{self.first[:1024]}\n{self.source}")

    @property
    def text(self) -> str:
        text = "".join(filter(None, self.parts))
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


class Messages:
    """Messages in the order in which each kind first appeared."""

    def __init__(self) -> None:
        self.kinds: dict[tuple[str | None, ...], Alike] = {}

    def counter(self, host: str, text: str, source: str) -> Callable[[], None]:
        """What to call each time that this host logs this text."""
        parts = _DETAIL.split(text)  # The words, then a code, an address or a number, and so on.
        key = (*parts[::4], *parts[1::4])
        if (alike := self.kinds.get(key)) is None:
            alike = self.kinds[key] = Alike(text, source, [*parts])
        for place, (old, new) in enumerate(zip(alike.parts, parts, strict=True)):
            if old != new:
                alike.parts[place] = old and "*"
        peers = _PEER.findall(text)[:1] if len(alike.peers) < _MOST_ADDRESSES else []

        def count() -> None:
            alike.hosts[host] += 1
            for peer in peers:
                alike.peers[peer] += 1

        return count


class Failures:
    def __init__(self) -> None:
        self._warnings = Messages()
        self._others = {level: Messages() for level in (FAILED, REPEATED, ENDED)}

    def counter(self, level: str, host: str, text: str, source: str) -> Callable[[], None] | None:
        """What to call each time that this line appears, if it is a warning or an error."""
        if level == "INFO" or not text:
            return None
        return self._others.get(level, self._warnings).counter(host, text, source)

    def shown(self) -> list[Alike]:
        """The warnings, with those that only an error repeats."""
        own = self._warnings.kinds
        return [*(own | self._others[REPEATED].kinds | own).values()]

    def causes(self, host_of: Mapping[str, str]) -> list[Cause]:
        """Failures that start a chain, or else those that follow from one that is not logged."""
        meant: dict[_Meaning, list[Alike]] = {}
        unknown = []
        for alike in self.shown():
            if meaning := next((m for m in _MEANINGS if alike.match(m)), None):
                meant.setdefault(meaning, []).append(alike)
            elif not _NO_FAILURE.search(alike.first):
                unknown.append(alike)
        errors = [*self._others[FAILED].kinds.values()]
        causes = [_end(alike) for alike in self._others[ENDED].kinds.values()][:_MOST_QUOTES]
        causes += [_explained(m, meant[m], host_of) for m in meant if not m.follows]
        if errors and unknown and not causes:
            text = f"NCCL failed. Its first warning{on(unknown[0].hosts)} was: {unknown[0].text}"
            causes.append(Cause("failure", text, "Start there: later errors usually follow it."))
        causes = causes or [_explained(m, meant[m], host_of) for m in meant]
        if errors and not causes:
            where = on(dict.fromkeys(host for error in errors for host in error.hosts))
            text = f"NCCL failed{where} ({errors[0].text}), and this output does not say why."
            return [Cause("effect", text, _RERUN)]
        return causes


def _end(alike: Alike) -> Cause:
    who = listed([host for host in alike.hosts if host]) or "a rank"
    advice = "Start there: other ranks fail or wait once one has ended."
    if "SIGKILL" in alike.first:
        advice = "The host or the job's limit usually ran out of memory. Look for `oom` in dmesg."
    return Cause("failure", f"{who[0].upper()}{who[1:]} ended with {alike.text}", advice)


def _explained(meaning: _Meaning, alikes: list[Alike], host_of: Mapping[str, str]) -> Cause:
    hosts = sum((alike.hosts for alike in alikes), Counter[str]())
    peers = [peer for peer, _ in sum((a.peers for a in alikes), Counter[str]()).most_common()]
    found = (alike.match(meaning) for alike in alikes)
    details = dict.fromkeys(match[1] for match in found if match and match.lastindex)
    text = meaning.text.format(
        on=on(hosts),
        peer=listed([f"{p} ({host_of[p]})" if p in host_of else p for p in peers]) or "a peer",
        detail=listed([*details]),
    )
    quotes = tuple(alike.text for alike in alikes[:_MOST_QUOTES])
    return Cause("effect" if meaning.follows else "failure", text, meaning.advice, quotes)


def listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def on(hosts: Iterable[str]) -> str:
    """Nothing, if the lines were pasted without their hosts."""
    names = listed([host for host in hosts if host])
    return names and f" on {names}"
