"""A user's own job in a notebook: profile it, tune it, and profile it again under its policy."""

import dataclasses
import inspect
import io
import linecache
import marshal
import os
import pickle
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, Self, TypeVar

import cloudpickle
import msgspec

from overlapse.core import runs
from overlapse.core.claims import claimed
from overlapse.core.errors import LaunchError, OverlapseError, if_stopped
from overlapse.core.files import read_text, write_json
from overlapse.core.parameters import (
    Parameters,
    in_notebook,
    one_of,
    parameter,
    path,
    switch,
    whole,
)
from overlapse.core.runs import Run, shown
from overlapse.launch.detect import detect, python_environment
from overlapse.launch.guard import guarded
from overlapse.launch.shared_gpu import gpu_environment
from overlapse.launch.torchrun import ON_LOOPBACK, tail
from overlapse.launch.wrap import shared_gpu
from overlapse.traces.analysis import TraceAnalysis
from overlapse.tuner.tuned_job import TunedJob

R = TypeVar("R")
FORMAT = 1
RECORD = "job.json"
RECORDED = runs.EXAMPLE.with_name("jobs")  # A folder for each `wrap`, from tools/record_example.py.
_OVERLAPSE = (sys.executable, "-m", "overlapse")
_SKIPPED = 12  # Steps, within which a policy's knobs have taken effect.
_SPARE = 42  # Steps after the profiled ones, which `profile` times without its profiler.
_SAID = re.compile(r"^overlapse: (?!the job failed)")
_TRACEBACK = re.compile(r"(?m)^(\[rank\d+\]: |)Traceback \(most.*\n(?:\1 .*\n)*.*")
_FOREIGN_FRAME = re.compile(
    r'  File "(<frozen|.*(-packages/|_in_ranks\.py|lib/overlapse/)).*\n(    .*\n)*'
)


def _command(value: object) -> str:
    try:
        words = value if isinstance(value, list | tuple) else shlex.split(path(value))
    except ValueError as error:
        raise OverlapseError(f"cannot split {value!r} into words: {error}") from None
    if not words:
        raise OverlapseError("the command is empty")
    return shlex.join(map(str, words))


@dataclass(frozen=True, kw_only=True)
class JobParameters(Parameters):
    script: str | None = parameter(None, _command)
    wrap: str = parameter("ddp", one_of("ddp", "fsdp2", "none"))
    steps: int | None = parameter(None, whole(1))
    profile_steps: int = parameter(10, whole(1))
    budget: int | None = parameter(None, whole(60))
    reduce_once: bool = parameter(False, switch)
    backend: str = parameter("auto", one_of("auto", "nccl", "gloo"))
    ranks: int | None = parameter(None, whole(2, 4096))
    nccl_library: str | None = parameter(None, path, stored=False)


class _Record(msgspec.Struct):
    format: int
    hardware: str  # Empty if the script has a launcher of its own, which may go anywhere.
    parameters: dict[str, Any]
    finished: list[str]


class _Profile(TraceAnalysis):
    """With the job's label, since a trace does not say that its ranks shared a GPU."""

    def __init__(self, folder: Path, hardware: str) -> None:
        self._label = hardware
        super().__init__(folder / "torch")

    @property
    def hardware(self) -> str:
        return self._label or super().hardware


class TrainingJob:
    """Your own job on real ranks: `profile()`, `tune()`, and then `profile(tuned=True)`.

    `model` is an `nn.Module`, or a class or function that makes one. Each rank moves it to its
    device, wraps it as `wrap` says ("ddp", "fsdp2" or "none"), calls `optimizer` (by default AdamW)
    with its parameters, and calls `step(model, optimizer, device)` again and again. While it is
    tuned, that is `steps` times, or else until the tuner has settled. All three may be defined in a
    notebook's cells.

    A `script` runs in their place, to its own end. "train.py --lr 0.1" runs under torchrun with
    `ranks` ranks, and any other command runs as it is written.

    `budget` and `reduce_once` are `tune`'s. `from_run` opens a saved job, and runs nothing.
    """

    _parameter_type = JobParameters
    __signature__ = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
            for name in ("model", "step", "optimizer")
        ]
        + list(JobParameters.signature().parameters.values())
    )

    def __init__(
        self,
        model: object = None,
        step: Callable[..., object] | None = None,
        optimizer: Callable[..., object] | None = None,
        **parameters: Any,
    ) -> None:
        self._p = p = JobParameters.of(parameters)
        if p.from_run:
            example = runs.is_example(p.from_run)
            self._folder = Run(RECORDED / p.wrap if example else runs.located(p.from_run)).path
            self._record = _read_record(self._folder, p.from_run)
            p.as_saved(self._record.parameters)
            return
        self._words = shlex.split(p.script or "")
        self._pickle = b"" if p.script else _pickled(model, step, optimizer)
        with if_stopped("Nothing has been run."):
            hardware = self._place()
        self._folder = Run(p.out).path if p.out else runs.fresh_path()
        if self._folder.is_dir() and any(self._folder.iterdir()):
            raise OverlapseError(
                f"{shown(self._folder)} is not empty. Choose another `out`. To open a job that is "
                "saved there, give the folder as `from_run`."
            )
        runs.make_folder(self._folder)
        self._record = _Record(FORMAT, hardware, p.measured(), [])

    @classmethod
    def from_notebook(
        cls,
        namespace: Mapping[str, Any],
        model: object = None,
        step: Callable[..., object] | None = None,
        optimizer: Callable[..., object] | None = None,
    ) -> Self:
        """Take the parameters from a notebook's `globals()`."""
        return cls(model, step, optimizer, **in_notebook(namespace, JobParameters.names()))

    def __repr__(self) -> str:
        saved = self._record.parameters
        what = saved.get("script") or f"A model with wrap={saved.get('wrap')!r}"
        where = f" on {self._record.hardware}" * bool(self._record.hardware)
        return what + where + f", in {shown(self.out)}" * (self.out.parent != RECORDED)

    @property
    def out(self) -> Path:
        """The job's folder, which holds `before`, `tuned` and `after`, and a log of each."""
        return self._folder

    def profile(self, tuned: bool = False) -> TraceAnalysis:
        """Profile `profile_steps` steps after the first 12, as it is or with the `tuned` policy."""
        name = "after" if tuned else "before"
        if self._lacks(name):
            if tuned and "tuned" not in self._record.finished:
                raise OverlapseError("the job has no policy yet: call tune() first")
            shutil.rmtree(self.out / name, ignore_errors=True)  # What a stopped attempt left.
            steps = self._p.profile_steps
            words = ["profile", f"--skip={_SKIPPED}", f"--steps={steps}", "--no-report"]
            policy = str(Run(self.out / "tuned").policy_file)
            under = [*_OVERLAPSE, "apply", policy, "--"] * tuned
            self._run(name, "Profiling", words, under, _SKIPPED + steps + _SPARE)
        return self._opened(name, lambda folder: _Profile(folder, self._record.hardware))

    def tune(self) -> TunedJob:
        """Run the job under `overlapse tune`. After a stop, it goes on from its last policy."""
        if self._lacks("tuned"):
            words = ["tune", "--resume", *["--reduce-once"] * self._p.reduce_once]
            words += [f"--budget={self._p.budget}"] if self._p.budget else []
            self._run("tuned", "Tuning", words, [], self._p.steps)
        return self._opened("tuned", TunedJob)

    def save(self) -> Path:
        """The folder with the tuned job's report and policy. An opened job is copied first."""
        self.tune()
        if self._p.from_run:
            target = Run(self._p.out or runs.fresh_path()).path
            if target != self.out:
                if target.exists() and any(target.iterdir()):
                    raise OverlapseError(f"{shown(target)} is not empty. Choose another `out`.")
                shutil.copytree(self.out, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
            self._folder, self._p = target, dataclasses.replace(self._p, out=str(target))
            self.tune().save()
        return self.out / "tuned"

    def _place(self) -> str:
        """Settle the command and where its ranks run. Returns the hardware's label, if known."""
        p = self._p
        for name in ("wrap", "steps") if p.script else ():
            if getattr(p, name) != getattr(JobParameters(), name):
                raise OverlapseError(f"parameter {name} is only for a model: a script has its own.")
        if p.script and not self._words[0].endswith(".py"):
            if p.ranks:
                raise OverlapseError("parameter ranks: this command starts its own ranks.")
            on_cpu = p.backend == "gloo"
            self._shared = None if on_cpu else shared_gpu(self._words, None, p.nccl_library)
            return self._shared.label if self._shared else ""
        if p.script and not os.path.isfile(file := self._words[0]):
            raise OverlapseError(f"parameter script: there is no {file}.{runs.where_looked(file)}")
        machine = detect(p.backend, p.ranks, p.nccl_library)
        torchrun = [sys.executable, "-m", "torch.distributed.run", *ON_LOOPBACK]
        self._words = [*torchrun, f"--nproc-per-node={machine.ranks}", *self._words]
        self._shared = machine if machine.sharing else None
        return machine.label

    def _lacks(self, name: str) -> bool:
        if self._p.from_run and name not in self._record.finished:
            raise OverlapseError(
                f"{self._p.from_run} has no `{name}` run. To run the job, set from_run to None."
            )
        return name not in self._record.finished

    def _opened(self, name: str, kind: Callable[[Path], R]) -> R:
        try:
            result = kind(self.out / name)
        except OverlapseError as error:
            if self._p.from_run or name in self._record.finished:
                raise
            said, needed = tail(self.out / f"{name}.log", 8), _SKIPPED + self._p.profile_steps
            if "Lower --skip" in said:  # That advice is for the command.
                raise LaunchError(
                    f"the script ended too early to be profiled. Give it over {needed} steps, "
                    f"since the first {_SKIPPED} are skipped."
                ) from None
            raise LaunchError(f"{error}\n{said}") from None
        if name not in self._record.finished:
            self._record.finished.append(name)
            write_json(self.out / RECORD, msgspec.to_builtins(self._record))
        return result

    def _run(
        self, name: str, doing: str, ours: list[str], under: list[str], steps: int | None
    ) -> None:
        """Under a guard, so that neither a stop nor a kernel's death leaves a rank behind."""
        log, p = self.out / f"{name}.log", self._p
        print(f"{doing}. The job's output goes to {shown(log)}", flush=True)
        ours = [*_OVERLAPSE, *ours, f"--out={self.out / name}"]
        ours += [f"--nccl-library={p.nccl_library}"] if p.nccl_library else []
        environment = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | python_environment()
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if p.backend == "gloo" else {}
        environment.pop("MPLBACKEND", None)  # Jupyter's, which a job's own Python may lack.
        with (
            if_stopped(
                f"What is finished is kept in {shown(self.out)}. To go on, run this cell again. "
                "Run All starts the job afresh, since its code may have changed."
            ),
            claimed(self.out, name),
            tempfile.NamedTemporaryFile(prefix="overlapse-", suffix=".pickle") as file,
            ExitStack() as stack,
        ):
            if self._shared:  # The MPS daemon is ours, so that it outlasts the ranks in a stop.
                environment |= stack.enter_context(gpu_environment(self._shared))
            Path(file.name).write_bytes(self._pickle)
            model = ["-m", f"{__name__}_in_ranks", file.name, p.wrap, *[str(steps)] * bool(steps)]
            command = [*ours, "--", *under, *self._words, *([] if p.script else model)]
            with guarded(command, environment, log, os.getcwd()) as guard:
                _show_progress(guard.poll, log)
        if guard.returncode:
            raise LaunchError(
                f"the job ended with status {guard.returncode}. Its whole output is in "
                f"{shown(log)}.\n{_cause(log)}"
            )


def _cause(log: Path) -> str:
    """The first traceback with only the user's own frames. A rank that is killed leaves none."""
    text = log.read_text(errors="replace")
    if (found := _TRACEBACK.search(text)) and "ChildFailedError" not in found[0]:
        return _FOREIGN_FRAME.sub("", found[0].replace(found[1], ""))
    return told[1] if (told := re.search("overlapse: (the job failed.*)", text)) else tail(log, 12)


def _show_progress(poll: Callable[[], int | None], log: Path) -> None:
    """Wait for the job, and pass on what overlapse says in its log."""
    began, line = time.monotonic(), ""
    with log.open(errors="replace") as file:
        while poll() is None:
            time.sleep(0.1)
            *lines, line = (line + file.read()).split("\n")
            for said in filter(_SAID.match, lines):
                print(f"  {time.monotonic() - began:4.0f} s  {_SAID.sub('', said)}", flush=True)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        """cloudpickle would drop the name of the cell that a function is from."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(model: object, step: object, optimizer: object) -> bytes:
    """With the source of the notebook's cells, so that a rank's traceback shows their lines."""
    if not (callable(model) and callable(step)):
        raise OverlapseError("give a model and a step function, or a script")
    if not (optimizer is None or callable(optimizer)):
        raise OverlapseError(
            "optimizer must be a function that makes one, since each rank has its own weights. "
            "For example: lambda parameters: torch.optim.SGD(parameters, lr=0.01)"
        )
    try:
        inspect.signature(step).bind("model", "optimizer", "device")
    except TypeError:
        raise OverlapseError("step must take three arguments: model, optimizer, device") from None
    cells = {name: e for name, e in list(linecache.cache.items()) if len(e) > 1 and e[1] is None}
    pickle.dump((sys.path, cells), stream := io.BytesIO())
    try:
        _Pickler(stream).dump((model, step, optimizer))
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise OverlapseError(
            f"the model or the step uses something that cannot be sent to the ranks: {error}. "
            "Make it inside the function that needs it."
        ) from None
    return stream.getvalue()


def _read_record(folder: Path, asked: str) -> _Record:
    if not (folder / RECORD).is_file():
        raise OverlapseError(f"{asked} holds no saved TrainingJob.{runs.where_looked(asked)}")
    try:
        record = msgspec.json.decode(read_text(folder / RECORD), type=_Record)
    except msgspec.DecodeError as error:
        raise OverlapseError(f"{folder / RECORD} is damaged: {error}") from None
    if record.format > FORMAT:
        raise OverlapseError(f"{folder} has format {record.format}: it needs a newer overlapse")
    return record
