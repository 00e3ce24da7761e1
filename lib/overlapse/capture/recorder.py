"""PyTorch's profiler in a script that does not know of it."""

import contextlib
import functools
import gc
import os
import re
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.autograd import profiler_legacy

from overlapse.capture.growth import GrowthLimit
from overlapse.capture.open_events import GlooCalls, end_annotations
from overlapse.capture.options import Options
from overlapse.capture.pauses import pauses_named, wrapped
from overlapse.capture.unprofiled import Unprofiled
from overlapse.core.errors import tell
from overlapse.hangs.watch.gloo_threads import gloo_workers
from overlapse.ranks import marks
from overlapse.ranks.steps import StepHook, from_the_script, in_backward, is_capturing

_OWN_PROFILER = (
    "The script runs a profiler of its own, and PyTorch allows one at a time, so overlapse's "
    "did not record. Give the script's traces to overlapse trace."
)
_NO_STEPS = (
    "The script had no steps, so only its beginning is recorded. To choose another part, call "
    "overlapse.mark_step() in its loop."
)
_NO_WORK = (
    "A recording held no forward pass and no collective, and is not kept. Call "
    "overlapse.mark_step() where a step of the script ends."
)
_SWAPPED = (
    "The script replaced parameters in place, as `to_empty` does under FSDP2. That fails under "
    "PyTorch's profiler, so the recording was ended. Use --skip to record later steps, and call "
    "overlapse.mark_step() in a script that has no optimizer."
)
_IN_FLIGHT = (
    "A gloo call from before the script's first step stayed in flight, and PyTorch cannot end a "
    "recording around one. So no steps were recorded. With --skip 1, recording begins after it."
)
_PROFILER_STARTS = (
    (autograd_profiler.profile, "_prepare_trace"),
    (autograd_profiler, "_run_on_profiler_start"),  # Also under emit_nvtx and emit_itt.
    (profiler_legacy.profile, "_start_trace"),
)
_BRIEF_SECONDS, _LAST_SECONDS = 0.05, 5  # To wait for gloo, if there is a later chance or none.
_WORK = re.compile(  # A collective, or a sign of a model's pass.
    r"nccl|gloo:|c10d|autograd::engine|Compiled|GraphLaunch"
    r"|aten::_?(linear|matmul|\w*mm$|einsum|conv\w*\dd|embedding|\w*attention)"
)


class Recorder:
    """Records a window of steps. Until the first, it records in case there will be none."""

    def __init__(self, options: Options, rank: int) -> None:
        self._options, self._rank, self._window = options, rank, options.window
        self._step = 0  # How many have ended.
        self._profile: Any = None
        self._annotation = contextlib.ExitStack()
        self._recording = self._done = self._busy = False
        self._limit: GrowthLimit | None = None
        self._ended_at, self._step_seconds = time.monotonic(), 0.0  # Of the last step.
        self._beginning: Path | None = None  # A trace that was cut before any step had ended.
        self._was_cut = self._swapped = False
        self._after: Unprofiled | None = None
        self._earlier: GlooCalls | None = None  # Than the recording.
        self._held: tuple[GlooCalls, Callable[[], object]] | None = None  # See `_after_gloo`.
        self._follows_backward = self._step_is_due = self._has_lost_steps = False
        self._hook = StepHook(lambda _: self._stepped())
        self._tuner, marks.watcher = marks.watcher, self  # type: ignore[assignment]
        self._replaced = contextlib.ExitStack()
        for owner, name in _PROFILER_STARTS:
            self._before(owner, name, self._stand_aside)
        self._before(torch.utils, "swap_tensors", self._let_go_of_tensors)
        os.register_at_fork(after_in_child=self._forget)
        if _is_warming_up():
            self._guarded(self._stand_aside)
        # With one step to skip, this recording would end and the next begin inside the same
        # optimizer's annotation, which PyTorch cannot close in a later recording than it opened in.
        # And only on the main thread can a recording be ended without a step.
        if not self._window.skip or (self._window.skip > 1 and _on_main_thread()):
            self._guarded(self._start)

    def marked(self, latency_ms: float | None) -> None:
        self._stepped()
        if self._tuner:
            self._tuner.marked(latency_ms)

    def close(self) -> None:
        self._guarded(self._end_early)
        self._time_after(Unprofiled.save)
        self._hook.remove()
        self._replaced.close()
        if marks.watcher is self:  # type: ignore[comparison-overlap]
            marks.watcher = self._tuner
        elif self._tuner:
            self._tuner.close()

    def _before(self, owner: object, name: str, action: Callable[[], None]) -> None:
        """Act first, whenever the script calls that function of torch's."""

        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def call(*arguments: Any, **keywords: Any) -> Any:
                if not self._busy:
                    self._guarded(action)
                return function(*arguments, **keywords)

            return call

        self._replaced.enter_context(wrapped(owner, name, wrap))

    def _stepped(self) -> None:
        self._step_is_due = in_backward()
        if self._step_is_due:
            self._guarded(self._follow_backward)
        else:
            self._time_after(Unprofiled.end_step)
            self._guarded(self._end_step)

    def _follow_backward(self) -> None:
        """For an optimizer that steps in a gradient's hook: its step ends with the pass."""
        if self._follows_backward:
            return
        self._follows_backward, stepped = True, torch.compiler.disable(self._stepped)

        def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
            def run_backward(*arguments: Any, **keywords: Any) -> Any:
                gradients = run(*arguments, **keywords)
                if self._step_is_due:
                    stepped()
                return gradients

            return run_backward

        self._replaced.enter_context(wrapped(torch.autograd, "_engine_run_backward", wrap))

    def _time_after(self, action: Callable[[Unprofiled], None]) -> None:
        """The analysis can do without these times, so a fault only ends the timing."""
        try:
            if self._after and not self._after.done and not is_capturing():
                action(self._after)
        except Exception as error:
            self._after = None
            if from_the_script(error):
                raise

    def _end_step(self) -> None:
        if is_capturing():
            return
        if not self._catch_up() or self._done:
            self._has_lost_steps = True
            return
        self._step += 1
        self._step_seconds = time.monotonic() - self._ended_at
        skip, steps = self._window.skip, self._window.steps
        self._annotation.close()
        if self._step == 1 and skip > 1:
            self._after_gloo(self._stop)
        if steps and self._step == skip + steps:
            self._after_gloo(self._end_window)
        elif self._step == skip - 1 and not self._held:
            self._prepare()  # Tracing is slow at first, so it warms up for a step.
        elif self._step == skip:
            self._start()
        elif self._step > skip:
            self._annotate()
        self._ended_at = time.monotonic()
        if self._limit:
            self._limit.expect_step(self._step_seconds)

    def _end_window(self) -> None:
        if saved := self._save():
            self._after = Unprofiled(saved)

    def _after_gloo(self, end: Callable[[], object]) -> None:
        """End the recording. With calls in flight, add nothing to it, and end it at a later step.

        To wait here could be to wait for ever, on a peer that needs this rank to go on.
        """
        if self._recording and not (calls := GlooCalls(self._earlier)).end_within(_BRIEF_SECONDS):
            self._stop_following()
            torch._C._autograd._enable_record_function(False)
            self._held = calls, end
        else:
            end()

    def _catch_up(self) -> bool:
        """Whether no recording is left waiting for gloo."""
        if self._held and self._held[0].end_within(_BRIEF_SECONDS):
            self._held[1]()
        return not self._held

    def _prepare(self) -> None:
        if autograd_profiler._is_profiler_enabled:
            self._stand_aside()
        else:
            self._profile = torch.profiler.profile(record_shapes=True)
            with warnings.catch_warnings():  # Of cycles, which this profile does not have.
                warnings.filterwarnings("ignore", ".*Profiler clears events")
                self._profile.prepare_trace()

    def _start(self) -> None:
        if not self._profile:
            self._prepare()
        if self._profile:
            if self._step and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # Earlier kernels would be recorded without their sizes.
            self._earlier = GlooCalls()
            self._profile.start_trace()
            self._recording = True
            # gloo's events name no group. With all of its threads known, an event's thread does.
            if workers := list(gloo_workers()):
                self._profile.add_metadata_json("glooWorkers", str(workers))
            if in_window := self._step == self._window.skip:
                self._annotate()
            if _on_main_thread():
                self._limit = GrowthLimit(self._outgrown, in_window)

    def _annotate(self) -> None:
        name = f"ProfilerStep#{self._step}"
        self._annotation.enter_context(torch.profiler.record_function(name))
        self._annotation.enter_context(pauses_named())

    def _stop_following(self) -> None:
        self._annotation.close()
        if self._limit:
            self._limit.end()

    def _stop(self) -> Any:
        profile, self._profile = self._profile, None
        held, self._held = self._held, None
        self._stop_following()
        if held:
            torch._C._autograd._enable_record_function(True)
        if profile:
            if self._recording:
                (held[0] if held else GlooCalls(self._earlier)).end_within(_LAST_SECONDS)
                end_annotations()
            else:
                profile.start_trace()  # The only way out of the warm-up.
            profile.stop_trace()
        self._recording = False
        return profile

    def _save(self) -> Path | None:
        self._done = True
        profile = self._stop()
        if not any(_WORK.search(e.name()) for e in profile.profiler.kineto_results.events()):
            if self._step or not self._was_cut:
                self._options.tell("empty", _NO_WORK)
            return None
        name = f"rank{self._rank}-{time.time_ns() // 10**6}.json.gz"  # A job may restart.
        draft = Path(self._options.out, "torch", f".{name}")
        draft.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(draft))
        if self._beginning:
            self._beginning.unlink(missing_ok=True)
        return draft.replace(draft.with_name(name))

    def _outgrown(self) -> None:
        if not self._busy:
            self._guarded(lambda: self._after_gloo(self._cut))

    def _cut(self) -> None:
        """Anywhere in the script, where to wait for the GPU could be to wait for ever on a peer."""
        self._profile.profiler.use_device = None
        self._was_cut, recorded = True, self._step - self._window.skip
        if recorded < 0:
            self._beginning, self._done = self._save(), False  # Steps may yet come.
        elif self._save():
            self._tell(
                f"The recording was ended after {recorded} whole steps, since the next one did not "
                "end in the memory that a recording may take."
            )

    def _end_early(self) -> None:
        skip, steps = self._window.skip, self._window.steps
        if self._held:
            self._held[1]()
        if self._done:
            return
        if self._has_lost_steps and self._step <= skip:
            self._stop()
            self._tell(_IN_FLIGHT)
        elif self._recording and not 0 < self._step == skip:
            if self._save() and self._step and steps:
                self._tell(f"The script ended after {self._step - skip} of {steps} recorded steps.")
        elif self._swapped and not self._step:
            self._tell(_SWAPPED)
        elif self._was_cut and not self._step:
            self._tell(_NO_STEPS) if self._beginning else self._options.tell("empty", _NO_WORK)
        else:
            self._stop()
            self._tell(
                f"The script ended after {self._step} steps, and PyTorch's profiler skips the "
                f"first {skip}. Lower --skip."
            )
        self._done = True

    def _let_go_of_tensors(self) -> None:
        """A recording holds weak references to the tensors that it saw, which forbid a swap."""
        if not self._profile:
            return
        self._profile.profiler.use_device = None  # As in `_cut`.
        self._swapped = True
        if self._step or not self._window.skip:
            self._stand_aside(_SWAPPED)
        else:
            self._stop()  # The steps are still to come.
        gc.collect()

    def _stand_aside(self, why: str = _OWN_PROFILER) -> None:
        self._done = True
        self._tell(why)
        self._save() if self._step > self._window.skip and self._profile else self._stop()

    def _forget(self) -> None:
        """A forked process, such as a data loader's worker, would record until its end."""
        self._done, self._after = True, None
        if self._recording:
            torch._C._autograd._enable_record_function(False)

    def _tell(self, text: str) -> None:
        self._options.tell("problem", text)

    def _guarded(self, action: Callable[[], None]) -> None:
        """A fault here ends the recording, and never the job."""
        try:
            self._busy = True
            if not self._done:
                action()
        except Exception as error:
            self._done = True
            with contextlib.suppress(Exception):
                self._stop()
            if from_the_script(error):
                raise
            tell(traceback.format_exc().rstrip())
            self._tell(f"PyTorch's profiler failed: {error}")
        finally:
            self._busy = False


def _is_warming_up() -> bool:
    """A profiler of the script's. It would crash as it starts, had another run in between."""
    return any(
        type(found) is autograd_profiler.profile
        and getattr(found, "entered", False)
        and found.kineto_results is None
        for found in gc.get_referrers(autograd_profiler.profile)
    )


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
