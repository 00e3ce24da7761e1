"""What PyTorch and torchrun print when a job hangs: the watchdog's time-outs, and ranks' ends."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field

from overlapse.core import log_lines
from overlapse.hangs.evidence import TRANSFERS, UNNAMED, Call, Frame, Group, Job
from overlapse.hangs.flight_recorder import has_one_size, operation_named
from overlapse.hangs.wording import named

_GLOBAL = re.compile(r"\[rank(\d{1,6})\]")
# People wrap this line when they paste it, so all that follows the number is optional.
_TIMEOUT = re.compile(
    r"\[Rank (\d{1,6})\] Watchdog caught collective operation timeout:\s+Work\w+\("
    r"SeqNum=(\d{1,18}),(?: OpType=(\w+),)?(?: NumelIn=(\d{1,20}),)?"
    r"(?:.*?Timeout\(ms\)=(\d{1,18})\))?"
)
_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID )?(\w+) ?(?:\(([^()]{0,200})\))? Rank (\d{1,6})\]")
_FAILED_AT = re.compile(r"at (?:NCCL )?work(?: sequence id)?: (\d{1,18})")
_COUNTERS = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,18}),.*?last completed (?:NCCL )?work: (-?\d{1,18})"
)
_CALL_FRAME = re.compile(r"#\d+ (\S+) from (.+):(\d{1,9})\s*$")
_PYTHON_FRAME = re.compile(r'File "(.+)", line (\d{1,9}), in (\S+)')
_GAVE_UP = re.compile(r"Timed out waiting \d+ms for|Connection (?:closed|reset) by peer")
_OF_PEERS = re.compile(
    r"(?i)gloo|Dist\w+Error|Signal|monitoredBarrier|mismatch between|communicator"
)
_SUMMARY = re.compile(r"\s(host|rank|exitcode)\s+: (\S+)")
_GLOO_SIZE = re.compile(r"\[Gloo\] Rank \d+ is connected to (\d{1,6}) peer ranks")
_SIGNS = {
    "watchdog got stuck for": "had a watchdog that was stuck itself, most likely in a CUDA call",
    "Could not acquire GIL": "had a thread that would not release the GIL",
}
_CRASHES = {f"-{number}": number for number in (4, 7, 8, 9, 11)}
_RESTARTED = "The output holds several starts of the job. This is about the last that timed out."
WORDS = ("[rank", "Rank ", "exitcode", "gloo", "forcefully")  # One is near every line of use.


@dataclass
class _Timeout:
    rank: int | None
    place: int  # Its rank in the group.
    call: Call
    group: str | None = None


@dataclass
class _Attempt:
    """One start of the job. torchrun and requeued jobs write several to one file."""

    timeouts: list[_Timeout] = field(default_factory=list)
    counters: dict[tuple[int, str], tuple[int, int]] = field(default_factory=dict)
    gave_up: set[int] = field(default_factory=set)
    ended: dict[int, str] = field(default_factory=dict)
    stacks: dict[int, list[Frame]] = field(default_factory=lambda: defaultdict(list))
    signs: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    remarks: dict[str, None] = field(default_factory=dict)

    def join(self, later: "_Attempt") -> None:
        self.timeouts += later.timeouts
        self.gave_up |= later.gave_up
        self.remarks |= later.remarks
        self.stacks |= later.stacks
        self.counters = later.counters | self.counters
        self.ended = later.ended | self.ended
        for sign, ranks in later.signs.items():
            self.signs[sign] |= ranks

    def is_repeated_by(self, later: "_Attempt") -> bool:
        numbers = {(t.rank, t.place, t.group): t.call.number for t in reversed(self.timeouts)}
        again = [t for t in later.timeouts if (t.rank, t.place, t.group) in numbers]
        return bool(again) and all(
            numbers[t.rank, t.place, t.group] != t.call.number for t in again
        )


class JobOutput:
    def __init__(self) -> None:
        self.found = 0  # How many lines were of use.
        self._parts = [_Attempt()]  # A new one begins wherever a launcher reports a failure.
        self._descriptions: dict[str, str] = {}
        self._hosts: dict[int, str] = {}
        self._size = 0
        self._summary: dict[str, str] = {}
        self._forced = False  # Whether torchrun itself has sent SIGKILL.
        self._traced: Call | None = None

    def add_line(self, line: str, label: int | None) -> None:
        """`label` is the task's number, where srun or mpirun puts it before each line."""
        if self._traced and (frame := _CALL_FRAME.search(line)):
            self._traced.frames += (Frame(frame[2], int(frame[3]), frame[1]),)
            return
        self._traced = None
        self._add_launcher_line(line)
        # Ranks that share an output may write on the same line.
        before, *rest = _GLOBAL.split(line)
        self._add_message(None, before, label)
        for rank, text in zip(rest[::2], rest[1::2], strict=True):
            self._size = max(self._size, int(rank) + 1)
            self._add_message(int(rank), text, label)
            self._add_traceback(int(rank), text)

    def _add_launcher_line(self, line: str) -> None:
        self._forced |= "forcefully exiting" in line
        if "failed (exitcode" in line:
            self._parts.append(_Attempt())
        elif size := _GLOO_SIZE.search(line):
            self._size = max(self._size, int(size[1]) + 1)
        elif item := _SUMMARY.search(f" {line}"):
            self._summary[item[1]] = item[2]
            if item[1] == "exitcode" and re.fullmatch(r"\d{1,6}", self._summary.get("rank", "")):
                rank = int(self._summary["rank"])
                self._size = max(self._size, rank + 1)
                self._hosts[rank] = self._summary.get("host", "")
                crash = _CRASHES.get(item[2])
                if crash and not (crash == signal.SIGKILL and self._forced):
                    self.found += 1
                    self._parts[-1].ended[rank] = f"was killed by {signal.Signals(crash).name}"
                self._summary = {}

    def _add_message(self, rank: int | None, text: str, label: int | None) -> None:
        part, group = self._parts[-1], _GROUP.search(text)
        if match := _TIMEOUT.search(text):
            self.found += 1
            name = group[1] if group else None
            part.timeouts.append(_Timeout(rank, int(match[1]), _timed_out_call(match), name))
        if group:
            rank = self._add_group_line(rank, group, text)
        if "Stack trace of the failed collective:" in text:
            self._traced = next((t.call for t in reversed(part.timeouts) if t.rank == rank), None)
        if _GAVE_UP.search(text) and "gloo" in text:
            self.found += 1
            if (rank := label if rank is None else rank) is None:
                part.remarks["A rank gave up waiting in gloo, on a line that names no rank."] = None
            else:
                part.gave_up.add(rank)
        for words, sign in _SIGNS.items():
            if words in text and rank is not None:
                self.found += 1
                part.signs[sign].add(rank)

    def _add_group_line(self, rank: int | None, group: re.Match[str], text: str) -> int | None:
        """Only the line after a time-out names its group. Return the writer's global rank."""
        part, name, place = self._parts[-1], group[1], int(group[3])
        if group[2] and group[2] != "undefined":
            self._descriptions[name] = group[2]
        if failed := _FAILED_AT.search(text):
            key = (rank, place, int(failed[1]))
            own = [t for t in part.timeouts if (t.rank, t.place, t.call.number) == key]
            if not own:  # It failed for another reason, or the line before is lost.
                own = [
                    _Timeout(rank, place, Call(group=Group(""), number=key[2], operation=UNNAMED))
                ]
                part.timeouts += own
            for timeout in own:
                timeout.group = timeout.group or name
        if rank is None and name == "0":
            rank = place
        if (counters := _COUNTERS.search(text)) and rank is not None:
            self.found += 1
            part.counters.setdefault((rank, name), (int(counters[1]), int(counters[2])))
        return rank

    def _add_traceback(self, rank: int, text: str) -> None:
        part = self._parts[-1]
        if "Traceback (most recent call last)" in text and rank not in part.ended:
            part.stacks[rank] = []
        elif (frame := _PYTHON_FRAME.search(text)) and rank not in part.ended:
            part.stacks[rank].insert(0, Frame(frame[1], int(frame[2]), frame[3]))
        elif "Error" in text or "Exception" in text:
            for said in log_lines.said(f"[rank{rank}]{text}", ()):
                if said.level == log_lines.ENDED and not _OF_PEERS.search(said.text):
                    self.found += 1
                    part.ended.setdefault(rank, f"raised `{said.text[:200].rstrip('.')}`")

    def add_to(self, job: Job) -> None:
        """After the dumps, which know more of a rank's calls than its log does."""
        last = self._last_attempt(job)
        job.descriptions = self._descriptions | job.descriptions
        if self._size:
            job.rank(self._size - 1)
        _add_timeouts(job, last)
        _add_counters(job, last)
        for number in last.gave_up:
            job.rank(number).timed_out = True
        for number, how in last.ended.items():
            rank = job.rank(number)
            if not (rank.timed_out or rank.condition or any(c.timeout_s for c in rank.calls)):
                rank.condition, rank.detail = "dead", how
        for number in {*last.gave_up, *last.ended}:
            job.rank(number).stack = job.rank(number).stack or last.stacks.get(number, [])
        for number, host in self._hosts.items():
            job.rank(number).host = job.rank(number).host or host
        job.remarks += [f"{named(r).capitalize()} {sign}." for sign, r in last.signs.items()]
        job.remarks += last.remarks

    def _last_attempt(self, job: Job) -> _Attempt:
        attempt = _Attempt()
        for part in self._parts:
            if attempt.is_repeated_by(part):
                attempt = _Attempt()
                job.notes += [] if _RESTARTED in job.notes else [_RESTARTED]
            attempt.join(part)
        return attempt


def _timed_out_call(match: re.Match[str]) -> Call:
    operation = "batch" if match[3] == "COALESCED" else operation_named(match[3] or UNNAMED)
    call = Call(group=Group(""), number=int(match[2]), operation=operation)
    call.timeout_s = int(match[5]) / 1000 if match[5] else None
    call.batch = call.number if operation in TRANSFERS else None
    if match[4] and int(match[4]) < 2**63 and has_one_size(operation):  # Unknown is 2**64 - 1.
        call.elements = int(match[4])
    return call


def _add_timeouts(job: Job, attempt: _Attempt) -> None:
    """Up to torch 2.2 no line names the group. It is the default one if the ranks fit that."""
    named_groups = {(t.rank, t.place, t.call.number): t.group for t in attempt.timeouts if t.group}
    places: dict[str, set[int]] = defaultdict(set)
    for timeout in attempt.timeouts:  # The error is printed again as the process ends.
        key = (timeout.rank, timeout.place, timeout.call.number)
        timeout.group = timeout.group or named_groups.get(key)
        if timeout.group and timeout.rank == timeout.place:
            places[timeout.group].add(timeout.place)
    for name, ranks in places.items():  # DeepSpeed and others work in a copy of the default group.
        if job.size - 1 in ranks and name not in job.members:
            job.members[name] = list(range(job.size))
    unnamed = [timeout for timeout in attempt.timeouts if timeout.group is None]
    numbers = [timeout.call.number for timeout in unnamed]
    fits = all(t.rank in (None, t.place) for t in unnamed)
    fits &= max(numbers, default=0) - min(numbers, default=0) <= 1
    for timeout in attempt.timeouts:
        call = timeout.call
        call.group = Group(timeout.group or ("0" if fits else f"?{call.operation}{call.number}"))
        if timeout.rank is None and timeout.group not in (None, "0"):
            remark = f"Group {timeout.group} timed out, on lines that give no global rank."
            attempt.remarks[remark] = None
            continue
        rank = job.rank(timeout.place if timeout.rank is None else timeout.rank)
        if rank.dumped:
            for own in rank.unfinished:
                if own.number == call.number and timeout.group in (None, own.group.name):
                    own.timeout_s, own.frames = call.timeout_s, own.frames or call.frames
        elif not any(own.group == call.group for own in rank.calls):
            rank.calls.append(call)
            if call.batch is None:
                rank.latest[call.group] = call.number


def _add_counters(job: Job, attempt: _Attempt) -> None:
    """A rank that is told to dump prints where it is in the default group, and in no other."""
    groups = {timeout.call.group for timeout in attempt.timeouts}
    with_transfers = {t.call.group for t in attempt.timeouts if t.call.batch is not None}
    for (number, name), (enqueued, completed) in attempt.counters.items():
        rank, group = job.rank(number), Group(name)
        if rank.dumped or group in with_transfers:
            continue
        rank.latest[group] = max(enqueued, rank.latest.get(group, 0))
        if enqueued > max(completed, 0) and not any(call.group == group for call in rank.calls):
            rank.calls.append(Call(group=group, number=max(completed, 0) + 1, operation=UNNAMED))
        if groups - {group}:
            rank.doubt = "its log would not show a wait in another group that has not timed out yet"
