"""Runs of nccl-tests with known contents, in the layouts that its versions print."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import pytest

import overlapse

EXAMPLES = Path(overlapse.__file__).parent / "data" / "benchmarks"
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="other people's files are not beside the checkout (../shared/data)"
)

# Whether it has a reduction, a root, and a share for each rank; and its bus factor.
TRAITS = {
    "all_reduce": (True, False, False, lambda n: 2 * (n - 1) / n),
    "all_gather": (False, False, True, lambda n: (n - 1) / n),
    "reduce_scatter": (True, False, True, lambda n: (n - 1) / n),
    "broadcast": (False, True, False, lambda n: 1),
    "reduce": (True, True, False, lambda n: 1),
    "scatter": (False, True, True, lambda n: (n - 1) / n),
    "gather": (False, True, True, lambda n: (n - 1) / n),
    "all_to_all": (False, False, True, lambda n: (n - 1) / n),
    "send_recv": (False, False, False, lambda n: 1),
}


@dataclass(frozen=True)
class Printed:
    collective: str = "all_reduce"
    ranks: int = 4
    layout: str = "2.13"  # Or 2.0, 2.17 (names the collective) or 2.19 (and has -I and -S).
    checked: bool = True
    wrong: int = 0
    slowness: float = 1
    host: str = "node1"

    @property
    def sizes(self):
        return [self.ranks * 2**power for power in (6, 14, 22, 26)]

    @property
    def program(self):
        return {"all_to_all": "alltoall", "send_recv": "sendrecv"}.get(
            self.collective, self.collective
        ) + "_perf"

    def time_us(self, size, in_place):
        return round(self.slowness * (20.25 - in_place + size / 1e5), 2)

    @property
    def expected(self):
        return [(s, p, self.time_us(s, p)) for s in self.sizes for p in (False, True)]

    def bandwidths(self, size, in_place):
        algbw = size / self.time_us(size, in_place) / 1e3
        return algbw, algbw * TRAITS[self.collective][3](self.ranks)

    @property
    def average(self):
        return fmean(self.bandwidths(size, place)[1] for size, place, _ in self.expected)

    def _labels(self):
        reduces, rooted, _, _ = TRAITS[self.collective]
        if self.layout != "2.0":
            summed = reduces or self.collective == "send_recv"
            return {"redop": "sum" if summed else "none", "root": "0" if rooted else "-1"}
        labels = {"redop": "sum"} if reduces else {}
        labels |= {"redop": ""} if self.collective == "all_to_all" else {}
        return labels | ({"root": "0"} if rooted else {})

    def _count(self, size):
        return size // 4 // (self.ranks if TRAITS[self.collective][2] else 1)

    def _is_checked(self, in_place):
        return self.checked and not (in_place and self.collective in ("all_to_all", "send_recv"))

    def pieces(self, size):
        labels = "".join(f"{label:>8}" for label in self._labels().values())
        pieces = [f"{size:12}{self._count(size):14}     float{labels}"]
        for in_place in (False, True):
            check = "2e-07" if self.layout == "2.0" else self.wrong
            algbw, busbw = self.bandwidths(size, in_place)
            pieces.append(
                f"  {self.time_us(size, in_place):7.2f}  {algbw:6.2f}  {busbw:6.2f}"
                f"  {check if self._is_checked(in_place) else 'N/A':>6}"
                + "     9.10    11.20    11.00     3.50"
                * (self.layout == "2.19")
            )
        return pieces

    def lines(self, between=""):
        old, named = self.layout == "2.0", self.layout >= "2.17"
        half = f"time  algbw  busbw  {'error' if old else '#wrong'}  "
        half += "i_min  i_max  i_p99  i_cv%  " * (self.layout == "2.19")
        stamp = "  2026-01-02 03:04:05" * (self.layout == "2.19")
        return [
            *[f"# Collective test starting: {self.program}"] * named,
            f"# nThread 1 nGpus {self.ranks} minBytes 8 maxBytes 1073741824 step: 2(factor)",
            *(
                f"#  Rank {rank:2} {'' if old else 'Group  0 '}Pid 77 on {self.host} "
                f"device {rank:2} [0x{rank:02x}] Test GPU"
                for rank in range(self.ranks)
            ),
            "#                    out-of-place                       in-place",
            f"#  size  count  type  {'  '.join(self._labels())}  {half}{half}",
            *(between.join(self.pieces(size)) + stamp for size in self.sizes),
            f"# Out of bounds values : {self.wrong} {'FAILED' if self.wrong else 'OK'}",
            f"# Avg bus bandwidth    : {self.average:g}",
        ]

    def text(self, between=""):
        return "\n".join(self.lines(between)) + "\n"

    def json(self, environment=(), bandwidth="bandwidth"):
        def half(size, in_place):
            algbw, busbw = self.bandwidths(size, in_place)
            wrong = float(self.wrong) if self._is_checked(in_place) else None
            time_us = self.time_us(size, in_place)
            return {"time": time_us, "alg_bw": algbw, "bus_bw": busbw, "nwrong": wrong}

        device = {"rank": 0, "group": 0, "pid": 77, "hostname": self.host, "device_info": "GPU"}
        labels = self._labels()
        document = {
            "version": 1,
            "args": [f"./build/{self.program}", "-J", "out.json"],
            "env": list(environment),
            "nccl_version": 22809,
            "config": {"nthreads": 1, "ngpus": self.ranks, "devices": [device]},
            "results": [
                {"size": size, "count": self._count(size), "type": "float"}
                | {"redop": labels["redop"], "root": f"{labels['root']:>6}"}
                | {"out_of_place": half(size, False), "in_place": half(size, True)}
                for size in self.sizes
            ],
            "out_of_bounds": {"count": self.wrong, "okay": not self.wrong},
            f"average_bus_{bandwidth}": {bandwidth: self.average, "okay": "unchecked"},
        }
        return json.dumps(document, separators=(",", ":"))
