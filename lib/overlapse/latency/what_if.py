"""A traced step, with each call's time replaced by a model's for another topology or cluster."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import NamedTuple

import pandas as pd

from overlapse.core.dtypes import ELEMENT_BYTES
from overlapse.core.errors import OverlapseError
from overlapse.latency.curve import Curve
from overlapse.latency.prediction import BASES, predict
from overlapse.workloads.workload import ON_EXPOSED_TIME, Call, Workload, step_us
from overlapse.workloads.workload_file import check, read_workload

_TIMES = ["traced_us", "time_us", "low_us", "high_us"]
_KIND = ["group", "collective", "dtype", "size_bytes", "nodes", "gpus_per_node"]
_KEPT, _ALONE = "traced", "one rank"
_FAR = 0.1


class Topology(NamedTuple):
    nodes: int
    gpus_per_node: int


@dataclass(frozen=True, kw_only=True, repr=False)
class StepPrediction:
    """What `LatencyModel.predict_step` returns.

    `summary` has the rows communication (the busiest rank's calls, added up), exposed (what calls
    add to the step) and step. `calls` has a row for each kind of that rank's calls, with the times
    of one. `notes` says what was assumed.
    """

    summary: pd.DataFrame
    calls: pd.DataFrame
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join([self.summary.round(1).to_string(index=False), *self.notes])


def predict_step(
    curves: list[Curve],
    workload: Workload | str | os.PathLike[str],
    target: Topology,
    grow: str | None,
    keep_traced: bool,
) -> StepPrediction:
    if isinstance(workload, Workload):
        check(workload)
    else:
        workload = read_workload(workload)
    placement = _Placement(workload, target, grow)
    calls = [(p.ranks[0], call) for p in workload.programs for call in p.calls()]
    table = pd.DataFrame(
        asdict(call) | placement.of(call, rank)._asdict() | {"rank": rank} for rank, call in calls
    )
    table, notes = _answered(curves, table, keep_traced)
    # Sends and receives that are launched together run together.
    launches = table.groupby(["rank", (~table["batched"]).cumsum()])[_TIMES].max()
    totals = launches.groupby("rank").sum()

    def step(column: str) -> float:
        times = dict(zip((id(call) for _, call in calls), table[column], strict=True))
        return step_us(workload, lambda call: times[id(call)])

    steps = pd.Series({column: step(column) for column in _TIMES})
    exposed = steps - step_us(workload, lambda _: 0)
    summary = pd.DataFrame({"communication": totals.max(), "exposed": exposed, "step": steps}).T
    kinds = table[table["rank"] == totals["time_us"].idxmax()].groupby([*_KIND, "basis"])
    shown = kinds[_TIMES].mean().assign(count=kinds.size()).reset_index()
    costliest = (-shown["count"] * shown["time_us"]).argsort(kind="stable")
    return StepPrediction(
        summary=summary.rename_axis("part").reset_index(),
        calls=shown.iloc[costliest][[*_KIND, "count", *_TIMES, "basis"]].reset_index(drop=True),
        notes=[
            *_sizes_of_groups(workload, table, target.nodes * target.gpus_per_node),
            *notes,
            *_bases(table),
            *_unexplained(workload, steps["traced_us"]),
            *(note for note in workload.notes if note.startswith(ON_EXPOSED_TIME)),
        ],
    )


def _answered(
    curves: list[Curve], table: pd.DataFrame, keep_traced: bool
) -> tuple[pd.DataFrame, list[str]]:
    """The calls with their predicted times, and a note of each precision that stood in."""
    table = table.astype({"traced_us": float})
    table = table.assign(**dict.fromkeys(_TIMES[1:], table["traced_us"]), basis=_KEPT)
    alone = table["nodes"] * table["gpus_per_node"] == 1
    table.loc[alone, _TIMES[1:]], table.loc[alone, "basis"] = 0.0, _ALONE
    notes, refusals = [], []
    for _, rows in table[~alone].groupby(["collective", "dtype", "nodes", "gpus_per_node"]):
        first = rows.iloc[0]
        used = _precision(curves, first)
        asked = {name: first[name] for name in ("collective", "nodes", "gpus_per_node")}
        try:
            answer = predict(
                curves, size_bytes=rows["size_bytes"].clip(lower=1), dtype=used, **asked
            )
        except OverlapseError as error:
            refusals.append(str(error))
            continue
        for column in (*_TIMES[1:], "basis"):
            table.loc[rows.index, column] = answer[column].to_numpy()
        if used != first["dtype"]:
            notes.append(
                f"{first['collective']} of {first['dtype']} is timed as the same bytes of {used}."
            )
    untimed = ((table["basis"] == _KEPT) & (table["traced_us"] == 0)).any()
    if refusals and (untimed or not keep_traced):
        causes = "".join(f"\n  {cause}" for cause in dict.fromkeys(refusals))
        other_way = (
            "Some of those calls have no traced_us in the workload, so --keep-traced cannot help."
            if untimed
            else "Or add --keep-traced, to leave those calls their traced times."
        )
        raise OverlapseError(f"the model cannot time every call:{causes}\n{other_way}")
    return table, list(dict.fromkeys(notes))


def _precision(curves: list[Curve], call: pd.Series) -> str | None:
    """The call's own if it was measured over such links, and else the nearest in width."""
    alike = [curve.key for curve in curves if (curve.key.nodes > 1) == (call["nodes"] > 1)]
    held = [key.dtype for key in alike if key.collective == call["collective"]]
    width = ELEMENT_BYTES.get(call["dtype"], 0)
    return min(
        held,
        key=lambda name: (name != call["dtype"], abs(ELEMENT_BYTES.get(name, 0) - width)),
        default=None,
    )


def _sizes_of_groups(workload: Workload, table: pd.DataFrame, ranks: int) -> list[str]:
    changes: dict[tuple[int, int], list[str]] = {}
    for row in (
        table[table["collective"] != "send_recv"].drop_duplicates("group").to_dict("records")
    ):
        old, new = len(workload.groups[row["group"]]), row["nodes"] * row["gpus_per_node"]
        if old != new:
            changes.setdefault((old, new), []).append(row["group"])
    if ranks != workload.ranks and not changes:
        return [
            f"No group's collectives take up the change from {workload.ranks} ranks to {ranks}, "
            "so the step has only the traced calls among the traced ranks."
        ]
    return [
        f"{f'{len(names)} groups go' if names[1:] else f'Group {names[0]} goes'} from {old} ranks "
        f"to {new}. Each call keeps its buffer, and each rank its compute."
        for (old, new), names in changes.items()
    ]


def _bases(table: pd.DataFrame) -> list[str]:
    shares = table.groupby("basis")["time_us"].sum() / (table["time_us"].sum() or 1)
    words = {
        BASES[1]: "is of sizes beyond the measured range",
        BASES[2]: "is scaled from other topologies",
        _KEPT: "is of calls that keep their traced time",
    }
    return [
        f"{shares[basis]:.1%} of the communication time {text}."
        for basis, text in words.items()
        if basis in shares
    ]


def _unexplained(workload: Workload, reckoned_us: float) -> list[str]:
    if not workload.traced_us or abs(reckoned_us / workload.traced_us - 1) <= _FAR:
        return []
    return [
        f"The traced step took {workload.traced_us:,.0f} us, but its compute and calls come to "
        f"{reckoned_us:,.0f} us. Trust the change in the step more than its length."
    ]


class _Placement:
    """Where a traced job's process groups would lie on other nodes.

    Ranks fill one node after another, and form a grid in which each group is a line: a stride and a
    count. A change in the number of ranks stretches one dimension of it, the data-parallel one.
    """

    def __init__(self, workload: Workload, target: Topology, grow: str | None) -> None:
        self._groups, self._per_node = workload.groups, target.gpus_per_node
        self._old, self._new = workload.ranks, target.nodes * target.gpus_per_node
        if grow is not None and grow not in self._groups:
            raise OverlapseError(
                f"the workload has no group {grow!r}; choose from {', '.join(self._groups)}"
            )
        # The ranks that the stretched dimension spans, together with those inside it.
        self._block = _outermost(workload) if grow is None else _span(self._groups[grow])
        if self._old != self._new and (not self._block or self._old % self._block):
            raise OverlapseError(
                f"group {grow!r} is not a dimension of the job's {self._old} ranks, "
                "so it cannot grow"
            )
        self._known: dict[str, Topology] = {}

    def of(self, call: Call, rank: int) -> Topology:
        """The nodes that a call of one of the traced ranks would span."""
        if call.collective == "send_recv":
            peer = call.receive_from if call.send_to is None else call.send_to
            return self._spanned([self._moved(rank), self._moved(peer or 0)])
        if call.group not in self._known:
            self._known[call.group] = self._group(call.group)
        return self._known[call.group]

    def _group(self, name: str) -> Topology:
        members = self._groups[name]
        span, stride = _span(members), members[min(1, len(members) - 1)] - members[0]
        if self._old == self._new or not span or not stride < self._block <= span:
            if len(members) > self._new:
                raise self._uneven(name)
            return self._spanned([self._moved(rank) for rank in members])
        count, rest = divmod(len(members) * self._new, self._old)
        if rest:
            raise self._uneven(name)
        return self._spanned(range(0, count * stride, stride))

    def _moved(self, rank: int) -> int:
        if self._old == self._new:
            return rank
        outer, inner = divmod(rank, self._block)
        block = max(1, self._block * self._new // self._old)
        return outer * block + inner % block  # A rank that is gone stands for one that stays.

    def _spanned(self, ranks: Sequence[int]) -> Topology:
        if self._new == self._per_node:
            return Topology(1, len(ranks))
        if isinstance(ranks, range):  # There may be too many to count.
            nodes = min(len(ranks), ranks[-1] // self._per_node + 1)
        else:
            nodes = len({rank // self._per_node for rank in ranks})
        return Topology(nodes, -(-len(ranks) // nodes))

    def _uneven(self, name: str) -> OverlapseError:
        return OverlapseError(
            f"group {name!r} holds {len(self._groups[name])} of the {self._old} traced ranks, "
            f"which does not scale to {self._new}; choose another rank count, or another --grow"
        )


def _span(members: Sequence[int]) -> int:
    """Stride times count, or 0 for a group that is no line."""
    strides = {after - before for before, after in pairwise(members)}
    return strides.pop() * len(members) if len(strides) == 1 else 0


def _outermost(workload: Workload) -> int:
    """All ranks, or one stage's if groups that mostly send and receive join the stages.

    Stages also make small collectives, such as for the gradients' norm.
    """
    sent: Counter[str] = Counter()  # Bytes, less those of the group's collectives.
    for program in workload.programs:
        for call in program.calls():
            sign = 1 if call.collective == "send_recv" else -1
            sent[call.group] += sign * call.size_bytes * len(program.ranks)
    for name, surplus in sent.items():
        members = workload.groups[name]
        if surplus > 0 and _span(members) == workload.ranks > len(members):
            return members[1] - members[0]
    return workload.ranks
