"""Reducing gradients once a step, where the script does so in every micro-batch.

It is opt-in, since code that reads a gradient behind Python's back would find it unreduced. Without
the opt-in it is only rehearsed, to say what it would gain: each reduction is taken out of its
backward and made at that backward's end, before the script goes on, and its time is left out.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from overlapse.tuner.knobs.knob import Knob

if TYPE_CHECKING:
    from overlapse.tuner.models.model import Model

REHEARSE = 2  # A value that no policy file may hold.


class ReduceOnce(Knob):
    name, kinds, most = "reduce_once", ("DDP", "FSDP2"), 1

    def applies(self, model: Model) -> bool:
        return all(1 < step.passes == step.reductions for step in model.usual_steps())

    def refusal(self, model: Model) -> str:
        if any(0 < step.first_read < step.passes for step in model.usual_steps()):
            return "the script uses its gradients between micro-batches"
        if any(p._post_accumulate_grad_hooks for p in model.parameters):
            return "the script has hooks on its gradients"
        return model.deferral_refusal()

    def worth_trying(self, model: Model) -> list[int]:
        return [1]

    def memory_bytes(self, model: Model) -> list[int]:
        return [model.deferral_bytes()]

    def set(self, model: Model, value: int) -> None:
        model.flush()
        model.defers, model.rehearses = bool(value), value == REHEARSE

    def words(self, value: int) -> str:
        return "Reduce gradients once a step, in its last micro-batch."

    def lines(self, value: int) -> str:
        return (
            "# Under DDP, around each forward and backward:\n"
            "with nullcontext() if is_last_micro_batch else model.no_sync(): ...\n"
            "# Under FSDP2, before each backward:\n"
            "model.set_requires_gradient_sync(is_last_micro_batch)"
        )
