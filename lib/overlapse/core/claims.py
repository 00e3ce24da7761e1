"""Who may write to a folder, so that two commands with one `--out` never mix their results.

A claim is a hidden file, locked for as long as its process lives. Our own commands refuse a folder
that is claimed. A wrapped job must run all the same, so it gets a folder of its own inside.
"""

import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from overlapse.core.errors import OverlapseError
from overlapse.core.files import cannot_write
from overlapse.core.runs import make_folder

_FILE = ".overlapse-claim"
_SIGNING_SECONDS = 1  # Between making the file and writing to it.
_STARTING_SECONDS = 60  # Until a job on another node, whose lock may not show here, has results.
_held: ContextVar[frozenset[Path]] = ContextVar("held", default=frozenset())


@contextlib.contextmanager
def claimed(folder: Path, part: str = "", *, shared: bool = False) -> Iterator[None]:
    """Make a folder, and keep other processes from writing to it, or to one `part` of it.

    Commands that each claim their own parts can hold the folder `shared`.
    """
    make_folder(folder)
    file = folder.resolve() / (f".{part}{_FILE}" if part else _FILE)  # No `*.csv` finds it.
    if file in _held.get():
        yield
        return
    while True:
        handle = _open(file, os.O_CREAT)
        if not _lock(handle, shared):
            os.close(handle)
            raise OverlapseError(
                f"another process is writing to {folder / part}. Wait for it, or choose another "
                "folder."
            )
        if _is_open(handle, file):
            break
        os.close(handle)  # Its last holder removed it just now.
    try:
        with _holding(file):
            yield
    finally:
        if _lock(handle) and not os.fstat(handle).st_size:  # A job's signature stays.
            _remove(handle, file)
        os.close(handle)


def is_claimed(folder: Path) -> bool:
    """Whether a process is writing to the folder."""
    with contextlib.suppress(OSError), (folder / _FILE).open("rb") as file:
        return not _lock(file.fileno(), shared=True)
    return False


@dataclass(frozen=True, kw_only=True)
class _Signature:
    launches: list[str]  # Two that have one in common are the same job.
    host: str = field(default_factory=lambda: os.uname().nodename)
    slurm_job: str = field(default_factory=lambda: os.environ.get("SLURM_JOB_ID", ""))
    array_task: str = field(default_factory=lambda: os.environ.get("SLURM_ARRAY_TASK_ID", ""))


class JobClaim:
    """The folder of a wrapped job: `out`, or one inside it if another job has that.

    `launches` name the job: its other nodes and its restarts give at least one of the same names.
    `is_used` says whether a folder holds results. To `resume` is to take over from a job that has
    ended, though never from another task of an array. A job that SLURM requeued resumes its own.
    """

    def __init__(
        self,
        out: Path,
        launches: Collection[str],
        is_used: Callable[[Path], bool],
        resume: bool = False,
    ) -> None:
        self._own, self._is_used = _Signature(launches=sorted(launches)), is_used
        self._handle = -1
        earlier = {folder: s for folder in job_folders(out) if (s := _signature(folder))}
        ours = [folder for folder, theirs in earlier.items() if self._is_same_job(theirs)]
        ended = [folder for folder, theirs in earlier.items() if self._follows(theirs, resume)]
        ended.sort(key=lambda folder: earlier[folder].slurm_job != self._own.slurm_job)
        attempts = itertools.chain(
            ((folder, True) for folder in (*ours, *ended)),
            [(out, resume and out not in earlier)],
            ((out / name, False) for name in self._names()),
        )
        self.folder = next(folder for folder, inherit in attempts if self._take(folder, inherit))

    @contextlib.contextmanager
    def held(self, keep: bool) -> Iterator[Path]:
        """Without this, the claim lasts as long as the process. `keep` leaves it signed."""
        file = self.folder.resolve() / _FILE
        try:
            with _holding(file):
                yield self.folder
        finally:
            if not keep:
                _remove(self._handle, file)
            os.close(self._handle)

    def sign(self) -> None:
        """On a full disk the lock alone has to do, until this is called again."""
        with contextlib.suppress(OSError):
            signature = json.dumps(asdict(self._own)).encode()
            os.ftruncate(self._handle, os.pwrite(self._handle, signature, 0))

    def _names(self) -> Iterator[str]:
        if name := self._own.array_task or self._own.slurm_job:
            yield f"job-{name}"
        for number in itertools.count(2):
            yield f"job-{name}-{number}" if name else f"job-{number}"

    def _is_same_job(self, theirs: _Signature) -> bool:
        return bool(set(theirs.launches) & set(self._own.launches))

    def _follows(self, theirs: _Signature, resume: bool) -> bool:
        own = self._own
        requeued = "SLURM_RESTART_COUNT" in os.environ and own.slurm_job == theirs.slurm_job
        return requeued or (resume and own.array_task in ("", theirs.array_task))

    def _take(self, folder: Path, inherit: bool) -> bool:
        make_folder(folder)
        file, used = folder / _FILE, self._is_used(folder)  # A job signs before it has results.
        if used and not inherit and not os.path.exists(file):
            return False
        try:  # Of two jobs that start at once this picks one, also where there are no locks.
            handle, is_new = _open(file, os.O_CREAT | os.O_EXCL), True
        except FileExistsError:
            handle, is_new = _open(file, os.O_CREAT), False
        theirs = None if is_new else _signature(folder, _SIGNING_SECONDS)
        inherit = inherit and (not theirs or self._follows(theirs, resume=True))
        is_free = not used and not _may_be_starting(theirs, handle)
        if theirs and self._is_same_job(theirs):
            _lock(handle)  # Another of its processes may have it.
            launches = sorted({*theirs.launches, *self._own.launches})
            self._own = replace(self._own, launches=launches)
        elif not ((is_free or inherit) and _lock(handle)) or (
            theirs and not inherit and self._is_used(folder)  # It may have ended just now.
        ):
            os.close(handle)
            return False
        self._handle = handle
        if not theirs or theirs.launches != self._own.launches:
            self.sign()
        return True


def job_folders(out: Path) -> list[Path]:
    """Where the jobs that were given `out` may have written."""
    with contextlib.suppress(OSError):
        return [out, *sorted(out.glob("job-*/"))]
    return [out]


def is_contested(out: Path) -> bool:
    """Whether results in `out` may be a fellow job's, which is no mistake to refuse a job for.

    That is so while that job runs, and in a batch job, where nobody is there to choose again.
    """
    if "SLURM_JOB_ID" in os.environ and "SLURM_PTY_PORT" not in os.environ:
        return True
    return is_claimed(out)


def _signature(folder: Path, patience_seconds: float = 0) -> _Signature | None:
    deadline = time.monotonic() + patience_seconds
    while True:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return _Signature(**json.loads((folder / _FILE).read_bytes()))
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.05)


def _may_be_starting(theirs: _Signature | None, handle: int) -> bool:
    is_recent = time.time() - os.fstat(handle).st_mtime < _STARTING_SECONDS
    return bool(theirs and theirs.host != os.uname().nodename and is_recent)


@contextlib.contextmanager
def _holding(file: Path) -> Iterator[None]:
    before = _held.set(_held.get() | {file})
    try:
        yield
    finally:
        _held.reset(before)


def _open(file: Path, flags: int) -> int:
    """For writing, since NFS locks nothing else for all its clients."""
    try:
        return os.open(file, os.O_RDWR | flags, 0o666)
    except FileExistsError:
        raise
    except OSError as error:
        raise cannot_write(f"to {file.parent}", error) from None


def _lock(handle: int, shared: bool = False) -> bool:
    try:
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks.
    return True


def _is_open(handle: int, file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(handle), file.stat())
    return False


def _remove(handle: int, file: Path) -> None:
    with contextlib.suppress(OSError):
        if _is_open(handle, file):
            file.unlink()
