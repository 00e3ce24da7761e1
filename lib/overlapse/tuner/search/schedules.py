"""The schedules worth trying: combinations of the knobs that a job's models allow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from overlapse.plugin.settings import Policy, Values
from overlapse.tuner.knobs import KNOBS
from overlapse.tuner.search.evidence import GPU_NOISE


class Offer(NamedTuple):
    """A knob that is safe on a job. `Knob` says what the fields mean."""

    values: list[int]
    memory_bytes: list[int]
    switch_bytes: int

    def cost(self, value: int) -> int:
        return self.memory_bytes[min(value, len(self.memory_bytes)) - 1] if value else 0


@dataclass(frozen=True)
class Survey:
    """What a rank learnt of its models in the observed steps."""

    passes_per_step: int = 1
    offers: dict[str, Offer] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # Why a knob is not on offer.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        offers = {name: Offer(*values) for name, values in fields["offers"].items()}
        return cls(fields["passes_per_step"], offers, fields["refusals"])

    def memory_bytes(self, knobs: Values | Mapping[str, int]) -> int:
        return sum(self.offers[n].cost(v) for n, v in dict(knobs).items() if n in self.offers)

    def switch_bytes(self, knobs: Values | Mapping[str, int]) -> int:
        """Knobs that are set together share what that takes."""
        return max([0, *(o.switch_bytes for n, o in self.offers.items() if n in dict(knobs))])

    def fitted(self, knobs: Mapping[str, int], room: int, switch_room: int) -> dict[str, int]:
        """As much of these knobs as is on offer and fits in memory."""
        kept = {}
        for name in (name for name in KNOBS if name in knobs and name in self.offers):
            offer, value = self.offers[name], knobs[name]
            while value and offer.cost(value) > max(0, room):
                value = min(value, len(offer.memory_bytes)) - 1
            if value and offer.switch_bytes <= max(0, switch_room):
                kept[name] = value
                room, switch_room = room - offer.cost(value), switch_room - offer.switch_bytes
        return kept

    def without_memory(self, knobs: Values | Mapping[str, int]) -> dict[str, int]:
        """As much of these knobs as takes no lasting memory."""
        return self.fitted(dict(knobs), room=0, switch_room=2**62)


class Schedules:
    """`values` gives each knob's values, the most promising first. All combinations must fit."""

    stage, base, noise = "schedule", Policy(), GPU_NOISE

    def __init__(self, values: Mapping[str, list[int]]) -> None:
        self._values = values

    def opening(self) -> list[list[Policy]]:
        """Most knobs help or do nothing, so each is added to those before it."""
        firsts = [(name, values[0]) for name, values in self._values.items()]
        return [[Policy(knobs=tuple(firsts[:count])) for count in range(1, len(firsts) + 1)]]

    def refinements(self, best: Policy) -> list[list[Policy]]:
        """Each knob's other values, and each knob that was only tried on top of a loser."""
        now = dict(best.knobs)
        tries = [(name, value) for name, values in self._values.items() for value in values]
        return [[Policy(knobs=now | {name: value}) for name, value in tries]]

    def arms(self) -> list[Policy]:
        stacked = self.opening()[0]
        return stacked + self.refinements(stacked[-1])[0]
