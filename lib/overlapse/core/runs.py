"""A run folder: a manifest, a report, a policy, and a folder for each notebook."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from overlapse.core.errors import OverlapseError
from overlapse.core.files import (
    cannot_write,
    is_full,
    read_samples,
    read_unicode,
    write_json,
    write_whole,
)
from overlapse.core.redaction import nccl_variables
from overlapse.core.version import __version__

FORMAT = 2
EXAMPLE = Path(__file__).parents[1] / "data" / "example"  # tools/record_example.py fills it.
RESULTS_MARK = "trace-analysis.json"  # A folder with this file holds results, and no traces.
PROFILE_MARK = "profile.json"  # And one with this holds its traces in a folder for each tool.
_ENTRY = {
    "status": str,
    "hardware": str,
    "parameters": dict,
    "machine": dict,
    "nccl_variables": dict,
    "conditions": dict,
}
_STAMP = "%Y%m%d-%H%M%S"
_OPTIONAL: dict[str, Any] = {"nccl_variables": {}, "conditions": {}}
_OURS = ("report.html", "policy.conf")


def fresh_path() -> Path:
    """Make a new, empty folder under ./runs."""
    stamp = time.strftime(_STAMP)
    for number in range(1, 1000):
        path = Path("runs", stamp if number == 1 else f"{stamp}-{number}").absolute()
        with contextlib.suppress(FileExistsError):
            make_folder(path, exist_ok=False)
            return path
    raise OverlapseError(f"cannot make a new folder under {Path('runs').absolute()}")


def recent_runs() -> list[Run]:
    """The folders that `fresh_path` has made here, the newest first."""
    return [Run(path) for path in sorted(Path("runs").glob("2???????-??????*"), reverse=True)]


def fresh_path_or_name() -> Path:
    """For a wrapped job, which runs also where no folder can be made."""
    try:
        return fresh_path()
    except OverlapseError:
        return Path("runs", time.strftime(_STAMP)).absolute()


def shown(path: Path) -> str:
    """A path for a notebook's output: relative if it is inside the working folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _study_folders() -> list[Path]:
    """Jupyter runs a notebook in its own folder, so each folder of a study can have a `runs`."""
    patterns = ("phase[0-9]-*", "notebooks")
    root = Path("..") if any(map(Path.cwd().match, patterns)) else Path()
    folders = [root, *(folder for pattern in patterns for folder in sorted(root.glob(pattern)))]
    return [folder for folder in folders if folder.is_dir() and not folder.samefile(".")]


def _elsewhere(path: str) -> list[str]:
    is_run = Path(path).parts[:1] == ("runs",)
    return [os.path.join(folder, path) for folder in _study_folders()] if is_run else []


def located(name: str | os.PathLike[str]) -> str:
    """A path or pattern to read. A `runs/NAME` that is not here may be in a folder of the study."""
    path = os.path.expanduser(name)
    if os.path.exists(path) or not (others := _elsewhere(path)) or glob.glob(path, recursive=True):
        return path
    found = [other for other in others if os.path.exists(other) or glob.glob(other, recursive=True)]
    if len(found) > 1:
        raise OverlapseError(f"{path} could be {' or '.join(found)}. Write one of these.")
    return found[0] if found else path


def where_looked(name: str | os.PathLike[str]) -> str:
    """For the end of a message on a path that `located` did not find."""
    path = os.path.expanduser(name)
    if os.path.isabs(path):
        return ""
    others = ", ".join(_elsewhere(path))
    return f" Looked in {Path.cwd()}{f', and for {others}' if others else ''}."


def is_example(name: object) -> bool:
    """The word `example` names the data that comes with overlapse, unless a file has that name."""
    return name in ("example", Path("example")) and not os.path.exists("example")


def make_folder(path: Path, exist_ok: bool = True) -> None:
    try:
        path.mkdir(parents=True, exist_ok=exist_ok)
    except OSError as error:
        if isinstance(error, FileExistsError) and not exist_ok:
            raise
        if is_full(error):
            raise cannot_write(path, error) from None
        raise OverlapseError(f"cannot make the folder {path}: {error.strerror}") from None


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest_file = self.path / "manifest.json"
        self.report_file = self.path / "report.html"
        self.policy_file = self.path / "policy.conf"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Run:
        """A saved run. `example` is the recorded study, unless the user has a run of that name."""
        run = cls(located(path))
        if os.fspath(path) == EXAMPLE.name and not run.manifest_file.exists():
            run = cls(EXAMPLE)
            if not run.manifest_file.is_file():
                raise OverlapseError("this copy of overlapse holds no recorded study")
        if not run.path.exists():
            raise OverlapseError(f"there is no run folder {os.fspath(path)}.{where_looked(path)}")
        if not run.manifest_file.is_file():
            raise OverlapseError(f"{run.path} is not a run folder: it has no manifest.json")
        run.parts()
        return run

    @classmethod
    def writable(cls, path: str | os.PathLike[str] | None) -> Run:
        """A new run, or an earlier one to add to."""
        run = cls(fresh_path() if path is None else path)
        run.check_nothing_is_overwritten()
        make_folder(run.path)
        return run

    def check_nothing_is_overwritten(self) -> None:
        for name in () if self.parts() else _OURS:
            if (self.path / name).exists():
                raise OverlapseError(
                    f"{self.path} is not a run folder, and its {name} would be overwritten. "
                    "Choose another folder."
                )

    def parts(self) -> dict[str, dict[str, Any]]:
        """The manifest's entry for each notebook, by name."""
        if not self.manifest_file.exists():
            return {}
        try:
            manifest = json.loads(read_unicode(self.manifest_file))
            version, parts = manifest["format"], manifest["parts"]
            if type(version) is not int:
                raise TypeError(f"its format is {version!r}, and not a whole number")
            if version > FORMAT:
                raise OverlapseError(
                    f"{self.path} has format {version}: it needs a newer overlapse"
                )
            for entry in parts.values():
                for field, kind in _ENTRY.items():
                    if not isinstance((_OPTIONAL | entry).get(field), kind):
                        raise TypeError(f"a part's {field} is missing or not a {kind.__name__}")
                if "nccl_variables" in entry:  # Version 1 stored them all, and they get copied.
                    entry["nccl_variables"] = nccl_variables(entry["nccl_variables"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise OverlapseError(
                f"{self.manifest_file} is damaged or not from overlapse: {error}"
            ) from None
        return dict(parts)

    def record(self, name: str, **fields: Any) -> None:
        with _locked(self.path):
            parts = self.parts()
            parts[name] = parts.get(name, {}) | fields
            manifest = {"format": FORMAT, "overlapse": __version__, "parts": parts}
            write_json(self.manifest_file, manifest)

    def folder(self, name: str) -> Path:
        make_folder(self.path / name)
        return self.path / name

    def samples_file(self, name: str) -> Path:
        return self.path / name / "samples.jsonl"

    def packed_samples_file(self, name: str) -> Path:
        return self.path / name / "samples.jsonl.gz"

    def saved_samples_file(self, name: str) -> Path:
        """For reading only. The recorded study keeps its samples gzipped."""
        plain, packed = self.samples_file(name), self.packed_samples_file(name)
        return packed if packed.exists() and not plain.exists() else plain

    def growing_samples_file(self, name: str) -> Path:
        """For appending. Gzipped samples are unpacked into it first, or it would hide them."""
        plain, saved = self.samples_file(name), self.saved_samples_file(name)
        if saved != plain:
            write_whole(plain, read_samples(saved))
        return plain


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def unprofiled_beside(trace: Path) -> Path:
    """Where `profile` keeps the times of the steps after a recording. Hidden, as it is no trace."""
    return trace.absolute().parent.parent / ".unprofiled" / trace.name.removesuffix(".gz")
