"""The rows of a step while it is open."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from operator import attrgetter
from typing import Any

from monitor.recording.readings import Block, Pending, Row
from monitor.records.kinds import HISTOGRAM_PREFIX

Scalar = float | Pending
_SOURCE = attrgetter("reading.source")


class Frame:
    """What was seen up to one optimizer's step. With several optimizers, a step is several frames."""

    def __init__(self) -> None:
        self.rows: defaultdict[str, list[Row]] = defaultdict(list)
        self.blocks: defaultdict[str, list[Block]] = defaultdict(list)
        """More rows, which no probe reads back."""
        self.scalars: defaultdict[str, list[Scalar]] = defaultdict(list)
        self.noticed_scalars: defaultdict[str, list[Scalar]] = defaultdict(list)
        """Ours, such as the model's own loss; a name that the user logs replaces them."""
        self.notes: dict[int, dict[str, Any]] = {}
        """By micro-step."""
        self.first_micro_step: int | None = None
        self.started: float | None = None
        self.step: int | None = None
        """Set when its step closes; to -1 if that step is not recorded."""
        self.accepts_scalars = True
        self.is_thinned = False
        """Whether hooks left out rows at some time while it was open."""

    def __len__(self) -> int:
        in_blocks = sum(len(block.names) for blocks in self.blocks.values() for block in blocks)
        return sum(map(len, self.rows.values())) + sum(map(len, self.scalars.values())) + in_blocks

    def absorb(self, other: Frame) -> None:
        for kind, rows in other.rows.items():
            self.rows[kind] += rows
        for name, values in other.noticed_scalars.items():
            self.noticed_scalars[name] += values

    def drop(self, *kinds: str) -> None:
        for kind in kinds:
            self.rows.pop(kind, None)
            self.blocks.pop(kind, None)

    def sources(self) -> set[Pending]:
        sources = set(map(_SOURCE, chain.from_iterable(self.rows.values())))
        for kind, rows in self.rows.items():
            if kind.startswith(HISTOGRAM_PREFIX):
                sources.update(row.detail for row in rows)
        for scalars in (self.scalars, self.noticed_scalars):
            sources.update(value for values in scalars.values() for value in values if not isinstance(value, float))
        return sources
