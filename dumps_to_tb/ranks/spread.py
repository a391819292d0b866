"""One fault reaches every rank within a step. Their incidents are folded under that of the rank where it began."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

from dumps_to_tb.layers import forward, incident_place
from monitor.diagnosis.folding import AFTERMATH
from monitor.diagnosis.rules import RULES
from monitor.records.description import Description
from monitor.records.incidents import Effect, Incident, Phase

_FOLLOWS = {rule.name: rule.follows for rule in RULES}
_SHOCKS = {"bad_batch", "spike", "non_finite", "outlier_rank"}
_PHASES = get_args(Phase)


def folded(incidents: Sequence[Incident], descriptions: Mapping[int, Description]) -> list[Incident]:
    if len({incident.rank for incident in incidents}) < 2 and all(incident.number >= 0 for incident in incidents):
        return list(incidents)
    positions = _positions(incidents, descriptions)
    cases: list[list[Incident]] = []
    recent: list[list[Incident]] = []
    for incident in sorted(incidents, key=lambda one: _order(one, descriptions.get(one.rank), positions)):
        recent = [case for case in recent if incident.step <= case[0].last_step + AFTERMATH]
        if case := next((case for case in reversed(recent) if _explains(case[0], incident)), None):
            case.append(incident)
        else:
            cases.append([incident])
            recent.append(cases[-1])
    return [_joined(case[0], case[1:]) if len(case) > 1 else case[0] for case in cases]


def _positions(incidents: Sequence[Incident], descriptions: Mapping[int, Description]) -> dict[str, int]:
    """Of the activations that incidents name, in the order of the forward."""
    rows = {place[1]: one.rank for one in incidents if (place := incident_place(one)) and place[0].startswith("actv")}
    orders = {rank: descriptions[rank].execution_order for rank in set(rows.values()) if rank in descriptions}
    order = tuple(dict.fromkeys(module for own in orders.values() for module in own))
    return {row: position for position, row in enumerate(forward("actv", tuple(rows), order))}


def _order(incident: Incident, description: Description | None, positions: Mapping[str, int]) -> tuple[int, ...]:
    stage = description.process.parallel.get("pipeline") if description else None
    phase, place = incident.phase, incident_place(incident)
    # What a pipeline stage takes for its data, or for the gradient of the loss, comes from another stage.
    if phase == "data" and (stage or incident.vpp_stage):
        phase = "forward"
    elif phase == "loss" and stage is not None:
        phase = "backward"
    depth: tuple[int, ...] = (incident.vpp_stage, stage or 0, positions.get(place[1], -1) if place else -1)
    depth = tuple(-part for part in depth) if phase == "backward" else depth
    # A rule that compares the ranks knows which one it was; a rank's own may have seen only the reduced gradient.
    saw_reduced = incident.number >= 0 and not (place and place[0] in ("actv", "actv_grad", "grad_unreduced"))
    is_late = saw_reduced and phase == "backward"
    return (incident.step, _PHASES.index(phase), is_late, incident.micro_step or 0, *depth, incident.rank)


def _explains(cause: Incident, other: Incident) -> bool:
    is_near = other.step <= cause.last_step + (2 if "non_finite" in (cause.rule, other.rule) else AFTERMATH)
    if not is_near or {"straggler", "stopped_rank"} & {cause.rule, other.rule}:
        return False
    if other.rule == "outlier_rank":
        return cause.rank == other.rank and cause.rule in _SHOCKS and other.step - cause.step <= 1
    if other.rule == "replica_drift" or cause.rule == "replica_drift":
        return False
    if cause.rank == other.rank and cause.number >= 0:  # its own rules have kept them apart
        return False
    if other.phase == "data" and other.step > cause.step:
        return False
    if cause.rule == other.rule:
        return cause.rule in _SHOCKS or (cause.name, cause.vpp_stage) == (other.name, other.vpp_stage)
    causes = {"spike" if cause.rule == "outlier_rank" else cause.rule, *(effect.rule for effect in cause.effects)}
    return other.rule in causes or bool(causes & _FOLLOWS.get(other.rule, frozenset()))


def _joined(cause: Incident, others: list[Incident]) -> Incident:
    effects = {effect.rule: effect for effect in cause.effects}
    for other in others:
        where = "" if other.rank == cause.rank else f"On rank {other.rank}: "
        seen: list[Incident | Effect] = [other, *other.effects]
        for one in seen:
            if one.rule != cause.rule:
                effects.setdefault(one.rule, Effect(one.rule, one.step, one.phase, one.name, where + one.message))
    ranks = sorted({other.rank for other in others} - {cause.rank})
    return replace(
        cause,
        severity="error" if any(one.severity == "error" for one in (cause, *others)) else "warning",
        last_step=max(one.last_step for one in (cause, *others)),
        evidence=cause.evidence | ({"other_ranks": ranks} if ranks else {}),
        effects=list(effects.values()),
        action=cause.action or next((other.action for other in others if other.action), None),
    )
