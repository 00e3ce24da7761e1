"""What a wrapping command tells the ranks and their watchers, and how those reach each other."""

import argparse
import json
import math
import os
import socket
import struct
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from overlapse.core.errors import OverlapseError

VARIABLE = "_OVERLAPSE_WATCH"  # launch/boot/sitecustomize.py reads it too.
STALL_SECONDS = 60.0
Message = dict[str, Any]
Ended = Literal["well", "badly", "by a signal"] | None  # The command, if a wrapper saw it.
_MAIN = "import sys; sys.path.append(sys.argv[1]); import overlapse.hangs.watch.node as n; n.main()"


@dataclass(frozen=True, kw_only=True)
class Watch:
    stall_seconds: float = STALL_SECONDS  # 0 turns the watch off.
    kill: bool = False
    out: str = "runs"  # Evidence goes to a new folder in this one.
    name: str = ""  # Of the watchers' socket, which is the same on every node.
    sharing: dict[str, Any] = field(default_factory=dict)  # Fields of Machine, for a shared GPU.

    def __post_init__(self) -> None:
        seconds = self.stall_seconds
        if type(seconds) not in (int, float) or not (seconds == 0 or 1 <= seconds < math.inf):
            raise OverlapseError(
                f"stall_seconds must be a number of at least 1, or 0 for no watch, not {seconds!r}"
            )
        if self.kill and not seconds:
            raise OverlapseError("--kill needs the watch, which --stall-seconds 0 turns off")

    @property
    def tick_seconds(self) -> float:
        return min(1.0, self.stall_seconds / 10)

    @property
    def address(self) -> str:
        """In Linux's abstract namespace: no file to clean up, and none for nodes to share."""
        return f"\0overlapse-watch-{self.name}"

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(**json.loads(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stall-seconds",
        type=float,
        default=STALL_SECONDS,
        metavar="S",
        help="look for a hang after so long without a collective; 0 is never (default: 60)",
    )
    parser.add_argument(
        "--kill", action="store_true", help="end the job's ranks once a hang has been reported"
    )


def watch_of(arguments: argparse.Namespace) -> Watch:
    return Watch(stall_seconds=arguments.stall_seconds, kill=arguments.kill)


def encoded(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def is_own(connection: socket.socket) -> bool:
    """Whether the other end is this user's, since an abstract socket has no permissions."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def connect(options: Watch, seconds: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(seconds)
        connection.connect(options.address)
        if not is_own(connection):
            raise PermissionError("the watcher's socket is another user's")
    except OSError:
        connection.close()
        raise
    return connection


def start_watcher(options: Watch, *, wrapped: bool) -> "subprocess.Popen[bytes]":
    """Start this node's watcher, or raise OSError if it has one.

    A `wrapped` one lasts until its input closes. Any other leaves its parent at once, and lasts
    as long as the ranks do.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(options.address)
        listener.listen(1024)
        words = [str(Path(__file__).parents[3]), str(listener.fileno()), f"{wrapped:d}"]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _MAIN, *words],
            env=os.environ | {VARIABLE: options.to_text()},
            stdin=subprocess.PIPE if wrapped else subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
