"""An FSDP2 model whose units can stay gathered without the script seeing it.

FSDP2's own flags leave the whole copies in the module. `parameters()` then yields tensors without
gradients, so clipping silently does nothing, and after an optimizer step the copies are stale. So a
unit is parked instead: the module gets its shards back as always, and only the memory of the whole
copy is kept. It is used in place of the next all-gather if the shards have not changed since.

A batch that is larger than any before may need that memory at once, and a rank cannot drop a copy
without the others, which would not join its all-gather. So it moves the copies to the host instead.
"""

import sys
from typing import Any

import torch
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel.distributed import _find_tensors

from overlapse.core.machine import spare_memory
from overlapse.ranks.steps import in_backward
from overlapse.tuner.models.model import Model
from overlapse.tuner.models.shard_versions import watch_shards

_STATES = "torch.distributed.fsdp._fully_shard._fsdp_state"


def _roots() -> list[Any]:
    """Those that have run a forward, in the order of their wrapping."""
    module = sys.modules.get(_STATES)
    states = dict.fromkeys(state() for state in _module_state_mapping.values()) if module else {}
    return [state for state in states if module and type(state) is module.FSDPState]


def exist() -> bool:
    return bool(_roots())


def find() -> list[Model]:
    roots = [state for state in _roots() if state._is_root]
    for root in roots:
        if not hasattr(root, "_overlapse"):
            root._overlapse = FSDPModel(root)
    return [root._overlapse for root in roots]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


class Unit:
    """The parameters that are gathered together."""

    def __init__(self, model: "FSDPModel", state: Any, group: Any) -> None:
        self._model, self.state, self.group = model, state, group
        sizes = [(p.sharded_param.numel(), p) for p in group.fsdp_params]
        self.whole_bytes = sum(n * (p.param_dtype or p.orig_dtype).itemsize for n, p in sizes)
        self.gradient_bytes = sum(
            n * _summed_in(p).itemsize for n, p in sizes if p.sharded_param.requires_grad
        )
        self.keeps = self.holds = False  # After its forward, and after its backward.
        self.parked = False
        self._on_host: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._gathered: list[tuple[int, ...]] = []  # The shards' versions at the last all-gather.
        self._places = [
            (module, name, p)
            for p in group.fsdp_params
            for info in [p._module_info]
            for module, name in zip(
                [info.module, *info.shared_modules],
                [info.param_name, *info.shared_param_names],
                strict=True,
            )
        ]
        # A module such as an RNN must be told. For the others that would cost too much host time.
        self._plain = all(_plain(type(m)) for m, *_ in self._places)
        for name in ("unshard", "wait_for_unshard", "reshard", "post_backward"):
            setattr(group, name, getattr(self, name))

    @property
    def reshards(self) -> bool:
        """Whether the script has it resharded after forward."""
        return self.group.post_forward_mesh_info is not None

    @property
    def _phase(self) -> str:
        return str(self.group._training_state.name)

    def versions(self) -> list[tuple[int, ...]]:
        return [
            (
                id(shard := p.sharded_param),
                shard._version,
                shard._local_tensor._version,
                shard.requires_grad,
            )
            for p in self.group.fsdp_params
        ]

    def release(self) -> None:
        if self.parked:
            self.parked, self._on_host = False, []
            for parameter in self.group.fsdp_params:
                parameter.to_sharded()

    def spill(self) -> None:
        if self.parked and not self._on_host and self.whole_bytes < spare_memory():
            for output in (t for p in self.group.fsdp_params for t in p.all_gather_outputs):
                storage = output.untyped_storage()
                copy = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                self._on_host.append((storage, copy))
                storage.resize_(0)
            self._model.spilled = True

    def _bring_back(self) -> None:
        while self._on_host:
            storage, copy = self._on_host.pop()
            storage.resize_(copy.nbytes()).copy_(copy)

    def _park(self, parked: bool) -> None:
        """Give the modules their shards, or their whole parameters."""
        self.parked, states = parked, type(self.group._sharded_state)
        self.group._sharded_state = states.SHARDED if parked else states.UNSHARDED
        for module, name, p in self._places:
            shown = p.sharded_param if parked else p._unsharded_param
            if self._plain:
                module._parameters[name] = shown
            else:
                setattr(module, name, shown)

    # In place of the group's own methods.

    def unshard(self, async_op: bool = False) -> None:
        group = self.group
        if not self.parked:
            if not group.is_unsharded and group._all_gather_result is None:
                self._gathered = self.versions() if self.keeps or self.holds else []
            type(group).unshard(group, async_op)

    def wait_for_unshard(self) -> None:
        if self._model.observing and self._phase == "FORWARD" and not in_backward():
            self._model.ran(self)
        if self.parked and self._gathered == self.versions():
            self._bring_back()
            self._park(False)
            return
        if self.parked:
            self.release()
            self.unshard(self.group.unshard_async_op)
        type(self.group).wait_for_unshard(self.group)

    def reshard(self) -> None:
        group, phase = self.group, self._phase
        if phase == "FORWARD":
            parks = (self.keeps or self.holds) and self.reshards and torch.is_grad_enabled()
        else:
            parks = phase == "POST_BACKWARD" and self.holds and not self._model.last_pass
        if not parks:
            self.release()
            type(group).reshard(group)
        elif group.is_unsharded:
            self._park(True)
            if self._model.crowded:
                self.spill()

    def post_backward(self, *unused: Any) -> None:
        """A parameter's first gradient must get the type of those summed in earlier passes."""
        parameters = self.group.fsdp_params if self._model.defers else []
        if any(p.unsharded_accumulated_grad is not None for p in parameters):
            for parameter in parameters:
                if parameter.unsharded_accumulated_grad is None:
                    parameter.to_accumulated_grad_if_needed()
        type(self.group).post_backward(self.group, *unused)


def _plain(kind: Any) -> bool:
    return bool(kind.__setattr__ is torch.nn.Module.__setattr__)


def _summed_in(parameter: Any) -> torch.dtype:
    dtype: torch.dtype = parameter.reduce_dtype or parameter.param_dtype or parameter.orig_dtype
    return dtype


class FSDPModel(Model):
    kind = "FSDP2"

    def __init__(self, root: Any) -> None:
        self._root, self._states = root, root._state_ctx.all_states
        self.units = [Unit(self, s, group) for s in self._states for group in _groups(s)]
        self._shards = [p for unit in self.units for p in unit.group.fsdp_params]
        super().__init__(p.sharded_param for p in self._shards)
        self._ids = {id(p.sharded_param) for p in self._shards}  # Frozen ones are parked too.
        self.device = root._device
        self.own_prefetch = any(
            state._states_to_forward_prefetch or state._states_to_backward_prefetch
            for state in self._states
        )
        self.prefetch = 0
        self.crowded = False  # This pass may need the memory of the parked units.
        self.order: list[Unit] = []  # As they ran in the last forward that was observed.
        self.order_varies = False
        self._running: list[Unit] = []
        self._versions: list[list[tuple[int, ...]]] = []
        self._switched_off: list[Any] = []
        self._prefetching: list[Any] = []
        module = root._modules[0]
        module.register_forward_pre_hook(self._before_root, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._after_root, always_call=True)

    def refusal(self) -> str:
        if any(type(p.sharded_param._local_tensor) is not torch.Tensor for p in self._shards):
            return "some parameters have an all-gather of their own, as float8 ones do"
        if any(unit.group._use_post_forward_mesh for unit in self.units):
            return "the script reshards to a smaller group after forward"
        if any(len(_groups(state)) > 1 for state in self._states):
            return "a unit's parameters lie on several meshes"
        return ""

    def deferral_refusal(self) -> str:
        if any(_summed_in(p).itemsize < p.orig_dtype.itemsize for p in self._shards):
            return "gradients would add up in less precision than now; set reduce_dtype to float32"
        return "not every unit runs in every pass" * (len(set(self.order)) < len(self.units))

    def deferral_bytes(self) -> int:
        return sum(unit.gradient_bytes for unit in self.units)

    def ran(self, unit: Unit) -> None:
        self._running.append(unit)

    def commit(self) -> None:
        self.release()
        self._watch_shards()

    def observe(self, on: bool) -> None:
        if on and not self.observing:
            self.order, self.order_varies = [], False
        super().observe(on)
        self._watch_shards()

    def _watch_shards(self) -> None:
        watch_shards(self, self.observing or any(u.keeps or u.holds for u in self.units))

    def release(self) -> None:
        for unit in self.units:
            unit.release()

    def _before_root(self, _: object, *inputs: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or in_backward():
            return
        self._switch_on()  # A backward may have raised.
        self.before_forward()
        size = sum(tensor.numel() for tensor in _find_tensors(inputs))
        self.largest_input, self.crowded = max(self.largest_input, size), size > self.safe_input
        for unit in self.units if self.crowded else []:
            unit.spill()
        if self.observing:
            versions = [unit.versions() for unit in self.units]
            self.habits.changes_weights |= self.habits.passes > 0 and versions != self._versions
            self._versions, self._running = versions, []
        if self.prefetch:
            self._plan_prefetches()

    def _plan_prefetches(self) -> None:
        """Asking for a unit that is whole already gathers nothing, but takes the host's time."""
        self._prefetching = [unit.state for unit in self.order]
        for place, state in enumerate(self._prefetching):
            later = self.order[place + 1 :][: self.prefetch]
            state._states_to_forward_prefetch = [u.state for u in later if not u.parked]
            if state is not self._root:
                earlier = [u for u in self.order[:place] if u.state is not self._root]
                state._states_to_backward_prefetch = [
                    u.state for u in earlier[::-1][: self.prefetch] if not (u.keeps or u.holds)
                ]

    def _after_root(self, _: object, __: object, output: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or in_backward():
            return
        for state in self._prefetching:  # An evaluation may take another path.
            state._states_to_forward_prefetch = []
        if self.observing:
            self.order_varies |= bool(self.order) and self._running != self.order
            self.order = list(self._running)
        self.after_forward(output)

    def _backward_begins(self) -> None:
        groups = [unit.group for unit in self.units]
        self._deferring &= all(group.reduce_grads and group.all_reduce_grads for group in groups)
        self._switched_off = groups if self._deferring else []
        for group in self._switched_off:
            group.reduce_grads = False

    def _backward_ends(self) -> bool:
        reduced = all(unit.group.reduce_grads for unit in self.units)
        self._switch_on()
        for state in self._prefetching:
            state._states_to_backward_prefetch = []
        self._prefetching = []
        return reduced

    def _switch_on(self) -> None:
        while self._switched_off:
            self._switched_off.pop().reduce_grads = True

    def _reduce_now(self) -> None:
        """What FSDP2 does at the end of a backward for the units that have not been reduced."""
        self._root._root_post_backward_final_callback()
