"""Which calls of different ranks are one collective."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.traces.align import Calls, nearest, pair
from overlapse.traces.job import Job
from overlapse.traces.readers.calls import CallKind, Places, codes, split

BLOCKING = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "unknown"),
    *("moe_notify", "moe_dispatch", "moe_combine"),
)

_NOTABLE_US = 10  # A smaller offset is within a profiler's own error.
_STEADY_US = 100  # The ranks of a ring end a large call nearer together than this.


class Matches(NamedTuple):
    collective_of: Places  # For each call. Collectives are numbered in order of their start.
    offsets_us: NDArray[np.float64]  # For each process, what puts it on the others' clock.
    notes: list[str]


def match(job: Job) -> Matches:
    matcher = _Matcher(job)
    kind = job.calls["kind"]
    transfers = np.array([bool(k.role) for k in job.kinds], bool)[kind]
    numbered = ~transfers & (job.calls["sequence"] >= 0)
    matcher.by_sequence(np.flatnonzero(numbered))
    groups = codes((k.group, k.members, k.by_name) for k in job.kinds)[kind]
    for lane in split(np.flatnonzero(~transfers & ~numbered), groups):
        matcher.by_timing(lane)
    matcher.compare_clocks()
    matcher.pair_transfers(np.flatnonzero(transfers))
    if matcher.by_order_alone:
        matcher.notes.append(
            "Some calls are matched by their order alone, which their timing does not bear out. "
            "If a rank lost a call, those matches are shifted."
        )
    if matcher.guessed_peers:
        matcher.notes.append(
            f"{matcher.guessed_peers:,} sends name no peer, and are paired with receives by size "
            "and timing."
        )
    starts = job.calls["start_us"] + matcher.offsets_us[job.process_of]
    order = np.argsort(starts, kind="stable")
    ids, first = matcher.ids[order], np.empty(len(order), np.int64)
    first[ids[::-1]] = order[::-1]
    ids = ids[first[ids] == order]  # Each once, at its earliest call.
    numbers = np.empty(len(order), np.int64)
    numbers[ids] = np.arange(len(ids))
    return Matches(numbers[matcher.ids], matcher.offsets_us, matcher.notes)


def _signature(kind: CallKind) -> Hashable:
    """What all ranks must agree on."""
    if kind.collective == "scatter":  # Under gloo, only its root records a type.
        return kind.collective
    if kind.collective in ("all_to_all", "gather"):
        return kind.collective, kind.dtype
    size = kind.output_bytes if kind.collective == "all_gather" else None
    return kind.collective, kind.dtype, size or kind.input_bytes or kind.output_bytes


class _Matcher:
    """Gives matching calls one id: the place of one of them."""

    def __init__(self, job: Job) -> None:
        self.job, calls = job, job.calls
        self.ids = np.arange(len(calls))
        self.offsets_us = np.zeros(len(job.processes))
        self.notes: list[str] = []
        self.by_order_alone = False
        self.guessed_peers = 0
        self.calls = Calls(
            codes(map(_signature, job.kinds))[calls["kind"]],
            calls["start_us"],
            calls["start_us"] + calls["time_us"],
            np.array([kind.collective in BLOCKING for kind in job.kinds], bool)[calls["kind"]],
        )

    def by_sequence(self, places: Places) -> None:
        if not len(places):
            return
        job, sequence = self.job, self.job.calls["sequence"][places]
        # NCCL counts for each collective apart. PyTorch counts them together, which does no harm.
        lanes = codes((k.group, k.members, k.collective) for k in job.kinds)
        lane = lanes[job.calls["kind"][places]]
        if sequence.max() >= 2**32:
            sequence = pd.factorize(sequence)[0]
        keys = pd.factorize(sequence * len(job.kinds) + lane)[0]
        own = pd.Series(keys * len(job.processes) + job.process_of[places])
        if repeats := np.count_nonzero(np.diff(np.sort(own)) == 0):
            # The parts of a coalesced call share a number, and follow one another.
            ids = pd.Series(job.external_ids[places]).groupby([job.process_of[places], lane])
            follows = own.groupby([job.process_of[places], lane]).diff() == 0
            if repeats := repeats - np.count_nonzero(follows & (ids.diff() > 0)):
                self.notes.append(
                    f"{repeats:,} calls repeat a sequence number of their rank, as when a CUDA "
                    "graph is replayed or files of several runs are mixed. The repeats are matched "
                    "in order."
                )
            repeat = own.groupby(own).cumcount().to_numpy()
            keys = pd.factorize(keys + repeat * len(places))[0]
        first = np.empty(keys.max() + 1, np.int64)
        first[keys[::-1]] = places[::-1]
        self.ids[places] = first[keys]
        if job.format.cause_of_gaps:
            self._note_gaps(lanes[job.calls["kind"][first]], job.calls["sequence"][first])

    def _note_gaps(self, lane: Places, sequence: Places) -> None:
        seen = pd.Series(sequence).groupby(lane).agg(["max", "nunique"])
        if lost := int((seen["max"].astype(float) + 1 - seen["nunique"]).sum()):
            self.notes.append(
                f"Gaps in the sequence numbers show {lost:,} collectives that no rank recorded: "
                f"{self.job.format.cause_of_gaps}. Totals leave them out."
            )

    def _by_process(self, lane: Places) -> list[Places]:
        if not np.isnan(self.calls.start[lane]).any():
            lane = lane[np.argsort(self.calls.start[lane], kind="stable")]
        return sorted(split(lane, self.job.process_of), key=len, reverse=True)

    def by_timing(self, lane: Places) -> None:
        lane = lane[np.isfinite(self.calls.end[lane])]
        if not len(lane):
            return
        known, *others = self._by_process(lane)
        ours = self._on_one_clock(known)
        for places in others:
            theirs = self._on_one_clock(places)
            partner, offset_us, by_order_alone = pair(ours, theirs)
            self.by_order_alone |= by_order_alone
            self.ids[places[partner >= 0]] = known[partner[partner >= 0]]
            if (new := partner < 0).any():
                added = theirs.at(new).shifted(offset_us)
                ours = Calls(*map(np.concatenate, zip(ours, added, strict=True)))  # type: ignore[arg-type]
                order = np.argsort(ours.start, kind="stable")
                ours, known = ours.at(order), np.concatenate([known, places[new]])[order]

    def _on_one_clock(self, places: Places) -> Calls:
        return self.calls.at(places).shifted(self.offsets_us[self.job.process_of[places[0]]])

    def compare_clocks(self) -> None:
        """Move a process whose blocking calls mostly miss their partners, or end steadily apart."""
        timed = np.flatnonzero(self.calls.blocking & np.isfinite(self.calls.end))
        start, end = np.full((2, len(self.ids)), np.nan)
        waiting = list(split(timed, self.job.process_of))
        while waiting:
            linked = (n for n, own in enumerate(waiting) if np.isfinite(end[self.ids[own]]).any())
            own = waiting.pop(next(linked, 0))
            ids, process = self.ids[own], self.job.process_of[own[0]]
            if (shared := np.isfinite(end[ids])).any():
                mine, others = self.calls.at(own[shared]), ids[shared]
                gap_us = np.median(gaps := end[others] - mine.end)
                scatter_us = np.quantile(abs(gaps - gap_us), 0.75)
                steady = len(gaps) >= 8 and abs(gap_us) > _STEADY_US + 10 * scatter_us
                if steady or ((start[others] > mine.end) | (mine.start > end[others])).mean() > 0.5:
                    self.offsets_us[process] = gap_us
            fresh = self._on_one_clock(own).at(~shared)
            start[ids[~shared]], end[ids[~shared]] = fresh.start, fresh.end
        if moved := np.count_nonzero(abs(self.offsets_us) > _NOTABLE_US):
            profiler = self.job.format
            late = f", or {profiler.title} saw their calls late" * profiler.sees_calls_late
            self.notes.append(
                f"The clocks of {moved} of {len(self.offsets_us)} ranks are off by up to "
                f"{abs(self.offsets_us).max():,.0f} µs{late}. The timeline moves them so that "
                "collectives end together."
            )

    def pair_transfers(self, places: Places) -> None:
        """A send goes with a receive of the same group, source and destination."""
        job = self.job
        ranks = {process.name: process.rank for process in job.processes}
        unaddressed = defaultdict(set)
        for kind in job.kinds:
            if kind.role and kind.peer is None:
                unaddressed[kind.group].add((kind.role, kind.process))

        def route(kind: CallKind) -> Hashable:
            if kind.peer is None:  # Then only a group's one sender and one receiver are a pair.
                alone = sorted(role for role, _ in unaddressed[kind.group]) == ["recv", "send"]
                return kind.group, None if alone else kind.process
            own = ranks[kind.process] if kind.group_rank is None else kind.group_rank
            return kind.group, *((own, kind.peer) if kind.role == "send" else (kind.peer, own))

        routes = codes(route(kind) if kind.role else None for kind in job.kinds)
        lossy = self._with_gaps(places)
        for lane in split(places, routes[job.calls["kind"]]):
            sides = self._by_process(lane)
            if len(sides) != 2:
                continue
            longer, shorter = sides
            numbered = (job.calls["sequence"][lane] >= 0).all()
            if not numbered or lossy[lane].any():
                if np.isfinite(self.calls.end[lane]).all():
                    self.by_timing(lane)
                    continue
                if numbered or len(longer) != len(shorter):
                    continue
            longer = longer[: len(shorter)]
            if np.array_equal(self.calls.signature[longer], self.calls.signature[shorter]):
                self.ids[shorter] = longer
        lone = np.bincount(self.ids)[self.ids[places]] == 1
        peerless = np.array([kind.peer is None for kind in job.kinds], bool)[
            job.calls["kind"][places]
        ]
        groups = codes(kind.group for kind in job.kinds)[job.calls["kind"]]
        for lane in split(places[lone & peerless & np.isfinite(self.calls.end[places])], groups):
            self._pair_peerless(lane)

    def _pair_peerless(self, lane: Places) -> None:
        """A receive goes with the like send of another rank that ends nearest to it."""
        job, sending = self.job, np.array([kind.role == "send" for kind in self.job.kinds])
        calls = self.calls.at(lane).shifted(self.offsets_us[job.process_of[lane]])
        free, process = sending[job.calls["kind"][lane]], job.process_of[lane]
        receiving = np.flatnonzero(~free)
        for own in split(receiving, process):
            if len(sends := np.flatnonzero(free & (process != process[own[0]]))):
                partner = nearest(calls.at(sends), calls.at(own))
                taken = sends[partner[partner >= 0]]
                self.ids[lane[own[partner >= 0]]], free[taken] = lane[taken], False
                self.guessed_peers += len(taken)

    def _with_gaps(self, places: Places) -> NDArray[np.bool_]:
        """Marks the transfers of a rank and group whose own count shows that some were lost."""
        lossy = np.zeros(len(self.ids), bool)
        owners = codes((kind.process, kind.group) for kind in self.job.kinds)
        for own in split(places, owners[self.job.calls["kind"]]):
            numbers = np.unique(self.job.calls["sequence"][own])
            lossy[own] = numbers[0] > 1 or np.ptp(numbers) >= len(numbers)
        return lossy
