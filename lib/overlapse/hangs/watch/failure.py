"""Which rank made a job fail. The others fail after it, and their errors often come first."""

import contextlib
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from overlapse.hangs.evidence import Frame
from overlapse.hangs.watch.stacks import Stack
from overlapse.hangs.wording import script_line

# An error `from a peer` is that of a collective. `death` is an end that Python had no part in.
How = Literal["error", "from a peer", "exit", "death", "lost"]
_CAUSES: dict[int, str] = {
    signal.SIGKILL: ", as when memory runs out",
    signal.SIGABRT: ", as when gloo is sent more data than it expects, or NCCL's watchdog gives up",
}
_IN_TRANSIT_SECONDS = 0.2  # News of a death can come later than that of the errors it causes.


@dataclass(frozen=True, kw_only=True)
class Ending:
    rank: int
    host: str
    how: How
    steps: int = 0
    code: int | None = None  # Its exit status, or minus a signal.
    error: str = ""
    text: str = ""  # Of the error. It may hold a secret, so it is shown and never saved.
    stack: Stack = field(default_factory=list)

    @property
    def is_bad(self) -> bool:
        """A death of which no status was seen may have been `os._exit(0)`."""
        return bool(self.error or self.code)

    def predicate(self, *, with_text: bool) -> str:
        if self.error:
            return f"raised {self.error}" + f": {self.text}" * bool(with_text and self.text)
        if self.how == "lost":
            return "was lost with its node's watcher"
        if self.code and self.code < 0:
            cause = _CAUSES.get(-self.code, "")
            cause = " while Python shut down, after its script" if self.how == "exit" else cause
            return f"was killed by {signal_name(-self.code)}{cause}"
        if self.code:
            return f"exited with status {self.code}"
        return "exited before the others" if self.how == "exit" else "died without a Python error"

    def sentence(self, *, with_text: bool, with_host: bool) -> str:
        place = script_line([Frame(*frame) for frame in self.stack])
        rank = f"rank {self.rank}" + f" on {self.host}" * with_host
        where = f" It was at {place}" + f", after {self.steps} steps" * (self.steps > 1) + "."
        if self.how == "death":  # Up to a second earlier, so its count of steps is out of date.
            where = f" It was last seen at {place}."
        return f"{rank} {self.predicate(with_text=with_text).rstrip('.')}.{where * bool(place)}"


def signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def first_cause(endings: Iterable[tuple[float, Ending]]) -> Ending | None:
    """From each rank's end and the time of it. None if no rank ended otherwise than it should."""
    ends = sorted(endings, key=lambda end: end[0])
    for_peer = [(time, end) for time, end in ends if end.how == "from a peer"]
    noticed = for_peer[0][0] if for_peer else float("inf")
    has_timed_out = bool(for_peer) and has_waited(for_peer[0][1])

    def order(time: float, end: Ending) -> int | None:
        if end.how == "error":
            return 0
        if end.how == "from a peer":
            return 2
        if end.code == -signal.SIGTERM and time > ends[0][0]:  # The launcher is clearing up.
            return None
        if end.how == "exit" and not end.code:
            return 1 if for_peer and time < noticed and not has_timed_out else None
        return 1 if time < noticed + _IN_TRANSIT_SECONDS * (not has_timed_out) else None

    ranked = [(place, end) for time, end in ends if (place := order(time, end)) is not None]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def has_waited(ending: Ending) -> bool:
    """Whether a collective failed for its time limit, and not for a lost peer."""
    return ending.how == "from a peer" and any(
        words in ending.text.lower() for words in ("timed out", "timeout", "failed to pass")
    )
