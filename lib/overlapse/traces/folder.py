"""The folder that an analysis is saved to."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from overlapse.core.claims import claimed
from overlapse.core.errors import OverlapseError
from overlapse.core.files import cannot_write, read_text, replacing, write_json
from overlapse.core.runs import RESULTS_MARK
from overlapse.core.version import __version__

FORMAT = 1
TABLES = ("collectives", "summary", "ranks", "steps", "causes", "slowdown", "baseline", "calls")
FIGURES = (
    "steps",
    "causes",
    "timeline",
    "cost",
    "bandwidth",
    "overlap",
    "slowdown",
    "waiting",
    "baseline",
)
TIMELINE, REPORT, WORKLOAD = "timeline.json.gz", "report.html", "workload.json"
GROUPS = "groups.csv"
_FILES = (
    *(f"{n}.csv" for n in TABLES),
    *(f"{n}.png" for n in FIGURES),
    GROUPS,
    TIMELINE,
    REPORT,
    WORKLOAD,
)


class Folder:
    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        """Refuse at once if saving would destroy something."""
        self.path, self._overwrite = Path(path).expanduser().absolute(), overwrite
        self._check()

    def _check(self) -> None:
        mark = self.path / RESULTS_MARK
        if os.path.exists(self.path) and not self.path.is_dir():
            raise OverlapseError(f"{self.path} is a file. Name a folder for the results.")
        if os.path.lexists(mark):
            if _is_finished(mark) and not self._overwrite:
                raise OverlapseError(
                    f"{self.path} already holds an analysis. Choose another folder, or replace it "
                    "with --overwrite (overwrite=True in Python)."
                )
        elif taken := [name for name in _FILES if os.path.lexists(self.path / name)]:
            raise OverlapseError(
                f"{self.path} holds no trace analysis, and its {taken[0]} would be overwritten. "
                "Choose another folder."
            )

    @contextlib.contextmanager
    def saving(self, **facts: Any) -> Iterator[None]:
        """Clear out the earlier analysis. The folder says "finished" only once all is written."""
        manifest = {"format": FORMAT, "overlapse": __version__, "finished": False, **facts}
        with claimed(self.path):
            self._check()  # Another command may have been faster.
            try:
                write_json(self.path / RESULTS_MARK, manifest)
                for name in _FILES:
                    (self.path / name).unlink(missing_ok=True)
                yield
            except OSError as error:
                raise cannot_write(f"to {self.path}", error) from None
            write_json(self.path / RESULTS_MARK, manifest | {"finished": True})

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        from isal import igzip  # Not before: `profile` checks its folder with torch alone.

        with replacing(self.path / name) as file:
            if name.endswith(".gz"):
                with igzip.IGzipFile("", "wb", 1, file, mtime=0) as packed:
                    packed.writelines(pieces)
            else:
                file.writelines(pieces)


def _is_finished(mark: Path) -> bool:
    try:
        facts = json.loads(read_text(mark, 2**28))
        newer = facts["format"] > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        raise OverlapseError(f"{mark} is damaged or not from overlapse") from None
    if newer:
        raise OverlapseError(f"{mark.parent} was written by a newer overlapse. Choose another.")
    return facts.get("finished") is not False
