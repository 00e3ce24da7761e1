"""The policies worth trying for a step, worked out from the calls that the step makes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

from overlapse.core.collectives import REDUCTIONS
from overlapse.plugin.binding import Call, Progress
from overlapse.plugin.settings import DEFAULT, Policy, Position, Rule, Setting
from overlapse.tuner.search.evidence import GPU_NOISE

# Tried in waves from many channels to few, since too few cost far more than too many.
CHANNEL_WAVES = ((16, 12, 8), (6, 4), (3, 2), (1,))
_LL_LIMIT = 8 * 2**20  # LL spends half its traffic on flags, which only small messages can afford.
_MOST_BANDS = 12


class Space(Protocol):
    stage: str  # The name of its first rounds.
    base: Policy  # What its policies add to, and have to beat.
    noise: float  # Of a block's log time, until the rounds say otherwise.

    def opening(self) -> list[list[Policy]]:
        """Waves of policies, the safest first. A wave is worse still if the one before is bad."""

    def refinements(self, best: Policy) -> list[list[Policy]]:
        """Variations of a policy: those that cannot cost much, then the others."""

    def arms(self) -> list[Policy]:
        """A flat list, for a strategy that knows nothing of their order."""


class Buckets:
    """A proxy's bucket sizes, which are its only knob without NCCL."""

    stage, base = "channels", Policy()  # Stored runs have this stage in their samples' keys.
    noise = 0.15  # On CPU, compute and collectives fight for the same cores.

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes

    def opening(self) -> list[list[Policy]]:
        return [[Policy(bucket_bytes=size) for size in self.sizes]]

    def refinements(self, best: Policy) -> list[list[Policy]]:
        return []

    def arms(self) -> list[Policy]:
        return self.opening()[0]


class Band(NamedTuple):
    """Calls of one collective and about one size, on communicators of one shape."""

    collective: str
    min_bytes: int
    max_bytes: int
    nodes: int
    ranks: int


@dataclass(frozen=True)
class Slot:
    """The calls of a band that get one setting: those hidden behind compute, or an exposed one."""

    band: Band
    exposed: bool
    position: Position | None
    others: tuple[Setting, ...]  # The algorithms and protocols to try in place of NCCL's.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        position = Position(**fields["position"]) if fields["position"] else None
        others = tuple(Setting(**other) for other in fields["others"])
        return cls(Band(*fields["band"]), fields["exposed"], position, others)


def find_slots(
    step: Sequence[Call], communicators: Sequence[Progress], positions: bool = True, passes: int = 1
) -> list[Slot]:
    """Group the calls of one step, leaving out bands with under 2% of its bytes.

    Nothing is left to hide a communicator's last reduction, and nothing has started yet to hide
    its first gather. So these get slots of their own, if `positions` can be relied on. A step
    whose `passes` each make the same reductions has a last one in each.
    """
    shapes = {comm.serial: (comm.nodes, comm.ranks) for comm in communicators}
    calls = [call for call in step if call.serial in shapes and call.size_bytes]
    bands = _bands(calls, shapes)
    volume: Counter[Band] = Counter()
    for call, band in zip(calls, bands, strict=True):
        volume[band] += call.size_bytes
    large = [band for band, size in volume.most_common(_MOST_BANDS) if size >= volume.total() / 50]
    order: dict[int, list[Band]] = defaultdict(list)
    for call, band in zip(calls, bands, strict=True):
        if band in large:
            order[call.serial].append(band)
    pairs = zip(calls, bands, strict=True)
    sizes = [c.size_bytes for c, band in pairs if band in large and band.collective in REDUCTIONS]
    if len(set(sizes)) < 2 or sizes != sizes[: len(sizes) // passes] * passes:
        passes = 1
    slots = []
    for band in large:
        others = _others(calls[bands.index(band)], band)
        edges = {_edge(band, seen, passes) for seen in order.values() if band in seen}
        edge = edges.pop() if positions and len(edges) == 1 else None
        if edge:
            slots.append(Slot(band, True, edge, others))
        if not edge or edge.period > 1:
            slots.append(Slot(band, False, None, others))
    return slots


def _bands(calls: Sequence[Call], shapes: dict[int, tuple[int, int]]) -> list[Band]:
    """Each call's band: its octave of sizes, joined with the next one if that is in use too."""
    keys = [(c.collective, *shapes[c.serial], c.size_bytes.bit_length() - 1) for c in calls]
    used = set(keys)
    bands: dict[tuple[str, int, int, int], Band] = {}
    for collective, nodes, ranks, octave in sorted(used):
        if (collective, nodes, ranks, octave) not in bands:
            top = octave + ((collective, nodes, ranks, octave + 1) in used)
            band = Band(collective, 2**octave, 2 ** (top + 1) - 1, nodes, ranks)
            bands[collective, nodes, ranks, octave] = bands[collective, nodes, ranks, top] = band
    return [bands[key] for key in keys]


def _edge(band: Band, order: list[Band], passes: int) -> Position | None:
    """Two calls at either end count, as FSDP's root unit comes just outside its first layer."""
    count = order.count(band)
    if band.collective in REDUCTIONS:
        count //= 1 if count % passes else passes
        position = Position(first=count, last=count, period=count, ends_step=band == order[-1])
        return position if band in order[-2:] else None
    return Position(first=1, last=1, period=count) if band in order[:2] else None


def _others(call: Call, band: Band) -> tuple[Setting, ...]:
    chosen = call.setting
    return tuple(
        cell
        for cell in call.usable
        if (cell.algorithm, cell.protocol) != (chosen.algorithm, chosen.protocol)
        and (cell.algorithm == chosen.algorithm or cell.protocol in (chosen.protocol, "simple"))
        and (cell.protocol != "ll" or band.min_bytes < _LL_LIMIT)
    )


def in_step(
    slots: Sequence[Slot], calls: Sequence[Call], communicators: Sequence[Progress]
) -> bool:
    """Whether the slots' positions, counted from the first call, end a period at the last.

    A saved policy counts from the job's start, so set-up calls of a band's size would shift it.
    """
    shapes = {comm.serial: (comm.nodes, comm.ranks) for comm in communicators}
    for band, position in ((slot.band, slot.position) for slot in slots if slot.position):
        counts = Counter(
            call.serial
            for call in calls
            if call.collective == band.collective
            and band.min_bytes <= call.size_bytes <= band.max_bytes
            and shapes.get(call.serial) == (band.nodes, band.ranks)
        )
        if not counts or any(count % position.period for count in counts.values()):
            return False
    return True


def merge_slots(by_rank: Sequence[Sequence[Slot]]) -> list[Slot]:
    """One list for all ranks. Where they differ, as pipeline stages do, positions are dropped."""
    if all(slots == by_rank[0] for slots in by_rank):
        return list(by_rank[0])
    plain = {s.band: Slot(s.band, False, None, s.others) for slots in by_rank for s in slots}
    return list(plain.values())[:_MOST_BANDS]


class Settings:
    """A setting for each slot of a step."""

    stage, noise = "channels", GPU_NOISE

    def __init__(
        self,
        slots: Sequence[Slot],
        most_channels: int = 32,
        base: Policy | None = None,
        may_raise: bool = True,
    ) -> None:
        """`may_raise` says whether NCCL lets a call have more channels than it would give it."""
        self._may_raise = may_raise
        self.slots, self.most_channels, self.base = tuple(slots), most_channels, base or Policy()
        self._choices: dict[Policy, tuple[Setting, ...]] = {}
        hidden = [slot for slot in self.slots if not slot.exposed]
        self._main = hidden or list(self.slots)

    def policy(self, choice: Iterable[Setting]) -> Policy:
        settings = dict(zip(self.slots, choice, strict=True))
        hidden = {slot.band: s for slot, s in settings.items() if not slot.exposed}
        apart = [slot for slot in self.slots if hidden.get(slot.band, DEFAULT) != settings[slot]]
        # Evaluation adds gathers and no reductions, so a count of gathers needs the step's end.
        needs_end = any(slot.band.collective not in REDUCTIONS for slot in apart)
        rules = [
            Rule(**slot.band._asdict(), setting=setting, position=slot.position)
            for slot, setting in settings.items()
            if slot in apart or (needs_end and slot.position and slot.position.ends_step)
        ]
        rules += [Rule(**band._asdict(), setting=s) for band, s in hidden.items() if s != DEFAULT]
        policy = replace(self.base, rules=tuple(rules))
        self._choices[policy] = tuple(settings.values())
        return policy

    def when_hidden(self, setting: Setting) -> Policy:
        """The setting for hidden calls, and NCCL's own choice for exposed ones."""
        return self.policy(setting if slot in self._main else DEFAULT for slot in self.slots)

    def channel_waves(self) -> list[list[int]]:
        waves = [[n for n in wave if n < self.most_channels] for wave in CHANNEL_WAVES]
        return [wave for wave in waves if wave]

    def opening(self) -> list[list[Policy]]:
        return [[self.when_hidden(Setting(channels=n)) for n in w] for w in self.channel_waves()]

    def other_cells(self) -> list[Setting]:
        return list(dict.fromkeys(cell for slot in self._main for cell in slot.others))

    def arms(self) -> list[Policy]:
        channels = [policy for wave in self.opening() for policy in wave]
        return channels + [self.when_hidden(cell) for cell in self.other_cells()]

    def refinements(self, best: Policy) -> list[list[Policy]]:
        now = dict(
            zip(self.slots, self._choices.get(best, [DEFAULT] * len(self.slots)), strict=True)
        )
        channels = now[self._main[0]].channels

        def changed(slots: Iterable[Slot], setting: Setting) -> Policy:
            return self.policy((now | dict.fromkeys(slots, setting)).values())

        exposed = [slot for slot in self.slots if slot not in self._main]
        safe, bold = [], []
        if channels:  # The guess at what is exposed may be wrong.
            bold += [changed([slot], Setting(channels=channels)) for slot in exposed]
        if len(self._main) > 1:  # One band at a time: spared, or alone in giving up channels.
            for slot in self._main:
                safe.append(changed([slot], DEFAULT if channels else Setting(channels=8)))
                if channels and channels > 2:
                    bold.append(changed([slot], Setting(channels=channels // 2)))
        for cell in self.other_cells():
            takers = [slot for slot in self._main if cell in slot.others]
            bold.append(changed(takers, replace(cell, channels=channels)))
        small = [slot for slot in exposed if slot.band.min_bytes < 2**20]
        if small and self._may_raise:
            # NCCL gives large messages every channel, but small ones may get fewer than would pay.
            safe.append(changed(small, Setting(channels=self.most_channels)))
        return [safe, bold]


def forced_cells(policy: Policy) -> set[tuple[str, str | None, str | None]]:
    """What a policy forces. A change of channels alone connects nothing."""
    return {
        (rule.collective, rule.setting.algorithm, rule.setting.protocol)
        for rule in policy.rules
        if rule.setting.algorithm or rule.setting.protocol
    }
