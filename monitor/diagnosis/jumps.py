"""Finds where in a step the numbers first left their usual size."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.baselines import Levels
from monitor.diagnosis.memory import Remembers
from monitor.diagnosis.step import Step, total
from monitor.records.incidents import Phase
from monitor.records.table import Floats

_CLEAR = 2.5
"""How many times a row's highest earlier size is a jump."""
_MEASURES = {"actv": "rms", "actv_grad": "norm", "grad_unreduced": "norm", "grad_reduced": "norm", "update": "norm"}
ADVICE: dict[Phase, str] = {
    "data": "Check this batch and its preprocessing.",
    "forward": "Check what changed in this module: its weights, its mode, or what it was fed.",
    "loss": "Check this batch and its labels; the activations were as usual.",
    "backward": "Look there for a division by a small number, or a steep function such as sqrt or log near 0.",
    "reduce": "Look for an incident on another rank in the same step.",
    "update": "Lower the learning rate or warm it up, and clip the gradients.",
}
_WHEN_THINNED = "Check this batch, its labels and the learning rate. The steps after it are recorded in full."


class Jumps(Remembers):
    remembers = tuple(_MEASURES)

    def __init__(self) -> None:
        self.actv, self.actv_grad, self.grad_reduced, self.update = Levels(), Levels(), Levels(), Levels()
        self.grad_unreduced = Levels()

    def learn(self, step: Step) -> None:
        for kind, measure in _MEASURES.items():
            if step.rows(kind) and (step.distributed or kind != "grad_unreduced"):
                getattr(self, kind).learn(step.dense(kind, measure), step.calm)

    def of(self, step: Step, kind: str, least_count: int = 1) -> Floats:
        """Each row's size over its highest earlier one; 0 where either is unknown."""
        rows = step.rows(kind)
        if rows is None:
            return np.zeros(0)
        levels = getattr(self, kind).fit(len(step.labels(kind)))
        ratios = rows[_MEASURES[kind]] / levels.high[rows.slots]
        return np.where((levels.count[rows.slots] >= least_count) & (ratios < np.inf), ratios, 0)

    def of_update(self, step: Step) -> float:
        """The whole update over the highest earlier one, of the parameters that have had one."""
        change = step.dense("update", "norm")
        high = self.update.fit(len(change)).high
        return total(change[high > 0]) / total(high) if (high > 0).any() else 0.0

    def in_update(self, step: Step) -> Anomaly | None:
        rows = step.rows("update")
        if rows is None:
            return None
        jump, ratio = self.of(step, "update"), np.nan_to_num(rows["ratio"])
        score = (jump if jump.max() > _CLEAR else ratio) * ~(rows.elements < np.mean(rows.elements) / 4)
        # Tiny updates, such as those of a bias whose gradient is rounding noise, jump about and do no harm.
        score = np.where(rows["norm"] >= 0.01 * np.fmax.reduce(rows["norm"]), score, 0)
        row = int((score >= 0.5 * score.max()).argmax())
        usual = f", {_times(jump[row])}" if jump[row] > _CLEAR else ""
        rate = f", at a learning rate of {rows['lr'][row]:.3g}" if rows["lr"][row] > 0 else ""
        message = f"Its update was {ratio[row]:.2g} of the weight's norm{usual}{rate}."
        found = rows.anomaly(row, "norm", rows.table.name[row], message, "update")
        return replace(found, advice=ADVICE["update"], step=step.number)

    def first(self, step: Step, loss_rose: bool) -> Anomaly:
        found = self._forward(step) or (None if loss_rose else self._backward(step)) or _in_loss(step, loss_rose)
        micro_step = _heaviest_micro_step(step) if found.micro_step is None else found.micro_step
        advice = _WHEN_THINNED if step.is_thinned and found.phase == "loss" else ADVICE[found.phase]
        return replace(found, advice=advice, step=step.number, micro_step=micro_step)

    def _forward(self, step: Step) -> Anomaly | None:
        rows, jump = step.rows("actv"), self.of(step, "actv")
        if rows is None:
            return None
        # A layer that grows from zero jumps all the time, by less than what it is blamed for.
        jumped = (jump > max(_CLEAR, jump.max() ** 0.25)) & ~(rows.elements <= 1)
        if not jumped.any():
            return None
        row = int(jumped.argmax())
        (module, side), size = rows.places[row], _times(jump[row])
        if side == "output":
            return rows.anomaly(row, "norm", module, f"First out of line is its output, at {size}.", "forward")
        if not module:
            return rows.anomaly(row, "norm", "", f"The model's input is {size}.", "data")
        maker = next((outer.module for outer in rows.place(row)[0].ancestors() if rows.recorded(outer)), module)
        return rows.anomaly(row, "norm", maker, f"First out of line is {rows.table.name[row]}, at {size}.", "forward")

    def _backward(self, step: Step) -> Anomaly | None:
        for kind in ("actv_grad", "grad_unreduced", "grad_reduced"):
            rows, jump = step.rows(kind), self.of(step, kind)
            if rows and (jumped := jump > max(_CLEAR, jump.max() ** 0.5)).any():
                row = int(jumped.argmax())
                module, side = rows.places[row]
                label = rows.table.name[row] if module else f"the model's {side}"
                message = f"First out of line is the gradient of {label}, at {_times(jump[row])}."
                if kind == "actv_grad" and side == "output":
                    if not module:
                        return rows.anomaly(row, "norm", "loss", message, "loss")
                    module = next((o.module for o in rows.place(row)[0].ancestors() if rows.recorded(o)), module)
                if kind == "grad_reduced" and step.distributed and step.rows("grad_unreduced"):
                    return rows.anomaly(row, "norm", module, f"{message} This rank's own was as usual.", "reduce")
                return rows.anomaly(row, "norm", module, message, "backward")
        return None


def _times(jump: float) -> str:
    return f"{jump:.3g} times its largest before"


def _in_loss(step: Step, loss_rose: bool) -> Anomaly:
    row = "loss" if loss_rose else "grad_norm"
    evidence = {"kind": "scalars", "row": row, "value": step.scalar(row)}
    message = "The step was thinned, so no layer was seen." if step.is_thinned else "No layer's output stands out."
    return Anomaly("loss", message, "loss", evidence=evidence, op="value")


def _heaviest_micro_step(step: Step) -> int | None:
    for kind in ("grad_unreduced", "actv_grad"):
        if (rows := step.rows(kind)) and "micro_step" in rows.table.keys:
            micro_steps, which = np.unique(rows.table.keys["micro_step"], return_inverse=True)
            return int(micro_steps[np.bincount(which, np.nan_to_num(rows["norm"]) ** 2).argmax()])
    return None
