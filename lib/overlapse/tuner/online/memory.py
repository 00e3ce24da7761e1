"""How much memory a rank can spare for a policy."""

import math
from typing import NamedTuple

import torch

from overlapse.core.machine import spare_memory

_MARGIN = 0.05  # Of the rank's memory, for what is allocated outside torch.
_FRAGMENTATION = 1.1  # The allocator reserves more than the tensors take.


class Headroom(NamedTuple):
    """Bytes beyond the margin. Below zero, the job is fuller than the margin allows."""

    at_peak: int  # In the fullest moment of the script's own step.
    outside_torch: int  # NCCL cannot use what torch's allocator has cached.


class Gauge:
    """It only reads torch's statistics, since the script may report or reset them."""

    def __init__(self, device: torch.device, sharers: int) -> None:
        self._device, self._sharers = device, sharers
        self._seen_peak = self._own_peak = self._usable = 0
        self._failures: int | None = None  # Of allocations, when it was first read.

    def read(self, policy_bytes: int) -> Headroom:
        """`policy_bytes` is what the policy in force has taken."""
        if self._device.type != "cuda":  # There is no peak to go by, so the margin is wide.
            spare = spare_memory()
            return Headroom(spare + policy_bytes, spare)
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        if allocated["peak"] != self._seen_peak:
            self._seen_peak = allocated["peak"]
            self._own_peak = max(self._own_peak, allocated["peak"] - policy_bytes)
        free, total = torch.cuda.mem_get_info(self._device)
        self._failures = stats["num_ooms"] if self._failures is None else self._failures
        if stats["num_ooms"] > self._failures:  # The script has caught one, which no peak shows.
            self._own_peak = total
        limit = total * torch.cuda.get_per_process_memory_fraction(self._device)
        margin = _MARGIN * total / self._sharers
        outside = free / self._sharers - margin
        self._usable = int(min(reserved["current"] + outside, limit - _MARGIN * limit))
        return Headroom(int(self._usable - _FRAGMENTATION * self._own_peak), int(outside))

    def room_to_grow(self, policy_bytes: int) -> float:
        """By what factor the script's peak could grow beside a policy, at the last reading."""
        if not (self._own_peak and policy_bytes):
            return math.inf
        return max(1, (self._usable - policy_bytes) / (_FRAGMENTATION * self._own_peak))
