"""Timing the steps that follow a recording, to tell the profiler's cost from the job's own."""

import json
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from overlapse.core.files import write_whole
from overlapse.core.runs import unprofiled_beside

_SKIPPED = 2  # Steps, in which other ranks may still be saving their traces.
_SAVED_AT, _MOST = 8, 64  # Timed steps. The first are saved early, as the job may be killed.


class Unprofiled:
    """It never waits for the GPU."""

    def __init__(self, trace: Path) -> None:
        self._path, self._on_gpu = unprofiled_beside(trace), torch.cuda.is_initialized()
        self._ends: list[Any] = []

    def end_step(self) -> None:
        if self._on_gpu:  # The host's clock would miss that it is running ahead.
            self._ends.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            self._ends[-1].record()
        else:
            self._ends.append(time.perf_counter())
        if len(self._ends) - _SKIPPED in (_SAVED_AT, _MOST):
            self.save()

    @property
    def done(self) -> bool:
        return len(self._ends) == _SKIPPED + _MOST

    def save(self) -> None:
        steps = pairwise(self._ends[_SKIPPED - 1 :])
        if self._on_gpu:
            times_us = [1e3 * start.elapsed_time(end) for start, end in steps if end.query()]
        else:
            times_us = [1e6 * (end - start) for start, end in steps]
        if len(times_us) >= 3:
            self._path.parent.mkdir(exist_ok=True)
            write_whole(self._path, json.dumps({"step_us": times_us}))
