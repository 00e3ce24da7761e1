"""Collectives, message sizes and bandwidths, all as nccl-tests defines them.

To add a collective, add its record to OPERATIONS. A record is handed torch, so none is imported.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, Literal, NamedTuple

from overlapse.core.errors import OverlapseError

Tensor = Any
Sent = Callable[[Any, Tensor], Tensor]  # What a rank, or a tensor of ranks, sends at some indices.


class Place(NamedTuple):
    """One rank's part in one call."""

    dist: Any  # torch.distributed
    send: Tensor
    receive: Tensor
    rank: int  # In the group.
    ranks: int
    root: int = 0  # The group's first rank, as the job numbers it.

    @property
    def share(self) -> int:
        """A rank's elements of the larger buffer."""
        return max(len(self.send), len(self.receive)) // self.ranks

    def parts_at_root(self, whole: Tensor) -> list[Tensor] | None:
        return list(whole.tensor_split(self.ranks)) if self.rank == 0 else None

    def renamed(self, new: str, old: str) -> Any:
        """A function that torch 2.13 renamed."""
        return getattr(self.dist, new if hasattr(self.dist, new) else old)


class Collective(NamedTuple):
    bind: Callable[[Place], Callable[[], object]]  # The torch call, ready to run.
    # What some indices of the receive buffer must hold. None where a rank receives nothing.
    expected: Callable[[Sent, Tensor, Place], Tensor | None]
    passes: int = 0  # Of the message round a ring. With none, it crosses one link whole.
    split: Literal["send", "receive", "both"] | None = None  # Into a share for each rank.
    root: Literal["sends", "receives"] | None = None  # Where one rank alone does so.
    reduces: bool = False
    in_place: bool = False  # In the receive buffer, where torch offers no other way.


def _total(sent: Sent, indices: Tensor, at: Place) -> Tensor:
    return sum((sent(rank, indices) for rank in range(1, at.ranks)), sent(0, indices))


def _joined(sent: Sent, indices: Tensor, at: Place, offset: int = 0) -> Tensor:
    return sent(indices // at.share, indices % at.share + offset)


def _to_the_next(at: Place) -> Callable[[], object]:
    dist, send, receive, rank, ranks, _ = at

    def call() -> None:
        batch = [
            dist.P2POp(dist.isend, send, (rank + 1) % ranks),
            dist.P2POp(dist.irecv, receive, (rank - 1) % ranks),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    return call


def _first_to_last(at: Place) -> Callable[[], object]:
    if at.rank == 0:
        return partial(at.dist.send, at.send, at.ranks - 1)
    return partial(at.dist.recv, at.receive, 0) if at.rank == at.ranks - 1 else tuple


OPERATIONS = {
    "all_reduce": Collective(
        lambda at: partial(at.dist.all_reduce, at.receive),
        _total,
        passes=2,
        reduces=True,
        in_place=True,
    ),
    "all_gather": Collective(
        lambda at: partial(
            at.renamed("all_gather_single", "all_gather_into_tensor"), at.receive, at.send
        ),
        _joined,
        passes=1,
        split="receive",
    ),
    "reduce_scatter": Collective(
        lambda at: partial(
            at.renamed("reduce_scatter_single", "reduce_scatter_tensor"), at.receive, at.send
        ),
        lambda sent, i, at: _total(sent, i + at.rank * at.share, at),
        passes=1,
        split="send",
        reduces=True,
    ),
    "broadcast": Collective(
        lambda at: partial(at.dist.broadcast, at.receive, at.root),
        lambda sent, i, at: sent(0, i),
        root="sends",
        in_place=True,
    ),
    "reduce": Collective(
        lambda at: partial(at.dist.reduce, at.receive, at.root),
        lambda sent, i, at: None if at.rank else _total(sent, i, at),
        root="receives",
        reduces=True,
        in_place=True,
    ),
    "scatter": Collective(
        lambda at: partial(at.dist.scatter, at.receive, at.parts_at_root(at.send), at.root),
        lambda sent, i, at: sent(0, i + at.rank * at.share),
        passes=1,
        split="send",
        root="sends",
    ),
    "gather": Collective(
        lambda at: partial(at.dist.gather, at.send, at.parts_at_root(at.receive), at.root),
        lambda sent, i, at: None if at.rank else _joined(sent, i, at),
        passes=1,
        split="receive",
        root="receives",
    ),
    "all_to_all": Collective(
        lambda at: partial(at.dist.all_to_all_single, at.receive, at.send),
        lambda sent, i, at: _joined(sent, i, at, at.rank * at.share),
        passes=1,
        split="both",
    ),
    "send_recv": Collective(_to_the_next, lambda sent, i, at: sent((at.rank - 1) % at.ranks, i)),
    # As between two stages of a pipeline. Only `sample` runs it, and tables call it send_recv.
    "p2p": Collective(
        _first_to_last,
        lambda sent, i, at: sent(0, i) if at.rank == at.ranks - 1 else None,
        root="sends",
    ),
}
COLLECTIVES = tuple(name for name in OPERATIONS if name != "p2p")
IN_PLACE = tuple(name for name in COLLECTIVES if OPERATIONS[name].in_place)
REDUCTIONS = tuple(name for name in COLLECTIVES if OPERATIONS[name].reduces)
SHARDED = tuple(name for name in COLLECTIVES if OPERATIONS[name].split)
# Those that NCCL asks a tuner about, in the order of its own numbering.
TUNABLE = ("broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce")
PRECISIONS = {"fp16": 2, "bf16": 2, "fp32": 4}  # That can be sampled, with their bytes.
SPELLINGS = {name.replace("_", ""): name for name in COLLECTIVES} | {"p2p": "send_recv"}

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?b)?|b)?", re.IGNORECASE)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def collective_named(name: str) -> str | None:
    """Our name for AllReduce, all-reduce or all_reduce_perf."""
    return SPELLINGS.get(re.sub(r"_perf.*|[-_ ]", "", name.lower()))


def known_collective(name: str) -> str:
    if not (ours := collective_named(name)):
        raise OverlapseError(f"unknown collective {name!r}. Choose from: {', '.join(COLLECTIVES)}")
    return ours


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth."""
    passes = OPERATIONS[collective].passes if collective in OPERATIONS else 1
    return passes * (ranks - 1) / ranks if passes else 1.0


def buffer_sizes(collective: str, whole: int, ranks: int) -> tuple[int, int]:
    """The send and the receive buffer, in the unit of `whole`, which is the larger of the two."""
    split, share = OPERATIONS[collective].split, whole // ranks
    return share if split == "receive" else whole, share if split == "send" else whole


def whole_size(collective: str, size_bytes: int, ranks: int) -> int:
    """The size that runs in place of one asked for: each rank's share is a multiple of 16 bytes."""
    return max(1, size_bytes // ranks // 16) * 16 * ranks if collective in SHARDED else size_bytes


def parse_size(size: int | str) -> int:
    """Bytes from 4194304, "4M" or "4MiB"."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise OverlapseError(f"{size!r} is not a size such as 4194304, 4M or 4MiB")
    number, prefix, suffix = match.groups()
    if suffix and suffix.lower() == "b":
        raise OverlapseError(
            f"{size!r} could count in 1000s or 1024s: write {number}{prefix.upper()}iB, or bytes"
        )
    exact = Fraction(number) * 1024 ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    if exact.denominator != 1 or (prefix is None and "." in number):
        raise OverlapseError(f"{size!r} is not a whole number of bytes")
    return int(exact)


def format_size(size_bytes: float) -> str:
    """A size for reading, such as "4 MiB"."""
    power = 0
    while size_bytes >= 1024 ** (power + 1) and power < len(_UNITS) - 1:
        power += 1
    return f"{size_bytes / 1024**power:.4g} {_UNITS[power]}"
