"""Where a step ends in a script that does not mark it, for every command that wraps a job."""

import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from overlapse.ranks import marks

_HANDOVER = 25  # Steps of another optimizer, with none of the leading one, before it takes over.


class StepHook:
    """Calls back once for each step of the leading optimizer, until the script marks a step."""

    def __init__(self, stepped: Callable[[torch.optim.Optimizer], None]) -> None:
        self._stepped = stepped
        self._leader: Callable[[], object] = lambda: None
        self._others: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._parts: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._marks = marks.count
        self._hook = register_optimizer_step_post_hook(self._after_optimizer)

    def remove(self) -> None:
        self._hook.remove()

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # A compiled step must call this, and not trace it.
            if _graph_may_break():
                torch.compiler.disable(self._after_optimizer)(optimizer)
        elif (
            marks.count == self._marks
            and not _is_inner_call(optimizer, sys._getframe(1))
            and self._comes_round(optimizer)
            and self._leads(optimizer)
        ):
            self._stepped(optimizer)

    def _comes_round(self, optimizer: torch.optim.Optimizer) -> bool:
        """DeepSpeed gives its optimizer one part of the parameters at a time, and steps it on each.

        A part is known by the id of its first parameter: torch cannot swap a tensor that has a weak
        reference.
        """
        part = next((id(p) for group in optimizer.param_groups for p in group["params"]), 0)
        parts = self._parts.get(optimizer)
        if parts and part not in parts:
            parts.add(part)
            return False
        self._parts[optimizer] = {part}
        return True

    def _leads(self, optimizer: torch.optim.Optimizer) -> bool:
        if (leader := self._leader()) is not optimizer:
            self._others[optimizer] = self._others.get(optimizer, 0) + 1
            if leader is not None and self._others[optimizer] < _HANDOVER:
                return False
            self._leader = weakref.ref(optimizer)
        if self._others:
            self._others.clear()
        return True


def _is_inner_call(optimizer: torch.optim.Optimizer, caller: FrameType) -> bool:
    """A subclass that calls `super().step()` runs the hook twice."""
    frame = caller
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code is caller.f_code and frame.f_locals.get("self") is optimizer:
            return True
    return False


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_capturing() -> bool:
    """A CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def from_the_script(error: Exception) -> bool:
    """Whether a signal handler raised it while our code happened to be running."""
    ours = {"overlapse", "torch", "typing_extensions", *sys.stdlib_module_names}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_globals.get("__name__", "").partition(".")[0] not in ours for frame in frames
    )


def _graph_may_break() -> bool:
    """Asked while torch.compile traces: under fullgraph, a break would be the script's error."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return not InstructionTranslator.current_tx().one_graph
    except (ImportError, AttributeError):
        return False


# What torch.compiler.assume_constant_result does, without importing the compiler.
_graph_may_break._dynamo_marked_constant = True  # type: ignore[attr-defined]
