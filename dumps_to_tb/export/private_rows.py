"""Takes out of a slice's rows what is, or may be, the training data itself.

A minimum or maximum is one element of a tensor, and a histogram gives all of them roughly. So an activation keeps
those only where it is known to have come through weights. NaN and Inf always stay: they are what a slice is for.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum

import numpy as np

from monitor.config.selection import squash
from monitor.diagnosis.tensor_rows import WHOLE, Call, TensorRows
from monitor.records.kinds import HISTOGRAM_PREFIX, kind_of
from monitor.records.msprobe_rows import COMMUNICATION
from monitor.records.table import Ints, StepRecord, Table

LEAST_ELEMENTS = 16
"""The statistics of fewer values come close to listing them."""

_OF_THE_BATCH = ("actv", "actv_grad", "buffer")
_OWN_SCALAR = re.compile(r"lr(/\d+)?|grad_norm|step_time|skipped|thinned|(.*[\W_])?loss([\W_].*)?", re.IGNORECASE)


class Secrecy(IntEnum):
    OPEN = 0
    ELEMENTS = 1
    """It may be the data: its extremes and histogram go."""
    ALL = 2
    """Whole numbers such as token ids, or a few values: only the counts of NaN and Inf stay."""


def rounded(value: float) -> float:
    """One outlier is nearly all of a norm, so more digits would give it away."""
    return float(f"{value:.2g}")


def shown_value(op: str, value: float, secrecy: Secrecy) -> float | None:
    if secrecy == Secrecy.OPEN or op in ("nans", "infs") or not math.isfinite(value):
        return value
    return rounded(value) if secrecy == Secrecy.ELEMENTS and op in ("norm", "mean", "zeros") else None


def is_shared_kind(kind: str) -> bool:
    """`adhoc` and communication rows are of any tensor at all."""
    return kind.removeprefix(HISTOGRAM_PREFIX) not in ("adhoc", COMMUNICATION)


class RowFilter:
    """For one rank. It remembers what it withheld, so that an incident's evidence can be treated alike."""

    def __init__(self, parameters: Iterable[tuple[int, str]]) -> None:
        owners = {(stage, outer.module) for stage, name in parameters for outer in Call(stage, 0, name).ancestors()}
        self._weighted = owners | {(stage, squash(name)) for stage, name in owners}
        self._strictest: dict[tuple[str, str], Secrecy] = {}

    def secrecy_of(self, kind: str, name: str) -> Secrecy:
        """A row of the batch that the slice lacks cannot be judged."""
        if not is_shared_kind(kind) or (kind == "scalars" and not _OWN_SCALAR.fullmatch(name)):
            return Secrecy.ALL
        return self._strictest.get((kind, name), Secrecy.ALL) if kind in _OF_THE_BATCH else Secrecy.OPEN

    def apply(self, record: StepRecord) -> list[Table]:
        # The op `id` is a tensor's very value, and a column that we do not know may hold anything.
        tables = {kind: _known_columns(table) for kind, table in record.tables.items()}
        if scalars := tables.get("scalars"):
            tables["scalars"] = scalars.take(np.array([bool(_OWN_SCALAR.fullmatch(name)) for name in scalars.name]))
        for kind in _OF_THE_BATCH:
            withheld: dict[str, bool] = {}
            if table := tables.get(kind):
                levels = self._levels(TensorRows(table))
                tables[kind] = _withhold(table, levels)
                for name, level in zip(table.name, map(Secrecy, levels.tolist()), strict=True):
                    self._strictest[kind, name] = max(level, self._strictest.get((kind, name), level))
                    withheld[name] = withheld.get(name, False) or level != Secrecy.OPEN
            if histograms := tables.get(HISTOGRAM_PREFIX + kind):
                tables[histograms.kind] = _open_histograms(histograms, withheld)
        return [table for table in tables.values() if len(table) and table.values]

    def _levels(self, rows: TensorRows) -> Ints:
        if rows.table.kind == "actv":
            may_be_data = self._may_be_data(rows)
        else:  # a buffer may be a queue of samples
            may_be_data = np.full(len(rows), rows.table.kind == "buffer")
        # Event files give neither shape nor dtype.
        may_be_few = np.isnan(rows.elements) & may_be_data
        is_constant = (rows["min"] == rows["max"]) & (rows["max"] != 0) & (may_be_data | np.isnan(rows.elements))
        is_listed = (rows.elements < LEAST_ELEMENTS) | (rows.precision == WHOLE) | may_be_few | is_constant
        return np.where(is_listed, Secrecy.ALL, np.where(may_be_data, Secrecy.ELEMENTS, Secrecy.OPEN))

    def _may_be_data(self, rows: TensorRows) -> np.ndarray:
        """Follows the step in the order of execution. A tensor is known again by its statistics."""
        suspect = np.ones(len(rows), bool)
        computed: set[frozenset[float]] = set()
        suspect_inputs: dict[Call, set[float]] = {}
        seen_inputs: set[Call] = set()
        for row, statistics in enumerate(zip(*(rows[op].tolist() for op in ("min", "max", "norm")), strict=True)):
            call, side = rows.place(row)
            marks = frozenset(value for value in statistics if value and math.isfinite(value))
            if side == "input":
                seen_inputs.add(call)
                suspect[row] = not call.module or marks not in computed
                if suspect[row]:
                    suspect_inputs.setdefault(call, set()).update(marks)
                continue
            has_weights = (call.vpp_stage, call.module) in self._weighted
            is_computed = has_weights or (call in seen_inputs and call not in suspect_inputs)
            # A module with weights may still hand on what it, or the model, was given.
            given = (suspect_inputs.get(one, ()) for one in (call, call._replace(module="")))
            suspect[row] = not is_computed or not all(map(marks.isdisjoint, given))
            if marks and not suspect[row]:
                computed.add(marks)
        return suspect


def _known_columns(table: Table) -> Table:
    known = kind_of(table.kind).values
    values = {op: column for op, column in table.values.items() if op in known}
    return replace(table, values=values, missing={op: gone for op, gone in table.missing.items() if op in known})


def _withhold(table: Table, levels: Ints) -> Table:
    values, missing = {}, {}
    for op, column in table.values.items():
        values[op] = column.copy()
        missing[op] = table.missing[op].copy() if op in table.missing else np.zeros(len(table), bool)
        for row in np.flatnonzero(levels).tolist():
            shown = shown_value(op, column[row], Secrecy(levels[row]))
            values[op][row] = math.nan if shown is None else shown
            missing[op][row] |= shown is None
    return replace(table, values=values, missing=missing)


def _open_histograms(table: Table, withheld: dict[str, bool]) -> Table:
    gone = np.array([withheld.get(name, True) for name in table.name])
    # A histogram passes over NaN, so it can show that a tensor was handed on where the statistics cannot.
    extremes = np.column_stack([TensorRows(table)[op] for op in ("min", "max")])
    secret = set(map(tuple, extremes[gone].tolist()))
    return table.take(~gone & np.array([tuple(pair) not in secret for pair in extremes.tolist()]))
