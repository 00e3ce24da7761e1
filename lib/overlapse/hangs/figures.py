"""The picture of who waits for whom."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Patch

from overlapse.hangs import verdict, wording
from overlapse.hangs.diagnosis import Diagnosis, Fault
from overlapse.hangs.waits import Meeting
from overlapse.results import style

_LOOKS = {
    "culprit": ("#fbdcdc", "#b3121b", "At fault"),
    "suspect": ("#fdeccf", "#e8710a", "Suspect"),
    "waiting": ("#e1eef7", style.ACCENT, "Only waits"),
    "unknown": ("#f0f0f0", style.GREY, "Unknown"),
}
_FAULTS = {
    "mismatch": "made a different call:",
    "order": "out of order in",
    "extra": "made an extra call:",
    "absent": "never arrived",
    "exited": "exited early",
    "silent": "does not answer",
    "device": "GPU stuck in",
    "unheard": "left no evidence",
}
_MOST_ACROSS, _MOST_ROWS = 4, 7
_WIDTH, _HEIGHT = 0.88, 0.62  # Of a box, where boxes are 1 apart.
_CAPTION = (
    "Each box is a set of ranks that stand in the same place, with the call that they are in. An "
    "arrow points from ranks that wait to the ranks that they wait for. Look at the top row first: "
    "the waits end there, or go round in a circle."
)


@dataclass(eq=False)
class _Box:
    verdict: str
    lines: list[str]
    ranks: list[int] = field(default_factory=list)
    awaits: list["_Box"] = field(default_factory=list)


def waits(diagnosis: Diagnosis, source: str) -> Figure:
    rows = _rows(_boxes(diagnosis))
    across = max(3, *map(len, rows))
    size = (9, 1.3 + 1.45 * len(rows))
    with style.canvas("Who waits for whom", source, size, caption=_CAPTION) as (figure, axes):
        axes.set(xlim=(-across / 2, across / 2), ylim=(len(rows) - 0.6, -0.45))
        axes.set_axis_off()
        places = {
            box: (column - (len(row) - 1) / 2, depth)
            for depth, row in enumerate(rows)
            for column, box in enumerate(row)
        }
        patches = {box: _draw(axes, box, *place, 120 // across) for box, place in places.items()}
        for box, (x, y) in places.items():
            for other in (other for other in box.awaits if other in places):
                to_x, to_y = places[other]
                if y - to_y == 1:
                    ends = (x, y - _HEIGHT / 2), (to_x + (x - to_x) / 8, to_y + _HEIGHT / 2)
                    axes.add_patch(_arrow(ends, 0))
                elif y == to_y:
                    side = _HEIGHT / 2 * (1 if x < to_x else -1)
                    axes.add_patch(_arrow(((x, y + side), (to_x, y + side)), 0.12 / abs(x - to_x)))
                else:
                    ends = (x, y), (to_x, to_y)
                    axes.add_patch(_arrow(ends, 0.35, patchA=patches[box], patchB=patches[other]))
        shown = {box.verdict for box in places}
        handles: list[Any] = [
            Patch(facecolor=fill, edgecolor=edge, label=label)
            for name, (fill, edge, label) in _LOOKS.items()
            if name in shown
        ]
        if any(box.awaits for box in places):
            handles.append(Line2D([], [], color="#444444", marker=">", label="waits for"))
        axes.legend(
            handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=5, frameon=False
        )
    return figure


def _arrow(ends: Any, bend: float, **patches: Any) -> FancyArrowPatch:
    look: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 14, "color": "#444444"}
    curve = f"arc3,rad={bend}"
    return FancyArrowPatch(
        ends[0], ends[1], connectionstyle=curve, clip_on=False, zorder=1, **look, **patches
    )


def _draw(axes: Any, box: _Box, x: float, y: float, letters: int) -> FancyBboxPatch:
    fill, edge, _ = _LOOKS[box.verdict]
    corner = (x - _WIDTH / 2, y - _HEIGHT / 2)
    patch = FancyBboxPatch(
        corner,
        _WIDTH,
        _HEIGHT,
        "round,pad=0,rounding_size=0.03",
        fc=fill,
        ec=edge,
        lw=1.5,
        zorder=2,
    )
    axes.add_patch(patch)
    title = wording.named(box.ranks).capitalize()
    if len(title) > letters - 4:
        title = f"{len(box.ranks):,} ranks, from {min(box.ranks)} to {max(box.ranks)}"
    wrapped = [part for line in box.lines for part in textwrap.wrap(line, letters)]
    axes.text(x, y - 0.2, title, ha="center", va="center", fontsize=9.5, fontweight="bold")
    axes.text(x, y + 0.08, "\n".join(wrapped[:4]), ha="center", va="center", fontsize=8)
    return patch


def _boxes(diagnosis: Diagnosis) -> list[_Box]:
    faults = {rank: fault for fault in reversed(diagnosis.faults) for rank in fault.ranks}
    boxes: dict[tuple[object, ...], _Box] = {}
    box_of, meeting_of = {}, {}
    for rank, found in diagnosis.verdicts.items():
        fault, meeting = faults.get(rank), diagnosis.place(rank)
        if fault and fault.kind in ("dead", "stopped", "silent"):
            meeting = None
        lines = _lines(diagnosis, rank, fault, meeting)
        key = (found.verdict, meeting, fault and fault.meeting, *lines)
        box = box_of[rank] = boxes.setdefault(key, _Box(found.verdict, lines))
        box.ranks.append(rank)
        meeting_of[box] = meeting
    for box, meeting in meeting_of.items():
        awaited = (box_of[rank] for rank in diagnosis.awaited(meeting)) if meeting else ()
        box.awaits = [other for other in dict.fromkeys(awaited) if other is not box]
    return list(boxes.values())


def _lines(
    diagnosis: Diagnosis, rank: int, fault: Fault | None, meeting: Meeting | None
) -> list[str]:
    lines = [_FAULTS.get(fault.kind, fault.what)] if fault else []
    if meeting:
        call = meeting.calls.get(rank, meeting.call)
        sizes = wording.contents(call) if fault and fault.kind == "mismatch" else ""
        words = wording.call_named(diagnosis.job, call, short=True) + sizes
        lines.append(words.replace("group ", "group\N{NO-BREAK SPACE}"))
    elif not fault:
        lines.append(diagnosis.verdicts[rank].reason)
    if line := wording.script_line(verdict.frames(diagnosis, rank)):
        lines.append(f"{line.file.rpartition('/')[2]}:{line.line}")
    return lines


def _rows(boxes: list[_Box]) -> list[list[_Box]]:
    """The ends of the waits, then those that wait for them, and so on."""
    waiters: dict[_Box, list[_Box]] = defaultdict(list)
    for box in boxes:
        for other in box.awaits:
            waiters[other].append(box)
    order = list(_LOOKS)
    ends = [box for box in boxes if box.verdict in order[:2] or not box.awaits]
    rows = [sorted(ends or boxes, key=lambda box: order.index(box.verdict))]
    placed = set(rows[0])
    while row := list(dict.fromkeys(w for b in rows[-1] for w in waiters[b] if w not in placed)):
        rows.append(row)
        placed.update(row)
    rows += [rest] if (rest := [box for box in boxes if box not in placed]) else []
    if deep := [box for row in rows[_MOST_ROWS:] for box in row]:
        rows[_MOST_ROWS - 1 :] = [[_merged(rows[_MOST_ROWS - 1] + deep, boxes)]]
    for row in rows:
        if len(row) > _MOST_ACROSS:
            row[_MOST_ACROSS - 1 :] = [_merged(row[_MOST_ACROSS - 1 :], boxes)]
    return rows


def _merged(some: list[_Box], boxes: list[_Box]) -> _Box:
    """One box for those that have no room. It takes over their arrows, and is added to `boxes`."""
    verdicts = {box.verdict for box in some}
    lines = [f"in {len(some)} other places", "(see the table of ranks)"]
    merged = _Box(verdicts.pop() if len(verdicts) == 1 else "unknown", lines)
    merged.ranks = [rank for box in some for rank in box.ranks]
    merged.awaits = [other for box in some for other in box.awaits]
    boxes.append(merged)
    inside = set(some)
    for box in boxes:
        targets = dict.fromkeys(merged if other in inside else other for other in box.awaits)
        box.awaits = [other for other in targets if other is not box]
    return merged
