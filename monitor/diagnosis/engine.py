"""Runs the rules over one rank's steps. A rule that fails is switched off alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.custom import Custom, RuleFunction
from monitor.diagnosis.folding import AFTERMATH, Cases, Previous
from monitor.diagnosis.memory import Slots
from monitor.diagnosis.rule import Rule
from monitor.diagnosis.rules import RULES
from monitor.diagnosis.step import Families, Step
from monitor.messages import warn
from monitor.records.incidents import Incident
from monitor.records.table import StepRecord, Table
from monitor.records.thinning import THINNED

_MAX_ANOMALIES = 10
"""Of one rule in one step."""
_HINTS_KEPT = 32

Finding = tuple[Rule[Any], Anomaly]


def _warn_of(rule: str, error: Exception, step: int) -> None:
    warn(f"The rule {rule} failed at step {step} and is switched off: {type(error).__name__}: {error}")


@contextmanager
def _quiet_numpy() -> Iterator[None]:
    """As a decorator, `np.errstate` itself would share its saved state between threads before NumPy 2."""
    with np.errstate(all="ignore"):
        yield


class Diagnosis:
    def __init__(
        self,
        rank: int = 0,
        host: str | None = None,
        world_size: int = 1,
        settings: Any = None,
        custom: Sequence[RuleFunction] = (),
        on_failure: Callable[[str, Exception, int], None] = _warn_of,
    ) -> None:
        """`settings` is the config's `rules`. `custom` may grow later."""
        self.cases = Cases(rank, host)
        self.resumed = False
        """Whether these steps continue earlier training."""
        self.touched: dict[int, list[Finding]] = {}
        """By incident number, what the last call of `observe` found."""
        self.hint: int | None = None
        """Since the last full step, the first thinned one whose gradients were kept because they had changed."""
        self._hints: dict[int | None, int] = {}
        """By the full step that followed."""
        self._distributed = world_size > 1
        self._custom, self._custom_count = custom, 0
        self._on_failure = on_failure
        self._rules: list[Rule[Any]] = [rule(getattr(settings, rule.name, None) or rule.Settings()) for rule in RULES]
        self._failed: set[str] = set()
        self._families: Families = defaultdict(Slots)
        self._seen: dict[str, set[str]] = {}
        self._unchecked: dict[str, str] | None = None
        self._step: Step | None = None
        self._learnt = False
        self._previous_step = self._previous_full_step = -1
        self._last_shock: int | None = None

    @property
    def incidents(self) -> list[Incident]:
        return sorted(self.cases.incidents, key=lambda incident: incident.order)

    @property
    def wants_detail(self) -> bool:
        return any(rule.wants_detail for rule in self._rules)

    @property
    def wants_rows(self) -> bool:
        return any(rule.wants_rows for rule in self._rules if rule.options.enabled)

    @property
    def unchecked(self) -> dict[str, str]:
        """Why each of the rules that could not run did not."""
        if self._unchecked is None:
            reasons = {rule.name: self._why_not(rule) for rule in self._rules}
            self._unchecked = {name: reason for name, reason in reasons.items() if reason}
        return self._unchecked

    def retune(self, settings: Any) -> None:
        self._unchecked = None
        for rule in self._rules:
            rule.options = getattr(settings, rule.name, rule.options)

    @_quiet_numpy()
    def observe(self, record: StepRecord) -> None:
        """Takes steps in rising order, and the last one again for its late scalars."""
        last = self._step
        self.touched = {}
        late = last is not None and record.step == last.number
        if last and record.step < last.number:
            return
        if last and late:
            step = self._view(_with_late_scalars(last.record, record))
        else:
            self._learn()
            self._previous_step = last.number if last else -1
            if last and not last.is_thinned:
                self._previous_full_step = last.number
            step, self._learnt = self._view(record), False
            self._follow_hint(step)
        self._step = step
        self._note_kinds(record)
        for rule in [] if step.was_cleared else self._active(step):
            if not late or rule.sudden or isinstance(rule, Custom):
                self._run(rule, self._view(record) if late and not rule.sudden else step)

    @_quiet_numpy()
    def screen(self, record: StepRecord, custom: Set[str]) -> list[Finding]:
        """What is wrong in a step whose update is still to come. It opens no incident.

        Of the user's rules, only those named in `custom` run.
        """
        if self._step and record.step > self._step.number:
            self._learn()
        step, found = self._view(record), list[Finding]()
        for rule in self._active(step):
            if rule.sudden or (isinstance(rule, Custom) and rule.name in custom):
                try:
                    found += ((rule, anomaly) for anomaly in islice(rule.check(step), 1))
                except Exception as error:
                    self._switch_off(rule, error, step)
        return found

    def confirm(self, finding: Finding) -> int:
        """Makes sure that what `screen` found in the step last observed is in an incident, and returns its number."""
        assert self._step is not None
        numbers = [number for number, found in self.touched.items() if any(rule is finding[0] for rule, _ in found)]
        return numbers[0] if numbers else self._add(*finding, self._step)

    @_quiet_numpy()
    def state_dict(self) -> dict[str, Any]:
        self._learn()
        names = {family: [list(label) for label in slots.labels] for family, slots in self._families.items()}
        return {"names": names, **{rule.name: rule.state_dict() for rule in self._rules if rule.remembers}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.resumed = self.resumed or bool(state.get("names"))
        self._families = defaultdict(Slots)
        for family, labels in state.get("names", {}).items():
            for stage, name, part in labels:
                self._families[family][stage, name, part]
        for rule in self._rules:
            rule.load_state_dict(state.get(rule.name, {}))

    def _view(self, record: StepRecord) -> Step:
        return Step(record, self._families, resumed=self.resumed, distributed=self._distributed)

    def _follow_hint(self, step: Step) -> None:
        if step.is_thinned:
            if self.hint is None and step.rows("grad_reduced") and not step.skipped:
                self.hint = step.number
        elif self.hint is not None:
            self._hints = dict([*self._hints.items(), (step.number, self.hint)][-_HINTS_KEPT:])
            self.hint = None

    def _active(self, step: Step) -> list[Rule[Any]]:
        self._rules += map(Custom, self._custom[self._custom_count :])
        self._custom_count = len(self._custom)
        rules = [rule for rule in self._rules if rule.options.enabled and rule.name not in self._failed]
        return [rule for rule in rules if rule.sees_thinned_steps] if step.is_thinned else rules

    def _run(self, rule: Rule[Any], step: Step) -> None:
        rule.wants_rows = False
        try:
            for anomaly in islice(rule.check(step), _MAX_ANOMALIES):
                self._add(rule, anomaly, step)
        except Exception as error:
            self._switch_off(rule, error, step)

    def _add(self, rule: Rule[Any], anomaly: Anomaly, step: Step) -> int:
        if step.is_thinned and anomaly.step in (None, step.number) and not isinstance(rule, Custom):
            anomaly = replace(anomaly, evidence=anomaly.evidence | {THINNED: True})
        if anomaly.step in self._hints and not rule.sees_thinned_steps:
            anomaly = replace(anomaly, step=self._hints[anomaly.step])
        previous = Previous(self._previous_step, self._previous_full_step)
        number = self.cases.add(rule, self._rules.index(rule), anomaly, step.number, previous)
        self.touched.setdefault(number, []).append((rule, anomaly))
        if rule.sudden:
            self._last_shock = step.number
        return number

    def _learn(self) -> None:
        step = self._step
        if step and not self._learnt:
            self._learnt = True
            step.calm = self._last_shock is None or step.number - self._last_shock > AFTERMATH
            for rule in self._active(step):
                try:
                    rule.learn(step)
                except Exception as error:
                    self._switch_off(rule, error, step)

    def _switch_off(self, rule: Rule[Any], error: Exception, step: Step) -> None:
        self._failed.add(rule.name)
        rule.wants_detail = rule.wants_rows = False
        self._unchecked = None
        self._on_failure(rule.name, error, step.number)

    def _note_kinds(self, record: StepRecord) -> None:
        for kind, table in record.tables.items():
            ops = {"loss", "loss_scale"}.intersection(table.name) if kind == "scalars" else table.values.keys()
            if kind not in self._seen or not ops <= self._seen[kind]:
                self._seen.setdefault(kind, set()).update(ops)
                self._unchecked = None

    def _why_not(self, rule: Rule[Any]) -> str | None:
        if not rule.options.enabled:
            return "switched off"
        return "failed" if rule.name in self._failed else rule.lacks(self._seen)


def _with_late_scalars(record: StepRecord, late: StepRecord) -> StepRecord:
    old, new = record.tables.get("scalars"), late.tables.get("scalars")
    if old and new:
        keys = {key: np.concatenate([old.keys[key], new.keys[key]]) for key in ("vpp_stage", "step")}
        values = {"value": np.concatenate([old.values["value"], new.values["value"]])}
        new = Table("scalars", np.concatenate([old.name, new.name]), keys, values)
    return replace(record, tables={**record.tables, **({"scalars": new} if new else {})})
