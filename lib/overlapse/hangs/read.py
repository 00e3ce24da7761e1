"""From any mix of files to one diagnosis."""

import contextlib
import gc
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from overlapse.core import console, sources
from overlapse.core.errors import NoResultError, OverlapseError, first_few
from overlapse.core.files import decoded, too_large
from overlapse.core.large_files import text_blocks
from overlapse.core.sources import Paths, Unreadable
from overlapse.hangs import flight_recorder, job_output, status_report, verdict
from overlapse.hangs.blame import blame
from overlapse.hangs.diagnosis import Diagnosis
from overlapse.hangs.evidence import MOST_RANKS, Job
from overlapse.hangs.logged_calls import LoggedCalls
from overlapse.hangs.pickles import unpickled

_MOST_BYTES = 2**28  # A dump of 2,000 entries has one or two million.
_MOST_LISTED = 20
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON_DUMP = re.compile(rb'\s*\{.*"(?:entries|pg_config|pg_status|comm_lib_version)"', re.S)
_JSON_WATCHED = re.compile(rb'\s*\{.*"overlapse":\s*\{', re.S)
_RANK_IN_NAME = re.compile(r"rank[_-]?(\d+)", re.I)
_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_ANOTHER_JOB_NS = 6 * 3600 * 10**9  # No rank waits this long before a timeout dumps them all.
_FOREIGN = "is no flight-recorder dump, status report or log of a job"
_RECORD = (
    "To have NCCL's ranks dump on a timeout, set TORCH_FR_BUFFER_SIZE=2000 "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1. Or run the job under "
    "`overlapse watch -- COMMAND`."
)


@dataclass
class Reading:
    diagnosis: Diagnosis
    used: dict[Path, str]  # What each file is.
    problems: list[str]  # A sentence for each file that was left out.


@dataclass
class _Dump:
    path: Path
    rank: int
    job: Job

    @property
    def on_gloo(self) -> bool:
        return any(call.group.gloo for call in self.job.ranks[self.rank].calls)

    @property
    def last_call_ns(self) -> int:
        return max((call.created_ns for call in self.job.ranks[self.rank].calls), default=0)

    @property
    def worth(self) -> tuple[int, bool]:
        """Of two dumps of a rank the newer counts, and then the pickle, which has stacks."""
        return self.last_call_ns, any(call.frames for call in self.job.ranks[self.rank].calls)


@dataclass
class _Evidence:
    dumps: list[_Dump] = field(default_factory=list)
    output: job_output.JobOutput = field(default_factory=job_output.JobOutput)
    logged: LoggedCalls = field(default_factory=LoggedCalls)
    reports: list[status_report.Report] = field(default_factory=list)
    used: dict[Path, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def add(self, path: Path) -> None:
        try:
            self.used[path] = self._add_dump(path) or self._add_text(path)
        except Unreadable as error:
            self.problems.append(f"{path} {error}")
        except NoResultError:
            self.problems.append(f"{path} {_FOREIGN}")
        except OverlapseError as error:
            self.problems.append(str(error))

    def _add_dump(self, path: Path) -> str | None:
        if not path.is_file():  # A pipe can be read only once, and its name gives no rank.
            return None
        with contextlib.closing(sources.blocks(path)) as blocks:
            start = next(blocks, b"")
            if not start.strip():
                raise Unreadable("is empty")
            is_json = _JSON_DUMP.match(start) or _JSON_WATCHED.match(start)
            if not (_PICKLE.match(start) or (is_json and b'"traceEvents"' not in start)):
                return None
            data = b"".join([start, *itertools.islice(blocks, _MOST_BYTES // sources.BLOCK_BYTES)])
        if len(data) > _MOST_BYTES:
            raise too_large(path, _MOST_BYTES)
        dump = _from_json(data) if is_json else unpickled(data)
        if not flight_recorder.is_dump(dump):
            raise Unreadable(_FOREIGN)
        job, rank = Job(), _rank_of(path, dump)
        flight_recorder.add_dump(job, rank, dump)
        self.dumps.append(_Dump(path, rank, job))
        return f"the dump of rank {rank}"

    def _add_text(self, path: Path) -> str:
        before = self.output.found + self.logged.found
        report: list[str] = []
        earlier = ""
        for block in _plain_blocks(path):
            has_output = any(word in block for word in job_output.WORDS)
            if report or any(word in block for word in status_report.WORDS):
                report += [block] if report else [earlier, block]
                del report[64:]
            earlier = block
            if "NCCL INFO" in block:
                self.logged.add_block(block, str(path))
            for label, line in console.pieces(block) if has_output else ():
                self.output.add_line(line, label)
        found = status_report.reports("".join(report))
        self.reports += found
        if not found and self.output.found + self.logged.found == before:
            raise NoResultError
        return "NCCL's status report" if found else "the job's output"

    def _chosen_dumps(self) -> list[_Dump]:
        """Torch's default folder is shared by all of a user's jobs."""
        newest = max((dump.last_call_ns for dump in self.dumps), default=0)
        chosen: dict[tuple[int, bool], _Dump] = {}
        for dump in sorted(self.dumps, key=lambda dump: dump.worth, reverse=True):
            best = chosen.get((dump.rank, dump.on_gloo))
            if dump.last_call_ns > 0 and newest - dump.last_call_ns > _ANOTHER_JOB_NS:
                hours = (newest - dump.last_call_ns) // (3600 * 10**9)
                self._leave_out(dump, f"ends {hours} hours before another, so it is of another job")
            elif best is None:
                chosen[dump.rank, dump.on_gloo] = dump
            elif best.last_call_ns > dump.last_call_ns:
                self._leave_out(dump, f"is older than {best.path}, a dump of the same rank")
        return [chosen[key] for key in sorted(chosen)]

    def _leave_out(self, dump: _Dump, reason: str) -> None:
        del self.used[dump.path]
        self.problems.append(f"{dump.path} {reason}")

    def diagnosis(self) -> Diagnosis:
        """PyTorch, NCCL's log and its status report each number the calls in their own way.

        So each is judged alone. The firmest verdict stands, and the others are quoted beside it.
        """
        job = Job()
        for dump in self._chosen_dumps():
            job.include(dump.job)
        if job.ranks and not any(r.calls or r.counters or r.condition for r in job.ranks.values()):
            job.notes.append(f"The dumps hold no call, as when the recorder is off. {_RECORD}")
            job.ranks.clear()
        self.output.add_to(job)
        self.logged.add_processes(job)
        jobs = {"PyTorch": job, "NCCL's log": self.logged.job()}
        if self.reports:
            status = jobs["NCCL's status report"] = status_report.job_of(self.reports)
            job.world_size = job.world_size or status.world_size
            for number, rank in status.ranks.items():
                known = job.rank(number)
                known.host = known.host or rank.host
                if rank.condition == "dead" and not (known.dumped or known.calls):
                    known.condition, known.detail = rank.condition, rank.detail
        found = {source: blame(one) for source, one in jobs.items()}
        best = max(found.values(), key=lambda d: (bool(d.culprits), bool(d.suspects), d.hung))
        for source, other in found.items():
            if other is not best:
                best.job.notes += other.job.notes
                if other.hung and other.culprits != (best.culprits or None):
                    best.job.remarks += [f"From {source}: {x}" for x in verdict.answer(other)]
        return best


def read(paths: Paths, progress: Callable[[int, int], None] | None = None) -> Reading:
    """`progress` is told how many files have been read, and how many there are."""
    given = sources.named(paths)
    files = list({os.path.realpath(file): file for file in _files(given)}.values())
    evidence, collecting = _Evidence(), gc.isenabled()
    gc.disable()  # Loading a dump makes no cycles, and looking for them would take as long again.
    try:
        for done, file in enumerate(files, 1):
            evidence.add(file)
            if progress:
                progress(done, len(files))
    finally:
        if collecting:
            gc.enable()
    if not evidence.used:
        why = "; ".join(evidence.problems[:5]) or f"there is no file in {first_few(given, 5)}"
        more = f"; and {len(evidence.problems) - 5} more" if evidence.problems[5:] else ""
        raise NoResultError(f"found nothing to diagnose: {why}{more}. {_RECORD}")
    return Reading(evidence.diagnosis(), evidence.used, evidence.problems)


def explain(paths: Paths) -> tuple[str, list[Path]]:
    """What `overlapse hang` prints and the files that it used, or nothing for a sound log."""
    try:
        reading = read(paths)
    except NoResultError:
        return "", []
    only_logs = set(reading.used.values()) == {"the job's output"}
    diagnosis = reading.diagnosis
    if diagnosis.hung or diagnosis.job.notes or not only_logs:
        return verdict.text(diagnosis), [*reading.used]
    return "", []


def fewer(problems: list[str]) -> list[str]:
    more = len(problems) - _MOST_LISTED
    return problems if more <= 1 else [*problems[:_MOST_LISTED], f"{more} more files"]


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        yield from _files(sources.inside(path)) if path.is_dir() else [path]


def _plain_blocks(path: Path) -> Iterator[str]:
    blocks = text_blocks(path)
    start = next(blocks)
    if console.is_document(start):
        yield console.plain(start + "".join(itertools.islice(blocks, 256)))
    else:
        yield from map(console.without_colours, itertools.chain([start], blocks))


def _from_json(data: bytes) -> Any:
    try:
        return json.loads(decoded(data))
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"is cut short or damaged, and no whole JSON: {error}") from None


def _rank_of(path: Path, dump: flight_recorder.Dump) -> int:
    """Torch puts the rank in the file's name alone."""
    watched = dump.get(flight_recorder.WATCHED)
    rank = watched.get("rank") if isinstance(watched, dict) else None
    if type(rank) is not int:
        numbers = _RANK_IN_NAME.findall(path.name) or _RANK_IN_NAME.findall(path.parent.name)
        numbers = numbers or _LAST_NUMBER.findall(path.name)
        rank = int(numbers[-1]) if numbers else -1
    if not 0 <= rank < MOST_RANKS:
        raise Unreadable("is a dump whose name gives no rank. End its name in one, as in rank_3")
    return rank
