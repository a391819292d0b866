"""A rectifier that lets almost nothing through."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Streaks, padded
from monitor.diagnosis.rule import SHOCKS, Fraction, Options, Rule, Steps
from monitor.diagnosis.step import Step, module_of
from monitor.diagnosis.tensor_rows import TensorRows

_ALL = 0.995
_ADVICE = "Check the bias and the initialisation of the layer before it, and lower the learning rate."


class DeadLayerOptions(Options):
    fraction: Fraction = 0.9
    """Of the rectifier's outputs, and of the gradient of the layer before it, that are zero."""
    patience: Steps = 8
    """Steps in a row."""


class DeadLayer(Rule[DeadLayerOptions]):
    name = "dead_layer"
    Settings = DeadLayerOptions
    needs = (("actv.zeros",), ("actv.mean",))
    follows = SHOCKS
    remembers = ("_streaks", "_zeros")

    def __init__(self, options: DeadLayerOptions) -> None:
        super().__init__(options)
        self._streaks = Streaks()
        self._zeros = np.zeros(0)

    def check(self, step: Step) -> Iterator[Anomaly]:
        rows = step.rows("actv")
        if rows is None or step.skipped:
            return
        zeros = rows["zeros"]
        before, self._zeros = self._zeros, step.dense("actv", "zeros")
        count, fraction = len(self._zeros), self.options.fraction
        # Units also drop out one by one where a task needs few of them; that counts only when next to none are left.
        was_sparse = (padded(before, count) >= fraction - 0.1) & (padded(self._streaks.length, count, 0) == 0)
        mostly_zero = zeros >= np.where(was_sparse[rows.slots], max(fraction, _ALL), fraction)
        # Negative values in one row and zeros in the next: a rectifier lies between, as a module or as a function.
        silenced = (mostly_zero & rows.is_signal)[1:] & ((zeros < 0.5) & (rows["mean"] < -0.5 * rows.rms))[:-1]
        dead = [row for row in (np.flatnonzero(silenced) + 1).tolist() if self._is_dead(step, row)]
        failed = np.zeros(count, bool)
        failed[rows.slots[dead]] = True
        failed[rows.slots[~mostly_zero]] = False  # in another call it was alive
        self._streaks.add(step.number, failed, ~failed & (self._zeros >= 0))
        for began, slots in self._streaks.groups(failed, self.options.patience):
            row = next(row for row in dead if rows.slots[row] in slots)
            module, side = rows.places[row]
            feeder = _feeder(rows, row, _owners(step.rows("grad_reduced")))
            name = module if side == "output" else rows.places[row - 1][0] if feeder is None else feeder
            message = (
                f"It is dead: the rectifier gets negative values (mean {rows['mean'][row - 1]:.3g}) and turns "
                f"{zeros[row]:.1%} of them into zeros. No gradient passes those units."
            )
            yield replace(rows.anomaly(row, "zeros", name, message, "forward"), step=began, advice=_ADVICE)
        self.wants_rows = self._streaks.is_undecided

    def _is_dead(self, step: Step, row: int) -> bool:
        """In a layer that is merely sparse other units fire for each input, and its gradient is dense."""
        rows, gradients = step.rows("actv"), step.rows("grad_reduced")
        assert rows is not None
        owners = _owners(gradients)
        if rows.places[row][1] == "output" and rows.places[row][0] in owners:  # zero weights, as LoRA starts with
            return False
        before = _feeder(rows, row, owners)
        if gradients is None or before is None:
            return bool(rows["zeros"][row] > 0.999)
        return bool((gradients["zeros"][owners[before]] >= 0.9 * self.options.fraction).all())


def _feeder(rows: TensorRows, row: int, owners: dict[str, list[int]]) -> str | None:
    """The module with parameters that ran just before."""
    return next((module for module, _ in rows.places[row - 1 :: -1][:4] if module in owners), None)


def _owners(gradients: TensorRows | None) -> dict[str, list[int]]:
    owners: dict[str, list[int]] = {}
    for row, name in enumerate(gradients.table.name if gradients else ()):
        owners.setdefault(module_of(name), []).append(row)
    return owners
