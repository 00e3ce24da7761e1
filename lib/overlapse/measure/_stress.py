"""Matrix products that keep the device busy for a set share of the time."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from overlapse.measure._clock import Pause
from overlapse.measure._rank import Rank

_QUEUED_PRODUCTS = 24


@dataclass
class Achieved:
    busy_ms: float = 0.0
    total_ms: float = 0.0

    @property
    def load_pct(self) -> float:
        return 100 * self.busy_ms / self.total_ms if self.total_ms else 0.0


class Stress:
    """Runs in a thread of the rank, and on a GPU in a stream of its own, as compute in training."""

    def __init__(self, rank: Rank, matrix_size: int) -> None:
        self._rank = rank
        self._active = not rank.machine.sharing or rank.index == 0  # One load for each device.
        shape = (3, matrix_size, matrix_size)
        self._left, self._right, self._out = torch.randn(shape, device=rank.device).to(rank.dtype)
        self._thread = ThreadPoolExecutor(1)
        self._product_ms = 0.0
        if rank.on_gpu and self._active:
            self._pause = Pause()
            torch.cuda.synchronize()
            self._thread.submit(self._prepare_stream).result()
        rank.slowest([0])

    def _product(self) -> None:
        torch.mm(self._left, self._right, out=self._out)

    def _prepare_stream(self) -> None:
        """cuBLAS allocates on its first use in a thread, which must not meet a waiting kernel."""
        torch.cuda.set_device(self._rank.device)
        torch.cuda.set_stream(torch.cuda.Stream())
        clock = self._rank.clock
        for _ in range(3):
            start = clock.mark()
            for _ in range(20):
                self._product()
            clock.wait(end := clock.mark())
        self._product_ms = clock.between_ms(start, end) / 20

    @contextmanager
    def running(self, load: float) -> Iterator[Achieved]:
        """Keep the device busy for the share `load` of the time. The result fills in as it runs."""
        achieved, stop, started = Achieved(), threading.Event(), threading.Event()
        if not (load and self._active):
            yield achieved
            return
        loop = self._feed_stream if self._rank.on_gpu else self._compute
        done = self._thread.submit(loop, (1 - load) / load, achieved, started, stop)
        done.add_done_callback(lambda _: started.set())
        started.wait()
        try:
            yield achieved
        finally:
            stop.set()
        done.result()

    def _compute(
        self, rest: float, achieved: Achieved, started: threading.Event, stop: threading.Event
    ) -> None:
        started.set()
        while not stop.is_set():
            start = time.perf_counter()
            self._product()
            busy = time.perf_counter() - start
            stop.wait(busy * rest)
            achieved.busy_ms += busy * 1e3
            achieved.total_ms += (time.perf_counter() - start) * 1e3

    def _feed_stream(
        self, rest: float, achieved: Achieved, started: threading.Event, stop: threading.Event
    ) -> None:
        clock = self._rank.clock
        queued: deque[tuple[Any, Any]] = deque()
        first = clock.mark()
        while queued or not stop.is_set():
            if not stop.is_set():
                start = clock.mark()
                self._product()
                queued.append((start, clock.mark()))
                if rest:
                    self._pause(self._product_ms * rest)
            if stop.is_set() or len(queued) == _QUEUED_PRODUCTS:
                started.set()
                start, end = queued.popleft()
                clock.wait(end)
                achieved.busy_ms += clock.between_ms(start, end)
                achieved.total_ms = clock.between_ms(first, end)
