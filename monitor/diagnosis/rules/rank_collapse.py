"""A weight matrix that has come to act along a single direction.

Training lowers the stable rank of healthy layers too, often to below 2, so only its end point or a sudden fall counts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Trail, onset, padded
from monitor.diagnosis.rule import SHOCKS, Factor, Options, Rule
from monitor.diagnosis.step import Step, module_of
from monitor.diagnosis.tensor_rows import dimensions

_KIND = "linear_hook"
_FULL_RANK = 2
_WIDE = 16
_ADVICE = "Check its initialisation and any regulariser on it; lower the learning rate or warm it up."


class RankOptions(Options):
    sr: Factor = 1.1
    """Frobenius norm over spectral norm. At 1.1 one direction holds 83% of the energy."""


class RankCollapse(Rule[RankOptions]):
    name = "rank_collapse"
    Settings = RankOptions
    needs = ((_KIND,),)
    follows = SHOCKS | {"attention_collapse"}
    relapse = 1000
    remembers = ("_trail", "_first")

    def __init__(self, options: RankOptions) -> None:
        super().__init__(options)
        self._trail = Trail()
        self._first = np.zeros(0)
        """0 for a matrix that began as zeros, and so begins with few directions."""

    def check(self, step: Step) -> Iterator[Anomaly]:
        if not step.rows(_KIND):
            return
        sr, largest = step.dense(_KIND, "sr"), step.dense(_KIND, "kernel_norm")
        first = padded(self._first, len(sr))
        self._first = np.where(np.isnan(first), np.where(largest == 0, 0, sr), first)
        self._trail.add(step.number, -np.log(sr))
        low = sr < self.options.sr
        fell = low & (self._first >= _FULL_RANK)
        born_low = [s for s in np.flatnonzero(low & (self._first > 0) & (self._first < 1.01)) if _is_wide(step, int(s))]
        if not (fell.any() or born_low):
            return
        slot = int(np.where(fell, sr, np.inf).argmin() if fell.any() else born_low[0])
        rows, row = step.row_of(_KIND, slot)
        steps, falls = self._trail.of(slot)
        began, foot = onset(steps, falls) if fell.any() else (int(steps[0]), 0)
        past = f"down from {np.exp(-falls[foot]):.3g} at step {steps[foot]:.0f}" if fell.any() else "from the start"
        message = (
            f"Its weight has collapsed: one direction holds {min(sr[slot] ** -2, 1):.0%} of its energy "
            f"(sr {sr[slot]:.3g}, {past})."
        )
        yield replace(rows.anomaly(row, "sr", rows.table.name[row], message, "update"), step=began, advice=_ADVICE)


def _is_wide(step: Step, slot: int) -> bool:
    """And trainable, since only then has it a row."""
    rows, module = step.rows("param_origin"), step.labels(_KIND)[slot][1]
    if rows is None:
        return False
    shapes = [dimensions(rows.shape(row)) for row, name in enumerate(rows.table.name) if module_of(name) == module]
    return any(len(shape) >= 2 and min(shape[0], int(np.prod(shape[1:]))) > _WIDE for shape in shapes)
