"""One rank's knobs: finding its models, saying what could be set on them, and setting it."""

import contextlib
import sys
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from overlapse.plugin.settings import Policy
from overlapse.ranks.clock import Clock
from overlapse.ranks.steps import in_backward
from overlapse.tuner.knobs import KNOBS
from overlapse.tuner.knobs.knob import Knob
from overlapse.tuner.models import ddp, fsdp
from overlapse.tuner.models.model import Model, watch_gradients
from overlapse.tuner.online.memory import Gauge, Headroom
from overlapse.tuner.search.schedules import Offer, Survey

TESTED_TORCH = ("2.11", "2.12", "2.13", "2.14")
_EVERY_KNOB = "PyTorch's schedule"


def _job_refusal() -> str:
    """Why it would be unsafe even to follow the models."""
    if (version := ".".join(torch.__version__.split(".")[:2])) not in TESTED_TORCH:
        return f"the knobs are tested on torch {', '.join(TESTED_TORCH)}, and this is {version}"
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    if counters.get("frames") or counters.get("stats"):
        return "the job uses torch.compile, whose compiled graphs would ignore a change"
    if torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream():
        return "the step runs on a side stream, as it does before a CUDA graph is captured"
    return ""


class Schedule:
    def __init__(self, skipped: Collection[str] = (), gpu_sharers: int = 1) -> None:
        self._knobs = [knob for name, knob in KNOBS.items() if name not in skipped]
        self._sharers = gpu_sharers
        self._models: list[weakref.ref[Model]] = []
        self._gauge = Gauge(torch.device("cpu"), 1)
        self._survey = Survey()
        self._set = (dict[str, int](), 1)
        self._observing, self._ended_cleanly = False, True
        self._obstacle = ""  # Met while observing.
        ddp.note_new_models()
        register_optimizer_step_pre_hook(self._around_optimizer)
        register_optimizer_step_post_hook(self._around_optimizer)  # A closure runs in between.

    @property
    def models(self) -> list[Model]:
        return [model for reference in self._models if (model := reference()) and model.exists()]

    @property
    def passes(self) -> int:
        return Model.passes

    @property
    def between_steps(self) -> bool:
        busy = in_backward() or any(model.mid_pass for model in self.models)
        return self._ended_cleanly and not busy

    @property
    def on_cpu(self) -> bool:
        return all(model.device.type == "cpu" for model in self.models)

    def collectives(self) -> int:
        """Torch's own count, for a job on CPU, of which the plugin sees nothing."""
        groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
        with contextlib.suppress(RuntimeError):  # Not every backend counts.
            return sum(group._get_sequence_number_for_group() for group in groups if self.models)
        return 0

    def use_device(self, device: torch.device) -> None:
        self._gauge = Gauge(device, self._sharers)

    def headroom(self) -> Headroom:
        taken = self._survey.memory_bytes(self._set[0])
        for model in self.models:
            taken, model.spilled = 0 if model.spilled else taken, False
        return self._gauge.read(taken)

    def end_step(self) -> None:
        self._ended_cleanly = not in_backward() and not any(m.mid_pass for m in self.models)
        if self._observing and not self._ended_cleanly:
            self._obstacle = "an optimizer steps while a model is between forward and backward"
        for model in self.models:
            model.end_step()

    def take_pauses(self) -> list[tuple[Any, Any]]:
        pauses = []
        for model in self.models:
            pauses += model.pauses
            model.pauses = []
        return pauses

    def observe(self) -> None:
        """Follow the script's habits from here to the next `survey`."""
        self._obstacle = _job_refusal() if ddp.exist() or fsdp.exist() else ""
        if self._knobs and not self._obstacle:
            self._models = [weakref.ref(model) for model in (*ddp.find(), *fsdp.find())]
        self._observing = True
        for model in self.models:
            model.observe(True)
        watch_gradients(self.models)

    def survey(self) -> Survey:
        """What the observed steps allow. Ranks must agree on it before any knob is set."""
        if self._observing:
            self._survey = self._offers()
            self.stop_observing()
        return self._survey

    def stop_observing(self) -> None:
        self._observing = False
        for model in self.models:
            model.observe(False)
        watch_gradients(model for model in self.models if model.defers)

    def refusal(self) -> str:
        """Why knobs that were on offer have since become unsafe, if they have."""
        if not self._survey.offers:
            return ""
        return _job_refusal() or next(filter(None, (m.refusal() for m in self._trained())), "")

    def use(self, policy: Policy, passes_per_step: int, clock: Clock) -> None:
        values = dict(policy.knobs)
        growth = self._gauge.room_to_grow(self._survey.memory_bytes(values))
        for model in self.models:
            model.safe_input = growth * max(1, model.largest_input)
        if (wanted := (values, passes_per_step if values else 1)) == self._set:
            return
        for model in self.models:
            model.passes_per_step, model.clock = wanted[1], clock
            for knob in KNOBS.values():
                if model.kind in knob.kinds:
                    takes = model.usual_steps() and knob.applies(model)
                    knob.set(model, values.get(knob.name, 0) if takes else 0)
            model.commit()
        self._set = wanted
        watch_gradients(model for model in self.models if model.defers or model.observing)

    def _trained(self) -> list[Model]:
        return [model for model in self.models if model.usual_steps()]

    def _offers(self) -> Survey:
        models = self._trained()
        obstacle = self._obstacle or (_job_refusal() if models else "")
        if any(model.shares_parameters(other) for model in models for other in models):
            obstacle = "two wrapped models share a parameter"
        if obstacle := obstacle or next(filter(None, (model.refusal() for model in models)), ""):
            return Survey(refusals={_EVERY_KNOB: obstacle})
        counts = {model.usual_steps()[0].passes for model in models}
        offers, refusals = {}, {}
        for knob in self._knobs:
            takers = [model for model in models if knob.applies(model)]
            if why := next(filter(None, map(knob.refusal, takers)), ""):
                refusals[knob.name] = why
            elif takers:
                offers[knob.name] = _offer(knob, takers)
        return Survey(counts.pop() if len(counts) == 1 else 1, offers, refusals)

    def _around_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._set[0] and not torch.compiler.is_compiling():
            for model in self.models:
                if any(model.owns(p) for group in optimizer.param_groups for p in group["params"]):
                    model.flush()
                    model.release()


def _offer(knob: Knob, models: list[Model]) -> Offer:
    costs = [knob.memory_bytes(model) for model in models]
    padded = [[*own, *[own[-1]] * (max(map(len, costs)) - len(own))] for own in costs]
    return Offer(
        values=max(map(knob.worth_trying, models)),
        memory_bytes=[sum(column) for column in zip(*padded, strict=True)],
        switch_bytes=max(map(knob.switch_bytes, models)),
    )
