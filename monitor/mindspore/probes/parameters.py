"""Parameters before and after the step, their real change, and buffers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from monitor.mindspore.inventory import Weight
from monitor.mindspore.optimizers import Update
from monitor.mindspore.probe import Context, Probe
from monitor.recording.probes import add_rows
from monitor.recording.readings import Reading, Row, UpdateDetail


class Parameters(Probe):
    part = "parameters"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[Weight, tuple[Row, Any]] = {}

    def wanted(self) -> bool:
        return self.features.parameters or self.features.updates

    def before_update(self, update: Update) -> None:
        if self.recorder.is_thinned:
            return
        histogram = self.features.parameters and self.context.wants_histograms()
        rows = self.context.read_each(self.context.chosen(update), update.values, histogram)
        if self.features.parameters:
            add_rows(self.recorder.frame, "param_origin", rows.values())
        if self.features.updates:
            self._before = {weight: (row, self._sample(update, weight)) for weight, row in rows.items()}

    def after_update(self, update: Update) -> None:
        if self.features.parameters:
            rows = self.context.read_each(self.context.chosen(update), update.values)
            add_rows(self.recorder.frame, "param_updated", rows.values())
        before, self._before = self._before, {}
        for weight, ((origin, name, old, _), earlier) in before.items():
            now = self._sample(update, weight) if weight in update.values else None
            if earlier is None or now is None or tuple(now.shape) != tuple(earlier.shape):
                continue
            with np.errstate(all="ignore"):
                change = self.meter.measure(now - earlier)
            if change:
                place = update.place_of(weight)
                optimizer = None if place is None else update.optimizer
                group = optimizer.group_of[place or 0] if optimizer else None
                rate = update.rates[group] if group is not None and update.rates else None
                number = optimizer.number if optimizer else 0
                detail = UpdateDetail(old, math.prod(old.shape) / now.size if now.size else 1.0, rate, number, False)
                reading = Reading(change.source, change.row, old.shape, old.dtype)
                self.recorder.frame.rows["update"].append(Row(origin, name, reading, detail))

    def _sample(self, update: Update, weight: Weight) -> Any:
        return update.samples[weight].elements if update.samples else self.meter.sample(update.values[weight])


class Buffers(Probe):
    part = "buffers"

    def wanted(self) -> bool:
        return self.features.buffers

    def after_update(self, update: Update) -> None:
        if update.first:
            self.recorder.frame.rows["buffer"] += self.context.read_each(list(update.buffers), update.buffers).values()
