"""What a PyTorch run and the run of its MindSpore port cannot agree in, though the port is right.

Their passes agree to rounding. Their optimizers do not: MindSpore's Adam adds epsilon before it corrects the bias, and
either makes a full step of a gradient that is only rounding, such as that of the keys' bias.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dumps_to_tb.diff.tolerance import DEFAULT_RTOL, Gaps, Tolerance
from monitor.records.kinds import is_optimizer_state
from monitor.records.table import Bools, Table

AFTER_UPDATES = 1e-2
"""The least relative tolerance for what an optimizer has touched."""
GROWTH = 5
"""By how much the largest difference may grow in a step."""
UNSTEADY_KINDS = ("other", "adam_update", "adam_ratio")
"""They count or divide elements that may be only rounding."""

_ONLY_ROUNDING = 1e-5
"""Of the largest gradient's norm."""
_GRADIENTS = ("grad_unreduced", "grad_reduced", "grad_carried")
_UPDATED = ("update", "param_updated")


class PortTolerance:
    """For one rank. A tolerance that the user gave is left as it is."""

    def __init__(self, given: Tolerance) -> None:
        self._given = given
        self._steps = 0
        self._allowed = AFTER_UPDATES
        self._largest = 0.0

    def of(self, kind: str) -> Tolerance:
        is_touched = self._steps or kind in _UPDATED or is_optimizer_state(kind)
        return (
            replace(self._given, rtol=self._allowed) if is_touched and self._given.rtol == DEFAULT_RTOL else self._given
        )

    def left_out(self, a: Table, b: Table) -> Bools:
        """Of two tables whose rows are paired."""
        if a.kind in _UPDATED or (a.kind == "param_origin" and self._steps):
            shapes = a.objects.get("shape", ())
            return np.array([str(shape).strip("[]() ,").count(",") == 0 for shape in shapes] or [False] * len(a), bool)
        if (a.kind in _GRADIENTS or is_optimizer_state(a.kind)) and "norm" in a.values and "norm" in b.values:
            norms = np.maximum(a.values["norm"], b.values["norm"])
            return norms < _ONLY_ROUNDING * norms[np.isfinite(norms)].max(initial=0)
        return np.zeros(len(a), bool)

    def see(self, gaps: Gaps) -> None:
        self._largest = max(self._largest, float(gaps.relative[~gaps.beyond].max(initial=0)))

    def end_step(self, has_parted: bool) -> None:
        if not has_parted:
            self._allowed = min(max(self._allowed, GROWTH * self._largest), 0.5)
        self._steps, self._largest = self._steps + 1, 0.0
