"""NCCL's status report (`ncclras`), as text or JSON: how many calls each rank has launched."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from overlapse.core.sources import Unreadable
from overlapse.hangs.evidence import MOST_RANKS, Call, Group, Job
from overlapse.hangs.flight_recorder import operation_named
from overlapse.hangs.wording import listed

WORDS = ("Communicators...", '"communicators_count"', '"collective_counts"', "operation counts")
_JSON_START = re.compile(r'\{\s*"(?:nccl_version|communicators)"')
_TOTALS = re.compile(r"\(total\)\s+(?:\d+ +)+(\d{1,6})\b")
_GROUP_ROW = re.compile(r"^ *(\d+) +\d+ +\d+ +[\d-]+ +(\d{1,6}) +\d+ +[A-Z]", re.M)
_HEADING = re.compile(r"(?:#(\d+)-\d+ \((\w+)\) )?(MISMATCH|INCOMPLETE|ERROR|DEAD|TIMEOUT)")
_OPERATION = re.compile(r"different (\w+) operation counts")
_LAUNCHED = re.compile(r"(?:launched up to operation (\d{1,18})|not launched any)")
_SEVERAL = re.compile(r"(\d{1,6}) ranks ")
_RANK = re.compile(r"Rank (\d{1,6})\b(?:.* process (\d+) on node (\S+))?")
_PROCESS = re.compile(r"Process (\d+) on node (\S+)")
_DEAD = "has been out of NCCL's reach for 60 s or more"
_REPORTED = re.compile(r"reported (.+?)(?: --|$)")


class _Process(NamedTuple):
    host: str
    pid: str

    def __str__(self) -> str:
        return f"process {self.pid} on node {self.host}"


@dataclass
class _Communicator:
    size: int
    processes: dict[int, _Process] = field(default_factory=dict)
    # For an operation, the ranks with each count. Text lists them only where they are few.
    ranks: dict[str, dict[int, list[int]]] = field(default_factory=lambda: defaultdict(dict))
    how_many: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    missing: list[int] = field(default_factory=list)
    errors: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def add(self, operation: str, count: int, rank: int) -> None:
        self.ranks[operation].setdefault(count, []).append(rank)

    def counts(self, operation: str) -> dict[int, int]:
        """By rank. Those that are not listed have the one count that lacks a list."""
        found = {rank: count for count, ranks in self.ranks[operation].items() for rank in ranks}
        unlisted = self.how_many[operation].keys() - self.ranks[operation].keys()
        rest = [rank for rank in range(self.size) if rank not in found and rank not in self.missing]
        if len(unlisted) == 1 and self.how_many[operation][count := min(unlisted)] == len(rest):
            found |= dict.fromkeys(rest, count)
        return found


@dataclass
class Report:
    size: int = 0
    communicators: dict[str, _Communicator] = field(default_factory=dict)
    dead: list[_Process] = field(default_factory=list)

    def counts(self) -> object:
        return {name: dict(comm.how_many) for name, comm in self.communicators.items()}


def reports(text: str) -> list[Report]:
    """A file may hold the answers to several requests."""
    found = [_from_text(part) for part in text.split("Job summary") if WORDS[0] in part]
    if not found and WORDS[3] in text:  # Only the warning was pasted.
        found = [_from_text(text)]
    for start in _JSON_START.finditer(text):
        try:
            found.append(_from_json(json.JSONDecoder().raw_decode(text, start.start())[0]))
        except json.JSONDecodeError as error:
            raise Unreadable(f"is a status report that is cut short or damaged: {error}") from None
        except KeyError as error:
            raise Unreadable(f"is a status report that lacks the field {error}") from None
        except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            raise Unreadable(f"is a damaged status report: {error}") from None
    return found


def _from_json(value: dict[str, Any]) -> Report:
    report = Report()
    for entry in value["communicators"]:
        comm = _Communicator(int(entry["size"]))
        report.communicators[f"{entry['hash']}{entry.get('secondary_hash', '')}"] = comm
        for rank in [*entry["ranks"], *entry.get("missing_ranks", ())]:
            number, status = int(rank["rank"]), rank.get("status", {})
            if not 0 <= number < comm.size <= MOST_RANKS:
                raise ValueError(f"rank {number} does not fit a size of {comm.size}")
            comm.processes[number] = _Process(str(rank["host"]), str(rank["pid"]))
            if "collective_counts" not in rank:
                comm.missing.append(number)
            if status.get("considered_dead"):
                report.dead.append(comm.processes[number])
            if status.get("async_error") not in (None, 0, 7):  # 7 is "in progress".
                comm.errors[f"NCCL's error number {status['async_error']}"].append(number)
            for operation, count in rank.get("collective_counts", {}).items():
                comm.add(operation, int(count), number)
                comm.how_many[operation][int(count)] += 1
    report.size = max((comm.size for comm in report.communicators.values()), default=0)
    return report


def _from_text(text: str) -> Report:
    sizes = {group: int(size) for group, size in _GROUP_ROW.findall(text)}
    total = _TOTALS.search(text)
    report = Report(size=max([int(total[1]) if total else 0, *sizes.values()]))
    comm, kind, operation, count, error = _Communicator(0), "", "", None, ""
    for line in map(str.strip, text.splitlines()):
        if heading := _HEADING.fullmatch(line):
            comm, kind, operation = _Communicator(sizes.get(heading[1], 0)), heading[3], ""
            if heading[2]:
                comm = report.communicators.setdefault(heading[2], comm)
            continue
        if kind == "DEAD" and (process := _PROCESS.match(line)):
            report.dead.append(_Process(process[2], process[1]))
        if "ranks have different" in line:
            operation = match[1] if (match := _OPERATION.search(line)) else ""
        if operation and (launched := _LAUNCHED.search(line)):
            count = int(launched[1] or 0)
            several = _SEVERAL.match(line)
            comm.how_many[operation][count] = int(several[1]) if several else 1
        error = match[1] if (match := _REPORTED.search(line)) else error
        if rank := _RANK.match(line):
            if rank[2]:
                comm.processes[int(rank[1])] = _Process(rank[3], rank[2])
            if operation and count is not None:
                comm.add(operation, count, int(rank[1]))
            elif kind == "INCOMPLETE":
                comm.missing.append(int(rank[1]))
            elif kind == "ERROR":
                comm.errors[error].append(int(rank[1]))
    if not sizes:
        for comm in report.communicators.values():
            counted = max((counts.total() for counts in comm.how_many.values()), default=0)
            comm.size = min(counted + len(comm.missing), MOST_RANKS)
            report.size = max(report.size, comm.size)
    return report


def job_of(found: list[Report]) -> Job:
    """The last report's. An earlier one shows whether the job stands still."""
    report, job = found[-1], Job(world_size=found[-1].size or None)
    whole = [comm for comm in report.communicators.values() if comm.size == report.size]
    ranks = {p: rank for comm in whole for rank, p in comm.processes.items() if rank < comm.size}
    for process, rank in ranks.items():
        job.rank(rank).host = process.host
    moved = len(found) > 1 and found[-2].counts() != report.counts()
    if moved:
        job.notes.append("The counts of calls moved between the last two status reports.")
    for name, comm in report.communicators.items():
        to_global = {p: ranks[process] for p, process in comm.processes.items() if process in ranks}
        if comm.size == report.size:
            to_global = {rank: rank for rank in range(comm.size)}
        _add_failures(job, name[:18], comm, to_global)
        for operation, counts in comm.how_many.items():
            if len(counts) > 1 and not moved:
                _add_counts(job, name[:18], comm, operation, to_global)
    for process in dict.fromkeys(report.dead):
        if process in ranks:
            dead = job.rank(ranks[process])
            dead.condition, dead.detail, dead.doubt = "dead", _DEAD, ""
        else:
            job.remarks.append(f"NCCL considers {process} dead.")
    doubt = (
        "a running job can show such counts for a moment, so ask NCCL again and give both reports"
    )
    if len(found) > 1:
        several = len(report.communicators) > 1 or not whole
        doubt = "the report does not show which of a rank's calls have finished" * several
    for known in job.ranks.values():
        known.doubt = known.doubt or doubt
    return job


def _add_failures(job: Job, name: str, comm: _Communicator, to_global: dict[int, int]) -> None:
    for rank in (job.rank(to_global[place]) for place in comm.missing if place in to_global):
        rank.condition, rank.detail = "silent", "did not answer NCCL"
        rank.doubt = "NCCL calls a process dead only after 60 s"
    if unnamed := [place for place in comm.missing if place not in to_global]:
        job.remarks.append(f"In communicator {name}, {_who(comm, unnamed)} did not answer.")
    for error, places in comm.errors.items():
        job.remarks.append(f"In communicator {name}, {_who(comm, places)} reported {error}.")


def _who(comm: _Communicator, places: list[int]) -> str:
    return listed([f"rank {p} ({comm.processes.get(p, 'process unknown')})" for p in places[:8]])


def _add_counts(
    job: Job, name: str, comm: _Communicator, operation: str, to_global: dict[int, int]
) -> None:
    """NCCL counts each operation apart, so each is a group of its own here."""
    counts, least = comm.counts(operation), min(comm.how_many[operation])
    ours = operation_named(operation)
    if len(counts) + len(comm.missing) < comm.size or not counts.keys() <= to_global.keys():
        behind = comm.ranks[operation].get(least)
        who = _who(comm, behind) if behind else f"{comm.how_many[operation][least]} ranks"
        job.remarks.append(
            f"In communicator {name}, {who} launched {ours.replace('_', '-')} only up to number "
            f"{least}, and others up to {max(comm.how_many[operation])}. For every rank's number, "
            "ask with `ncclras -f json`."
        )
        return
    group = Group(f"{name}/{operation}")
    job.members[group.name] = sorted(to_global.values())
    if comm.size == job.world_size:
        job.descriptions[group.name] = "default_pg"
    for place, count in counts.items():
        rank = job.rank(to_global[place])
        rank.latest[group] = count
        if count > least:
            rank.calls.append(Call(group=group, number=least + 1, operation=ours))
