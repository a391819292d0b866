"""Overflows that a loss scaler cannot cure by lowering the scale."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.rule import SHOCKS, Options, Rule, Steps
from monitor.diagnosis.step import Step
from monitor.diagnosis.tracing import trace_gradients
from monitor.records.thinning import THINNED


class LossScaleOptions(Options):
    patience: Steps = 6
    """Skipped steps in a row, once the scaler has found a scale that works."""


class LossScale(Rule[LossScaleOptions]):
    name = "loss_scale"
    Settings = LossScaleOptions
    needs = (("scalars.loss_scale",), ("actv_grad", "grad_unreduced", "grad_reduced"))
    follows = SHOCKS | {"overflow_risk"}
    sudden = True
    sees_thinned_steps = True
    relapse = 20
    remembers = ("_settled", "_streak", "_began")

    def __init__(self, options: LossScaleOptions) -> None:
        super().__init__(options)
        self._settled = False
        self._streak = 0
        self._began: dict[str, int] = {}
        """The first step of each overflow in the streak. That of a thinned step counts for the next place seen."""

    def check(self, step: Step) -> Iterator[Anomaly]:
        scale = step.scalar("loss_scale")
        if scale is None or (found := trace_gradients(step)) is None:
            return
        if step.scalar("skipped") == 0:
            yield replace(found, message=f"{found.message} The scaler did not skip the step.")
        elif scale <= 1 or (self._settled and self._streak + 1 >= self.options.patience):
            message = (
                f"{found.message} Steps skipped in a row: {self._streak + 1}. "
                f"The loss scale is down to {scale:g}, so scaling is not the cause."
            )
            yield replace(found, step=self._began.get(_place(found), self._began.get(THINNED)), message=message)
        else:
            self.wants_rows = self._settled

    def learn(self, step: Step) -> None:
        if step.scalar("loss_scale") is None:
            return
        if step.skipped and (found := trace_gradients(step)):
            self._streak += 1
            place = THINNED if step.is_thinned else _place(found)
            self._began.setdefault(place, self._began.pop(THINNED, step.number))
        else:
            self._settled, self._streak, self._began = True, 0, {}


def _place(found: Anomaly) -> str:
    return f"{found.phase} {found.name}"
