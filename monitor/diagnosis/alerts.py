"""msprobe's two alert rules. Unlike incidents they judge each number by itself, and healthy runs trip them too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from monitor.records.anomalies import Anomaly
from monitor.records.description import Process
from monitor.records.kinds import is_optimizer_state, kind_of
from monitor.records.table import Bools, Floats, Ints, StepRecord, Table

_MEMORY = 0.99
_TURBULENT_OPS = ("norm", "mean")
_COUNTS = ("nans", "infs")
_TAG_KINDS = {
    "param_origin": "param_origin",
    "linear_hook": "sr",
    "moe_router_weight_hook": "router_weight",
    "actv": "actv",
    "attention_hook": "qkt",
    "moe_router_logit_hook": "router_logit",
    "actv_grad": "actv_grad",
    "grad_unreduced": "acc_grad",
    "grad_reduced": "post_grad",
    "other": "mg_direction",
    "param_updated": "param_updated",
}
"""The kinds that msprobe has, in the order of a step, with their names in a tag. Optimizer state follows them."""


class AlertRule(NamedTuple):
    name: Literal["AnomalyTurbulence", "AnomalyNan"]
    threshold: float | None


@dataclass(frozen=True)
class Hits:
    """The rows of one table that one rule reports. Text is made only for those that are asked for."""

    rule: str
    table: Table
    rows: Ints
    ops: list[str]
    history: Floats
    repeats: Ints
    """How often the rule has reported each row's tag before."""
    first_call_id: int

    def anomaly(self, index: int, process: Process) -> Anomaly:
        table, row, op = self.table, int(self.rows[index]), self.ops[index]
        keys = {key: int(column[row]) for key, column in table.keys.items()}
        name = table.name[row] + kind_of(table.kind).suffix
        name += f":{keys['micro_step']}" if "micro_step" in keys else ""
        name += f":call{keys['call']}" if keys.get("call") else ""
        tag = f"{keys['vpp_stage']}:{name}/rank{process.rank}/{_TAG_KINDS.get(table.kind, table.kind)}"
        message = f"{self.rule} at step {keys['step']}: {(tag, op)} is {float(table.values[op][row])}"
        message += "." if np.isnan(self.history[index]) else f", against a history of {float(self.history[index])}."
        stage = process.parallel.get("pipeline")
        return Anomaly(
            process.rank,
            keys["step"],
            tag,
            message,
            pp_stage=process.rank if stage is None else stage,
            vpp_stage=keys["vpp_stage"],
            call_id=self.first_call_id + row,
            group_mates=list(range(process.world_size)) if stage is None else [process.rank],
        )


class Alerts:
    """Keeps a few numbers for each tag, and nothing for each step."""

    def __init__(self, rules: Sequence[AlertRule]) -> None:
        self._rules = rules
        self._tags: dict[str, _Tags] = {}

    def scan(self, record: StepRecord) -> list[Hits]:
        """In the order of the step's kinds. A row is reported once, for the last of its ops that fires."""
        found: list[Hits] = []
        call_id = 0
        for kind in (*_TAG_KINDS, *filter(is_optimizer_state, record.tables)):
            if (table := record.tables.get(kind)) and table.values:
                if kind not in self._tags:
                    self._tags[kind] = _Tags(len(self._rules))
                with np.errstate(all="ignore"):
                    found += self._scan(table, self._tags[kind], call_id)
                call_id += len(table)
        return found

    def _scan(self, table: Table, tags: _Tags, first_call_id: int) -> Iterator[Hits]:
        slots = tags.slots(table)
        # A count says less than the value that it spoiled, so it stands only where no other op fires.
        ops = sorted(table.values, key=lambda op: op not in _COUNTS)
        fired_rule, fired_op = np.full(len(table), -1), np.zeros(len(table), np.int64)
        fired_history = np.full(len(table), np.nan)
        judged = ~_masks(table)
        for position, op in enumerate(ops):
            size = np.abs(table.values[op])
            untried = judged & ~table.missing[op] if op in table.missing else judged
            for number, rule in enumerate(self._rules):
                history = np.full(len(table), np.nan)
                if rule.name == "AnomalyNan":
                    fires = size > 0 if op in _COUNTS else ~np.isfinite(size)
                    fires |= size > (np.inf if rule.threshold is None else rule.threshold)
                elif op in _TURBULENT_OPS:
                    history = tags.advance((number, _TURBULENT_OPS.index(op)), slots, size, untried)
                    fires = size > history * (1 + (rule.threshold or 0))
                else:
                    continue
                if (fires := fires & untried).any():
                    fired_rule[fires], fired_op[fires], fired_history[fires] = number, position, history[fires]
                    untried = untried & ~fires
        for number, rule in enumerate(self._rules):
            if len(rows := np.flatnonzero(fired_rule == number)):
                repeats = tags.reported[number, slots[rows]]
                tags.reported[number, slots[rows]] += 1
                named = [ops[position] for position in fired_op[rows].tolist()]
                yield Hits(rule.name, table, rows, named, fired_history[rows], repeats, first_call_id)


class _Tags:
    """The tags of one kind. Each has a slot in the last axis of the arrays."""

    def __init__(self, rules: int) -> None:
        self.reported: Ints = np.zeros((rules, 0), np.int64)
        self._history: Floats = np.zeros((rules, len(_TURBULENT_OPS), 0))
        self._known: dict[tuple[object, ...], int] = {}
        self._columns: list[np.ndarray] = []
        self._slots: Ints = np.zeros(0, np.int64)

    def slots(self, table: Table) -> Ints:
        columns = [table.name, *(column for key, column in table.keys.items() if key != "step")]
        if len(columns) != len(self._columns) or not all(map(np.array_equal, columns, self._columns)):
            tags = zip(*(column.tolist() for column in columns), strict=True)
            self._slots = np.array([self._known.setdefault(tag, len(self._known)) for tag in tags], np.int64)
            self._columns = columns
            if new := len(self._known) - self.reported.shape[1]:
                self.reported = np.pad(self.reported, ((0, 0), (0, new)))
                self._history = np.pad(self._history, ((0, 0), (0, 0), (0, new)), constant_values=np.nan)
        return self._slots

    def advance(self, series: tuple[int, int], slots: Ints, size: Floats, tried: Bools) -> Floats:
        """Returns the history before this step, NaN where there is none. NaN and Inf never enter it."""
        before = self._history[series][slots]
        after = np.where(np.isnan(before), size, _MEMORY * before + (1 - _MEMORY) * size)
        self._history[series][slots] = np.where(tried & np.isfinite(size), after, before)
        return before


def _masks(table: Table) -> Bools:
    """Activations that run from -inf to exactly 0, as an attention mask does on purpose."""
    if table.kind != "actv" or not {"min", "max"} <= table.values.keys():
        return np.zeros(len(table), bool)
    return (table.values["min"] == -np.inf) & (table.values["max"] == 0)
