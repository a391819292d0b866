"""The norm of all gradients, also in a thinned step, which has no rows for it."""

from __future__ import annotations

import math

from monitor.diagnosis.memory import Remembers
from monitor.diagnosis.step import Step


class GradientNorm(Remembers):
    remembers = ("_scalar_agrees",)

    def __init__(self) -> None:
        self._scalar_agrees = False
        """The scalar `grad_norm` may be one that the user logged, after clipping or of other parameters."""

    def learn(self, step: Step) -> None:
        if not step.is_thinned and step.gradient_norm and math.isfinite(step.gradient_norm):
            self._scalar_agrees = math.isclose(step.gradient_norm, step.scalar("grad_norm") or 0, rel_tol=0.01)

    def of(self, step: Step) -> float | None:
        if step.is_thinned:
            return step.scalar("grad_norm") if self._scalar_agrees else None
        return step.gradient_norm
