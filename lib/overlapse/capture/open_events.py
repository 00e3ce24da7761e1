"""Events that have begun in a recording, and not yet ended.

PyTorch frees a recording's events when it stops, and writes to one when it ends: always if it is
a call of gloo's, and for an annotation if another recording has begun. NCCL's end as they are made.
"""

import contextlib
import gc
import time

import torch
from torch.autograd.profiler import record_function

from overlapse.hangs.watch import calls

_POLL_SECONDS = 0.005


class GlooCalls:
    """Those that are in flight now, and began after `earlier` did."""

    def __init__(self, earlier: "GlooCalls | None" = None) -> None:
        calls.follow_transfers()
        self._collectives, self._transfers = calls.gloo_collectives(), calls.gloo_transfers()
        if earlier:
            self._collectives -= earlier._collectives
            self._transfers -= earlier._transfers

    def end_within(self, seconds: float) -> bool:
        """A send or receive ends only when the script waits for it, so no time helps there."""
        deadline = time.monotonic() + seconds
        while self._collectives:
            self._collectives &= calls.gloo_collectives()
            if not self._collectives or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        return not self._collectives and all(work.is_completed() for work in self._transfers)


def end_annotations() -> None:
    """The script's own exit from one then does nothing."""
    for annotation in gc.get_referrers(record_function):
        if type(annotation) is record_function:
            with contextlib.suppress(AttributeError, RuntimeError):
                if isinstance(annotation.record, torch.ScriptObject):
                    annotation.__exit__(None, None, None)
