"""What happens in a rank when its script calls `init_process_group`."""

import atexit
import contextlib
import ctypes
import inspect
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from overlapse.core.errors import OverlapseError, say
from overlapse.core.machine import Machine, cores, cpu_name, overrides
from overlapse.core.redaction import nccl_variables
from overlapse.plugin.binding import Plugin
from overlapse.plugin.environment import show_to_nccl
from overlapse.ranks import marks
from overlapse.ranks.clock import HostClock
from overlapse.ranks.probe import loaded_nccl
from overlapse.ranks.store import default_store, under
from overlapse.tuner.online.arrival import Arrival, arrive
from overlapse.tuner.online.director import Director, before_observing
from overlapse.tuner.online.journal import FileJournal, SpokenJournal, claim_folder
from overlapse.tuner.online.positions import Positions
from overlapse.tuner.online.session import Session
from overlapse.tuner.online.tuner import Tuner, settings_for
from overlapse.tuner.online.watcher import Watcher
from overlapse.tuner.options import VARIABLE, Effort, Options

_TUNED_BY = "_OVERLAPSE_RANK_PID"
_NOT_REPEATABLE = (
    "The script asks for deterministic algorithms, but tuning changes the order of sums by the "
    "clock. A fixed policy under overlapse apply does not."
)

_arrivals: list[Arrival] = []  # From inside `init_process_group`, for `join`.


def prepare() -> None:
    """Before `init_process_group`, which may already open a communicator."""
    with contextlib.suppress(OSError):  # All ranks are told of it when they arrive.
        show_to_nccl(Path(_options().plugin), loaded_nccl())
    c10d: Any = dist.distributed_c10d
    make_group = inspect.unwrap(c10d._new_process_group_helper)

    def _new_process_group_helper(*arguments: Any, **keywords: Any) -> Any:
        """The one moment at which the ranks have a store, and NCCL has read no variable."""
        c10d._new_process_group_helper = make_group
        given = inspect.signature(make_group).bind(*arguments, **keywords).arguments
        backend, ranks = str(given.get("backend")), given.get("group_size", -1)
        if ranks > 0 and backend != "fake" and not dist.is_initialized():
            store = under(f"{given['group_name']}/", given["store"])
            chosen_for_gpus = backend == "undefined" and torch.cuda.device_count() > 0
            nccl = "nccl" in backend or chosen_for_gpus
            with _stopping():
                rank, device = given["group_rank"], given.get("device_id")
                _arrivals[:] = [arrive(_options(), store, rank, ranks, nccl, device)]
        return make_group(*arguments, **keywords)

    _new_process_group_helper.__wrapped__ = make_group  # type: ignore[attr-defined]
    c10d._new_process_group_helper = _new_process_group_helper


def join() -> None:
    if dist.get_backend() == "fake":
        return
    options, rank, ranks = _options(), dist.get_rank(), dist.get_world_size()
    with _stopping():
        if not _arrivals:
            _arrivals.append(arrive(options, default_store(), rank, ranks, False, None))
        arrival = _arrivals.pop()
        if _is_helper():
            arrival.plugin.use(before_observing(arrival.policy))
        elif options.effort:
            _tune(options, options.effort, arrival)
        else:
            _apply(options, arrival)


def leave() -> None:
    watcher, marks.watcher = marks.watcher, None
    if watcher:
        watcher.close()


def _is_helper() -> bool:
    """A rank's child, such as a checkpoint writer, is no restart of the job."""
    return os.environ.get(_TUNED_BY, str(os.getpid())) != str(os.getpid())


def _options() -> Options:
    options = Options.from_text(os.environ[VARIABLE])
    return replace(options, effort=None) if _is_helper() else options


@contextlib.contextmanager
def _stopping() -> Iterator[None]:
    """Stops the process, past any `except Exception` of the script, unless all ranks agree."""
    os.environ.setdefault(_TUNED_BY, str(os.getpid()))
    with contextlib.suppress(OSError):  # On another node the folder does not exist.
        Path(_options().scratch, "joined").touch()
    try:
        yield
    except OverlapseError as error:
        say(str(error))
        raise SystemExit(2) from None


def _leave_in_child() -> None:
    """A forked worker must not free the parent's CUDA events: any CUDA call would abort it."""
    if marks.watcher:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(marks.watcher))  # Not even when Python exits.
    leave()


def _apply(options: Options, arrival: Arrival) -> None:
    policy, director = arrival.policy, None
    if dist.get_rank() == 0:
        for note in arrival.notes:
            say(note)
        if policy.rules:
            atexit.register(_tell_effect, arrival.plugin, os.getpid())
        director = Director(policy, dist.get_world_size(), SpokenJournal())
    arrival.plugin.use(before_observing(policy))  # What was compared, even if the file changes now.
    if policy.knobs:
        _watch(options, arrival, director, lambda *_: None)  # Each meeting restarts positions.
    elif any(rule.position and rule.position.ends_step for rule in policy.rules):
        store = default_store(arrival.welcome.prefix)
        marks.watcher = Positions(store, dist.get_world_size(), arrival.plugin)
        os.register_at_fork(after_in_child=_leave_in_child)


def _tune(options: Options, effort: Effort, arrival: Arrival) -> None:
    machine, journal, tuner = _machine(options, arrival), None, None
    arrival.plugin.use(before_observing(arrival.policy))
    if dist.get_rank() == 0:
        journal = FileJournal(
            partial(claim_folder, Path(options.out), arrival.launches, options.resume),
            machine,
            arrival.policy,
            parameters=asdict(effort),
            nccl_variables=nccl_variables(os.environ),
            owner=Path(options.scratch).name,
        )
        space_for = partial(settings_for, channels=arrival.probed.channels, nccl=machine.nccl)
        tuner = Tuner(effort, arrival.policy, machine.ranks, journal, space_for)
        journal.probed(arrival.probed)
        for text in (*_notes(machine), *arrival.notes):
            journal.decision(0, "note", text)

    def first_step(device: torch.device | None, source: str) -> None:
        if journal:
            journal.describe(
                replace(machine, gpu=torch.cuda.get_device_name(device) if device else None)
            )
            journal.decision(1, "step", f"Steps end at {source}.")
            if torch.are_deterministic_algorithms_enabled():
                journal.decision(1, "note", _NOT_REPEATABLE)

    _watch(options, arrival, tuner, first_step)
    if tuner and journal:
        tuner.go_on_from(journal.start)  # The other ranks hear of it at the first meeting.


def _watch(options: Options, arrival: Arrival, director: Director | None, first_step: Any) -> None:
    from overlapse.tuner.online.schedule import Schedule  # It imports much of torch.distributed.

    rank, ranks, plugin = dist.get_rank(), dist.get_world_size(), arrival.plugin
    schedule = Schedule(
        options.effort.skip if options.effort else (), ranks if options.sharing else 1
    )
    store = default_store(arrival.welcome.prefix)
    session = Session(store, rank, ranks, plugin, HostClock(), director, _non_blocking, schedule)
    marks.watcher = Watcher(session, plugin, first_step)
    atexit.register(leave)
    os.register_at_fork(after_in_child=_leave_in_child)


def _tell_effect(plugin: Plugin, pid: int) -> None:
    """A policy for other sizes or rank counts is silent, and so is a plugin that did not load."""
    totals = plugin.totals()
    text = f"the policy matched {totals.applied} of rank 0's {totals.asked} collectives."
    if not totals.asked:
        text = (
            "the policy's rules had no effect: the backend is not NCCL, or NCCL never asked the "
            "plugin."
        )
    if totals.unavailable:
        text += f" For {totals.unavailable} more it named settings that NCCL cannot run."
    if os.getpid() == pid and not hasattr(sys, "last_value"):  # As it has after an error.
        say(text)


def _machine(options: Options, arrival: Arrival) -> Machine:
    """Without the GPU's name: asking now would start CUDA before the script means to."""
    config = dist.get_backend_config()
    backend = "nccl" if "nccl" in config else config.split(",")[0].rpartition(":")[2]
    return Machine(
        backend=backend,
        ranks=dist.get_world_size(),
        nodes=arrival.welcome.nodes,
        nccl=loaded_nccl(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        python=platform.python_version(),
        cpu=cpu_name(),
        cores=cores(),
        **options.sharing,
    )


def _notes(machine: Machine) -> list[str]:
    if machine.backend != "nccl":
        return [f"NCCL's settings are not tuned, because this job uses {machine.backend}."]
    if machine.nccl and tuple(map(int, machine.nccl.split("."))) < (2, 22):
        return [f"NCCL {machine.nccl} cannot load the plugin, which needs 2.22 or later."]
    return overrides()


def _non_blocking() -> str:
    """Such a communicator asks the plugin on a thread of its own, at a time of its own."""
    asked = os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING", "0").lower() in ("1", "y", "true")
    for group in list(dist.distributed_c10d._world.pg_map) if dist.is_nccl_available() else []:
        with contextlib.suppress(RuntimeError, AttributeError):  # A group without NCCL.
            backend: Any = group._get_backend(torch.device("cuda"))
            asked |= backend.options.config.blocking == 0
    return "a communicator is non-blocking" if asked else ""
