"""A loss that has climbed and stays up, however slowly it came."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.gradient_norm import GradientNorm
from monitor.diagnosis.memory import Trail, onset, padded
from monitor.diagnosis.rule import SHOCKS, Factor, Options, Rule
from monitor.diagnosis.step import Step, total
from monitor.diagnosis.tensor_rows import TensorRows
from monitor.diagnosis.values import plain
from monitor.records.table import Floats

_WINDOW = 15
_FIRST_WINDOW = 7
_FRESH = 5
"""Steps for which the last full one can speak for thinned ones, while the loss is up."""
_ADVICE = "Go back to a checkpoint from before it began, and lower the learning rate or warm it up."


class DivergenceOptions(Options):
    factor: Factor = 1.5
    """The loss's median over 15 steps against its lowest. It must also have given back a fifth of its highest."""


class Divergence(Rule[DivergenceOptions]):
    """Harder data raises the loss too, so the gradients, updates or activations must have grown with it."""

    name = "divergence"
    Settings = DivergenceOptions
    needs = (("scalars.loss", "grad_reduced.norm"),)
    follows = SHOCKS | {"attention_collapse", "rank_collapse", "router_collapse", "dead_layer", "overflow_risk"}
    date_error = _WINDOW
    worsens = True
    sees_thinned_steps = True
    remembers = (
        "_recent",
        "_first",
        "_best",
        "_peak",
        "_noise",
        "_trail",
        "_sizes",
        "_first_update",
        "_rivals",
        "_highest_rate",
        "_rate_jump",
        "_count",
        "_norm",
    )

    def __init__(self, options: DivergenceOptions) -> None:
        super().__init__(options)
        self._recent: list[list[float]] = []
        """Loss, gradient norm and update norm of the last steps."""
        self._first: list[float] = []
        self._best: list[float] = []
        """The medians of `_recent` when that of the loss was lowest."""
        self._peak = self._noise = 0.0
        self._trail = Trail()
        self._sizes = np.zeros(0)
        """The activations' at that time."""
        self._first_update: dict[str, Any] | None = None
        self._rivals = False
        self._highest_rate, self._rate_jump = 0.0, -2 * _WINDOW
        self._count = self._steps_up = 0
        self._norm = GradientNorm()
        self._full: Step | None = None
        """The last step that was not thinned."""

    def check(self, step: Step) -> Iterator[Anomaly]:
        if len(self._recent) < _FIRST_WINDOW:
            return
        now = self._medians()
        found = self._from_the_start(now) if self._count < 4 * _WINDOW else None
        full = self._full if step.is_thinned else step
        is_up = bool(self._best) and self._is_up(now)
        climb = self._climb(step, full, now) if is_up and full else None
        self.wants_rows = is_up and not climb and not (full and step.number - full.number < _FRESH)
        self._steps_up = self._steps_up + 1 if climb else 0
        # Below the untrained model's loss it may be a bump that passes.
        if found := found or (climb if self._steps_up > _WINDOW or now[0] >= self._peak else None):
            yield replace(found, advice=_ADVICE, severity="error")

    def learn(self, step: Step) -> None:
        loss, rate = step.scalar("loss"), step.scalar("lr") or 0.0
        if rate > 3 * self._highest_rate > 0:
            self._rate_jump = step.number
        self._highest_rate = max(self._highest_rate, rate)
        self._norm.learn(step)
        full = self._full = self._full if step.is_thinned else step
        if full is None:
            return
        values = [loss or 0.0, self._norm.of(step) or full.gradient_norm or 0.0, total(full.dense("update", "norm"))]
        if step.skipped or not all(map(math.isfinite, values)) or (loss is None and self._peak):
            return
        self._rivals = self._rivals or values[0] < 0 or step.takes_turns
        self._recent = [*self._recent[1 - _WINDOW :], values]
        self._count += 1
        if self._count == 1:
            self._first, self._peak = values, values[0]
        if self._first_update is None and self._count < _FIRST_WINDOW:
            self._first_update = _oversized_update(step)
        if len(self._recent) == _WINDOW:
            now = self._medians()
            if self._count % 3 == 0:
                self._trail.add(step.number - _WINDOW // 2, np.log(np.maximum(now, 1e-300)))
            if not self._best or (now[0] < self._best[0] if self._peak else self._count < 4 * _WINDOW):
                self._peak = self._peak if self._best else max(self._peak, now[0])
                self._best, self._sizes = now, full.dense("actv", "rms")
                self._noise = median(abs(b[0] - a[0]) for a, b in pairwise(self._recent))

    def _medians(self) -> list[float]:
        return [median(column) for column in zip(*self._recent, strict=True)]

    def _from_the_start(self, now: list[float]) -> Anomaly | None:
        first, lowest = self._first[0], min(values[0] for values in self._recent[-_FIRST_WINDOW + 1 :])
        if self._first_update is None or self._rivals or not (now[0] > 2 * first and lowest > 1.3 * first > 0):
            return None
        found = Anomaly(**self._first_update)
        return replace(found, message=f"The loss rose from {first:.4g} to about {now[0]:.4g}. {found.message}")

    @property
    def _has_loss(self) -> bool:
        return self._peak > 0 and not self._rivals

    def _is_up(self, now: list[float]) -> bool:
        best = self._best
        if not self._has_loss:
            return now[1] > 1000 * max(best[1], self._first[1]) > 0
        return now[0] >= self.options.factor * best[0] and now[0] - best[0] >= max(0.2 * self._peak, 3 * self._noise)

    def _climb(self, step: Step, full: Step, now: list[float]) -> Anomaly | None:
        best, has_loss, updates = self._best, self._has_loss, full.rows("update")
        rows, sizes = full.rows("actv"), full.dense("actv", "rms")
        growth = np.nan_to_num(sizes / padded(self._sizes, len(sizes)), posinf=0)[rows.slots] if rows else np.zeros(1)
        unstable = now[1] > 3 * best[1] > 0 or now[2] > 3 * best[2] > 0 or growth.max() > 5
        if has_loss and not (unstable or now[0] > 3 * self._peak):
            return None
        which, label = (0, "loss") if has_loss else (1, "gradient norm")
        message = f"The median {label} of {_WINDOW} steps has climbed from {best[which]:.4g} to {now[which]:.4g}."
        began = self._onset(step, which, now)[0]
        if abs(began - self._rate_jump) <= _WINDOW and now[2] > best[2] > 0 and updates:
            return replace(self._blame_updates(step, updates, message, now, began), step=self._rate_jump)
        if now[2] > 3 * best[2] > 0 and growth.max() < 3 * now[2] / best[2] and updates:
            return self._blame_updates(step, updates, message, now, began)
        if rows is None or growth.max() < 3:
            evidence = {"kind": "scalars", "row": "loss" if has_loss else "grad_norm", "value": now[which]}
            return Anomaly("loss", message, "loss", evidence=evidence, step=began, op="value")
        row = int((growth > max(3 * 0.99, growth.max() ** 0.5)).argmax())
        module = rows.places[row][0]
        message += f" The first tensor that grew with it is {rows.table.name[row]}, {growth[row]:.3g}-fold."
        return replace(rows.anomaly(row, "norm", module, message, "forward"), step=began, micro_step=None)

    def _onset(self, step: Step, which: int, now: list[float]) -> tuple[int, int]:
        """A median stands for the middle of its window."""
        steps, values = self._trail.of(which) if len(self._trail.steps) else (np.zeros(0), np.zeros(0))
        middle = step.number - 1 - _WINDOW // 2
        earlier = steps < middle
        return onset(np.append(steps[earlier], middle), np.append(values[earlier], math.log(now[which])))

    def _blame_updates(self, step: Step, rows: TensorRows, message: str, now: list[float], loss_began: int) -> Anomaly:
        (began, foot), growth = self._onset(step, 2, now), now[2] / self._best[2]
        row = int(_large_ratios(rows).argmax())
        message += f" The updates have grown {growth:.3g}-fold; this parameter's are the largest for its size."
        found = rows.anomaly(row, "norm", rows.table.name[row], message, "update")
        return replace(found, step=began if foot else loss_began)


def _large_ratios(rows: TensorRows) -> Floats:
    """Update over weight; 0 for the smaller half of the parameters, which are mostly biases."""
    return np.where(rows.elements >= np.median(rows.elements), np.nan_to_num(rows["ratio"]), 0)


def _oversized_update(step: Step) -> dict[str, Any] | None:
    rows = step.rows("update")
    if rows is None:
        return None
    ratio = _large_ratios(rows)
    if np.count_nonzero(ratio > 0.2) <= 0.25 * len(rows):
        return None
    row = int((ratio > 0.5 * ratio.max()).argmax())
    message = f"Already its update was {ratio[row]:.2g} of the weight's norm."
    return plain(vars(replace(rows.anomaly(row, "ratio", rows.table.name[row], message, "update"), step=step.number)))
