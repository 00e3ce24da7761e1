"""What the watchers saw of each rank, as evidence for blame now and for `overlapse hang` later."""

import contextlib
import itertools
import json
import shlex
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from overlapse.core.errors import OverlapseError
from overlapse.core.files import write_whole
from overlapse.hangs.evidence import Condition, Job
from overlapse.hangs.flight_recorder import WATCHED, Dump, add_dump
from overlapse.hangs.watch.activity import Progress
from overlapse.hangs.watch.failure import Ending
from overlapse.hangs.watch.stacks import Stack

_SAVED = ("rank", "host", "pid", "condition", "detail", "steps", "stack", "stack_age_s", "threads")


@dataclass(frozen=True, kw_only=True)
class Report:
    """It holds no variable, argument, line of source or error text, so it holds no secret."""

    rank: int
    host: str
    pid: int = 0
    condition: Condition | None
    detail: str  # To follow "Rank 3".
    progress: Progress = "stuck"
    transfers: bool = False
    joined: bool = True  # Its `init_process_group` has returned.
    steps: int = 0
    stack: Stack = field(default_factory=list)
    stack_age_s: float = 0
    threads: list[Stack] = field(default_factory=list)  # The others.
    dump: Dump = field(default_factory=dict)
    blocked_on: list[int] = field(default_factory=list)

    @classmethod
    def of_silent_node(cls, rank: int, host: str) -> Self:
        return cls(rank=rank, host=host, condition="silent", detail="its node does not answer")

    @classmethod
    def of_ending(cls, end: Ending) -> Self:
        detail = end.predicate(with_text=False)
        return cls(rank=end.rank, host=end.host, condition="dead", detail=detail, stack=end.stack)


def dumps_of(reports: Sequence[Report], size: int, busy: Collection[int] = ()) -> dict[int, Dump]:
    """By rank. `busy` ones are at work, and not to blame for being late."""
    dumps = {}
    for report in reports:
        seen = {name: getattr(report, name) for name in _SAVED}
        seen |= {"world_size": size, "blocked_on": report.blocked_on, "busy": report.rank in busy}
        dumps[report.rank] = report.dump | {WATCHED: seen}
    return dumps


def evidence_of(dumps: dict[int, Dump]) -> Job:
    job = Job()
    for rank, dump in dumps.items():
        add_dump(job, rank, dump)
    return job


def save(dumps: dict[int, Dump], out: str) -> str:
    """To a new folder in `out`, or else in the temporary one. Returns where, in words."""
    problem = None
    for parent in (out, tempfile.gettempdir()):
        try:
            folder = _new_folder(Path(parent))
            for rank, dump in dumps.items():
                write_whole(folder / f"rank_{rank}.json", json.dumps(dump))
        except (OSError, OverlapseError) as error:
            problem = problem or error
        else:
            command = shlex.join(["overlapse", "hang", str(folder)])
            return f"The evidence is saved. To read it again: {command}"
    return f"The evidence could not be saved: {problem}"


def _new_folder(parent: Path) -> Path:
    name = time.strftime("hang-%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
