"""How the rules speak of several parameters at once."""

from __future__ import annotations

import numpy as np

from monitor.diagnosis.step import Step
from monitor.records.table import Ints

_LISTED = 20


def largest(step: Step, slots: Ints) -> int:
    """The parameter that stands for several. It does not depend on the slots' order, which differs offline."""
    sizes = np.nan_to_num(np.fmax(step.dense("update", "elements"), step.dense("param_origin", "elements")))
    labels = step.labels("update")
    return min(slots.tolist(), key=lambda slot: (-sizes[slot], labels[slot]))


def names(step: Step, slots: Ints) -> list[str]:
    return sorted(step.labels("update")[slot][1] for slot in slots.tolist())[:_LISTED]


def among(slots: Ints) -> str:
    """To follow a sentence about one of these parameters."""
    others = len(slots) - 1
    return f" The same holds for {others} more parameter{'s' * (others > 1)}." if others else ""
