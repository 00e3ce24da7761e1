"""NCCL's own log (NCCL_DEBUG=INFO): what it says it did with each call."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from overlapse.core.collectives import TUNABLE
from overlapse.plugin.settings import ALGORITHMS, PROTOCOLS

# Rank 0 writes one such line per call from NCCL 2.24 on, under NCCL_DEBUG_SUBSYS=TUNING.
_CHOICE = re.compile(
    r"(\w+): (\d+) Bytes -> Algo (\w+) proto (\w+) channel\{Lo\.\.Hi\}=\{(\d+)\.\.(\d+)\}"
)
_PLUGIN = re.compile(
    r"TUNER/Plugin: Using (?!internal tuner)(?:tuner plugin )?(\S+)(?: \(v(\d+)\))?"
)
_CHANNELS = re.compile(r"(\d{1,3}) coll channels")
# Up to 2.23 the line has numbers and no channels, and before that version no collective.
_OLD_CHOICE = re.compile(r"(?:(\w+): )?(\d{1,18}) Bytes -> Algo (\d) proto (\d) time")
_ENGINE = re.compile(r"(\w+) \[([\w ]+)\]: (\d{1,18}) Bytes -> (?:.* nchannels (\d{1,9}))?")
# From 2.31 every rank adds "Best tuning". 2.31 also has that and "Input" for each ask of the tuner.
_FOR_EVERY_CALL = re.compile(r" Bytes -> |NCCL INFO (?:Best tuning\b|Input: \{)")
_CALL = re.compile(
    r"(\w+): opCount \w+ .*count (\d{1,13}) datatype (\d{1,3}) .*comm (\S+) \[nranks=(\d{1,6})\]"
)
_CONNECTION = re.compile(
    r"(?:Channel|Ring|Coll|CollNet) [\d/]+ ?: (\d{1,9})\S*(?: -> (\d{1,9})\S*)?(?: \[(\w+)\])? "
    r"via (direct shared memory|\w+/.*?)(?: comm 0x.*)?$"  # RCCL adds the communicator.
)
_MEMBER = re.compile(
    r"comm (\S+) rank (\d{1,6}) n[rR]anks (\d{1,6})(?:.* color (-?\d+))?(?:.* commId (\w+))?"
)
_NAMES = {name.replace("_", ""): name for name in (*TUNABLE, *ALGORITHMS)}


@dataclass(frozen=True)
class Choice:
    collective: str
    logged_bytes: int  # One rank's share for all-gather and reduce-scatter.
    algorithm: str
    protocol: str
    channels: int


class Decision(NamedTuple):
    """A choice as any version logs it."""

    name: str | None  # NCCL's own, such as AllReduce.
    logged_bytes: int
    per_rank: bool  # Whether a collective that is shared out is logged by one rank's share.
    algorithm: str
    protocol: str | None
    channels: int | None


@dataclass(frozen=True)
class Call:
    name: str
    count: int  # Elements; of one rank's share, where the collective is shared out.
    datatype: int
    communicator: str
    ranks: int


class Link(NamedTuple):
    """One end's account of a connection between two ranks."""

    transport: str  # Such as P2P/CUMEM or NET/IB/GDRDMA.
    sender: int
    receiver: int | None  # None for a switch that reduces.
    is_receive: bool

    @property
    def is_network(self) -> bool:
        return self.transport.startswith("NET/")

    @property
    def is_gpudirect(self) -> bool:
        return self.transport.endswith("/GDRDMA")


class Member(NamedTuple):
    communicator: str  # Its address in this process.
    rank: int
    ranks: int
    group: str | None  # What its members have in common: its id, or the colour of its split.


def decision(message: str) -> Decision | None:
    """The choice in the text that follows "NCCL INFO", if there is one. Likewise below."""
    if match := _CHOICE.match(message):
        name, size, algorithm, protocol, low, high = match.groups()
        channels = int(high) - int(low) + 1
        return Decision(name, int(size), True, _ours(algorithm), protocol.lower(), channels)
    if match := _OLD_CHOICE.match(message):
        algorithm = dict(enumerate(ALGORITHMS)).get(int(match[3]), match[3])
        protocol = dict(enumerate(PROTOCOLS)).get(int(match[4]), match[4])
        return Decision(match[1], int(match[2]), False, algorithm, protocol, None)
    if match := _ENGINE.match(message):
        engine = match[2].lower().replace(" ", "_")
        return Decision(match[1], int(match[3]), True, engine, None, int(match[4] or 0) or None)
    return None


def call(message: str) -> Call | None:
    match = _CALL.match(message)
    return match and Call(match[1], int(match[2]), int(match[3]), match[4], int(match[5]))


def member(message: str) -> Member | None:
    match = _MEMBER.search(message)
    return match and Member(match[1], int(match[2]), int(match[3]), match[5] or match[4])


def connection(message: str) -> Link | None:
    if (match := _CONNECTION.match(message.rstrip())) is None:
        return None
    parts = match[4].replace("direct shared memory", "SHM").split("/")  # Its name up to 2.12.
    direct = ["GDRDMA"] if any(part.startswith("GDRDMA") for part in parts[2:]) else []
    receiver = int(match[2]) if match[2] else None
    return Link("/".join(parts[:2] + direct), int(match[1]), receiver, match[3] == "receive")


def transports(text: str) -> list[str]:
    messages = (line.partition("NCCL INFO ")[2] for line in text.splitlines())
    return sorted({link.transport for message in messages if (link := connection(message))})


def choices(text: str) -> list[Choice]:
    return [
        Choice(_ours(name), int(size), _ours(algorithm), protocol.lower(), int(high) - int(low) + 1)
        for name, size, algorithm, protocol, low, high in _CHOICE.findall(text)
    ]


def most_channels(text: str) -> int:
    """The channels of the widest communicator that was opened, or 0."""
    return max(map(int, _CHANNELS.findall(text)), default=0)


def is_choice(line: str) -> bool:
    """Whether TUNING writes such a line for every call."""
    return _FOR_EVERY_CALL.search(line) is not None


def tuner_plugin(text: str) -> tuple[str, int | None] | None:
    """The name and interface version of the tuner that NCCL loaded."""
    match = _PLUGIN.search(text)
    return match and (match[1], int(match[2]) if match[2] else None)


def _ours(name: str) -> str:
    return _NAMES.get(name.lower().replace("_", ""), name.lower())
