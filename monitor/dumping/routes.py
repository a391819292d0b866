"""Where gradients enter and leave the part of the autograd graph that one call made."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Port(NamedTuple):
    slot: int
    """In the entry's `input` or `output`."""
    position: int
    """Among the node's gradients."""
    shape: tuple[int, ...] | None = None
    """Set where the gradient is that of a view's base."""


@dataclass(slots=True)
class Route:
    inputs: int
    outputs: int = 0
    composite: bool = False
    ports: defaultdict[Any, tuple[list[Port], list[Port]]] = field(
        default_factory=lambda: defaultdict(lambda: ([], []))
    )
    """By node, the gradients that arrive at it from outside, and those that leave from it."""

    def summed_slots(self) -> set[int]:
        counts = Counter(port.slot for _, leaving in self.ports.values() for port in leaving)
        return {slot for slot, count in counts.items() if count > 1}
