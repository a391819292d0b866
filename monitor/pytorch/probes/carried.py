"""Gradients that an optimizer has used, and that are still there when the next backward adds to them."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from monitor.pytorch.events import Update
from monitor.pytorch.inventory import Weight
from monitor.pytorch.probe import Context, Probe
from monitor.pytorch.stacks import is_a
from monitor.recording.probes import add_rows
from monitor.recording.readings import Row


def _keeps_grad(weight: Weight) -> bool:
    """Flat buffers are moved about before a backward, and a stack's optimizer clears its own."""
    return weight.home is None or is_a(weight.parameter, "DTensor")


def _left_on(weight: Weight) -> Tensor | None:
    return weight.home.gradient() if weight.home else weight.parameter.grad


class CarriedGradients(Probe):
    """Reads nothing where `zero_grad` sets gradients to None. Rows that are all zeros are dropped later."""

    part = "gradients left from the last step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._used: list[Weight] = []
        self._used_in = -1
        self._rows: dict[Weight, Row] = {}
        self._left: dict[Weight, tuple[Callable[[], Tensor | None], int]] = {}
        """Each gradient as the last backward left it."""

    def wanted(self) -> bool:
        return self.features.gradients

    def start_backward(self) -> None:
        # Another optimizer's backward can come first, and the zeroing only after that.
        for weight, (earlier, version) in self._left.items():
            now = weight.parameter.grad
            if now is None or now is not earlier() or now._version != version:
                self._rows.pop(weight, None)
        used, self._used = self._used, []
        if self.recorder.step - self._used_in > 1:  # the steps between were not recorded
            self._rows.clear()
        used = [weight for weight in used if weight.parameter is not self.context.backward.noticed_at]
        left = {weight: gradient for weight in used if (gradient := _left_on(weight)) is not None}
        if left:
            self._rows |= self.context.read_each(list(left), list(left.values()))

    def end_backward(self) -> None:
        gradients = ((weight, weight.parameter.grad) for weight in self._rows)
        self._left = {weight: (weakref.ref(now), now._version) for weight, now in gradients if now is not None}

    def after_update(self, update: Update) -> None:
        if update.optimizer is None:
            return
        held = [weight for weight in update.weights if update.holds(weight) and _keeps_grad(weight)]
        if self._rows:
            rows = {weight: self._rows.pop(weight) for weight in held if weight in self._rows}
            add_rows(self.recorder.frame, "grad_carried", [r for w, r in rows.items() if w.parameter.grad is not None])
        self._used, self._used_in = list(dict.fromkeys([*self._used, *held])), self.recorder.step
