"""The calls that were found to make a NaN or Inf, until the incidents that they belong to are diagnosed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from monitor.diagnosis.engine import Finding
from monitor.diagnosis.origin import Origin
from monitor.records.dump import EntryName
from monitor.records.incidents import Incident
from monitor.records.thinning import THINNED

MAX_REPLAYS = 3
"""In one launch. The steps of one unbroken stretch of bad steps count as one."""
STEPS_TO_DUMP = 2
"""In one launch."""

_RULES = ("non_finite", "loss_scale")
_MADE_BY_A_CALL = ("forward", "loss", "backward")


@dataclass(frozen=True)
class Search:
    """What came of looking for the call in one step."""

    step: int
    origin: Origin | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """The paths of its files, or why there was no replay."""


class Culprits:
    """The training thread adds, and whichever thread diagnoses takes."""

    def __init__(self) -> None:
        self.replays_left = MAX_REPLAYS
        self.dumps_left = STEPS_TO_DUMP
        self.wanted = False
        """Whether the last step added to an incident whose call has not been looked for."""
        self._new: list[Search] = []
        self._by_incident: dict[int, Search] = {}

    def add(self, search: Search) -> None:
        self._new.append(search)

    def start_step(self, step: int) -> None:
        # With several optimizers, a step's forward runs before the last step is known to have ended.
        while self._new and self._new[0].step < step - 1:
            self._new.pop(0)
        self.wanted = False

    def changes_to(self, incident: Incident, findings: Sequence[Finding]) -> dict[str, Any]:
        """For an incident that this step added to. Given again each time, since a new cause rewrites the incident."""
        own = next((anomaly for rule, anomaly in findings if rule.name in _RULES), None)
        phase = incident.phase if incident.rule in _RULES else own and own.phase
        if own is not None and phase in _MADE_BY_A_CALL:
            self._match(incident, phase)
            self.wanted = self.wanted or incident.number not in self._by_incident
        search = self._by_incident.get(incident.number)
        if search is None:
            return {}
        if search.origin is None:
            return {"evidence": incident.evidence | {"replay": search.details}} if search.details else {}
        entry = search.origin.entry
        op = EntryName.parse(entry.name).label
        facts = {"entry": entry.name, "op": op, "source": entry.source, "message": search.origin.message}
        changes: dict[str, Any] = {"evidence": incident.evidence | {"replay": facts | search.details}}
        is_inside = incident.rule in _RULES and incident.phase == search.origin.phase and entry.module_path is not None
        if incident.evidence.get(THINNED) and is_inside:  # no row could tell the module
            changes |= {"name": entry.module_path, "message": search.origin.message}
        # Where the NaN only followed from something else, its call is not the incident's cause.
        is_cause = incident.rule in (*_RULES, "overflow_risk")
        return changes | {"op": op, "source": entry.source} if is_cause else changes

    def _match(self, incident: Incident, phase: str | None) -> None:
        while self._new and self._new[0].step <= incident.last_step:
            search, earlier = self._new.pop(0), self._by_incident.get(incident.number)
            fits = search.origin is None or search.origin.phase == "forward" or phase != "forward"
            if fits and not (earlier and earlier.origin):
                details = earlier.details | search.details if earlier else search.details
                self._by_incident[incident.number] = Search(search.step, search.origin, details)
