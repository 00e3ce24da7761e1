"""The iteration proxy's measurement: the step's parts, and the step under each setting."""

from dataclasses import replace
from functools import partial
from typing import Any

from overlapse._collectives import format_size
from overlapse._settings import DEFAULT, Policy, Setting, everywhere
from overlapse._workloads import ProxyShape
from overlapse.measure import _effect
from overlapse.measure._blocks import block, shuffled, steps_for, warm_up
from overlapse.measure._proxy import Proxy
from overlapse.measure._rank import Rank, Row
from overlapse.measure._sampling import Sampler


def iteration(
    rank: Rank,
    *,
    shape: dict[str, Any],
    channels: list[int],
    blocks: int,
    block_ms: float,
    seed: int,
) -> None:
    proxy = Proxy(rank, ProxyShape(**shape))
    size, buckets = proxy.shape.size_bytes, proxy.shape.bucket_sizes()[1:]
    sampler = Sampler(rank, max([size, *buckets]))
    pairs = _effect.usable_settings(rank, sampler.call(size))[1:]
    settings = [DEFAULT, *(replace(pair, channels=n) for pair in pairs for n in channels)]
    rank.beat("checking settings and results")
    checks = [sampler.check(size, setting) for setting in settings]
    checks += [
        sampler.check(bucket, DEFAULT) | {"setting": f"{format_size(bucket)} buckets"}
        for bucket in buckets
    ]
    cells = {
        row["setting"]: (row["size_bytes"], Setting(**{name: row[name] for name in vars(DEFAULT)}))
        for row in rank.once("check", lambda: checks)
        if row["status"] == "ok"
    }
    arms = {
        name: proxy.arm(replace(everywhere(setting), bucket_bytes=size_bytes))
        for name, (size_bytes, setting) in cells.items()
    } | {
        "compute alone": proxy.arm(Policy(), communicate=False),
        "communication alone": proxy.arm(Policy(), compute=False),
        "in series": proxy.arm(Policy(), overlap=False),
    }
    calls = {name: sampler.calls_for(4, *cell) for name, cell in cells.items()}

    def isolated(key: str) -> list[Row]:
        order = shuffled(list(cells), seed, key)
        times = rank.slowest([sampler.time_us(*cells[name], calls[name]) for name in order])
        return [{"setting": n, "time_us": round(t, 3)} for n, t in zip(order, times, strict=True)]

    for number in range(1, blocks + 1):
        key = f"isolated {number} of {blocks}"
        rank.once(key, partial(isolated, key))
    steps = steps_for(block_ms, warm_up(rank, arms["default"]))
    for number in range(1, blocks + 1):
        block(rank, f"block {number} of {blocks}", arms, steps, seed)
