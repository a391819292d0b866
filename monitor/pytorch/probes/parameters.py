"""Parameters before and after the step, their real change, and buffers."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from monitor.pytorch.events import Update
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import fetch_scalar
from monitor.pytorch.measure.changes import Snapshot
from monitor.pytorch.probe import Context, Probe, add_row, add_rows
from monitor.recording.readings import Origin, Reading, Row, UpdateDetail


class _Before(NamedTuple):
    rows: dict[Weight, Row]
    snapshot: Snapshot
    stateless: list[bool]


class Parameters(Probe):
    part = "parameters"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[int, _Before] = {}
        """By the optimizer's number."""

    def wanted(self) -> bool:
        return self.features.parameters or self.features.updates

    @torch.no_grad()
    def before_update(self, update: Update) -> None:
        if self.recorder.is_thinned:
            return
        histogram = self.features.parameters and self.context.wants_histograms()
        rows = self.context.read_values(update.weights, histogram)
        if self.features.parameters:
            add_rows(self.recorder.frame, "param_origin", rows.values())
        if self.features.updates:
            rows = {weight: row for weight, row in rows.items() if weight.parameter.layout is torch.strided}
            values, states = [own for weight in rows if (own := weight.values) is not None], update.states
            self._before[update.number] = _Before(rows, Snapshot(values), [not states.get(w.held) for w in rows])

    @torch.no_grad()
    def after_update(self, update: Update) -> None:
        if self.features.parameters:
            rows = self.context.read_values(update.weights)
            add_rows(self.recorder.frame, "param_updated", rows.values())
        if before := self._before.pop(update.number, None):
            self._add_changes(update, before)

    def _add_changes(self, update: Update, before: _Before) -> None:
        optimizer, rows = update.optimizer, self.recorder.frame.rows["update"]
        states, groups = update.states, optimizer.param_groups if optimizer else []
        rates = {id(group): fetch_scalar(group["lr"]) for group in groups if group.get("lr") is not None}
        found = zip(before.rows.items(), *before.snapshot.changes(self.meter), before.stateless, strict=True)
        for (weight, (origin, name, old, _)), change, sampled, was_stateless in found:
            if change:
                held = weight.held
                group = update.groups.get(id(held))
                detail = UpdateDetail(
                    old,
                    math.prod(old.shape) / sampled if sampled else 1.0,
                    rates.get(id(group)),
                    0 if group is None else update.number,
                    was_stateless and bool(states.get(held)),
                )
                rows.append(Row(origin, name, Reading(change.source, change.row, old.shape, old.dtype), detail))


class Buffers(Probe):
    part = "buffers"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites = [site for site in context.inventory.sites if site.key in context.selection.subtrees]

    def wanted(self) -> bool:
        return self.features.buffers

    def after_update(self, update: Update) -> None:
        if not update.first:
            return
        seen = set()
        for site in self._sites:
            for name, buffer in site.module._buffers.items():
                if buffer is not None and id(buffer) not in seen and not torch.nn.parameter.is_lazy(buffer):
                    seen.add(id(buffer))
                    row = self.context.read(Origin(site.vpp_stage), site.path(name), buffer)
                    add_row(self.recorder.frame, "buffer", row)
