"""A huge but finite value in the model's input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly, Cause, recast
from monitor.diagnosis.baselines import Levels
from monitor.diagnosis.rule import Factor, Options, Rule
from monitor.diagnosis.step import Step

_ENOUGH_VALUES = 256
_EARLY_FACTOR = 1000
_BEYOND_ANY_DATA = 1e15
_ADVICE = "Check this batch and its preprocessing: units, fill values, a division by a tiny number."


class BadBatchOptions(Options):
    factor: Factor = 20
    """How many times the largest earlier magnitude."""


class BadBatch(Rule[BadBatchOptions]):
    name = "bad_batch"
    Settings = BadBatchOptions
    needs = (("actv.max", "actv.norm"),)
    sudden = True
    sees_thinned_steps = True
    relapse = 0
    remembers = ("_levels", "_first_step")

    def __init__(self, options: BadBatchOptions) -> None:
        super().__init__(options)
        self._levels = Levels()
        self._first_step: int | None = None

    def check(self, step: Step) -> Iterator[Anomaly]:
        rows = step.rows("actv")
        if rows is None:
            return
        levels = self._levels.fit(len(step.labels("actv")))
        size, high, count = rows.magnitude, levels.high[rows.slots], levels.count[rows.slots]
        if count.min() > 1 and not (size > self.options.factor * high).any():
            return
        factor = self.options.factor * np.where(
            count < 4, 50, np.where(count * np.fmax(rows.elements, 1) < _ENOUGH_VALUES, 5, 1)
        )
        huge = np.where(count == 0, size > _BEYOND_ANY_DATA, size > factor * high) & (size < np.inf)
        # The first batch can only be judged by the second.
        was_huge = (count == 1) & (size > 0) & (high > _EARLY_FACTOR * size) & (high > 100) & (rows.elements >= 16)
        for row in np.flatnonzero(huge | was_huge).tolist():
            if rows.places[row] == ("", "input") and rows.stages[row] == 0:
                large, usual = (size[row], high[row]) if huge[row] else (high[row], size[row])
                others = f"; other batches reach {usual:.3g}" if count[row] else ""
                message = f"The model's input holds a value of magnitude {large:.3g}{others}."
                op = "norm" if "max" not in rows.table.values else "min" if rows["min"][row] == -size[row] else "max"
                found = recast(Cause, rows.anomaly(row, op, "", message, "data"), advice=_ADVICE)
                yield found if huge[row] else replace(found, step=self._first_step, micro_step=None)
                return

    def learn(self, step: Step) -> None:
        if step.rows("actv"):
            size = step.dense("actv", "magnitude")
            self._levels.learn(size, step.calm)
            if self._first_step is None:
                self._first_step = step.number
            elif not step.calm:  # a huge first batch must not stay the measure
                forget = (self._levels.count == 2) & (self._levels.high > _EARLY_FACTOR * size) & (size > 0)
                self._levels.high[forget] = self._levels.typical[forget] = size[forget]
