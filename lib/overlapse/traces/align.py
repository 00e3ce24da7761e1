"""Pairing two ranks' calls where there is no sequence number.

Order alone shifts every pair after a lost call. But no rank ends an all-reduce before the last has
begun it, so the true pairs overlap in time, and end together. That also holds, but for a constant,
when two hosts' clocks differ.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from overlapse.traces.readers.calls import Places

_SLACK_US = 10  # The profiler's own error between GPUs.
_SAMPLE = 256  # How many calls test a clock offset.
_REACH = 24  # How many like calls on either side may be a call's partner, under another clock.


class Calls(NamedTuple):
    signature: Places  # Equal for calls that could be the same.
    start: NDArray[np.float64]
    end: NDArray[np.float64]
    blocking: NDArray[np.bool_]  # Whether every rank must take part before any ends.

    def at(self, places: Places | NDArray[np.bool_]) -> "Calls":
        return Calls(*(column[places] for column in self))  # type: ignore[arg-type]

    def shifted(self, by_us: float | NDArray[np.float64]) -> "Calls":
        return self._replace(start=self.start + by_us, end=self.end + by_us)


class Pairing(NamedTuple):
    partner: Places  # For each of theirs, the place among ours, or -1.
    offset_us: float = 0  # What puts their times on our clock.
    by_order_alone: bool = False  # The timing did not bear it out.


def pair(ours: Calls, theirs: Calls) -> Pairing:
    """Both are in order of their start."""
    alike = np.array_equal(ours.signature, theirs.signature)
    in_order = np.arange(len(theirs.signature))
    blocks = bool(theirs.blocking.any())
    met = 0
    if alike:
        meet = (ours.start <= theirs.end) & (theirs.start <= ours.end)
        if meet[theirs.blocking if blocks else in_order].all():
            return Pairing(in_order)
        met = int(meet.sum())

    index = _Index(ours)
    offset_us = _offset(index, theirs.at(theirs.blocking)) if blocks else 0
    partner = index.partners(theirs.shifted(offset_us))
    for _ in range(20):  # Clocks drift, so follow the offset from pair to pair.
        if (paired := partner >= 0).all() or not (anchors := paired & theirs.blocking).any():
            break
        gaps = ours.end[partner[anchors]] - theirs.end[anchors]
        again = index.partners(theirs.shifted(np.interp(theirs.start, theirs.start[anchors], gaps)))
        if (again >= 0).sum() <= paired.sum():
            break
        partner = again
    if met > (partner >= 0).sum():  # Like calls that run at once can end in either order.
        return Pairing(in_order)
    if alike and (partner >= 0).mean() < (0.5 if blocks else 0.8):
        return Pairing(in_order, by_order_alone=blocks)
    _pair_eager_calls(ours, theirs, partner)
    return Pairing(partner, offset_us)


def nearest(ours: Calls, theirs: Calls) -> Places:
    """As `Pairing.partner`, by the clocks as they are. The calls may be in any order."""
    return _Index(ours).partners(theirs)


class _Index:
    """Our calls, sorted by signature and then by end."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self._first, self._span = calls.end.min(), np.ptp(calls.end) + 2
        keys = self._keys(calls)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]

    def _keys(self, calls: Calls) -> NDArray[np.float64]:
        within: NDArray[np.float64] = (calls.end - self._first).clip(-0.5, self._span - 1.5)
        return calls.signature * float(self._span) + within

    def partners(self, theirs: Calls) -> Places:
        """The like call that overlaps each of theirs and ends nearest to it. None is used twice."""
        after = np.searchsorted(self._sorted, self._keys(theirs))
        options = self._order[np.stack([after - 1, after]).clip(0, len(self._order) - 1)]
        near = self.calls.at(options)
        possible = (
            (near.signature == theirs.signature)
            & (near.start <= theirs.end + _SLACK_US)
            & (theirs.start <= near.end + _SLACK_US)
        )
        costs = np.where(possible, abs(near.end - theirs.end), np.inf)
        chosen, cost = np.choose(costs.argmin(axis=0), options), costs.min(axis=0)
        cheapest = np.argsort(cost, kind="stable")[: np.isfinite(cost).sum()]
        winners = cheapest[np.unique(chosen[cheapest], return_index=True)[1]]
        partner = np.full(len(chosen), -1)
        partner[winners] = chosen[winners]
        return partner


class _Fit(NamedTuple):
    pairs: int
    scatter_us: float  # Of the differences between the pairs' ends.
    score: float  # More for more pairs, and for less scatter.
    offset_us: float  # The median of those differences.


def _offset(index: _Index, theirs: Calls) -> float:
    """The clocks are taken to agree, unless an offset explains the calls clearly better."""
    ours, count = index.calls, len(theirs.end)
    sample = theirs.at(np.unique(np.linspace(0, count - 1, _SAMPLE).astype(int)))

    def fit(offset_us: float) -> _Fit:
        partner = index.partners(sample.shifted(offset_us))
        gaps = ours.end[partner[partner >= 0]] - sample.end[partner >= 0]
        if not len(gaps):
            return _Fit(0, np.inf, 0, offset_us)
        middle = float(np.median(gaps))
        scatter = abs(gaps - middle)
        score = float((1 / (1 + scatter / _SLACK_US)).sum())
        return _Fit(len(gaps), float(np.median(scatter)), round(score, 6), middle)

    plain = fit(0)
    # Long calls overlap despite a small offset, which then shows in how their ends agree.
    small_us = plain.offset_us if plain.scatter_us <= _SLACK_US else 0
    if plain.pairs >= max(8, len(sample.end) / 2) and plain.scatter_us <= 2:
        return small_us
    offsets = {0.0}
    for anchor in {0, count // 2, count - 1}:
        like = np.flatnonzero(ours.signature == theirs.signature[anchor])
        nth = int((theirs.signature[:anchor] == theirs.signature[anchor]).sum())
        surplus = len(like) - int((theirs.signature == theirs.signature[anchor]).sum())
        for middle in (nth, max(0, nth + surplus)):
            near = like[max(0, middle - _REACH) : middle + _REACH + 1]
            offsets |= set((ours.end[near] - theirs.end[anchor]).tolist())
    best = max(map(fit, sorted(offsets, key=abs)), key=lambda found: found.score)
    tighter = best.pairs >= max(8, plain.pairs / 2) and 4 * best.scatter_us + 2 < plain.scatter_us
    if tighter or plain.pairs < best.pairs / 2:
        return best.offset_us
    return small_us if fit(small_us).pairs >= plain.pairs else 0


def _pair_eager_calls(ours: Calls, theirs: Calls, partner: Places) -> None:
    """A sender may end before its receiver begins. Between two pairs, such calls go by order."""
    paired = partner >= 0
    taken = np.zeros(len(ours.end), bool)
    taken[partner[paired]] = True
    waiting: dict[tuple[int, int], tuple[list[int], list[int]]] = {}
    for side, (calls, done) in enumerate(((ours, taken), (theirs, paired))):
        gap = np.cumsum(done)
        for place in np.flatnonzero(~done & ~calls.blocking).tolist():
            waiting.setdefault((gap[place], calls.signature[place]), ([], []))[side].append(place)
    for our_places, their_places in waiting.values():
        if len(our_places) == len(their_places):
            partner[their_places] = our_places
