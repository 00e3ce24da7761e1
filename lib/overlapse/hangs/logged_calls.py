"""Comparing the calls that each rank logged under NCCL_DEBUG_SUBSYS=COLL."""

import re
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice

from overlapse.core import console, log_lines
from overlapse.core.dtypes import NCCL_NUMBERS
from overlapse.hangs.evidence import Call, Group, Job
from overlapse.hangs.flight_recorder import operation_named
from overlapse.plugin import nccl_debug

_ROOT = re.compile(r" root (\d{1,6}) ")
_NOT_COMPARED = (
    "The calls in NCCL's log were not compared. That takes every line of one start of one job, "
    "with NCCL_DEBUG_SUBSYS=INIT,COLL and a communicator of all ranks."
)
_MOST_REMEMBERED = 2**16
_MOST_AHEAD = 2048  # CUDA's launch queue stops a CPU long before it is this far ahead of its GPU.
_Signature = tuple[str, int, str | None, int | None]
_Key = tuple[str, int, int]  # What a communicator's members share, its size, and which such it is.


@dataclass
class _Process:
    host: str
    joined: dict[str, _Key] = field(default_factory=dict)  # By the communicator's address.
    places: dict[_Key, int] = field(default_factory=dict)  # Its rank in each.
    calls: dict[_Key, "array[int]"] = field(default_factory=dict)
    times: dict[_Key, "array[int]"] = field(default_factory=dict)  # Counted in calls.


class LoggedCalls:
    def __init__(self) -> None:
        self.found = 0
        self._processes: dict[tuple[str, str], _Process] = {}
        self._signatures: dict[_Signature, int] = {}
        self._remembered: dict[str, list[tuple[_Process, str, int]]] = {}
        self._abridged = False

    def add_block(self, block: str, file: str) -> None:
        """A long log repeats a few lines, so each is parsed once."""
        remembered, found = self._remembered, self.found
        for line in log_lines.comparable(block):
            if (calls := remembered.get(line)) is None:
                if "NCCL INFO" not in line:
                    continue
                calls = [c for _, piece in console.pieces(line) for c in self._parse(piece, file)]
                if calls and len(remembered) < _MOST_REMEMBERED and calls[0][0].host:
                    remembered[line] = calls
            found += 1
            for process, address, signature in calls:
                if key := process.joined.get(address):  # Or the log lacks its start.
                    process.calls[key].append(signature)
                    process.times[key].append(found)
        self.found = found

    def _parse(self, line: str, file: str) -> list[tuple[_Process, str, int]]:
        self._abridged |= "across cluster]" in line  # Ray prints like lines once.
        calls = []
        for said in log_lines.said(line, ()):
            if said.level != "INFO":
                continue
            name = (said.host, said.pid or file)
            process = self._processes.setdefault(name, _Process(said.host))
            if (call := nccl_debug.call(said.text)) and call.name not in ("Send", "Recv"):
                operation, root = operation_named(call.name), _ROOT.search(said.text)
                rooted = int(root[1]) if root and operation in ("broadcast", "reduce") else None
                signature = (operation, call.count, NCCL_NUMBERS.get(call.datatype), rooted)
                number = self._signatures.setdefault(signature, len(self._signatures))
                calls.append((process, call.communicator, number))
            elif "Init COMPLETE" in said.text and (member := nccl_debug.member(said.text)):
                _join(process, member)
        return calls

    def _ranks(self) -> tuple[int, dict[int, _Process]]:
        """The job's size, and its processes by their ranks in the widest communicator."""
        joined = [process for process in self._processes.values() if process.places]
        size = max((key[1] for process in joined for key in process.places), default=0)
        ranks = {}
        for process in joined:
            place = next((p for key, p in process.places.items() if key[1] == size), None)
            if place is None or place in ranks:  # Several jobs, or no communicator of all ranks.
                return 0, {}
            ranks[place] = process
        return size, ranks

    def add_processes(self, job: Job) -> None:
        size, ranks = self._ranks()
        if size >= max(job.size, 1):
            job.world_size = size
            for number, process in ranks.items():
                job.rank(number).host = job.rank(number).host or process.host

    def job(self) -> Job:
        """The first call of each communicator on which its members differ, or that some lack."""
        job, (size, ranks) = Job(), self._ranks()
        self.add_processes(job)
        members: dict[_Key, dict[int, _Process]] = defaultdict(dict)
        for number, process in ranks.items():
            for key in process.places:
                if any(process.calls.values()) and not self._abridged:
                    members[key][number] = process
        signatures = list(self._signatures)
        if signatures and len(self._processes) > 1 and not members:
            job.notes.append(_NOT_COMPARED)
        for index, (key, processes) in enumerate(members.items()):
            places = [process.places[key] for process in processes.values()]
            if len(set(places)) < len(places):  # The log does not tell such groups apart.
                continue
            is_first = key[1] == size and "0" not in job.members
            group = Group(
                "0" if is_first else key[0] if key[0].startswith("0x") else str(index + 1)
            )
            if is_first or len(places) == key[1]:
                job.members[group.name] = list(range(size)) if is_first else sorted(processes)
            _add_difference(job, group, key, processes, signatures)
        for rank in job.ranks.values():
            rank.calls.sort(key=lambda call: call.created_ns)
            rank.doubt = "a log that was cut short, or read while the job ran, would look the same"
        return job


def _join(process: _Process, member: nccl_debug.Member) -> None:
    alike = Counter(key[:2] for key in process.places)
    shared = (member.group or "", member.ranks)
    if shared[0].startswith("0x") and shared in alike:  # One communicator, announced twice.
        return
    key = process.joined[member.communicator] = (*shared, alike[shared])
    process.places[key] = member.rank
    process.calls[key], process.times[key] = array("I"), array("Q")


def _add_difference(
    job: Job, group: Group, key: _Key, processes: dict[int, _Process], signatures: list[_Signature]
) -> None:
    logs = {number: process.calls[key] for number, process in processes.items()}
    longest, shortest = max(logs.values(), key=len), min(map(len, logs.values()))
    differences = [
        next(at for at, (a, b) in enumerate(zip(log, longest, strict=False)) if a != b)
        for log in logs.values()
        if log != longest[: len(log)]
    ]
    at = min(differences, default=shortest)
    if shortest - at > _MOST_AHEAD:
        job.notes.append(
            f"The ranks logged different calls as number {at + 1} of group {group.name}, and yet "
            "went on. Either lines are lost, or that call gave a wrong result."
        )
        return
    for number, log in logs.items():
        rank = job.rank(number)
        rank.latest[group] = len(log)
        for signature in islice(log, at, at + 1):
            operation, count, dtype, root = signatures[signature]
            call = Call(group=group, number=at + 1, operation=operation, dtype=dtype, root=root)
            call.elements, call.created_ns = count, processes[number].times[key][at]
            rank.calls.append(call)
