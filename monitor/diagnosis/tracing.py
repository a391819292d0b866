"""Follows a NaN or Inf back to where it was made."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.step import Step, module_of
from monitor.diagnosis.tensor_rows import Call, Side, TensorRows
from monitor.records.incidents import Phase
from monitor.records.kinds import is_optimizer_state
from monitor.records.table import Bools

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
_THINNED = "The step was thinned, so the layers were not seen"


def finding(phase: Phase, name: str, message: str, rows: TensorRows, row: int) -> Anomaly:
    anomaly = rows.anomaly(row, "nans" if rows.nan[row] else "infs", name, message, phase)
    return replace(anomaly, severity="error", advice=_ADVICE[phase])


def _first_bad(step: Step, kind: str) -> tuple[TensorRows, int] | None:
    rows = step.rows(kind)
    return (rows, int(rows.bad.argmax())) if rows and not rows.sound else None


def _own_parameters(step: Step, kind: str, call: Call) -> dict[str, bool]:
    """Whether each of the module's parameters is bad in this kind."""
    rows = step.rows(kind)
    if rows is None:
        return {}
    bad: dict[str, bool] = {}
    for row, name in enumerate(rows.table.name):
        if module_of(name) == call.module and rows.stages[row] == call.vpp_stage:
            bad[name] = bad.get(name, False) or bool(rows.bad[row])
    return bad


def _climb(rows: TensorRows, call: Call, side: Side, is_bad: Callable[[int], bool]) -> tuple[Call, bool]:
    """From a module that was handed a bad value, the nearest enclosing module that was not.

    With none, the outermost one that was recorded, and False.
    """
    for outer in filter(rows.recorded, call.ancestors()):
        call = outer
        if not any(map(is_bad, rows.rows_of(outer, side))):
            return outer, True
    return call, False


def trace_forward(step: Step, rows: TensorRows, bad: Bools) -> Anomaly:
    row = int(bad.argmax())
    call, side = rows.place(row)
    content, name = rows.content(row), rows.table.name[row]
    if side == "output":
        if not call.module and rows.shape(row) == "[]":
            # With no inner module's rows, only the model's other outputs clear its forward.
            others = [other for other in rows.rows_of(call, side) if bad[other] and rows.shape(other) != "[]"]
            if not (step.is_thinned and others):
                return finding("loss", "loss", f"The model returned a loss of {content}.", rows, row)
            row, content = others[0], rows.content(others[0])
        message = f"Its output holds {content}, though its input was sound."
        found = finding("forward", call.module, message, rows, row)
        spoilt = [name for name, is_bad in _own_parameters(step, "param_origin", call).items() if is_bad]
        if step.is_thinned and not spoilt and (weights := step.rows("param_origin")):
            spoilt = weights.table.name[weights.bad & ~weights.minus_inf].tolist()
            message = f"The model's output holds {content}."
        if spoilt:
            message = f"{message} {spoilt[0]} was not finite before the step."
            advice = "Check the checkpoint, the initialisation and any code that writes to this parameter."
            return replace(found, name=module_of(spoilt[0]), message=message, advice=advice)
        return replace(found, message=f"{found.message} {_THINNED}.") if step.is_thinned else found
    outer, has_maker = _climb(rows, call, "input", bad.__getitem__)
    if has_maker:
        message = f"Its own code made {content} from a sound input; they first show in {name}."
        return finding("forward", outer.module, message, rows, row)
    if not outer.module:
        return finding("data", "", f"The model's input holds {content}.", rows, row)
    message = f"Its input holds {content}, made outside the recorded modules."
    found = finding("forward", outer.module, message, rows, row)
    return replace(found, advice="Check the batch and the code that runs before this module.")


def trace_loss(step: Step) -> Anomaly | None:
    loss = step.scalar("loss")
    if loss is None or math.isfinite(loss):
        return None
    evidence = {"kind": "scalars", "row": "loss", "value": loss}
    return Anomaly("loss", f"The loss is {loss}.", "loss", "error", _ADVICE["loss"], evidence, op="value")


def trace_gradients(step: Step) -> Anomaly | None:
    return _activation_gradients(step) or _weight_gradients(step)


def _activation_gradients(step: Step) -> Anomaly | None:
    first = _first_bad(step, "actv_grad")
    if first is None:
        return None
    rows, row = first
    call, side = rows.place(row)
    # msprobe lists a module's input gradient before that of its output.
    outputs = [r for r in rows.rows_of(call, "output") if rows.key(r, "call") == rows.key(row, "call")]
    if side == "input" and not rows.bad[outputs].any():
        row = _likeliest_consumer(step, rows, row)
        message = f"Its input gradient holds {rows.content(row)}, though its output gradient was sound."
        return finding("backward", rows.place(row)[0].module, message, rows, row)
    content = rows.content(row)
    outer, has_maker = _climb(rows, call, "output", rows.bad.__getitem__)
    if has_maker:
        message = f"The backward of its own code made {content}; they first show at {rows.table.name[row]}."
        return finding("backward", outer.module, message, rows, row)
    if not outer.module:
        message = f"The gradient that reaches the model's sound output holds {content}."
        return finding("loss", "loss", message, rows, row)
    message = f"Its output gradient holds {content}, made outside the recorded modules."
    found = finding("backward", outer.module, message, rows, row)
    return replace(found, advice="Check the loss and the code that runs after this module.")


def _likeliest_consumer(step: Step, rows: TensorRows, first: int) -> int:
    """A tensor's gradient is summed over the modules that took it; one whose weight gradients are sound is cleared."""
    row = first
    while row < len(rows.bad) and rows.bad[row] and rows.place(row)[1] == "input":
        gradients = _own_parameters(step, "grad_reduced", rows.place(row)[0])
        if not gradients or any(gradients.values()):
            return row
        row += 1
    return first


def _weight_gradients(step: Step) -> Anomaly | None:
    local = _first_bad(step, "grad_unreduced")
    first = local or _first_bad(step, "grad_reduced")
    if first is None:
        return None
    rows, row = first
    name, content = rows.table.name[row], rows.content(row)
    if step.distributed and not local and step.rows("grad_unreduced"):
        message = f"Its gradient holds {content} after reduction, though this rank's own was sound."
        return finding("reduce", name, message, rows, row)
    unseen = "" if step.rows("actv") else " No activations were recorded, so it may have begun in the batch or forward."
    if step.is_thinned and not unseen:
        unseen = f" {_THINNED}: it began in this parameter's module, or in one after it."
    return finding("backward", name, f"Its gradient holds {content}.{unseen}", rows, row)


def masked_weights(step: Step) -> list[str]:
    """The parameters that held -inf, and nothing worse, before the update."""
    before = step.rows("param_origin")
    return before.table.name[before.minus_inf].tolist() if before and not before.sound else []


def trace_update(step: Step, masks: Collection[str]) -> Anomaly | None:
    if first := _first_bad(step, "param_origin"):
        rows, row = first
        if not rows.minus_inf[row]:
            message = f"It held {rows.content(row)} before the optimizer ran."
            return finding("update", rows.table.name[row], message, rows, row)
    for kind in ("param_updated", *filter(is_optimizer_state, step.record.tables)):
        if (after := step.rows(kind)) and not after.sound:
            for row in map(int, np.flatnonzero(after.bad)):
                if not (after.minus_inf[row] and after.table.name[row] in masks):
                    what = "it" if kind == "param_updated" else f"its {kind}"
                    message = f"The optimizer left {after.content(row)} in {what}."
                    if step.is_thinned:
                        message = f"It holds {after.content(row)} after the update, though the gradients were sound."
                    return finding("update", after.table.name[row], message, after, row)
    return None
