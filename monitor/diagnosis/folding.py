"""Folds anomalies under their cause, which may be found only after its first effects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from monitor.diagnosis.anomaly import Anomaly, Cause, Correction, Damage
from monitor.diagnosis.rule import Rule
from monitor.diagnosis.step import is_inside
from monitor.diagnosis.values import plain
from monitor.records.incidents import Effect, Incident

MAX_INCIDENTS = 100
"""Later warnings extend the last incident, and errors have as many places again, so that memory stays bounded."""
AFTERMATH = 25
"""Steps after a fault was last seen in which another can still be its effect."""
_RECURRING = 3
"""A fault that has come back this often is one fault."""
_RETURNS_LISTED = 50
_TOGETHER = 10
_FIRST_UPDATES = 4


@dataclass
class _Thread:
    """The findings of one rule in one incident."""

    rule: Rule[Any]
    name: str
    began: int
    found: int
    last: int
    priority: int
    certain: bool
    """Whether nothing can turn out to be its cause."""

    @property
    def date_error(self) -> int:
        return self.rule.date_error if self.began else 0


class Previous(NamedTuple):
    """The last step before this one, and the last that was not thinned."""

    step: int
    full_step: int

    def had(self, thread: _Thread) -> bool:
        """Whether the fault was there when its rule last looked."""
        return thread.last >= (self.step if thread.rule.sees_thinned_steps else self.full_step)


@dataclass
class _Case:
    incident: Incident
    threads: list[_Thread]
    """The cause first."""

    def amend(self, **changes: Any) -> None:
        self.incident = replace(self.incident, **changes)

    def go_on(self, own: _Thread, new: _Thread, anomaly: Anomaly, previous: Previous) -> None:
        returns = self.incident.evidence.get("came_back_at", [])
        if own.rule.sudden and own.last < previous.step and len(returns) < _RETURNS_LISTED:
            self.amend(evidence=self.incident.evidence | {"came_back_at": [*returns, new.last]})
        own.last = new.last
        if isinstance(anomaly, Correction) and own is self.threads[0]:
            own.name = new.name
            self.amend(**_account(new, anomaly))

    def take_cause(self, new: _Thread, anomaly: Anomaly) -> None:
        old = self.incident
        if _is_better_account(new, self.threads[0]):
            new.began = old.step  # the plainer sign is sampled more often
        self.threads = [new, *(own for own in self.threads if own.rule is not new.rule)]
        effects = [Effect(old.rule, old.step, old.phase, old.name, old.message), *old.effects]
        self.amend(**_account(new, anomaly))
        self.amend(severity=old.severity, effects=[effect for effect in effects if effect.rule != new.rule.name])

    def take_effect(self, new: _Thread, anomaly: Anomaly) -> None:
        for own in self.threads:
            if own.rule is new.rule:
                own.last = new.last
                return
        old = self.incident
        self.threads.append(new)
        self.amend(effects=[*old.effects, Effect(new.rule.name, new.began, anomaly.phase, new.name, anomaly.message)])
        if _is_better_account(self.threads[0], new):
            self.amend(step=new.began)
        if isinstance(anomaly, Damage) and old.step == new.last:
            message = f"{old.message} It has spoilt {new.name} for good."
            self.amend(name=new.name, message=message, advice=f"Restore that from a checkpoint. {old.advice}")


class Cases:
    def __init__(self, rank: int, host: str | None) -> None:
        self._rank, self._host = rank, host
        self._cases: list[_Case] = []

    @property
    def incidents(self) -> list[Incident]:
        return [case.incident for case in self._cases]

    def amend(self, number: int, **changes: Any) -> None:
        self._cases[number].amend(**changes)

    def add(self, rule: Rule[Any], priority: int, anomaly: Anomaly, step: int, previous: Previous) -> int:
        """Returns the number of the incident that the anomaly opened or joined."""
        began = step if anomaly.step is None else min(int(anomaly.step), step)
        new = _Thread(rule, str(anomaly.name), began, step, step, priority, isinstance(anomaly, Cause))
        case = self._place(new, anomaly, previous)
        severity = "error" if anomaly.severity == "error" else case.incident.severity
        case.amend(last_step=step, severity=severity)
        return case.incident.number

    def _place(self, new: _Thread, anomaly: Anomaly, previous: Previous) -> _Case:
        for case, own in self._continued(new, previous):
            case.go_on(own, new, anomaly, previous)
            return case
        for case in reversed(self._cases):
            if _explains(new, case.threads[0]):
                case.take_cause(new, anomaly)
                return case
        for case in reversed(self._cases):
            if _follows(new, anomaly, case, previous):
                case.take_effect(new, anomaly)
                return case
        if len(self._cases) < MAX_INCIDENTS * (1 + (anomaly.severity == "error")):
            place: dict[str, Any] = {"rank": self._rank, "host": self._host, "number": len(self._cases)}
            incident = Incident(**_account(new, anomaly), **place, last_step=new.last, found_step=new.last)
            self._cases.append(_Case(incident, [new]))
        return self._cases[-1]

    def _continued(self, new: _Thread, previous: Previous) -> Iterator[tuple[_Case, _Thread]]:
        rule, repeats = new.rule, []
        for case in reversed(self._cases):
            for own in case.threads:
                if own.rule is not rule:
                    continue
                is_open = previous.had(own) or new.began - own.last <= rule.relapse
                together = abs(new.began - own.began) <= _TOGETHER and bool(rule.needs)
                # A second bad batch is news, even while the first one's effects last.
                fresh_cause = new.certain and rule.sudden and own.last < min(previous.step, new.began)
                if is_open and not fresh_cause and (rule.spreads or own.name == new.name or together):
                    yield case, own
                elif own.name == new.name and own is case.threads[0]:
                    repeats.append((case, own))
        if len(repeats) >= _RECURRING:
            yield repeats[0]


def _is_better_account(better: _Thread, other: _Thread) -> bool:
    # What goes wrong in the very first updates comes from the learning rate, whatever else it does.
    may_yield = not other.certain and other.found > _FIRST_UPDATES
    return may_yield and better.rule.name in other.rule.yields_to and is_inside(other.name, better.name)


def _explains(new: _Thread, first: _Thread) -> bool:
    if _is_better_account(new, first):
        return new.began <= first.last + AFTERMATH
    if first.certain or _is_better_account(first, new) or new.rule.name not in first.rule.follows:
        return False
    if new.began > first.found:
        return False
    if first.rule.name not in new.rule.follows:
        return new.began <= first.began + first.date_error
    errors = {new.date_error, first.date_error}
    if len(errors) > 1 and abs(new.began - first.began) <= max(errors):
        return new.date_error < first.date_error
    return (new.began, new.priority) < (first.began, first.priority)


def _follows(new: _Thread, anomaly: Anomaly, case: _Case, previous: Previous) -> bool:
    if new.certain:  # it can only be the same fault, seen by another rule
        in_the_batch = anomaly.phase == case.incident.phase and anomaly.phase in ("data", "loss")
        return in_the_batch and any(own.rule.sudden and own.last >= new.began for own in case.threads)
    if any(own.rule is new.rule and not new.rule.spreads for own in case.threads):
        return False
    return any(_can_cause(own, new, previous) for own in case.threads)


def _can_cause(cause: _Thread, effect: _Thread, previous: Previous) -> bool:
    if not (cause.rule.name in effect.rule.follows or _is_better_account(cause, effect)):
        return False
    if effect.rule.sudden and not (cause.rule.sudden or cause.rule.worsens):
        return effect.began - cause.began <= _TOGETHER + cause.date_error
    # A NaN comes at once if it comes from a shock; a collapse is seen only at the next sample.
    aftermath = 2 if "non_finite" in (cause.rule.name, effect.rule.name) else AFTERMATH
    return previous.had(cause) or effect.began - cause.last <= aftermath


def _account(thread: _Thread, anomaly: Anomaly) -> dict[str, Any]:
    evidence = anomaly.evidence if isinstance(anomaly.evidence, dict) else {"value": anomaly.evidence}
    return {
        "rule": thread.rule.name,
        "severity": anomaly.severity,
        "step": thread.began,
        "phase": anomaly.phase,
        "name": thread.name,
        "message": str(anomaly.message),
        "evidence": plain(evidence),
        "advice": str(anomaly.advice),
        "micro_step": None if anomaly.micro_step is None else int(anomaly.micro_step),
        "op": None if anomaly.op is None else str(anomaly.op),
        "source": None,
        "vpp_stage": int(anomaly.vpp_stage),
    }
