"""NaN and Inf. A -inf that stays -inf is a mask, and overflows under a loss scaler are the rule `loss_scale`'s."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from monitor.diagnosis.anomaly import Anomaly, Cause, Correction, Damage, recast
from monitor.diagnosis.memory import padded
from monitor.diagnosis.rule import Options, Rule
from monitor.diagnosis.step import Step
from monitor.diagnosis.tracing import finding, masked_weights, trace_forward, trace_gradients, trace_loss, trace_update


class NonFinite(Rule[Options]):
    name = "non_finite"
    needs = (("actv", "actv_grad", "grad_unreduced", "grad_reduced", "param_origin", "param_updated", "scalars.loss"),)
    follows = frozenset({"bad_batch", "spike", "divergence", "weight_growth", "overflow_risk", "loss_scale"})
    sudden = True
    sees_thinned_steps = True
    relapse = 0
    remembers = ("_masks", "_sound_buffers", "_blamed_buffer", "_masked_weights")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._masks = np.zeros(0)
        """1 for activations that held -inf in a sound step."""
        self._sound_buffers = np.zeros(0)
        """1 for buffers that were finite in the last step, 0 for those that were not, NaN for new ones."""
        self._blamed_buffer: dict[str, Any] | None = None
        """The overflow behind the buffer that the last step blamed."""
        self._masked_weights: list[str] = []
        """In the last step that was not thinned."""

    def check(self, step: Step) -> Iterator[Anomaly]:
        found = self._forward(step)
        if found and step.skipped:
            found = self._lasting_harm(step, found)
        found = found or trace_loss(step)
        if found is None and step.scalar("loss_scale") is None:
            found = trace_gradients(step)
        masks = self._masked_weights if step.is_thinned else masked_weights(step)
        found = found or trace_update(step, masks) or self._buffers(step)
        if found:
            yield recast(Cause, found) if found.phase == "data" and type(found) is Anomaly else found

    def learn(self, step: Step) -> None:
        rows, found = step.rows("actv"), self._forward(step)
        self._blamed_buffer = None
        if not step.is_thinned:
            self._masked_weights = masked_weights(step)
        if found and step.skipped and self._buffers(step):
            self._blamed_buffer = {"name": found.name, "step": step.number}
        if rows and not rows.sound and not found and not any(self.check(step)):
            self._masks = padded(self._masks, len(step.labels("actv")), 0)
            self._masks[rows.slots[rows.minus_inf]] = 1
        if rows := step.rows("buffer"):
            self._sound_buffers = padded(self._sound_buffers, len(step.labels("buffer")))
            self._sound_buffers[rows.slots] = 1 if rows.sound else ~rows.bad

    def _forward(self, step: Step) -> Anomaly | None:
        rows = step.rows("actv")
        if rows is None or rows.sound or not (bad := rows.bad & ~rows.minus_inf).any():
            return None
        unexplained = rows.minus_inf & (padded(self._masks, len(step.labels("actv")), 0)[rows.slots] == 0)
        for row in np.flatnonzero(unexplained).tolist():
            unexplained[row] = not rows.is_additive_mask(row)
        # A new -inf that the first bad module was fed is an overflow or a bad input, not a mask.
        if unexplained[rows.rows_of(rows.place(int(bad.argmax()))[0], "input")].any():
            bad |= unexplained
        return trace_forward(step, rows, bad)

    def _lasting_harm(self, step: Step, overflow: Anomaly) -> Anomaly:
        """A skip saves the weights but no buffer, so the buffer is blamed, unless the overflow comes back."""
        earlier = self._blamed_buffer
        if earlier and earlier["name"] == overflow.name and overflow.phase != "data":
            return recast(Correction, overflow, step=earlier["step"])
        buffer = self._buffers(step)
        if buffer is None:
            return overflow
        message = (
            f"{buffer.message} The update was skipped, which spares the weights but not the buffers. "
            f"It began in {overflow.name or 'the model'}: {overflow.message}"
        )
        advice = f"Restore the buffers from a checkpoint: evaluation gives NaN from now on. {overflow.advice}"
        return replace(buffer, phase=overflow.phase, micro_step=overflow.micro_step, message=message, advice=advice)

    def _buffers(self, step: Step) -> Anomaly | None:
        """Masks and the observers of quantisation start infinite, so Inf counts only in a buffer that was sound."""
        rows = step.rows("buffer")
        if rows is None or rows.sound:
            return None
        before = padded(self._sound_buffers, len(step.labels("buffer")))[rows.slots]
        spoilt = (rows.bad & ~rows.minus_inf & (before == 1)) | (rows.nan & np.isnan(before))
        if not spoilt.any():
            return None
        row = int(spoilt.argmax())
        found = finding("forward", rows.table.name[row], f"The buffer holds {rows.content(row)}.", rows, row)
        return recast(Damage, found, advice="Restore it from a checkpoint, and check the code that writes to it.")
