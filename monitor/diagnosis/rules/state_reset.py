"""An optimizer that has lost its moments."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from monitor.diagnosis.anomaly import Anomaly, Cause, recast
from monitor.diagnosis.memory import padded
from monitor.diagnosis.rule import Options, Rule
from monitor.diagnosis.step import Step
from monitor.diagnosis.wording import largest
from monitor.records.table import Bools

_ADVICE = "Save and load optimizer.state_dict() with the weights, or warm the learning rate up again."
_SMALLEST_BETA = 0.8


class StateReset(Rule[Options]):
    name = "state_reset"
    needs = (("update.new_state", "exp_avg_sq.norm"),)
    sees_thinned_steps = True
    relapse = 0
    remembers = ("_has_moved", "_second_moments", "_last_step", "_agreement")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._has_moved, self._second_moments, self._agreement = np.zeros(0), np.zeros(0), np.zeros(0)
        self._last_step = 0
        self._first_update = True

    def check(self, step: Step) -> Iterator[Anomaly]:
        if step.skipped or (step.is_thinned and not step.rows("update")):
            return
        signs = (self._started_anew(step), self._moments_fell(step), self._momentum_vanished(step))
        for kind, op, lost, what in signs:
            if lost.any():
                rows, row = step.row_of(kind, largest(step, np.flatnonzero(lost)))
                everywhere = lost.sum() > 1 and (op == "mean" or lost.sum() >= 0.9 * len(rows))
                message = (
                    f"The optimizer lost its state{'' if everywhere else f' for {lost.sum()} parameters'}: {what}."
                )
                found = rows.anomaly(row, op, "" if everywhere else rows.table.name[row], message, "update")
                yield recast(Cause, found, advice=_ADVICE)
                return

    def _started_anew(self, step: Step) -> tuple[str, str, Bools, str]:
        new, moved = step.dense("update", "new_state") == 1, step.dense("update", "norm") > 0
        had_state = padded(self._has_moved, len(new), 0) == 1
        if self._first_update and step.resumed and not had_state.any():
            had_state[:] = (new | ~moved).all()
        self._first_update = False
        self._has_moved = np.maximum(padded(self._has_moved, len(new), 0), moved)
        return "update", "norm", new & had_state, "it was empty before this step"

    def _moments_fell(self, step: Step) -> tuple[str, str, Bools, str]:
        """An average of squares cannot fall faster than its beta."""
        now = step.dense("exp_avg_sq", "norm")
        ratios = now / padded(self._second_moments, len(now))
        fell = ratios < 0.6 * _SMALLEST_BETA ** max(step.number - self._last_step, 1)
        if step.rows("exp_avg_sq"):
            self._second_moments, self._last_step = now, step.number
        most = fell.sum() > 0.5 * np.isfinite(ratios).sum()
        return "exp_avg_sq", "norm", fell & most, "the second moments fell faster than they can decay"

    def _momentum_vanished(self, step: Step) -> tuple[str, str, Bools, str]:
        """With a momentum of zero, the agreement of its signs with the gradient's is exactly a half."""
        now = np.where(step.dense("grad_reduced", "elements") >= 16, step.dense("other", "mean"), np.nan)
        before, self._agreement = padded(self._agreement, len(now)), now
        if not (now == 0.5).any():
            return "other", "mean", now == 0.5, ""
        tested = (step.dense("grad_reduced", "zeros") < 0.5) & (np.abs(before - 0.5) > 0) & (before < 1)
        zeroed = tested & (now == 0.5)
        every = zeroed.sum() == tested.sum() and step.dense("grad_reduced", "elements")[zeroed].sum() >= 256
        # The sign of NaN counts as zero too.
        sound = all(rows.sound for kind in ("grad_reduced", "update") if (rows := step.rows(kind)))
        return (
            "other",
            "mean",
            zeroed & (every and sound and zeroed.sum() >= 3),
            "the momentum was zero before this step",
        )
