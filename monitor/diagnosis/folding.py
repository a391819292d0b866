"""Folds anomalies under their cause, which may be found only after its first effects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from monitor.diagnosis.anomaly import Anomaly, Cause, Correction, Damage
from monitor.diagnosis.rule import Rule
from monitor.diagnosis.values import plain
from monitor.records.incidents import Effect, Incident

MAX_INCIDENTS = 100
"""Later warnings extend the last incident, and errors have as many places again, so that memory stays bounded."""
AFTERMATH = 25
"""Steps after a fault was last seen in which another can still be its effect."""
_RECURRING = 3
"""A fault that has come back this often is one fault."""
_TOGETHER = 10


@dataclass
class _Thread:
    """The findings of one rule in one incident."""

    rule: Rule[Any]
    name: str
    began: int
    last: int


@dataclass
class _Case:
    incident: Incident
    threads: list[_Thread]
    certain: bool
    """Whether nothing can turn out to be its cause."""
    priority: int


class Cases:
    def __init__(self, rank: int, host: str | None) -> None:
        self._rank, self._host = rank, host
        self._cases: list[_Case] = []

    @property
    def incidents(self) -> list[Incident]:
        return [case.incident for case in self._cases]

    def amend(self, number: int, **changes: Any) -> None:
        self._cases[number].incident = replace(self._cases[number].incident, **changes)

    def add(self, rule: Rule[Any], priority: int, anomaly: Anomaly, step: int, previous_step: int) -> int:
        """Returns the number of the incident that the anomaly opened or joined."""
        began = step if anomaly.step is None else min(int(anomaly.step), step)
        thread = _Thread(rule, anomaly.name, began, step)
        for case, own in self._continued(thread, anomaly, previous_step):
            own.last = step
            if isinstance(anomaly, Correction) and own is case.threads[0]:
                own.name = anomaly.name
                case.incident = replace(case.incident, **_account(rule, anomaly, began))
            return self._extend(case, anomaly, step)
        for case in reversed(self._cases):
            if _explains(thread, priority, case):
                effects = [_effect(case.incident), *case.incident.effects]
                account = _account(rule, anomaly, began)
                account["severity"] = case.incident.severity
                case.incident = replace(case.incident, **account, effects=effects, batch=None, checkpoint=None)
                case.threads.insert(0, thread)
                case.certain, case.priority = isinstance(anomaly, Cause), priority
                return self._extend(case, anomaly, step)
        opened = Incident(
            **_account(rule, anomaly, began),
            last_step=step,
            rank=self._rank,
            host=self._host,
            number=len(self._cases),
            found_step=step,
        )
        for case in reversed(self._cases):
            if _follows(thread, anomaly, case, previous_step):
                case.threads.append(thread)
                case.incident = replace(case.incident, effects=[*case.incident.effects, _effect(opened)])
                if isinstance(anomaly, Damage) and case.incident.step == step:
                    case.incident = _named_after(opened, case.incident)
                return self._extend(case, anomaly, step)
        if len(self._cases) >= MAX_INCIDENTS * (1 + (anomaly.severity == "error")):
            return self._extend(self._cases[-1], anomaly, step)
        self._cases.append(_Case(opened, [thread], isinstance(anomaly, Cause), priority))
        return opened.number

    def _continued(self, new: _Thread, anomaly: Anomaly, previous_step: int) -> Iterator[tuple[_Case, _Thread]]:
        rule, repeats = new.rule, []
        for case in reversed(self._cases):
            for own in case.threads:
                if own.rule is not rule:
                    continue
                is_open = own.last >= previous_step or new.began - own.last <= rule.relapse
                together = abs(new.began - own.began) <= _TOGETHER and bool(rule.needs)
                # A second bad batch is news, even while the first one's effects last.
                fresh_cause = isinstance(anomaly, Cause) and rule.sudden and own.last < previous_step
                if is_open and not fresh_cause and (rule.spreads or own.name == new.name or together):
                    yield case, own
                elif own.name == new.name and own is case.threads[0]:
                    repeats.append((case, own))
        if len(repeats) >= _RECURRING:
            yield repeats[0]

    @staticmethod
    def _extend(case: _Case, anomaly: Anomaly, step: int) -> int:
        severity = "error" if anomaly.severity == "error" else case.incident.severity
        case.incident = replace(case.incident, last_step=step, severity=severity)
        return case.incident.number


def _explains(new: _Thread, priority: int, case: _Case) -> bool:
    first = case.threads[0]
    if case.certain or new.rule.name not in first.rule.follows:
        return False
    if first.rule.name not in new.rule.follows:  # the order cannot be the other way, so the dates may be rough
        return new.began <= first.began + (0 if first.rule.sudden else _TOGETHER)
    return (new.began, priority) < (first.began, case.priority)


def _follows(new: _Thread, anomaly: Anomaly, case: _Case, previous_step: int) -> bool:
    if isinstance(anomaly, Cause):  # it can only be the same fault, seen by another rule
        return anomaly.phase == case.incident.phase == "data" and any(t.last >= new.began for t in case.threads)
    if any(own.rule is new.rule and not new.rule.spreads for own in case.threads):
        return False
    return any(
        own.rule.name in new.rule.follows
        and own.began <= new.last
        and (own.last >= previous_step or new.began - own.last <= _aftermath(own, new))
        for own in case.threads
    )


def _aftermath(cause: _Thread, effect: _Thread) -> int:
    """A NaN comes at once if it comes from a shock; a collapse is seen only at the next sample."""
    return 2 if effect.rule.name == "non_finite" or cause.rule.name == "non_finite" else AFTERMATH


def _account(rule: Rule[Any], anomaly: Anomaly, began: int) -> dict[str, Any]:
    evidence = anomaly.evidence if isinstance(anomaly.evidence, dict) else {"value": anomaly.evidence}
    return {
        "rule": rule.name,
        "severity": anomaly.severity,
        "step": began,
        "phase": anomaly.phase,
        "name": str(anomaly.name),
        "message": str(anomaly.message),
        "evidence": plain(evidence),
        "advice": str(anomaly.advice),
        "micro_step": None if anomaly.micro_step is None else int(anomaly.micro_step),
        "op": None if anomaly.op is None else str(anomaly.op),
        "vpp_stage": int(anomaly.vpp_stage),
    }


def _named_after(damage: Incident, cause: Incident) -> Incident:
    message = f"{cause.message} It has spoilt {damage.name} for good."
    return replace(cause, name=damage.name, message=message, advice=f"Restore that from a checkpoint. {cause.advice}")


def _effect(incident: Incident) -> Effect:
    return Effect(incident.rule, incident.step, incident.phase, incident.name, incident.message)
