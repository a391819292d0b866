"""Diagnoses a running job's steps, tells the user, and decides on the actions that the config asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from monitor.config import Settings
from monitor.diagnosis import Diagnosis, RuleFunction
from monitor.diagnosis.engine import Finding
from monitor.messages import logger
from monitor.recording.costs import COSTS
from monitor.recording.culprits import Culprits
from monitor.recording.journal import Journal, Notes
from monitor.records.description import Process
from monitor.records.incidents import Incident
from monitor.records.table import StepRecord

Action = Literal["skip", "stop"]
IncidentCallback = Callable[[Incident], object]


class TrainingStopped(RuntimeError):
    """Raised by the optimizer's `step` for an incident that `stop_on` chose. That step changed no weight."""

    def __init__(self, incident: Incident, is_agreed: bool = False) -> None:
        super().__init__(incident)
        self.incident = incident
        self.is_agreed = is_agreed
        """Whether the other ranks raise it too, in the same step."""


@dataclass
class Extensions:
    """What the user added to the monitor. It may grow while the job runs, and outlives a launch."""

    callbacks: list[IncidentCallback] = field(default_factory=list)
    rules: list[RuleFunction] = field(default_factory=list)
    journal: Journal = field(default_factory=Journal)
    deliver: Callable[[], Callable[[Callable[[], object]], None] | None] = field(default=lambda: None)
    """A weak reference to what runs the callbacks."""


def _chooses(choice: Sequence[str], finding: Finding) -> bool:
    rule, anomaly = finding
    return "any" in choice or rule.name in choice or ("error" in choice and anomaly.severity == "error")


class Responder:
    def __init__(
        self, settings: Settings, process: Process, extensions: Extensions, fail: Callable[[str, Exception, int], None]
    ) -> None:
        self.diagnosis = Diagnosis(
            process.rank,
            process.host,
            process.world_size,
            settings.rules,
            extensions.rules,
            lambda rule, error, step: fail(f"the rule {rule}", error, step),
        )
        self.step_of_last_incident: int | None = None
        self.culprits = Culprits()
        self._settings = settings
        self._process = process
        self._extensions = extensions
        self._acted: dict[int, tuple[Action, Finding]] = {}
        """By step, what was done before its update, until that step is diagnosed."""
        self._stop_for: int | None = None
        self._told: dict[int, tuple[str, str]] = {}

    def retune(self, settings: Settings) -> None:
        self._settings = settings
        self.diagnosis.retune(settings.rules)

    def decide(self, record: StepRecord | None) -> Action | None:
        """`record` is a step up to its update. A stop that the last step asked for is carried out here too."""
        stop_on, skip_on = self._settings.stop_on, self._settings.skip_on
        if self._stop_for is not None or record is None:
            return None if self._stop_for is None else "stop"
        findings = self.diagnosis.screen(record, {*stop_on, *skip_on})
        choices: tuple[tuple[Action, list[str]], ...] = (("stop", stop_on), ("skip", skip_on))
        for action, choice in choices:
            for finding in findings:
                if _chooses(choice, finding):
                    self._acted[record.step] = (action, finding)
                    return action
        return None

    def cause_of_action(self, step: int) -> Incident | None:
        """For the other ranks, before the step has opened an incident."""
        if self._stop_for is not None:
            return self.diagnosis.cases.incidents[self._stop_for]
        if step not in self._acted:
            return None
        action, (rule, anomaly) = self._acted[step]
        rank, host = self._process.rank, self._process.host
        place = (step, step, rank, anomaly.phase, str(anomaly.name))
        return Incident(rule.name, anomaly.severity, *place, str(anomaly.message), host=host, action=action)

    def overrule(self, step: int, action: Action | None) -> None:
        """With what the ranks did together."""
        if step in self._acted:
            _, finding = self._acted.pop(step)
            self._acted |= {step: (action, finding)} if action else {}

    def take_stop(self) -> Incident | None:
        number, self._stop_for = self._stop_for, None
        return None if number is None else self.diagnosis.cases.incidents[number]

    @COSTS.counting()
    def observe(self, record: StepRecord, notes: Notes) -> list[Incident]:
        """Returns the incidents that the step opened."""
        diagnosis, journal = self.diagnosis, self._extensions.journal
        journal.add_notes(record.step, notes)
        diagnosis.observe(record)
        if record.step in self._acted:
            action, finding = self._acted.pop(record.step)
            self._note_action(diagnosis.confirm(finding), action)
        opened = []
        self.culprits.start_step(record.step)
        for number, findings in diagnosis.touched.items():
            asks_to_stop = any(_chooses(self._settings.stop_on, finding) for finding in findings)
            if asks_to_stop and diagnosis.cases.incidents[number].action != "stop":
                self._note_action(number, "stop")
            self._name_the_call(number, findings)
            incident = diagnosis.cases.incidents[number]
            told, self._told[number] = self._told.get(number), (incident.rule, incident.severity)
            if told is None or told[0] != incident.rule:
                diagnosis.cases.amend(number, **journal.context_of(incident))
            if told is None:
                opened.append(diagnosis.cases.incidents[number])
            elif told[1] != incident.severity:
                _, worst = max(findings, key=lambda finding: finding[1].severity == "error")
                where = f"step {record.step}, {worst.name or 'the model'}"
                logger.error("The incident of step %d is now an error, at %s: %s", incident.step, where, worst.message)
        return opened

    def announce(self, opened: Sequence[Incident], step: int) -> None:
        for incident in opened:
            self.step_of_last_incident = step
            done = {None: "", "skip": " The update was skipped.", "stop": " Training stops."}[incident.action]
            (logger.error if incident.severity == "error" else logger.warning)("%s%s", incident, done)
            for callback in self._extensions.callbacks:
                try:
                    deliver = self._extensions.deliver()
                    deliver(partial(callback, incident)) if deliver else callback(incident)
                except Exception as error:
                    logger.warning("An on_incident callback raised %r; training goes on.", error)

    def _name_the_call(self, number: int, findings: Sequence[Finding]) -> None:
        cases = self.diagnosis.cases
        before = cases.incidents[number]
        cases.amend(number, **self.culprits.changes_to(before, findings))
        after = cases.incidents[number]
        if number in self._told and after.source and not before.source:
            logger.error("The incident of step %d comes from %s at %s.", after.step, after.op, after.source)

    def _note_action(self, number: int, action: Action) -> None:
        self.diagnosis.cases.amend(number, action=action)
        if action == "stop" and self._stop_for is None:
            self._stop_for = number
