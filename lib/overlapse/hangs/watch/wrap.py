"""Running a command under the watch, as `watch`, `tune`, `apply` and `profile` all do."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from overlapse.core.errors import OverlapseError, say
from overlapse.hangs.watch.failure import signal_name
from overlapse.hangs.watch.options import (
    STALL_SECONDS,
    VARIABLE,
    Ended,
    Message,
    Watch,
    connect,
    encoded,
    start_watcher,
)
from overlapse.launch.signals import standing_in
from overlapse.launch.wrap import (
    rank_environment,
    run_wrapped,
    shared_gpu,
    sharing_fields,
    tell_of_sharing,
)

_OUTCOME_SECONDS = 15
_REQUESTS = (signal.SIGUSR1, signal.SIGUSR2)  # As for a checkpoint, after which a job goes on.


@dataclass(frozen=True, kw_only=True)
class WatchedJob:
    """How a command ended under the watch.

    If the job failed, `failure` says which rank made it fail, and how. `saved_failure` says the
    same without an error's own text, which may hold a secret.
    """

    exit_status: int
    failure: str = ""
    saved_failure: str = ""
    has_no_ranks: bool = False  # No process on this node called init_process_group.


def watch(
    command: str | Sequence[str],
    *,
    stall_seconds: float = STALL_SECONDS,
    kill: bool = False,
    out: str | os.PathLike[str] | None = None,
    ranks_per_gpu: int | None = None,
    nccl_library: str | None = None,
) -> WatchedJob:
    """Run a training command and name the rank behind a hang, as `overlapse watch` does.

    After `stall_seconds` without a collective, the verdict goes to standard error, and the evidence
    to a new folder in `out`, by default ./runs. With `kill`, the ranks of a hung job are ended.
    """
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    if not words:
        raise OverlapseError("the command is empty")
    options = Watch(stall_seconds=stall_seconds, kill=kill)
    folder = Path(out or options.out).expanduser().absolute()
    if files := [path for path in (folder, *folder.parents) if out and os.path.isfile(path)]:
        raise OverlapseError(f"{files[0]} is a file. Name a folder for the evidence.")
    shared = shared_gpu(words, ranks_per_gpu, nccl_library)
    tell_of_sharing(shared)
    if sys.platform != "linux":
        say("the job runs unwatched, since the watch needs Linux.")
    with standing_in(), rank_environment(shared, nccl_library) as for_ranks:
        options = replace(options, sharing=sharing_fields(shared))
        ended = run_watched(words, for_ranks, options, folder)
        if ended.has_no_ranks and not ended.exit_status:
            say(
                "nothing was watched on this node, since no process here called "
                "init_process_group. It must be Python 3.11 or later, and read PYTHONPATH; in a "
                "container, run overlapse inside."
            )
    return ended


def run_watched(
    command: Sequence[str],
    variables: Mapping[str, str],
    options: Watch,
    out: Path | None = None,
    signals: list[int] | None = None,
) -> WatchedJob:
    """`run_wrapped` with the watch. If the job fails, the first line after its own says why."""
    signals = [] if signals is None else signals
    with _watching(replace(options, out=str((out or Path(options.out)).absolute()))) as active:
        status = run_wrapped(command, {**variables, VARIABLE: active.to_text()}, signals)
        endings = [n for n in signals if n not in _REQUESTS or n == status - 128]
        outcome = _outcome(active, "by a signal" if endings else "badly" if status else "well")
    ended = WatchedJob(exit_status=status, has_no_ranks=outcome.get("joined") is False)
    shown, saved = outcome.get("shown"), outcome.get("saved")
    if not status and shown and not endings:
        say(f"the command ended with status 0, but the job failed: {shown}")
    if not status or (endings and not shown):
        return ended
    lead = f"was ended by {signal_name(endings[-1])}" if endings else f"failed with status {status}"
    shown, saved = (f"job {lead}: {why}" if why else f"job {lead}." for why in (shown, saved))
    say(f"the {shown}")
    return replace(ended, failure=f"The {shown}", saved_failure=f"The {saved}")


@contextlib.contextmanager
def _watching(options: Watch) -> Iterator[Watch]:
    """The options for the ranks. Inside another overlapse, its watch serves unless ours differs."""
    is_plain = (options.stall_seconds, options.kill) == (STALL_SECONDS, False)
    if VARIABLE in os.environ and is_plain:
        outer = Watch.from_text(os.environ[VARIABLE])
        yield replace(outer, sharing=options.sharing or outer.sharing)
        return
    options, watcher = replace(options, name=secrets.token_hex(8)), None
    if sys.platform != "linux":
        options = replace(options, stall_seconds=0, kill=False)
    if options.stall_seconds:
        with contextlib.suppress(OSError):  # The ranks will try for themselves.
            watcher = start_watcher(options, wrapped=True)
    try:
        yield options
    finally:
        if watcher:
            with watcher:
                watcher.kill()


def _outcome(options: Watch, ended: Ended) -> Message:
    with contextlib.suppress(OSError, ValueError), connect(options, _OUTCOME_SECONDS) as watcher:
        watcher.sendall(encoded({"ended": ended}))
        with watcher.makefile("rb") as answer:
            return dict(json.loads(answer.readline()))
    return {}
