"""A diagnosis in words: who is at fault, who only waits, and what to try."""

from collections import defaultdict

from overlapse.core.commands import inert
from overlapse.hangs import wording
from overlapse.hangs.diagnosis import Diagnosis, Fault, Kind
from overlapse.hangs.evidence import Frame, Rank
from overlapse.hangs.waits import Meeting
from overlapse.hangs.wording import named, subject, verb

_MOST_FAULTS, _MOST_WAITS, _MOST_STACKS, _MOST_FRAMES = 8, 8, 3, 12
_ADVICE: dict[Kind, str] = {
    "dead": "Read the last output of {ranks}. After a SIGKILL, look for the out-of-memory killer "
    "in `dmesg` on that node.",
    "stopped": "Detach the debugger from {ranks}, or resume with `kill -CONT PID`.",
    "mismatch": "Make every member of the group call the same collective with the same size and "
    "dtype. On {ranks}, look for a branch that not all ranks take, or a shape that depends on the "
    "data. TORCH_DISTRIBUTED_DEBUG=DETAIL turns a mismatch into an error.",
    "order": "Make all ranks call their groups in the same order. Look for a call that {ranks} "
    "skipped or added, or a loop over a set.",
    "extra": "Look for a collective that only {ranks} called, as under `if rank == 0`, or for a "
    "longer share of the data.",
    "exited": "Make every rank run as many steps. Look for a `return` or a shorter share of the "
    "data on {ranks}.",
    "silent": "Look at {ranks} from outside, with `py-spy dump --native --pid PID`, and check that "
    "the node is up.",
    "absent": "Find what {ranks} did in place of the call: a branch that skips it, a shorter share "
    "of the data, a stuck data loader or a lock. `py-spy dump --pid PID` shows where it is.",
    "device": "Check the GPU of {ranks}: look for a CUDA error in the output, and for Xid lines in "
    "`dmesg`. If the same node fails again, leave it out.",
    "unheard": "Read the last output of {ranks}, and check that the process was alive.",
    "network": "Check the links and GPUs of that group's nodes: run `overlapse doctor` on each, "
    "look for Xid lines in `dmesg`, and run again with NCCL_DEBUG=WARN.",
}
_MORE_EVIDENCE = "For a firm answer, run the job under `overlapse watch -- COMMAND`."


def text(diagnosis: Diagnosis) -> str:
    """For a terminal."""
    parts = [answer(diagnosis), waiting(diagnosis), stacks(diagnosis), limits(diagnosis)]
    parts.append(
        ["What to try:", *(f"- {line}" for line in tips)] if (tips := advice(diagnosis)) else []
    )
    return inert("\n\n".join("\n".join(part) for part in parts if part))


def answer(diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.hung:
        return ["No hang shows: these files put no rank in an unfinished collective."]
    faults = diagnosis.faults
    lines = [_sentence(diagnosis, fault) for fault in faults[:_MOST_FAULTS]]
    if rest := {rank for fault in faults[_MOST_FAULTS:] for rank in fault.ranks}:
        lines.append(f"The table of ranks also names {named(rest)}.")
    lines += diagnosis.job.remarks
    return lines or ["No rank can be named, since too little is known of those that are awaited."]


def _sentence(diagnosis: Diagnosis, fault: Fault) -> str:
    ranks, job = fault.ranks, diagnosis.job
    if not ranks:
        blame = "" if diagnosis.culprits or diagnosis.suspects else "No rank is to blame. "
        return f"{blame}{fault.what}, which points to the network or a GPU."
    who = f"{subject(job, ranks)} {verb(ranks, 'is', 'are')}"
    what = f"{verb(ranks, 'it', 'each')} {fault.what}"
    if fault.kind == "mismatch" and len(ranks) > 1:
        what = f"they {fault.what}"
    if fault.meeting and fault.kind in ("dead", "stopped"):
        what += f", and is awaited in {wording.call_named(job, fault.meeting.call)}"
    where = _whereabouts(diagnosis, ranks)
    if fault.certain:
        return f"{who} at fault: {what}.{where}"
    doubt = f" This is not certain: {fault.doubt}." if fault.doubt else ""
    return f"{who} the {verb(ranks, 'one', 'ones')} to look at: {what}.{where}{doubt}"


def _whereabouts(diagnosis: Diagnosis, ranks: tuple[int, ...]) -> str:
    lines = {wording.script_line(frames(diagnosis, rank)) for rank in ranks}
    if len(lines) == 1 and (line := lines.pop()):
        return f" {verb(ranks, 'It', 'Each')} is at {line}."
    rank = diagnosis.job.ranks.get(ranks[0], Rank())
    if len(ranks) > 1 or not rank.calls or rank.unfinished or rank.only_unfinished:
        return ""
    last = wording.call_named(diagnosis.job, rank.calls[-1], short=True)
    return f" Its last call on record is {last}{wording.at(rank.calls[-1].frames)}."


def frames(diagnosis: Diagnosis, number: int) -> tuple[Frame, ...]:
    """Where a rank is, by its own stack or by that of the call that it is in."""
    if (rank := diagnosis.job.ranks.get(number)) is None:
        return ()
    meeting = diagnosis.place(number)
    call = meeting.calls.get(number) if meeting else None
    return tuple(rank.stack) or (call.frames if call else ())


def waiting(diagnosis: Diagnosis) -> list[str]:
    """A sentence for each call that innocent ranks wait in, those nearest to a fault first."""
    places: dict[Meeting, list[int]] = defaultdict(list)
    elsewhere: dict[str, list[int]] = defaultdict(list)
    for rank in diagnosis.waiting:
        if meeting := diagnosis.place(rank):
            places[meeting].append(rank)
        else:
            elsewhere[diagnosis.verdicts[rank].reason].append(rank)
    blamed = {*diagnosis.culprits, *diagnosis.suspects}
    order = sorted(places, key=lambda m: (blamed.isdisjoint(diagnosis.awaited(m)), -len(places[m])))
    lines = [_wait(diagnosis, meeting, places[meeting]) for meeting in order[:_MOST_WAITS]]
    if rest := [rank for meeting in order[_MOST_WAITS:] for rank in places[meeting]]:
        lines.append(f"{named(rest).capitalize()} {verb(rest, 'waits', 'wait')} in other calls.")
    for reason, ranks in elsewhere.items():
        where = wording.at(frames(diagnosis, ranks[0]))
        lines.append(f"{named(ranks).capitalize()}{verb(ranks, '', ' each')} {reason}{where}.")
    return lines


def _wait(diagnosis: Diagnosis, meeting: Meeting, ranks: list[int]) -> str:
    calls = [meeting.calls.get(rank, meeting.call) for rank in ranks]
    limits_s = {call.timeout_s for call in calls}
    awaited = diagnosis.awaited(meeting)
    whom = f" for {named(awaited)}" if awaited else ""
    call = wording.call_named(diagnosis.job, calls[0]) + wording.at(frames(diagnosis, ranks[0]))
    if None not in limits_s:
        did = f"timed out after {max(limit or 0 for limit in limits_s):g} s in {call}"
        return f"{named(ranks).capitalize()} {did}{whom and f', waiting{whom}'}."
    return f"{named(ranks).capitalize()} only {verb(ranks, 'waits', 'wait')}{whom} in {call}."


def stacks(diagnosis: Diagnosis) -> list[str]:
    """Those of the ranks that are named, as Python prints them: the innermost call last."""
    alike: dict[tuple[Frame, ...], list[int]] = defaultdict(list)
    for rank in diagnosis.culprits or diagnosis.suspects:
        if stack := frames(diagnosis, rank):
            alike[stack].append(rank)
    lines = []
    for stack, ranks in list(alike.items())[:_MOST_STACKS]:
        age_s = diagnosis.job.ranks[ranks[0]].stack_age_s
        when = f", {age_s:.0f} s earlier" if age_s >= 1 else ""
        lines.append(f"The stack of {named(ranks)}{when}, innermost call last:")
        own = wording.script_line(stack)
        shown = [*stack[:_MOST_FRAMES], *([own] if own not in stack[:_MOST_FRAMES] and own else [])]
        lines += [f"  {frame}" for frame in reversed(shown)]
    return lines


def limits(diagnosis: Diagnosis) -> list[str]:
    job, waits = diagnosis.job, diagnosis.waits
    lines = list(job.notes)
    unheard = [r for r in range(job.size) if not waits.is_heard(r) and r not in diagnosis.suspects]
    if unheard and diagnosis.hung:
        lines.append(f"Nothing is known of {named(unheard)}.")
    if full := [number for number, rank in job.ranks.items() if rank.overflowed]:
        lines.append(
            f"The ring of {named(full)} has lost unfinished calls. Raise TORCH_FR_BUFFER_SIZE."
        )
    elif not diagnosis.culprits and any(not m.members_known for m in waits.meetings):
        lines.append("The files do not say who belongs to every group, or whom each call is with.")
    if diagnosis.hung and not diagnosis.culprits and job.world_size is None:
        lines.append(f"The files do not give the job's size, so it may have over {job.size} ranks.")
    return lines


def advice(diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.hung:
        return []
    ranks: dict[Kind, set[int]] = defaultdict(set)
    for fault in diagnosis.faults:
        ranks[fault.kind].update(fault.ranks)
    lines = [_ADVICE[kind].format(ranks=some and named(some)) for kind, some in ranks.items()]
    watched = any(rank.condition == "running" for rank in diagnosis.job.ranks.values())
    return lines if diagnosis.culprits or watched else [*lines, _MORE_EVIDENCE]
