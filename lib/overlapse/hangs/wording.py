"""Ranks, calls and places in a script, as the sentences about a hang name them."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from overlapse.hangs.evidence import TRANSFERS, UNRECORDED, Call, Frame, Group, Job

_MOST_RUNS = 12
_LIBRARY = re.compile(r"[/\\](?:(?:site|dist)-packages|python3[.\d]*)[/\\]|^<|^\?\?|\.(?:cpp|c|h)$")
_TORCH = re.compile(r"(?:^|[/\\])torch[/\\]|[/\\]overlapse[/\\]hangs[/\\]")
_TRANSFERS = {"send": "a send", "recv": "a receive", "batch": "a batch of sends and receives"}


def listed(items: Sequence[object]) -> str:
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last


def numbers(ranks: Iterable[int]) -> str:
    """As in "0, 1 and 4-9"."""
    runs: list[list[int]] = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(ranks))), lambda p: p[1] - p[0]):
        run = [rank for _, rank in pairs]
        runs += [run] if len(run) > 3 else [[rank] for rank in run]
    words = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RUNS]]
    more = sum(map(len, runs[_MOST_RUNS:]))
    return listed([*words, f"{more} more"] if more else words)


def named(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {numbers(ranks)}"


def subject(job: Job, ranks: Collection[int]) -> str:
    """The start of a sentence, with the ranks' hosts where they are known."""
    hosts = {job.ranks[rank].host if rank in job.ranks else "" for rank in ranks}
    known = all(hosts) and len(hosts) <= 3
    where = f", on node{'s' * (len(hosts) > 1)} {listed(sorted(hosts))}," if known else ""
    return named(ranks).capitalize() + where


def verb(ranks: Collection[int], one: str, several: str) -> str:
    return several if len(ranks) > 1 else one


def operation(call: Call) -> str:
    return call.operation.replace("_", "-")


def contents(call: Call) -> str:
    parts = []
    if call.elements is not None and call.operation != "barrier":
        dtype = f" {call.dtype}" if call.dtype else ""
        parts.append(f"{call.elements:,}{dtype} element{'s' * (call.elements != 1)}")
    if call.root is not None:
        parts.append(f"root {call.root}")
    return f" ({', '.join(parts)})" if parts else ""


def group_named(job: Job, group: Group, short: bool = False) -> str:
    if job.is_default(group):
        return "the default group"
    if group.name.startswith("?"):
        return "a group that the log does not name"
    if short:
        return f"group {group.name}"
    about = [job.descriptions[group.name]] if group.name in job.descriptions else []
    about += [named(job.members[group.name])] if job.members.get(group.name) else []
    return f"group {group.name}" + (f" ({', '.join(about)})" if about else "")


def call_named(job: Job, call: Call, short: bool = False) -> str:
    """As in "all-reduce number 7 (64 fp32 elements) of the default group"."""
    if not call.group.name:
        return "a send or receive" if call.group.gloo else "a call that has left the ring"
    group, _, function = call.group.name.partition(UNRECORDED)
    if function:
        return f"{function}() of {group_named(job, Group(group), short)}"
    what, link = f"{operation(call)} number {call.number}", "of"
    if call.operation in TRANSFERS:
        what, link = _TRANSFERS[call.operation], "in"
        members = job.members.get(call.group.name, [])
        if call.peer is not None and call.peer < len(members):
            what += f" {'to' if call.operation == 'send' else 'from'} rank {members[call.peer]}"
    sizes = "" if short else contents(call)
    return f"{what}{sizes} {link} {group_named(job, call.group, short)}"


def script_line(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or else of a library other than torch."""
    outside = [frame for frame in frames if not _TORCH.search(frame.file)]
    own = (frame for frame in outside if not _LIBRARY.search(frame.file))
    return next(own, next((frame for frame in outside if frame.file.endswith(".py")), None))


def at(frames: Sequence[Frame]) -> str:
    return f", at {line}" if (line := script_line(frames)) else ""
