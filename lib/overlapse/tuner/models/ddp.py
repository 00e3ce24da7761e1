"""A DistributedDataParallel model whose reducer can be replaced between two steps."""

import dataclasses
import functools
import re
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

from overlapse.ranks.steps import in_backward
from overlapse.tuner.models.bucket_views import BucketViewGuard
from overlapse.tuner.models.model import Model, gradient

# Other hooks, such as PowerSGD, may keep state for each bucket.
_STATELESS_HOOKS = (
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
    default_hooks.bf16_compress_hook,
)
_SIZES = ("bucket_bytes_cap", "bucket_bytes_cap_default", "bucket_bytes_cap_list", "_bucket_config")
_TIMED_ITERATIONS = 10

# No trace of ours goes on the module itself, which a script may copy or pickle.
_models: weakref.WeakKeyDictionary[Any, "DDPModel | None"] = weakref.WeakKeyDictionary()


@functools.cache
def note_new_models() -> None:
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def __init__(ddp: Any, *arguments: Any, **keywords: Any) -> None:
        construct(ddp, *arguments, **keywords)
        _models[ddp] = None

    DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign,assignment]


def exist() -> bool:
    return bool(_models)


def find() -> list[Model]:
    for ddp in [ddp for ddp, model in _models.items() if not model and hasattr(ddp, "reducer")]:
        _follow_forwards()
        _models[ddp] = DDPModel(ddp)
    return [model for model in _models.values() if model]


@functools.cache
def _follow_forwards() -> None:
    kind: Any = DistributedDataParallel
    before, after = kind._pre_forward, kind._post_forward

    def training(ddp: Any) -> DDPModel | None:
        followed = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        return _models.get(ddp) if followed and not in_backward() else None

    def _pre_forward(ddp: Any, /, *inputs: Any, **keywords: Any) -> Any:
        if not (model := training(ddp)):
            return before(ddp, *inputs, **keywords)
        model.before_forward()
        return model.as_planned(before, *inputs, **keywords)

    def _post_forward(ddp: Any, output: Any) -> Any:
        if not (model := training(ddp)):
            return after(ddp, output)
        output = model.as_planned(after, output)
        ddp.require_forward_param_sync = ddp.require_backward_grad_sync  # As if it had reduced.
        model.after_forward(output)
        return output

    kind._pre_forward, kind._post_forward = _pre_forward, _post_forward


class _QuietLogger:
    """DDP's logger, without the device synchronisations of a new reducer's first iterations."""

    def __init__(self, logger: Any) -> None:
        self._logger, self._iterations = logger, 0

    def set_runtime_stats_and_log(self) -> None:
        self._iterations += 1
        if self._iterations > _TIMED_ITERATIONS + 1:
            self._logger.set_runtime_stats_and_log()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)


class DDPModel(Model):
    kind = "DDP"

    def __init__(self, ddp: Any) -> None:
        parameters, self._sparse = ddp._build_params_for_reducer()
        super().__init__(parameters)
        self._module = weakref.ref(ddp)
        self.gradient_bytes = sum(p.numel() * p.element_size() for p in parameters)
        self.own_bucket_bytes: int = ddp.bucket_bytes_cap
        self.own_views: bool = ddp.gradient_as_bucket_view
        self._own_sizes = {name: getattr(ddp, name) for name in _SIZES if hasattr(ddp, name)}
        self.bucket_bytes, self.views = 0, False  # What the knobs want.
        self._built = (0, False)
        self._guard: BucketViewGuard | None = None
        self._failed = False
        self._order: list[int] = []
        self._reduces = self._accumulates = True
        self._old_gradients: list[StorageWeakRef] = []

    @property
    def _ddp(self) -> Any:
        return self._module()

    def exists(self) -> bool:
        """An old loss can keep this alive after its module, and a module can outlive its group."""
        groups = dist.distributed_c10d._world.pg_map
        return self._ddp is not None and self._ddp.process_group in groups

    def refusal(self) -> str:
        ddp = self._ddp
        if self._failed:
            return "a rank had no memory for new buckets"
        logged = ddp._get_ddp_logging_data()
        hooks = [hook for hook, _ in ddp._comm_hooks]
        if logged.get("comm_hook") and not (hooks and hooks[0] in _STATELESS_HOOKS):
            return f"the comm hook {logged['comm_hook']} may depend on the buckets"
        if ddp.mixed_precision or ddp._delay_all_reduce_params or ddp._use_python_reducer:
            return "DDP reduces some gradients outside its usual buckets"
        if ddp.static_graph:
            return "DDP has static_graph set"
        if any(self._sparse):
            return "the model has sparse gradients"
        if any(hasattr(p, "_in_backward_optimizers") for p in self.parameters):
            return "an optimizer runs inside backward"
        now = ddp._build_params_for_reducer()[0]
        if len(now) != logged["num_parameter_tensors"] or not all(map(self.owns, now)):
            return "parameters were frozen or replaced after DDP wrapped the model"
        return ""

    def deferral_refusal(self) -> str:
        if self._ddp.find_unused_parameters:
            return "DDP has find_unused_parameters set"
        return "ranks may leave early, through Join" if self._ddp._join_config.enable else ""

    def as_planned(self, part_of_forward: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Run one of the two parts of DDP's forward that read whether to reduce."""
        ddp = self._ddp
        asked = ddp.require_backward_grad_sync
        self._deferring = self._deferring and asked and not ddp._join_config.enable
        ddp.require_backward_grad_sync = self._reduces = asked and not self._deferring
        try:
            return part_of_forward(ddp, *arguments, **keywords)
        finally:
            ddp.require_backward_grad_sync = asked

    def _backward_begins(self) -> None:
        self._accumulates = torch.autograd._is_checkpoint_valid()  # Not under autograd.grad.
        self.habits.frees_gradients &= all(old.expired() for old in self._old_gradients)
        if self._guard:
            self._guard.before_backward()

    def _backward_ends(self) -> bool:
        if self._guard and self._reduces:
            self._guard.hand_out()
        return self._reduces and self._accumulates

    def _reduce_now(self) -> None:
        """Averaging is right even where a part of a gradient is the average already."""
        group = self._ddp.process_group
        gradients = [found for p in self.parameters if (found := gradient(p)) is not None]
        shares = [found.div_(group.size()) for found in gradients]
        for work in [dist.all_reduce(share, group=group, async_op=True) for share in shares]:
            work.wait()

    def end_step(self) -> None:
        gradients = map(gradient, self.parameters if self.observing else [])
        self._old_gradients = [
            StorageWeakRef(found.untyped_storage())
            for found in gradients
            if found is not None and not found.is_sparse
        ]
        super().end_step()

    def commit(self) -> None:
        wanted = (self.bucket_bytes, self.views)
        if wanted != self._built and self.active and not self.refusal():
            self._failed = not self._replace_reducer()
            if not self._failed:
                self._built = wanted
                ours = self.views and not self.own_views
                self._guard = BucketViewGuard(self.parameters) if ours else None
            if self._guard:
                self._guard.hand_out()

    def _replace_reducer(self) -> bool:
        """A reducer starts with one bucket, and sorts out its buckets after its first step.

        Given the parameters in the order in which their gradients come, it can do that at once.
        Either all ranks replace theirs, or none does.
        """
        ddp = self._ddp
        before, built = dict(vars(ddp)), torch.ones(1, device=self.device)
        parameters = [self.parameters[index] for index in self._gradient_order()]
        try:
            vars(ddp).update(self._sizes(), gradient_as_bucket_view=self.own_views or self.views)
            names = ddp._build_debug_param_to_name_mapping(parameters)
            ddp._ddp_init_helper(parameters, self._sparse, names, False)
        except torch.OutOfMemoryError:
            built.zero_()
        except BaseException:
            vars(ddp).update(before)
            raise
        dist.all_reduce(built, dist.ReduceOp.MIN, ddp.process_group)
        if not built.item():
            vars(ddp).update(before)
            return False
        self._guard = None
        before["reducer"]._remove_autograd_hooks()
        before.clear()  # Frees the old buckets.
        for hook, state in ddp._comm_hooks:
            ddp.logger._set_comm_hook_name(hook.__qualname__)
            torch._C._distributed_c10d._register_comm_hook(ddp.reducer, state, hook)
        ddp.logger = _QuietLogger(ddp.logger)
        ddp.reducer._push_all_rebuilt_params()
        ddp.reducer._rebuild_buckets()
        return True

    def _gradient_order(self) -> list[int]:
        """As the script's own reducer found it. That is rank 0's order, on every rank."""
        if not self._order:
            logged = self._ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
            # With find_unused_parameters, DDP reverses the list itself and never sorts it out.
            guess = range(len(self.parameters))[:: 1 if self._ddp.find_unused_parameters else -1]
            self._order = [int(index) for index in re.findall(r"\d+", logged)] or list(guess)
        return self._order

    def _sizes(self) -> dict[str, Any]:
        sizes, size = dict(self._own_sizes), self.bucket_bytes
        if size:
            sizes.update(
                bucket_bytes_cap=size, bucket_bytes_cap_default=False, bucket_bytes_cap_list=[]
            )
        if size and "_bucket_config" in sizes:
            sizes["_bucket_config"] = dataclasses.replace(
                sizes["_bucket_config"],
                bucket_bytes_cap=size,
                per_bucket_bytes_caps=(),
                first_bucket_bytes_cap=size,
            )
        return sizes
