"""Updates that are too small for the weights' precision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Streaks, padded
from monitor.diagnosis.rule import SHOCKS, Fraction, Options, Rule, Steps
from monitor.diagnosis.step import Step
from monitor.diagnosis.tensor_rows import WIDE
from monitor.diagnosis.wording import among, largest, names
from monitor.records.table import Bools

_ADVICE = "Keep the weights in float32 and use autocast, or use stochastic rounding; or raise the learning rate."


class LostUpdatesOptions(Options):
    fraction: Fraction = 0.9
    """Of the elements that have a gradient, those that stay as they were."""
    patience: Steps = 8
    """Steps in a row."""


class LostUpdates(Rule[LostUpdatesOptions]):
    name = "lost_updates"
    Settings = LostUpdatesOptions
    needs = (("update.zeros",), ("grad_reduced.zeros",))
    follows = SHOCKS
    relapse = 10**9
    remembers = ("_streaks", "_highest_rate", "_last_rate", "_has_moved")

    def __init__(self, options: LostUpdatesOptions) -> None:
        super().__init__(options)
        self._streaks = Streaks()
        self._highest_rate, self._last_rate = np.zeros(0), np.zeros(0)
        self._has_moved = False

    def check(self, step: Step) -> Iterator[Anomaly]:
        if step.skipped or not step.rows("update"):
            return
        change, narrow = step.dense("update", "norm"), step.dense("update", "precision") < WIDE
        self._has_moved = self._has_moved or bool((change > 0).any())
        # In float32 a converged model's updates round away too, and that is no fault.
        if self._has_moved and not narrow.any():
            return
        rate, with_gradient = step.dense("update", "lr"), 1 - step.dense("grad_reduced", "zeros")
        highest, last = padded(self._highest_rate, len(rate)), padded(self._last_rate, len(rate))
        self._highest_rate, self._last_rate = np.fmax(highest, rate), rate
        # While the rate warms up, or dies away at the end, small updates are meant.
        meant = (rate > last) | ((rate < last) & (rate < 0.1 * highest))
        tested = (rate > 0) & (with_gradient > 0) & (narrow | (not self._has_moved))
        lost = 1 - (1 - step.dense("update", "zeros")) / with_gradient
        failed = tested & (lost >= self.options.fraction) & self._matters(step)
        self._streaks.add(step.number, failed, ~failed & (with_gradient > 0))
        for began, slots in self._streaks.groups(failed & ~meant, self.options.patience):
            worst = largest(step, slots[lost[slots] >= lost[slots].max() - 0.01])
            rows, row = step.row_of("update", worst)
            message = (
                f"Its updates round away: at a learning rate of {rate[worst]:.3g}, {lost[worst]:.0%} of the elements "
                f"that have a gradient do not change.{among(slots)}"
            )
            found = rows.anomaly(row, "zeros", rows.table.name[row], message, "update", parameters=names(step, slots))
            yield replace(found, step=began, advice=_ADVICE)
        self.wants_rows = self._streaks.is_undecided

    @staticmethod
    def _matters(step: Step) -> Bools:
        """Not a gradient that is only rounding noise, as of a bias before a normalisation."""
        size = step.dense("grad_reduced", "rms")
        return size > 1e-3 * np.fmax.reduce(size, initial=0)
