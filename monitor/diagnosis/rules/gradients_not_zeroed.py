"""A gradient that an optimizer has used once already."""

from __future__ import annotations

from collections.abc import Iterator

from monitor.diagnosis.anomaly import Anomaly, Cause, recast
from monitor.diagnosis.rule import Options, Rule
from monitor.diagnosis.step import Step


class GradientsNotZeroed(Rule[Options]):
    name = "gradients_not_zeroed"
    needs = (("grad_reduced",), ("update",))  # `grad_carried` has no rows in a healthy run; only we write `update`
    worsens = True
    sees_thinned_steps = True

    def check(self, step: Step) -> Iterator[Anomaly]:
        if rows := step.rows("grad_carried"):
            message = (
                f"The gradients of {len(rows)} parameters still held what the last step used when this backward "
                "began, so they add up from step to step."
            )
            found = rows.anomaly(0, "norm", rows.table.name[0], message, "backward")
            yield recast(Cause, found, severity="error", advice="Call optimizer.zero_grad() in every step.")
