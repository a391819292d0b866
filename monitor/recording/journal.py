"""What the user said about batches and checkpoints, kept for as long as an incident may turn out to need it."""

from __future__ import annotations

from collections import deque
from typing import Any

from monitor.records.incidents import Incident

NOTED_STEPS = 200
CHECKPOINTS = 1000

Notes = dict[int, dict[str, Any]]
"""By micro-step."""


class Journal:
    def __init__(self) -> None:
        self._notes: deque[tuple[int, Notes]] = deque(maxlen=NOTED_STEPS)
        self.checkpoints: list[dict[str, Any]] = []

    def add_notes(self, step: int, notes: Notes) -> None:
        if notes:
            self._notes.append((step, notes))

    def mark_checkpoint(self, name: str, next_step: int) -> None:
        self.checkpoints = [*self.checkpoints[1 - CHECKPOINTS :], {"name": name, "step": next_step}]

    def context_of(self, incident: Incident) -> dict[str, Any]:
        """The incident's `batch` and `checkpoint`."""
        notes = next((notes for step, notes in reversed(self._notes) if step == incident.step), {})
        batch = notes.get(incident.micro_step or 0) if incident.micro_step is not None or len(notes) == 1 else None
        earlier = [checkpoint for checkpoint in self.checkpoints if checkpoint["step"] <= incident.step]
        return {"batch": batch, "checkpoint": earlier[-1] if earlier else None}
