"""A GPU's utilisation, clock and power over time, from NVML."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from overlapse.measure._rank import Row

_SECONDS = 0.1  # NVML's own figures change no faster, and each query takes a lock in the driver.


def _reading(device: torch.device) -> Row:
    return {
        "time_s": round(time.time(), 3),
        "utilisation_pct": torch.cuda.utilization(device),
        "clock_mhz": torch.cuda.clock_rate(device),
        "power_w": torch.cuda.power_draw(device) / 1e3,
    }


class Telemetry:
    def __init__(self, device: torch.device, wanted: bool) -> None:
        self._device, self._works = device, wanted and device.type == "cuda"
        try:
            if self._works:
                _reading(device)
        except Exception as error:  # NVML has its own classes, and may not be installed.
            print(f"No telemetry: {error!r}")
            self._works = False

    @contextmanager
    def recording(self) -> Iterator[list[Row]]:
        rows: list[Row] = []
        stop = threading.Event()

        def poll() -> None:
            while self._works and not stop.wait(_SECONDS):
                rows.append(_reading(self._device))

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield rows
        finally:
            stop.set()
            thread.join()
