"""Parameters that get gradients, and that no optimizer holds."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from monitor.diagnosis.anomaly import Anomaly, Cause, recast
from monitor.diagnosis.memory import Streaks, padded
from monitor.diagnosis.rule import Options, Rule, Steps
from monitor.diagnosis.step import Step, total
from monitor.diagnosis.wording import among, largest, names

_ADVICE = (
    "Build the optimizer after the last change to the model, from all its parameters. "
    "If they are meant to be frozen, set requires_grad=False."
)


class StaleOptimizerOptions(Options):
    patience: Steps = 8
    """Steps with a gradient and no change."""


class StaleOptimizer(Rule[StaleOptimizerOptions]):
    name = "stale_optimizer"
    Settings = StaleOptimizerOptions
    needs = (("update.norm",), ("grad_reduced.norm",))
    spreads = False
    remembers = ("_streaks", "_norms", "_idle_since")

    def __init__(self, options: StaleOptimizerOptions) -> None:
        super().__init__(options)
        self._streaks = Streaks()
        self._norms, self._idle_since = np.zeros(0), np.zeros(0)

    def check(self, step: Step) -> Iterator[Anomaly]:
        change, gradient = step.dense("update", "norm"), step.dense("grad_reduced", "norm")
        left_out = step.dense("update", "optimizer") == 0
        # An optimizer that the monitor was not given may move them between steps.
        norms = step.dense("param_origin", "norm")
        moved = (change > 0) | (np.abs(norms - padded(self._norms, len(norms))) > 0) & left_out
        self._norms = np.where(left_out, norms, np.nan)
        # A replaced layer's old parameter stands in for it, unused, in the first step.
        idle_since = padded(self._idle_since, len(change))
        self._idle_since = np.where(moved, np.nan, np.fmin(idle_since, np.where(change == 0, step.number, np.nan)))
        failed = left_out & ~moved & (change == 0) & (gradient > 1e-6 * total(gradient))
        self._streaks.add(step.number, failed, moved | (~left_out & (change == 0)))
        for began, slots in self._streaks.groups(failed, self.options.patience):
            rows, row = step.row_of("update", largest(step, slots))
            message = f"It has gradients but is never updated: no optimizer holds it.{among(slots)}"
            began = int(max(self._idle_since[slots].min(), began - 1))
            found = rows.anomaly(row, "norm", rows.table.name[row], message, "update", parameters=names(step, slots))
            yield recast(Cause, found, step=began, advice=_ADVICE, severity="error")
        self.wants_rows = self._streaks.is_undecided
