"""Phrases that the rules about parameters share."""

from __future__ import annotations

from monitor.diagnosis.step import Step
from monitor.records.table import Ints

_LISTED = 20


def names(step: Step, slots: Ints) -> list[str]:
    return [step.labels("update")[slot][1] for slot in slots[:_LISTED].tolist()]


def among(slots: Ints) -> str:
    """To follow a sentence about one of these parameters."""
    others = len(slots) - 1
    return f" The same holds for {others} more parameter{'s' * (others > 1)}." if others else ""
