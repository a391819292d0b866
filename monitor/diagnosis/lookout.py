"""Between two samples of attention, guesses from cheap numbers whether its logits have come near their limit."""

from __future__ import annotations

import numpy as np

from monitor.diagnosis.memory import Remembers, padded
from monitor.diagnosis.step import Step, module_of
from monitor.records.table import Floats

_WORTH_A_TREND = 0.2


def _safe_growth(nearness: float) -> float:
    """Logits go with the square of q and k, and we look at half their limit."""
    return max((0.5 / nearness) ** 0.5, 1.25) if 0 < nearness < 1 else np.nan


class Lookout(Remembers):
    remembers = ("actv", "param_origin", "_nearness", "_step", "_due")

    def __init__(self) -> None:
        self.actv, self.param_origin = np.zeros(0), np.zeros(0)
        """By slot, the sizes at which to look."""
        self._nearness = np.zeros(0)
        self._step = 0
        self._due: float | None = None
        """When the logits' own trend reaches the limit."""

    def sees_danger(self, step: Step) -> bool:
        for kind in ("actv", "param_origin"):
            if len(limits := getattr(self, kind)):
                sizes = step.dense(kind, "rms")
                if (sizes > padded(limits, len(sizes))).any():
                    return True
        return self._due is not None and step.number >= self._due

    def reset(self, step: Step, kind: str, nearness: Floats) -> None:
        """`nearness` is each head's largest logit over its limit."""
        pace = np.log(nearness / padded(self._nearness, len(nearness))) / (step.number - self._step)
        left = (-np.log(nearness) / pace)[(nearness > _WORTH_A_TREND) & (nearness < 1) & (pace > 0)]
        self._due = step.number + max(float(left.min()), 5) if len(left) else None
        self._nearness, self._step = nearness, step.number
        nearest: dict[tuple[int, str], float] = {}
        for (stage, name, _), near in zip(step.labels(kind), nearness.tolist(), strict=True):
            nearest[stage, name] = max(nearest.get((stage, name), 0), near if near > 0 else 0)
        self.actv, self.param_origin = _projection_limits(step, nearest), _weight_limits(step, nearest)


def _projection_limits(step: Step, nearest: dict[tuple[int, str], float]) -> Floats:
    """For the outputs of an attention module's children that take its own input."""
    rows, sizes = step.rows("actv"), step.dense("actv", "rms")
    growth = np.full(len(sizes), np.nan)
    if rows:
        norms = rows["norm"]
        for row, (module, side) in enumerate(rows.places):
            parent = rows.stages[row], module_of(module)
            if side == "output" and parent in nearest and norms[row - 1] == norms[step.call_order.get(parent, row)]:
                growth[rows.slots[row]] = _safe_growth(nearest[parent])
    return np.where(sizes > 0, sizes * growth, np.nan)


def _weight_limits(step: Step, nearest: dict[tuple[int, str], float]) -> Floats:
    """For weights that the module applies itself, as `nn.MultiheadAttention` does."""
    labels, sizes = step.labels("param_origin"), step.dense("param_origin", "rms")
    growth = [
        _safe_growth(nearest.get((stage, module_of(name)), 0) * ("bias" not in name)) for stage, name, _ in labels
    ]
    return np.where(sizes > 0, sizes * growth, np.nan)
