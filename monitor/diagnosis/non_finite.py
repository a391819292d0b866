"""Finds where a step's first NaN or Inf was made.

Two things are not faults: -inf that stays -inf (a mask), and gradients that overflow in a step which a loss
scaler skips while it can still lower the scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from monitor.diagnosis.tensor_rows import Call, Side, TensorRows
from monitor.records.incidents import Incident, Phase
from monitor.records.kinds import is_optimizer_state
from monitor.records.table import Bools, StepRecord

_ADVICE: dict[Phase, str] = {
    "data": "Check this step's batch and its preprocessing.",
    "forward": "Look there for a division by zero, a log or root of a negative number, a fully masked "
    "softmax row, or a half-precision overflow.",
    "loss": "Look in the loss for log(0), a division by zero, or a batch whose labels are all ignored.",
    "backward": "Look there for sqrt, norm, log or a division at 0, also in the unused branch of torch.where.",
    "reduce": "Look for an incident on another rank in the same step.",
    "update": "Check the learning rate, the optimizer's eps (1e-8 is 0 in fp16), and code that changes "
    "gradients or weights after backward.",
}

RowId = tuple[str, int, str]


class NonFinite:
    name = "non_finite"

    def __init__(self, distributed: bool) -> None:
        self._distributed = distributed
        self._harmless: set[RowId] = set()
        """Rows whose infinities were there in a sound step."""
        self._sound_buffers: set[RowId] = set()
        self._overflows: dict[tuple[Phase, str], int] = {}
        """The first step of each overflow in the current streak of skipped steps."""

    def check(self, record: StepRecord) -> Incident | None:
        step = _Step(record)
        finding = self._forward(step) or _loss(step) or self._gradients(step) or _update(step)
        finding = finding or self._buffers(step)
        if finding is None and (activations := step.rows("actv")):
            self._harmless.update(_ids(activations, activations.minus_inf))
        return finding

    def state_dict(self) -> dict[str, Any]:
        return {"harmless": [list(row) for row in sorted(self._harmless)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._harmless = {(kind, stage, name) for kind, stage, name in state["harmless"]}

    def _forward(self, step: _Step) -> Incident | None:
        rows = step.rows("actv")
        if rows is None or not rows.bad.any():
            return None
        bad = rows.bad & ~rows.minus_inf
        unexplained = rows.minus_inf.copy()
        for row, row_id in zip(np.flatnonzero(rows.minus_inf).tolist(), _ids(rows, rows.minus_inf), strict=True):
            unexplained[row] = row_id not in self._harmless and not rows.is_additive_mask(row)
        if not bad.any():
            return None
        # A new -inf that the first bad module was fed is an overflow or a bad input, not a mask.
        if unexplained[rows.rows_of(rows.place(int(bad.argmax()))[0], "input")].any():
            bad |= unexplained
        return _trace_forward(step, rows, bad)

    def _gradients(self, step: _Step) -> Incident | None:
        finding = _activation_gradients(step) or _weight_gradients(step, self._distributed)
        scale = step.record.scalar("loss_scale")
        if scale is None:
            return finding
        if finding is None or step.record.scalar("skipped") == 0:
            self._overflows.clear()
            return finding
        began = self._overflows.setdefault((finding.phase, finding.name), finding.step)
        if scale > 1:
            return None
        message = f"{finding.message} The loss scale is down to {scale:g}, so scaling is not the cause."
        return replace(finding, step=began, message=message)

    def _buffers(self, step: _Step) -> Incident | None:
        """Masks and the observers of quantisation start infinite, so Inf counts only in a buffer that was sound."""
        rows = step.rows("buffer")
        if rows is None:
            return None
        ids = _ids(rows, np.ones_like(rows.bad))
        self._sound_buffers.update(row_id for row_id, bad in zip(ids, rows.bad, strict=True) if not bad)
        for row in map(int, np.flatnonzero(rows.bad & ~rows.minus_inf)):
            if rows.nan[row] or ids[row] in self._sound_buffers:
                message = f"The buffer holds {rows.content(row)} after this step."
                return step.finding("forward", rows.table.name[row], message, rows, row)
        return None


def _ids(rows: TensorRows, chosen: Bools) -> list[RowId]:
    table = rows.table
    stages = table.keys["vpp_stage"][chosen].tolist()
    return [(table.kind, stage, name) for stage, name in zip(stages, table.name[chosen], strict=True)]


class _Step:
    def __init__(self, record: StepRecord) -> None:
        self.record = record
        self._rows: dict[str, TensorRows] = {}

    def rows(self, kind: str) -> TensorRows | None:
        if kind not in self._rows and kind in self.record.tables:
            self._rows[kind] = TensorRows(self.record.tables[kind])
        return self._rows.get(kind)

    def first_bad(self, kind: str) -> tuple[TensorRows, int] | None:
        rows = self.rows(kind)
        return (rows, int(rows.bad.argmax())) if rows and rows.bad.any() else None

    def own_parameters(self, kind: str, call: Call) -> dict[str, bool]:
        """Whether each of the module's parameters is bad in this kind."""
        rows = self.rows(kind)
        if rows is None:
            return {}
        bad: dict[str, bool] = {}
        for row, name in enumerate(rows.table.name):
            if name.rpartition(".")[0] == call.module and rows.key(row, "vpp_stage") == call.vpp_stage:
                bad[name] = bad.get(name, False) or bool(rows.bad[row])
        return bad

    def finding(self, phase: Phase, name: str, message: str, rows: TensorRows, row: int) -> Incident:
        return replace(
            self.bare_finding(phase, name, message, rows.evidence(row)),
            micro_step=rows.key(row, "micro_step") if "micro_step" in rows.table.keys else None,
            op="nans" if rows.nan[row] else "infs",
            vpp_stage=rows.key(row, "vpp_stage"),
        )

    def bare_finding(self, phase: Phase, name: str, message: str, evidence: dict[str, Any]) -> Incident:
        step = self.record.step
        return Incident(NonFinite.name, "error", step, step, 0, phase, name, message, evidence, _ADVICE[phase])


def _climb(rows: TensorRows, call: Call, side: Side, is_bad: Callable[[int], bool]) -> tuple[Call, bool]:
    """From a module that was handed a bad value, the nearest enclosing module that was not.

    With none, the outermost one that was recorded, and False.
    """
    for outer in filter(rows.recorded, call.ancestors()):
        call = outer
        if not any(map(is_bad, rows.rows_of(outer, side))):
            return outer, True
    return call, False


def _trace_forward(step: _Step, rows: TensorRows, bad: Bools) -> Incident:
    row = int(bad.argmax())
    call, side = rows.place(row)
    content, name = rows.content(row), rows.table.name[row]
    if side == "output":
        if not call.module and rows.shape(row) == "[]":
            return step.finding("loss", "loss", f"The model returned a loss of {content}.", rows, row)
        message = f"Its output holds {content}, though its input was sound."
        finding = step.finding("forward", call.module, message, rows, row)
        if spoilt := [name for name, is_bad in step.own_parameters("param_origin", call).items() if is_bad]:
            message = f"{message} {spoilt[0]} was not finite before the step."
            advice = "Check the checkpoint, the initialisation and any code that writes to this parameter."
            return replace(finding, message=message, advice=advice)
        return finding
    outer, found = _climb(rows, call, "input", bad.__getitem__)
    if found:
        message = f"Its own code made {content} from a sound input; they first show in {name}."
        return step.finding("forward", outer.module, message, rows, row)
    if not outer.module:
        return step.finding("data", "", f"The model's input holds {content}.", rows, row)
    message = f"Its input holds {content}, made outside the recorded modules."
    finding = step.finding("forward", outer.module, message, rows, row)
    return replace(finding, advice="Check the batch and the code that runs before this module.")


def _loss(step: _Step) -> Incident | None:
    loss = step.record.scalar("loss")
    if loss is None or math.isfinite(loss):
        return None
    return step.bare_finding("loss", "loss", f"The loss is {loss}.", {"kind": "scalars", "value": str(loss)})


def _activation_gradients(step: _Step) -> Incident | None:
    first = step.first_bad("actv_grad")
    if first is None:
        return None
    rows, row = first
    call, side = rows.place(row)
    # msprobe lists a module's input gradient before that of its output.
    outputs = [r for r in rows.rows_of(call, "output") if rows.key(r, "call") == rows.key(row, "call")]
    if side == "input" and not rows.bad[outputs].any():
        row = _likeliest_consumer(step, rows, row)
        message = f"Its input gradient holds {rows.content(row)}, though its output gradient was sound."
        return step.finding("backward", rows.place(row)[0].module, message, rows, row)
    content = rows.content(row)
    outer, found = _climb(rows, call, "output", rows.bad.__getitem__)
    if found:
        message = f"The backward of its own code made {content}; they first show at {rows.table.name[row]}."
        return step.finding("backward", outer.module, message, rows, row)
    if not outer.module:
        message = f"The gradient that reaches the model's sound output holds {content}."
        return step.finding("loss", "loss", message, rows, row)
    message = f"Its output gradient holds {content}, made outside the recorded modules."
    finding = step.finding("backward", outer.module, message, rows, row)
    return replace(finding, advice="Check the loss and the code that runs after this module.")


def _likeliest_consumer(step: _Step, rows: TensorRows, first: int) -> int:
    """A tensor's gradient is summed over the modules that took it; one whose weight gradients are sound is cleared."""
    row = first
    while row < len(rows.bad) and rows.bad[row] and rows.place(row)[1] == "input":
        gradients = step.own_parameters("grad_reduced", rows.place(row)[0])
        if not gradients or any(gradients.values()):
            return row
        row += 1
    return first


def _weight_gradients(step: _Step, distributed: bool) -> Incident | None:
    local = step.first_bad("grad_unreduced")
    first = local or step.first_bad("grad_reduced")
    if first is None:
        return None
    rows, row = first
    name, content = rows.table.name[row], rows.content(row)
    if distributed and not local and step.rows("grad_unreduced"):
        message = f"Its gradient holds {content} after reduction, though this rank's own was sound."
        return step.finding("reduce", name, message, rows, row)
    return step.finding("backward", name, f"Its gradient holds {content}.", rows, row)


def _update(step: _Step) -> Incident | None:
    if first := step.first_bad("param_origin"):
        rows, row = first
        if not rows.minus_inf[row]:
            message = f"It held {rows.content(row)} before the optimizer ran."
            return step.finding("update", rows.table.name[row], message, rows, row)
    before = step.rows("param_origin")
    masks = set(before.table.name[before.minus_inf]) if before else set()
    for kind in ("param_updated", *filter(is_optimizer_state, step.record.tables)):
        if after := step.rows(kind):
            for row in map(int, np.flatnonzero(after.bad)):
                if not (after.minus_inf[row] and after.table.name[row] in masks):
                    what = "it" if kind == "param_updated" else f"its {kind}"
                    message = f"The optimizer left {after.content(row)} in {what}."
                    return step.finding("update", after.table.name[row], message, after, row)
    return None
