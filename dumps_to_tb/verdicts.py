"""What the rules made of a run: as its launches stored it, or by running the rules again over the stored rows."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dumps_to_tb.discovery import Launch
from dumps_to_tb.history import History
from dumps_to_tb.ranks import FileRows, across_ranks
from monitor.config import ConfigSource, load_settings
from monitor.diagnosis import RULE_NAMES, Diagnosis, RuleFunction
from monitor.diagnosis.rules import RULES
from monitor.messages import InputError, warn
from monitor.records.incidents import Incident, Verdict
from monitor.records.layout import launch_file

_SPREAD = {rule.name for rule in RULES if rule.spreads}


@dataclass(frozen=True)
class Rules:
    """Those of a replay."""

    settings: Any = None
    """A config's `rules`; None for those that each launch ran with."""
    custom: Sequence[RuleFunction] = ()

    @classmethod
    def of(cls, config: ConfigSource = None, custom: Iterable[RuleFunction] | RuleFunction = ()) -> Rules:
        functions = tuple(custom) if isinstance(custom, Iterable) else (custom,)
        if not all(map(callable, functions)):
            raise InputError("rules takes functions of a step. To tune a built-in rule, give config={'rules': {...}}.")
        return cls(None if config is None else load_settings(config).rules, functions)


Replayer = Callable[[History, list[Launch], Rules], list[Verdict]]


def diagnosis_for(history: History, launch: Launch, rules: Rules) -> Diagnosis:
    process = launch.description.process if launch.description else None
    host, world_size = (process.host, process.world_size) if process else (None, history.world_size)
    return Diagnosis(history.rank, host, world_size, rules.settings or _own_rules(launch), rules.custom)


def replay(history: History, launches: list[Launch], rules: Rules) -> list[Verdict]:
    """A launch takes over the baselines that the one before it had on reaching its first step."""
    verdicts, state = [], None
    for launch, following in zip(launches, [*launches[1:], None], strict=False):
        diagnosis = diagnosis_for(history, launch, rules)
        if state is not None:
            diagnosis.load_state_dict(state)
        diagnosis.resumed |= any(other.first_step < launch.first_step for other in history.launches)
        handover, state, last = following.first_step if following else 0, None, None
        for record in history.records(launch):
            if last is not None and last < handover <= record.step:
                state = copy.deepcopy(diagnosis.state_dict())
            diagnosis.observe(record)
            last = record.step
        interval = launch.description.step_interval if launch.description else 1
        if last is not None and last < handover <= last + interval:
            state = diagnosis.state_dict()
        verdicts.append(Verdict(diagnosis.incidents, None if last is None else diagnosis.unchecked))
    return verdicts


def run_verdict(histories: Iterable[History], rules: Rules | None = None) -> Verdict:
    histories = list(histories)
    verdict = combined([verdict for history in histories for verdict in launch_verdicts(history, rules)])
    if len(histories) < 2:
        return verdict
    launches = sorted((launch for history in histories for launch in history.launches), key=Launch.order)
    descriptions = [launch.description for launch in launches if launch.description]
    return across_ranks(verdict, descriptions, FileRows([history.tolerant() for history in histories]))


def launch_verdicts(history: History, rules: Rules | None = None, replayer: Replayer = replay) -> list[Verdict]:
    """With no `rules`, only launches that stored no verdict are replayed."""
    stored = [_stored(history, launch, needed=rules is None) for launch in history.launches]
    due = [launch for launch, own in zip(history.launches, stored, strict=True) if rules or own is None]
    replayed = iter(replayer(history, due, rules or Rules()) if due else ())
    verdicts: list[Verdict] = []
    for index, own in enumerate(stored):
        verdict = next(replayed) if rules or own is None else own
        found = [_with_notes(one, own.incidents) for one in verdict.incidents] if rules and own else verdict.incidents
        start = history.launches[index].first_step
        new = [one for one in history.standing_incidents(index, found) if not _fold_into(one, start, verdicts)]
        verdicts.append(Verdict(new, verdict.unchecked))
    return verdicts


def combined(verdicts: list[Verdict]) -> Verdict:
    """Of several launches and ranks, the earliest cause first."""
    incidents = [incident for verdict in verdicts for incident in verdict.incidents]
    unchecked = [verdict.unchecked for verdict in verdicts if verdict.unchecked is not None]
    return Verdict(sorted(incidents, key=lambda incident: incident.order), _merged(unchecked) if unchecked else None)


def checked_rules(verdict: Verdict) -> list[str]:
    if verdict.unchecked is None:
        return []
    return [*(name for name in RULE_NAMES if name not in verdict.unchecked), *verdict.across_ranks]


def _fold_into(incident: Incident, launch_start: int, earlier: list[Verdict]) -> bool:
    """A resumed launch finds a lasting fault again. Extends an earlier one's incident of it, if there is one."""
    for incidents in (verdict.incidents for verdict in earlier) if incident.step < launch_start else ():
        for at, old in enumerate(incidents):
            findings = {one.rule: one.name for one in old.effects} | {old.rule: old.name}
            is_same = incident.rule in findings and (
                incident.rule in _SPREAD or findings[incident.rule] == incident.name
            )
            if is_same and old.last_step >= incident.step:
                incidents[at] = replace(
                    old,
                    last_step=incident.last_step,
                    severity="error" if incident.severity == "error" else old.severity,
                    effects=[*old.effects, *(one for one in incident.effects if one.rule not in findings)],
                    action=old.action or incident.action,
                )
                return True
    return False


def _stored(history: History, launch: Launch, needed: bool) -> Verdict | None:
    try:
        return history.stored_verdict(launch)
    except InputError as error:
        if needed:
            raise
        warn(f"Batches and checkpoints are left out. {error}")
        return None


def _own_rules(launch: Launch) -> Any:
    stored = launch.description.config.get("rules") if launch.description else None
    try:
        return load_settings({"rules": stored or {}}).rules
    except InputError as error:
        path = launch_file(launch.directory.path, "run", launch.number)
        raise InputError(f"{path}: {error} To replay with other rules, give a config.") from None


def _with_notes(incident: Incident, stored: list[Incident]) -> Incident:
    """Only the live job knew its batches, checkpoints and calls, and what it did about a step."""
    same_step = sorted((one for one in stored if one.step == incident.step), key=lambda one: one.rule != incident.rule)
    batch = next((one.batch for one in same_step if one.micro_step == incident.micro_step), None)
    action = next((one.action for one in same_step if one.rule == incident.rule), None)
    if traced := next((one for one in same_step if one.rule == incident.rule and one.source), None):
        evidence = incident.evidence | {"replay": traced.evidence.get("replay")}
        incident = replace(incident, op=traced.op, source=traced.source, evidence=evidence)
    return replace(incident, batch=batch, action=action, checkpoint=same_step[0].checkpoint if same_step else None)


def _merged(launches: list[dict[str, str]]) -> dict[str, str]:
    reasons = {rule: reason for launch in launches for rule, reason in launch.items()}
    counts = Counter(rule for launch in launches for rule in launch)
    return {
        rule: reason if counts[rule] == len(launches) else f"{reason} (in some ranks or launches)"
        for rule, reason in reasons.items()
    }
