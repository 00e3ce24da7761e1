"""NCCL's own log (NCCL_DEBUG=INFO): what it says it did with each call."""

import re
from dataclasses import dataclass

from overlapse._collectives import TUNABLE
from overlapse._settings import ALGORITHMS

# Rank 0 writes one such line per call from NCCL 2.24 on, under NCCL_DEBUG_SUBSYS=TUNING.
_CHOICE = re.compile(
    r"(\w+): (\d+) Bytes -> Algo (\w+) proto (\w+) channel\{Lo\.\.Hi\}=\{(\d+)\.\.(\d+)\}"
)
_PLUGIN = re.compile(r"TUNER/Plugin: Using (?:tuner plugin )?(\S+)(?: \(v(\d+)\))?")
_NAMES = {name.replace("_", ""): name for name in (*TUNABLE, *ALGORITHMS)}


@dataclass(frozen=True)
class Choice:
    collective: str
    logged_bytes: int  # One rank's share for all-gather and reduce-scatter.
    algorithm: str
    protocol: str
    channels: int


def choices(text: str) -> list[Choice]:
    return [
        Choice(_ours(name), int(size), _ours(algorithm), protocol.lower(), int(high) - int(low) + 1)
        for name, size, algorithm, protocol, low, high in _CHOICE.findall(text)
    ]


def is_choice(line: str) -> bool:
    return " Bytes -> Algo " in line


def tuner_plugin(text: str) -> tuple[str, int | None] | None:
    """The name and interface version of the tuner that NCCL loaded."""
    match = _PLUGIN.search(text)
    return match and (match[1], int(match[2]) if match[2] else None)


def _ours(name: str) -> str:
    return _NAMES.get(name.lower().replace("_", ""), name.lower())
