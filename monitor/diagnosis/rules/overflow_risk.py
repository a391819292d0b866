"""float16 activations that come near 65504."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Trail, onset
from monitor.diagnosis.rule import SHOCKS, Fraction, Options, Rule
from monitor.diagnosis.step import Step
from monitor.diagnosis.tensor_rows import FLOAT16
from monitor.records.incidents import Phase

_LIMIT = 65504.0
_ADVICE = "Run this module in bfloat16 or float32, or bound what grows in it with a normalisation or weight decay."


class OverflowRiskOptions(Options):
    fraction: Fraction = 0.25
    """Of 65504."""


class OverflowRisk(Rule[OverflowRiskOptions]):
    name = "overflow_risk"
    Settings = OverflowRiskOptions
    needs = (("actv.max",),)
    follows = SHOCKS
    worsens = True
    remembers = ("_trail",)

    def __init__(self, options: OverflowRiskOptions) -> None:
        super().__init__(options)
        self._trail = Trail()

    def check(self, step: Step) -> Iterator[Anomaly]:
        rows = step.rows("actv")
        if rows is None or "max" not in rows.table.values or not (half := rows.precision == FLOAT16).any():
            return
        # Growth among ordinary sizes is learning, and says nothing of when the fault began.
        self._trail.add(step.number, np.log(np.maximum(step.dense("actv", "magnitude"), 4)))
        near = half & (rows.magnitude >= self.options.fraction * _LIMIT) & (rows.magnitude < np.inf)
        if not near.any():
            return
        # The layer that makes the large values, not one after it that adds a little.
        row = int((half & (rows.magnitude >= 0.3 * rows.magnitude[near.argmax()])).argmax())
        module, side = rows.places[row]
        size = rows.magnitude[row]
        steps, sizes = self._trail.of(rows.slots[row])
        began, foot = onset(steps, sizes) if len(steps) else (step.number, 0)
        if len(steps) and sizes[-1] - sizes[foot] < np.log(2):
            began = int(steps[0])
        message = f"Its float16 {side} reaches {size:.0f}, which is {size / _LIMIT:.0%} of the largest such number."
        op = "max" if rows["max"][row] == size else "min"
        phase: Phase = "data" if (module, side) == ("", "input") else "forward"
        yield replace(rows.anomaly(row, op, module, message, phase), step=began, advice=_ADVICE)
