"""What a log says of each host's links and tuner, and why they are slower than they could be."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from overlapse.benchmarks.log_failures import Cause, listed, on
from overlapse.plugin import nccl_debug
from overlapse.plugin.nccl_debug import Link

# What a host may say, by name. A pattern's one group, if it has any, is kept.
_SIGNS = {
    "network": r"^Using network (.+)",
    "interface": r"^NET/Socket ?: Using ?\[0\]([^\s:]+)",
    "address": r"(?:^(?:Bootstrap|NET/Socket) ?: Using|; OOB) ?(?:\[0\])?[^\s:]+:(\S+)<\d+>",
    "nodes": r" nNodes (\d{1,6}) ",
    "no verbs": r"Failed to open libibverbs",
    "no adapter": r"^NET/IB ?: No device found",
    "closed adapter": r"^NET/IB ?: Unable to open device (\S+)",
    "failed plugin": r"Failed to initialize NET plugin (?!IB$)(.+)|(aws-ofi-nccl) init\w+ failed",
    "no IB": r"Failed to initialize NET plugin IB$",
    "provider": r"^NET/OFI Selected [Pp]rovider is (\w+)",
    "no GPUDirect": r"GPU Direct RDMA Disabled for .*HCA \w+ '(.+?)'",
    "far adapter": r"GPU Direct RDMA Disabled for GPU .*\(distance",
    "no peer access": r"^P2P is disabled between|^Could not enable P2P",
    "no tuner": r"^TUNER/Plugin: .*(?:Could not find|[Uu]sing internal tuner|No plugin found)",
    "old tuner variable": r"^TUNER/Plugin: NCCL_TUNER_PLUGIN set to (\S+)",
}
# A line of the set-up starts with one of these, or else it names a rank.
_STARTS = (
    *("Channel", "Ring", "Coll", "Using", "NET/", "Bootstrap", "TUNER", "NCCL_", "RCCL_"),
    *("P2P is", "Could not enable", "Failed to", "GPU Direct"),
)
_SIGN = {name: re.compile(pattern) for name, pattern in _SIGNS.items()}
_VARIABLE = re.compile(r"([NR]CCL_\w+) set (?:by environment )?to (.*?)\.?$")
_ASIDE = {
    re.compile(r"TUNER is not available for platform ?: ([^,]+)"): "it is not available for {}",
    re.compile(r"tuner plugin can not be loaded when (expl)"): "NCCL_ALGO or NCCL_PROTO is set",
    re.compile(r"(\w+) Context is not ready\. Fall back"): "it has no model of this job",
}
_MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_NET")
_OFI_TUNER = "nccl_ofi_tuner"
_MORE_DETAIL = "Run with NCCL_DEBUG_SUBSYS=INIT,ENV,NET,GRAPH to see why."


@dataclass
class _Host:
    said: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    variables: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    links: set[Link] = field(default_factory=set)

    def setting(self, name: str, *values: str) -> str | None:
        """NAME=VALUE, if it is set: to one of these values, where any are given."""
        found = [v for v in sorted(self.variables.get(name, ())) if not values or v in values]
        return f"{name}={found[0]}" if found else None

    @property
    def networks(self) -> set[str]:
        """Before 2.6 only the links name it."""
        over = {link.transport.split("/")[1] for link in self.links if link.is_network}
        return self.said["network"] or over


class Setup:
    """The facts that NCCL logs while it starts. Seeing a line twice changes nothing."""

    def __init__(self) -> None:
        self._hosts: dict[str, _Host] = defaultdict(_Host)
        self._ranks: dict[int, set[int]] = defaultdict(set)  # Seen, by their communicator's size.
        self._tuners: dict[str, str] = {}  # By process.
        self._aside: dict[str, str] = {}  # Why the tuner makes no choice, by process.

    def hear(self, host_name: str, process: str, text: str) -> None:
        host = self._hosts[host_name]
        if not (text.startswith(_STARTS) or " rank " in text):
            return
        if link := nccl_debug.connection(text):
            host.links.add(link)
            return
        if variable := _VARIABLE.match(text):
            host.variables[variable[1]].add(variable[2])
        elif member := nccl_debug.member(text):
            self._ranks[member.ranks].add(member.rank)
        elif tuner := nccl_debug.tuner_plugin(text):
            self._tuners[process] = tuner[0] + (f" (v{tuner[1]})" if tuner[1] else "")
        for name, pattern in _SIGN.items():
            if match := pattern.search(text):
                host.said[name].add(match[match.lastindex or 0])
        for pattern, reason in _ASIDE.items():
            if match := pattern.search(text):
                self._aside.setdefault(process, reason.format(match[1]))

    def _said(self, name: str) -> list[str]:
        return sorted({word for host in self._hosts.values() for word in host.said[name]})

    @property
    def network(self) -> str | None:
        return ", ".join(self._said("network")) or None

    @property
    def tuner(self) -> str | None:
        names = ", ".join(sorted(set(self._tuners.values())))
        if names.startswith(_OFI_TUNER) and self._tuners.keys() <= self._aside.keys():
            return f"NCCL's own ({names} stood aside)"
        return names or None

    @property
    def variables(self) -> dict[str, str]:
        values: dict[str, set[str]] = defaultdict(set)
        for host in self._hosts.values():
            for name, own in host.variables.items():
                values[name] |= own
        return {name: " or ".join(sorted(found)) for name, found in values.items()}

    @property
    def host_of(self) -> dict[str, str]:
        """The host of each address that only one has."""
        owners = defaultdict(list)
        for name, host in self._hosts.items():
            for address in host.said["address"]:
                owners[address].append(name)
        return {
            address: names[0] for address, names in owners.items() if names[0] and not names[1:]
        }

    def pairs(self) -> dict[str, int]:
        found = defaultdict(set)
        for link in (link for host in self._hosts.values() for link in host.links):
            found[link.transport].add((link.sender, link.receiver))
        whole = [name for name in sorted(found) if not _is_cut_short(name, found)]
        return {name: len(found[name]) for name in whole}

    def causes(self) -> list[Cause]:
        causes = self._disagreements()
        if (crosses := self._crosses_the_network()) is not False:
            causes += self._sockets(certain=bool(crosses)) + self._staged()
        return causes + self._shared_memory() + self._idle_tuner()

    def _crosses_the_network(self) -> bool | None:
        """Every job starts a network, which one on a single host never uses. None if unknown."""
        links = [link for host in self._hosts.values() for link in host.links]
        if any(link.is_network for link in links):
            return True
        if nodes := self._said("nodes"):
            return nodes != ["1"]
        if len(self._hosts.keys() - {""}) > 1:
            return True
        widest = max(self._ranks, default=0)
        return False if links or (widest and len(self._ranks[widest]) == widest) else None

    def _disagreements(self) -> list[Cause]:
        views = {"networks": {name: host.networks for name, host in self._hosts.items()}}
        for variable in _MUST_AGREE:
            views[f"values of {variable}"] = {
                name: host.variables.get(variable, set()) for name, host in self._hosts.items()
            }
        causes = []
        for what, view in views.items():
            sides = defaultdict(list)
            for name, values in view.items():
                if name and len(values) == 1:
                    sides[min(values)].append(name)
            if len(sides) > 1:
                text = ", ".join(f"{value}{on(names)}" for value, names in sides.items())
                advice = "The ranks of one job must agree, or it fails or hangs."
                causes.append(Cause("failure", f"The hosts use different {what}: {text}.", advice))
        return causes

    def _sockets(self, certain: bool) -> list[Cause]:
        reasons = defaultdict(list)
        for name, host in self._hosts.items():
            if "Socket" in host.networks or host.said["provider"] & {"tcp", "sockets"}:
                reasons[_why_sockets(host)].append(name)
        causes = []
        for (reason, advice), names in reasons.items():
            cards = sorted({card for name in names for card in self._hosts[name].said["interface"]})
            over = f" (over {listed(cards)})" if cards else ""
            text = f"NCCL fell back to TCP sockets{on(names)}{over}"
            text += f", because {reason}." if reason else ". The log does not say why."
            if certain:
                causes.append(Cause("slow", text, advice))
            elif reason:
                causes.append(Cause("slow", f"{text} This matters only between hosts.", advice))
        return causes

    def _staged(self) -> list[Cause]:
        """Before Ampere, sends go through host memory by design, so receives are what count."""
        reasons: dict[tuple[str, str], dict[str, set[object]]] = defaultdict(dict)
        everything = set()
        for name, host in self._hosts.items():
            if "Socket" in host.networks or host.said["provider"] & {"tcp", "sockets"}:
                continue
            links = [link for link in host.links if link.is_network]
            everything |= {(link.sender, link.receiver) for link in links}
            direct = {(link.sender, link.receiver) for link in links if link.is_gpudirect}
            staged = {(k.sender, k.receiver) for k in links if k.is_receive or not direct} - direct
            if staged or (not links and (host.said["no GPUDirect"] or host.said["far adapter"])):
                reasons[_why_staged(host)][name] = set(staged)
        causes = []
        for (reason, advice), hosts in reasons.items():
            count = len(set().union(*hosts.values()))
            which = f"{count:,} of {len(everything):,} one-way network pairs are"
            text = (
                f"GPUDirect RDMA is off{reason.format(on=on(hosts))}, "
                f"so {which if count else 'that traffic is'} staged in host memory."
            )
            causes.append(Cause("slow", text, advice))
        return causes

    def _shared_memory(self) -> list[Cause]:
        reasons: dict[tuple[str, str], dict[str, set[Link]]] = defaultdict(dict)
        for name, host in self._hosts.items():
            if links := {link for link in host.links if link.transport.startswith("SHM")}:
                reasons[_why_shared_memory(host)][name] = links
        causes = []
        for (reason, advice), hosts in reasons.items():
            pairs = sorted({(k.sender, k.receiver) for links in hosts.values() for k in links})
            text = (
                f"Ranks {listed([f'{a} -> {b}' for a, b in pairs])}{on(hosts)} send through "
                f"shared host memory (SHM), and not from GPU to GPU{reason}."
            )
            causes.append(Cause("slow", text, advice))
        return causes

    def _idle_tuner(self) -> list[Cause]:
        if self._aside:
            ranks, reason = len(self._aside), listed(sorted(set(self._aside.values())))
            others = {name for name in self._tuners.values() if not name.startswith(_OFI_TUNER)}
            text = (
                f"The tuner {_OFI_TUNER} was loaded but stood aside on {ranks:,} of "
                f"{len(self._tuners.keys() | self._aside.keys()):,} ranks, because {reason}."
            )
            text += "" if others else " NCCL's own tuner chose there."
            return [Cause("slow", text, "`overlapse tune` measures the choices on your own job.")]
        asked = self.variables.get("NCCL_TUNER_PLUGIN") or ", ".join(
            self._said("old tuner variable")
        )
        missing = [name for name, host in self._hosts.items() if host.said["no tuner"]]
        if asked and asked.lower() != "none" and missing and not self._tuners:
            text = f"NCCL could not load the tuner {asked}{on(missing)}, so its own tuner chose."
            return [Cause("slow", text, "Give NCCL_TUNER_PLUGIN a full path that every host has.")]
        return []


def _is_cut_short(transport: str, others: Iterable[str]) -> bool:
    """Processes that share an output break into each other's lines."""
    longer = re.compile(rf"{re.escape(transport)}\w")
    return not transport.startswith("NET/") and any(map(longer.match, others))


def _why_sockets(host: _Host) -> tuple[str, str]:
    said = host.said
    forced = host.setting("NCCL_NET", "Socket", "socket") or host.setting("NCCL_IB_DISABLE", "1")
    if forced:
        return f"{forced} is set", "Unset it, if the hosts have InfiniBand or RoCE."
    if said["provider"] & {"tcp", "sockets"}:
        return "libfabric offered only TCP", "Check `fi_info` inside the job, and FI_PROVIDER."
    if plugins := sorted(said["failed plugin"]):
        advice = "Check that the job sees the plugin's adapters and libraries."
        return f"the network plugin {plugins[0]} did not start", advice
    if said["no verbs"]:
        advice = "If the hosts have InfiniBand or RoCE, install rdma-core where the job runs."
        return "libibverbs.so could not be opened", advice
    devices = "If the hosts have one, give the job /dev/infiniband, and check `ibv_devinfo` in it."
    if said["closed adapter"]:
        return f"{listed(sorted(said['closed adapter']))} could not be opened", devices
    if said["no adapter"] and (names := host.setting("NCCL_IB_HCA")):
        return f"no active adapter matches {names}", "Compare that with `ibv_devinfo` in the job."
    if said["no adapter"]:
        return "it found no active InfiniBand or RoCE adapter", devices
    if said["no IB"]:
        advice = "If the hosts have InfiniBand or RoCE, check `ibv_devinfo` inside the job."
        return "its own InfiniBand support did not start", advice
    return "", _MORE_DETAIL


def _why_staged(host: _Host) -> tuple[str, str]:
    if adapters := sorted(host.said["no GPUDirect"]):
        names = listed(adapters).replace("{", "{{").replace("}", "}}")
        return f" for {names}{{on}}", (
            "Load the nvidia-peermem module, or use a driver and kernel with DMA-BUF. "
            "Some GPUs, such as GeForce cards, have no GPUDirect RDMA."
        )
    if level := host.setting("NCCL_NET_GDR_LEVEL", "0", "LOC"):
        return f"{{on}}, where {level} is set", "Unset it."
    if host.said["far adapter"]:
        return "{on}, where an adapter is too far from a GPU", (
            "Choose adapters on the GPUs' own PCIe switches (`nvidia-smi topo -m`), or measure "
            "NCCL_NET_GDR_LEVEL=SYS."
        )
    return "{on}", _MORE_DETAIL


def _why_shared_memory(host: _Host) -> tuple[str, str]:
    if forced := host.setting("NCCL_P2P_DISABLE", "1") or host.setting("NCCL_P2P_LEVEL"):
        return f", because {forced} is set", "Unset it, unless the job hangs without it."
    reason = ", because the driver allows no direct access" if host.said["no peer access"] else ""
    return reason, "`nvidia-smi topo -m` shows the paths. Some GPUs have no direct one."
