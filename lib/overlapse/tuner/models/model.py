"""Following a wrapped model through its passes, and putting off its reductions.

A pass is a forward with its backward. A step with gradient accumulation has several.
"""

import math
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel.distributed import _find_tensors

from overlapse.ranks.clock import Clock
from overlapse.ranks.steps import in_backward

_REMEMBERED_STEPS = 8


@dataclass
class Habits:
    """What the script did with a model in one step."""

    passes: int = 0
    reductions: int = 0  # Passes in which the script let the gradients be reduced.
    first_read: int = 0  # Passes that were done when `.grad` was first used; 0 if it was not.
    frees_gradients: bool = True  # Nothing holds on to those of the step before.
    changes_weights: bool = False  # Between two passes.


class Model:
    kind: ClassVar[str]
    passes: ClassVar[int] = 0  # Of all models. Ranks may free a model at different times.

    def __init__(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self._ids = {id(p) for p in self.parameters}
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.habits, self._history = Habits(), deque[Habits](maxlen=_REMEMBERED_STEPS)
        self.passes_per_step = 1  # As the ranks have agreed.
        self.mid_pass = self.observing = False
        self.active = False  # It made a pass in the last step, so every rank still has it.
        self.defers = self.rehearses = False
        self.largest_input, self.safe_input = 0, math.inf  # In elements, of one pass.
        self.spilled = False  # The policy's memory was on the host since the last look at it.
        self.clock: Clock | None = None
        self.pauses: list[tuple[Any, Any]] = []  # Marks around each reduction of a rehearsal.
        self._in_backward = self._deferring = self._unreduced = False

    # What DDP and FSDP2 each supply.

    def exists(self) -> bool:
        return True

    def refusal(self) -> str:
        """Why no knob is safe on this model, if none is."""
        return ""

    def deferral_refusal(self) -> str:
        raise NotImplementedError

    def deferral_bytes(self) -> int:
        return 0

    def commit(self) -> None:
        """Carry out what the knobs have set. All ranks are between the same two steps."""

    def release(self) -> None:
        """An optimizer is about to change the weights."""

    def _reduce_now(self) -> None:
        raise NotImplementedError

    def _backward_begins(self) -> None:
        pass

    def _backward_ends(self) -> bool:
        """Returns whether this pass's gradients have been reduced."""
        raise NotImplementedError

    # What the script does in an ordinary step.

    def observe(self, on: bool) -> None:
        if on and not self.observing:
            self._history.clear()
        self.observing = on

    def usual_steps(self) -> list[Habits]:
        """A step that a gradient scaler skipped looks like one with twice the passes."""
        counts = Counter(habits.passes for habits in self._history)
        usual = min(counts, key=lambda passes: (-counts[passes], passes), default=0)
        return [habits for habits in self._history if habits.passes == usual > 0]

    def end_step(self) -> None:
        if self.observing:
            self._history.append(self.habits)
        self.habits, self.mid_pass, self.active = Habits(), False, self.habits.passes > 0

    def shares_parameters(self, other: "Model") -> bool:
        return other is not self and not self._ids.isdisjoint(other._ids)

    def owns(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._ids

    # The passes.

    @property
    def last_pass(self) -> bool:
        """Whether the running pass is expected to end a step. A wrong guess costs only time."""
        return (self.habits.passes + 1) % self.passes_per_step == 0

    def before_forward(self) -> None:
        self.mid_pass, self._in_backward = True, False
        self._deferring = self.defers and not self.last_pass

    def after_forward(self, output: Any) -> None:
        for tensor in _find_tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_gradient)

    def _on_gradient(self, _: torch.Tensor) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._backward_begins()
            # Queued twice over, so that it runs after the callbacks of DDP and FSDP2.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._after_backward))

    def _after_backward(self) -> None:
        reduced = self._backward_ends()
        self._unreduced = not reduced and (self._deferring or self._unreduced)
        self.habits.reductions += reduced or self._deferring
        if self.rehearses and self._unreduced and self.clock:
            start = self.clock.mark()
            self.flush()
            self.pauses.append((start, self.clock.mark()))
        self.habits.passes += 1
        Model.passes += 1
        self.mid_pass = self._in_backward = False

    def flush(self) -> None:
        """Make the reduction that was put off, since the step has come sooner than expected."""
        if self._unreduced:
            self._unreduced = False
            with torch.no_grad():
                self._reduce_now()

    def gradient_used(self) -> None:
        self.habits.first_read = self.habits.first_read or self.habits.passes
        self.flush()


_GRAD: Any = torch.Tensor.grad
_watched: weakref.WeakSet[Model] = weakref.WeakSet()


def watch_gradients(models: Iterable[Model]) -> None:
    """Tell these models whenever Python reads or sets a parameter's `.grad`.

    Clipping, gradient scalers and optimizers all do, under whatever name they were imported.
    """
    _watched.clear()
    _watched.update(models)
    for kind in (torch.nn.Parameter, DTensor):
        if _watched and "grad" not in vars(kind):
            accessors = map(_telling, (_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__))
            kind.grad = property(*accessors)  # type: ignore[assignment,method-assign]
        elif not _watched and "grad" in vars(kind):
            del kind.grad


def _telling(access: Any) -> Any:
    def accessor(parameter: torch.Tensor, *value: Any) -> Any:
        if not torch.compiler.is_compiling() and not in_backward():
            for model in _watched:
                if model.owns(parameter):
                    model.gradient_used()
        return access(parameter, *value)

    return accessor


def gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Read `.grad` without its counting as a use by the script."""
    found: torch.Tensor | None = _GRAD.__get__(parameter)
    return found


def set_gradient(parameter: torch.Tensor, value: torch.Tensor) -> None:
    _GRAD.__set__(parameter, value)
