"""Telling the session of each step's end, and of CUDA graphs."""

import functools
import os
import traceback
from collections.abc import Callable
from typing import Any

import torch

from overlapse.core.errors import OverlapseError, say, tell
from overlapse.plugin.binding import Plugin
from overlapse.ranks.steps import StepHook, from_the_script
from overlapse.tuner.online.session import Session

_MOST_MERGED = 63  # Optimizer steps without a collective that count towards the next one.
_GRAPHS = "the job captures CUDA graphs, which keep the settings that they were captured with"


class Watcher:
    """A step ends when the leading optimizer has stepped, until the application marks one."""

    def __init__(
        self,
        session: Session,
        plugin: Plugin,
        first_step: Callable[[torch.device | None, str], None],
    ) -> None:
        self._session, self._plugin, self._first_step = session, plugin, first_step
        self._pid = os.getpid()
        self._asked = self._merged = 0
        self._on_gpu = self._broken = False
        self._hook = StepHook(self._after_optimizer)
        self._capture_begin = begin = torch.cuda.CUDAGraph.capture_begin

        @functools.wraps(begin)
        def capture_begin(graph: Any, *arguments: Any, **keywords: Any) -> None:
            self._guarded(session.freeze, _GRAPHS)
            begin(graph, *arguments, **keywords)

        torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign,assignment]

    @property
    def is_searching(self) -> bool:
        """Whether more steps would bring the tuner nearer to its first answer."""
        return not self._broken and self._session.is_searching

    def marked(self, latency_ms: float | None) -> None:
        self._end_step(None, latency_ms)

    def close(self) -> None:
        self._hook.remove()
        torch.cuda.CUDAGraph.capture_begin = self._capture_begin  # type: ignore[method-assign]
        if os.getpid() == self._pid:  # Not in a forked child.
            self._guarded(self._session.close)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        # Local SGD communicates only now and then, and a policy is judged on whole rounds.
        asked, before = self._plugin.totals().asked, self._asked
        if asked and asked == before and self._merged < _MOST_MERGED and not self._session.frozen:
            self._merged += 1
            return
        self._asked, self._merged = asked, 0
        self._end_step(optimizer, None)

    def _end_step(self, optimizer: torch.optim.Optimizer | None, latency_ms: float | None) -> None:
        if not self._broken:
            self._guarded(self._timed_step, optimizer, latency_ms)

    def _timed_step(
        self, optimizer: torch.optim.Optimizer | None, latency_ms: float | None
    ) -> None:
        if self._session.step == 0:
            device = _device(optimizer)
            if device:
                self._session.use_device(device)
                self._on_gpu = True
            source = f"{type(optimizer).__name__}.step()" if optimizer else "the script's own marks"
            self._first_step(device, source)
        if self._on_gpu and torch.cuda.is_current_stream_capturing():  # Events are off limits.
            self._session.freeze(_GRAPHS, meet=False)
        else:
            self._session.end_step(latency_ms)

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        """A fault in the tuner ends the tuning. It ends the job only if ranks may disagree."""
        try:
            action(*arguments)
        except OverlapseError as error:
            say(str(error))
            raise SystemExit(1) from None
        except Exception as error:
            if from_the_script(error):
                raise
            self._broken = True
            tell(traceback.format_exc().rstrip())
            self._session.freeze(f"overlapse itself failed ({error!r})", meet=False)


def _device(optimizer: torch.optim.Optimizer | None) -> torch.device | None:
    """The GPU of the parameters, since a script need not have made it the current one."""
    if not torch.cuda.is_initialized():
        return None
    groups = optimizer.param_groups if optimizer else []
    on_gpu = (p.device for group in groups for p in group["params"] if p.device.type == "cuda")
    return next(on_gpu, None) or torch.device("cuda", torch.cuda.current_device())
