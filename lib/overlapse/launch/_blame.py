"""Saying which rank ended a launch. Its peers fail too, but only in consequence."""

import contextlib
import json
import re
import signal
import time
from pathlib import Path

import psutil

from overlapse._jobs import Job

_EXIT = re.compile(r"rank\s*: (\d+) \(local_rank.*\n\s*exitcode\s*: (-?\d+) \(pid: (\d+)")
# How torchrun says that it was the one to send a signal.
_SENT = {
    -signal.SIGTERM: "Sending process {} closing signal",
    -signal.SIGKILL: "Unable to shutdown process {} via",
}


def _tail(path: Path, lines: int = 25) -> str:
    text = path.read_text(errors="replace") if path.exists() else ""
    return "\n".join(text.strip().splitlines()[-lines:])


def _own_exits(log: str) -> dict[int, int]:
    """The status of each rank that failed, less the survivors that torchrun then ended."""
    return {
        int(rank): int(code)
        for rank, code, pid in reversed(_EXIT.findall(log))  # torchrun lists the first one last.
        if int(code) not in _SENT or _SENT[int(code)].format(pid) not in log
    }


def failure(job: Job, torchrun_log: Path) -> str:
    errors = sorted(
        (
            (json.loads(job.error_file(rank).read_text()), rank)
            for rank in range(job.machine.ranks)
            if job.error_file(rank).exists()
        ),
        key=lambda found: found[0]["time"],
    )
    exits = _own_exits(torchrun_log.read_text(errors="replace"))
    died = [rank for rank in exits if not job.error_file(rank).exists()]
    if died:
        code = exits[died[0]]
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        if code == -signal.SIGKILL:
            how += " (often the kernel's answer to running out of memory)"
        return f"rank {died[0]} {how}.\n{_tail(job.log_file(died[0]))}".strip()
    if errors:
        (first, rank), later = errors[0], [str(rank) for _, rank in errors[1:]]
        also = f"\nRanks that failed after it: {', '.join(later)}." if later else ""
        return f"rank {rank} failed:\n{first['text'].strip()}{also}"
    return f"torchrun failed:\n{_tail(torchrun_log)}"


def hang(job: Job, seconds: float) -> str:
    beats = {rank: job.last_beat(rank) for rank in range(job.machine.ranks)}
    stopped = []
    for rank, beat in beats.items():
        with contextlib.suppress(psutil.Error):
            if beat and psutil.Process(beat.pid).status() == psutil.STATUS_STOPPED:
                stopped.append(rank)
            elif beat:
                psutil.Process(beat.pid).send_signal(signal.SIGUSR1)
    time.sleep(0.5)  # For the stack dumps to reach the logs.
    counts = {rank: beat.number if beat else -1 for rank, beat in beats.items()}
    behind = stopped or [rank for rank in beats if counts[rank] == min(counts.values())]
    beat = beats[behind[0]]
    who = f"rank {behind[0]} hung" if len(behind) < len(beats) else "all ranks hung"
    return (
        f"{who}: no progress for {seconds:g} s at '{beat.doing if beat else 'starting'}'. If the "
        f"work is only slow, raise stall_seconds.\n{_tail(job.log_file(behind[0]))}"
    ).strip()
