"""Runs the rules over one rank's steps and folds what they find into incidents."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

from monitor.diagnosis.non_finite import NonFinite
from monitor.records.incidents import Incident
from monitor.records.table import StepRecord

MAX_INCIDENTS = 100
"""Later findings extend the last incident, so that memory and the console stay bounded."""


class Rule(Protocol):
    name: str

    def check(self, record: StepRecord) -> Incident | None:
        """The first cause of what is wrong in this step. A step may come twice, with late scalars."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Diagnosis:
    def __init__(self, rank: int = 0, host: str | None = None, world_size: int = 1) -> None:
        self.incidents: list[Incident] = []
        self._rank = rank
        self._host = host
        self._rules: list[Rule] = [NonFinite(distributed=world_size > 1)]
        self._latest: dict[str, int] = {}
        self._step = self._previous_step = -1

    def observe(self, record: StepRecord) -> list[Incident]:
        """Takes steps in rising order. Returns the incidents that this one opened."""
        if record.step > self._step:
            self._previous_step, self._step = self._step, record.step
        findings = (rule.check(record) for rule in self._rules)
        return [self._open(finding) for finding in findings if finding and not self._folded(finding)]

    def state_dict(self) -> dict[str, Any]:
        return {rule.name: rule.state_dict() for rule in self._rules}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for rule in self._rules:
            if rule.name in state:
                rule.load_state_dict(state[rule.name])

    def _folded(self, finding: Incident) -> bool:
        """A finding belongs to the rule's last incident unless a sound step came between them."""
        index = self._latest.get(finding.rule)
        if index is None:
            return False
        incident = self.incidents[index]
        if incident.last_step < self._previous_step and len(self.incidents) < MAX_INCIDENTS:
            return False
        self.incidents[index] = replace(incident, last_step=max(incident.last_step, finding.last_step))
        return True

    def _open(self, finding: Incident) -> Incident:
        self._latest[finding.rule] = len(self.incidents)
        self.incidents.append(replace(finding, rank=self._rank, host=self._host))
        return self.incidents[-1]
