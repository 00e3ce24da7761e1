"""One rank's step as a single line of kernels, with the places where calls start and are awaited.

A trace does not say which stream waits for which. It does give the order of launches, the moments
at which the host set up some wait, and what ran when; the dependencies follow from those.
"""

import re
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from overlapse.traces.overlap import Union
from overlapse.traces.readers.calls import Places, Times, Trace, codes
from overlapse.traces.readers.kernel_names import is_nccl

_MATMUL = re.compile(
    r"gemm|nvjet|cutlass|xmma|matmul|_mm(?:_|\b)|Cijk_|flash|fmha|sdpa|attention|attn|"
    r"conv(?!ert)|[dw]grad|fprop",
    re.IGNORECASE,
)
_LAUNCH_US = 15  # From the host's call to the kernel's start on a device that is free.
_ROUNDING_US = 2  # Older traces count in whole microseconds.


class Lane(NamedTuple):
    """A row for each kernel of the main stream and each call, in the order of a program."""

    call: Places  # The row in the table of calls, or -1 for a kernel.
    wait_at: Places  # For a call, the first row that waits for it; the row count if none does.
    name: Places  # A hash of a kernel's name, grid and block.
    matmul: NDArray[np.bool_]
    kernel_us: Times  # From when a kernel could have started to its end.
    running_us: Times  # The part of that in which it ran, and did not wait for SMs.
    beside_us: Times  # The part with a call running.
    began_beside: NDArray[np.bool_]
    side_us: Times  # Before the row, while the main stream had nothing to do: other streams' work,
    idle_us: Times  # and nothing at all.


class Recording:
    """One file's kernels and calls. `calls` are its rank's rows of the table of calls."""

    def __init__(self, trace: Trace, shift_us: float, calls: pd.DataFrame) -> None:
        self.trace, kinds = trace, trace.kernel_kinds
        kernels = trace.kernels[np.argsort(trace.kernels["start_us"], kind="stable")]
        self._kind, self._start = kernels["kind"].astype(np.int64), kernels["start_us"] + shift_us
        self._end = self._start + kernels["time_us"]
        streams = codes((kind.device, kind.stream) for kind in kinds)[self._kind]
        self._launch = launch_times(kernels["launch_us"] + shift_us, self._start, streams)
        # A replay can make only NCCL's calls, so it spends the time of any others as compute.
        works = np.array(
            ["compute" if k.work == "comm" and not is_nccl(k.name) else k.work for k in kinds]
        )[self._kind]
        self._comm = works == "comm"
        main = np.bincount(streams, kernels["time_us"] * (works == "compute")).argmax()
        self._main = (streams == main) & ~self._comm
        self._main_stream = kinds[self._kind[streams == main][0]].stream
        self._matmul = np.array([bool(_MATMUL.search(kind.name)) for kind in kinds])
        self._names = np.array([hash((kind.name, kind.shape)) for kind in kinds])
        self._asleep = np.array(["spin_kernel" in kind.name for kind in kinds])  # cuda._sleep
        self._shift_us = shift_us

        calls = calls[calls["start_us"].between(self._start[0] - 1, self._start[-1] + 1)]
        own = np.searchsorted(self._start[self._comm], calls["start_us"] - 0.01)
        guessed = np.append(self._launch[self._comm], -np.inf)[own]
        self._calls = calls.assign(launch_us=calls["launch_us"].where(pd.notna, guessed))
        self._calls = self._calls.sort_values(["launch_us", "start_us"], kind="stable")
        self._launched_us = self._calls["launch_us"].to_numpy()
        # What the host launches between two steps belongs to the first.
        starts = [start + shift_us for _, start, _ in trace.steps]
        ends = [*starts[1:], *(end + shift_us for _, _, end in trace.steps[-1:])]
        numbers: list[int | None] = [number for number, _, _ in trace.steps]
        spans = dict(zip(numbers, zip(starts, ends, strict=True), strict=True))
        self.steps = spans or {None: (-np.inf, np.inf)}

    @cached_property
    def waits_us(self) -> Times:
        """The waits that are no part of launching a call."""
        starts, ends = (self.trace.call_spans_us + self._shift_us).T
        launches = self._launched_us
        launching = np.searchsorted(launches, starts) < np.searchsorted(launches, ends)
        waits = np.sort(self.trace.waits_us + self._shift_us)
        own = Union(starts[launching], ends[launching]).within(waits, waits + 1) > 0.5
        return np.asarray(waits[~own & np.isfinite(waits)])

    def calls_in(self, step: int | None) -> range:
        """Their places among this file's calls."""
        return range(*np.searchsorted(self._launched_us, self.steps[step]))

    def _launched_in(self, step: int | None) -> NDArray[np.bool_]:
        first, last = self.steps[step]
        return np.asarray((first <= self._launch) & (self._launch < last))

    def span_us(self, step: int | None) -> tuple[float, float]:
        """On the device: from the end of the step before, if that was recorded, to its own."""
        own = self._launched_in(step)
        if not own.any():
            return np.nan, np.nan
        first = self._start[own & self._main if (own & self._main).any() else own][0]
        before = self._end[(self._launch < self.steps[step][0]) & (self._end <= first)]
        return before.max() if len(before) else self._start[own][0], self._end[own].max()

    def lane(self, step: int | None) -> Lane:
        own, calls = self._launched_in(step), self._calls.take(self.calls_in(step))
        kernels = np.flatnonzero(own & self._main)
        launched, started = calls["launch_us"].to_numpy(), calls["start_us"].to_numpy()
        ended = started + calls["time_us"].to_numpy()
        # A call can depend only on kernels that were launched before it and ended before it began.
        places = np.minimum(
            np.searchsorted(np.maximum.accumulate(self._launch[kernels]), launched),
            np.searchsorted(np.maximum.accumulate(self._end[kernels]), started + _ROUNDING_US),
        )
        places = _from_the_back(places)  # Ranks that launch calls in another order can hang.
        call = np.insert(np.full(len(kernels), -1), places, calls.index)
        kind = np.insert(self._kind[kernels], places, 0)
        launch, start, end = (
            np.insert(ours[kernels], places, theirs)
            for ours, theirs in (
                (self._launch, launched),
                (self._start, started),
                (self._end, ended),
            )
        )
        is_call, earliest = call >= 0, _from_the_back(start)
        on_main = np.insert(
            np.ones(len(kernels), bool), places, calls["stream"] == self._main_stream
        )
        wait_at = self._awaited(is_call, on_main, launch, earliest, end)

        aside = own & ~self._main & ~self._comm
        side_ends = np.append(-np.inf, np.sort(self._end[aside]))
        fed = side_ends[np.searchsorted(side_ends, earliest, "right") - 1]  # As by FSDP's copies.
        ready = np.minimum(
            np.maximum(launch + _LAUNCH_US, np.where(is_call, fed, -np.inf)), earliest
        )
        free = np.append(self.span_us(step)[0], np.where(is_call, ready, end))
        np.maximum.at(free, wait_at[is_call], end[is_call])
        free = np.maximum.accumulate(free)[:-1]
        ready = np.maximum(ready, free)
        done = np.where(is_call, ready, np.maximum(end, ready))
        ready = np.where(self._asleep[kind], done, ready)
        side_us = Union(self._start[aside], self._end[aside]).within(free, ready)
        communicating = Union(self._start[self._comm], self._end[self._comm])
        return Lane(
            call=call,
            wait_at=wait_at,
            name=self._names[kind],
            matmul=self._matmul[kind] & ~is_call,
            kernel_us=done - ready,
            running_us=done - np.clip(start, ready, done),
            beside_us=communicating.within(ready, done),
            began_beside=communicating.within(ready, ready + 1) > 0.5,
            side_us=side_us,
            idle_us=ready - free - side_us,
        )

    def _awaited(
        self,
        is_call: NDArray[np.bool_],
        on_main: NDArray[np.bool_],
        launch: Times,
        earliest: Times,
        end: Times,
    ) -> Places:
        """For each call, the first row that can have waited for it.

        The true one may be later. Erring this way leaves a tuner less slack than the job has.
        """
        waited = launch  # Without a record of the waits, there may be one before any launch.
        if len(self.trace.waits_us):
            waits = np.append(-np.inf, self.waits_us)
            waited = waits[np.searchsorted(waits, launch, "right") - 1]
        previous = np.maximum.accumulate(np.append(-np.inf, np.where(on_main, launch, -np.inf)))
        possible = np.flatnonzero(waited > previous[:-1])
        wait_at = np.zeros(len(launch), np.int64)
        for row in np.flatnonzero(is_call):
            together = np.searchsorted(earliest, end[row] - _ROUNDING_US)
            later = possible[np.searchsorted(possible, max(row + 1, together)) :]
            found = next((other for other in later if waited[other] > launch[row]), len(launch))
            wait_at[row] = row + 1 if on_main[row] else found
        return wait_at


def launch_times(launch: Times, start: Times, streams: Places) -> Times:
    """With a guess for those that were not recorded. A stream's first precede the profile."""
    if np.isnan(launch).all():
        return start
    by_stream = pd.Series(launch).groupby(streams)
    guess = np.fmin(by_stream.bfill().to_numpy(), start)
    return np.where(by_stream.ffill().notna(), guess, -np.inf)


def _from_the_back(values: NDArray[Any]) -> NDArray[Any]:
    """The least of each value and all after it."""
    return np.minimum.accumulate(values[::-1])[::-1]
