"""Timing all-reduce by size and setting, on an idle device or under stress."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from overlapse._settings import Setting, everywhere
from overlapse.measure import _effect
from overlapse.measure._blocks import Arm, shuffled, steps_for, warm_up
from overlapse.measure._clock import Pause
from overlapse.measure._rank import Rank, Row
from overlapse.measure._stress import Stress


class Sampler:
    """A collective of any size up to a largest one, in place, on buffers made once."""

    def __init__(self, rank: Rank, largest_bytes: int, collective: str = "all_reduce") -> None:
        self.rank, self._collective = rank, collective
        count = largest_bytes // rank.dtype.itemsize
        self._source = torch.randn(count, device=rank.device, dtype=rank.dtype)
        self._buffer = self._source.clone()
        self._pause = Pause() if rank.on_gpu else None
        self._launch_ms = 0.05

    def call(self, size_bytes: int) -> Callable[[], object]:
        whole = self._view(size_bytes)
        if self._collective == "all_reduce":
            return partial(dist.all_reduce, whole)
        own = whole.view(self.rank.count, -1)[self.rank.index]
        return {
            "all_gather": partial(dist.all_gather_into_tensor, whole, own),
            "reduce_scatter": partial(dist.reduce_scatter_tensor, own, whole),
        }[self._collective]

    def _view(self, size_bytes: int) -> torch.Tensor:
        return self._buffer[: size_bytes // self.rank.dtype.itemsize]

    def check(self, size_bytes: int, setting: Setting) -> Row:
        """Whether the setting takes effect at this size and an all-reduce sums rightly."""
        rank, view = self.rank, self._view(size_bytes)
        # Each element gets 1 from at most two ranks, so the sum is exact in any type and order.
        owner = torch.arange(len(view), device=rank.device, dtype=torch.int32) % (rank.count + 1)
        view.copy_((owner == rank.index) | (owner == rank.index + 1))
        row = _effect.check(rank, setting, self.call(size_bytes))
        expected = (owner > 0).to(view.dtype) + (owner < rank.count).to(view.dtype)
        wrong = int(rank.slowest([int((view != expected).sum())])[0])
        status = "wrong" if wrong else row["status"]
        return {"size_bytes": size_bytes, **row, "wrong": wrong, "status": status}

    def time_us(self, size_bytes: int, setting: Setting, calls: int) -> float:
        """This rank's mean time of back-to-back calls.

        On a GPU the calls are queued behind a pause, so that Python's launch cost, which exceeds
        a small collective's time, is spent before the first one starts.
        """
        clock, call, view = self.rank.clock, self.call(size_bytes), self._view(size_bytes)
        self.rank.use(everywhere(setting))
        view.copy_(self._source[: len(view)])  # Repeated sums end in infinities.
        if self._pause:
            self._pause(0.3 + 1.5 * self._launch_ms * calls)
        began = time.perf_counter()
        call()  # Lines the ranks up.
        start = clock.mark()
        for _ in range(calls):
            call()
        end = clock.mark()
        if calls >= 8:
            launch_ms = (time.perf_counter() - began) * 1e3 / calls
            self._launch_ms = min(0.2, 0.8 * self._launch_ms + 0.2 * launch_ms)
        clock.wait(end)
        return clock.between_ms(start, end) * 1e3 / calls

    def calls_for(self, duration_ms: float, size_bytes: int, setting: Setting) -> int:
        # The better of two tries, since one stall of a host would shorten every later timing.
        time_us = min(self.rank.slowest([self.time_us(size_bytes, setting, 2) for _ in range(2)]))
        return max(2, steps_for(duration_ms, time_us / 1e3))


def sweep(
    rank: Rank,
    *,
    sizes: list[int],
    loads: dict[str, float],
    matrix_size: int,
    blocks: int,
    block_ms: float,
    seed: int,
) -> None:
    """Time every size under every available setting and load. A load of 0 is an idle device."""
    sampler = Sampler(rank, max(sizes))
    settings = _effect.usable_settings(rank, sampler.call(max(sizes)))
    # This also connects every algorithm and loads every kernel before any stress runs.
    rank.beat("checking settings and results")
    checks = [sampler.check(size, setting) for size in sizes for setting in settings]
    cells = {
        f"{row['size_bytes']} {row['setting']}": (
            row["size_bytes"],
            Setting(algorithm=row["algorithm"], protocol=row["protocol"]),
        )
        for row in rank.once("check", lambda: checks)
        if row["status"] == "ok"
    }
    stress = Stress(rank, matrix_size if any(loads.values()) else 16)
    warm_up(rank, Arm(sampler.call(max(sizes)), everywhere(settings[0])), limit_seconds=2)
    calls: dict[tuple[str, str], int] = {}

    def measure(key: str) -> list[Row]:
        rows = []
        for level in shuffled(list(loads), seed, key):
            order, times = shuffled(list(cells), seed, f"{key} {level}"), []
            with stress.running(loads[level]) as achieved:
                for name in order:
                    if (level, name) not in calls:
                        calls[level, name] = sampler.calls_for(block_ms, *cells[name])
                    rank.beat()
                    times.append(sampler.time_us(*cells[name], calls[level, name]))
            load_pct, *times = rank.slowest([achieved.load_pct, *times])
            rows += [
                {
                    "stress": level,
                    "load_pct": round(load_pct, 1),
                    "size_bytes": cells[name][0],
                    "setting": str(cells[name][1]),
                    "calls": calls[level, name],
                    "time_us": round(time_us, 3),
                }
                for name, time_us in zip(order, times, strict=True)
            ]
        return rows

    for number in range(1, blocks + 1):
        key = f"block {number} of {blocks}"
        rank.once(key, partial(measure, key))
