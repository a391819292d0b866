"""Parameters before and after the step, their real change, and buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from monitor.pytorch.events import Update
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import fetch_scalar
from monitor.pytorch.measure.changes import Snapshot
from monitor.pytorch.probe import Context, Probe
from monitor.recording.probes import add_row, add_rows
from monitor.recording.readings import Block, Origin, Reading, Row, UpdateDetail, Updates


class _Before(NamedTuple):
    weights: Sequence[Weight]
    measured: Block | list[Row]
    snapshot: Snapshot
    stateless: list[bool]


class Parameters(Probe):
    part = "parameters"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[int, _Before] = {}
        """By the optimizer's number."""
        self._states: dict[int, int] = {}
        """By the optimizer's number, how many parameters had a state before its last step."""
        self._faults = 0

    def wanted(self) -> bool:
        return self.features.parameters or self.features.updates

    def start_backward(self) -> None:
        self._faults = self.meter.faults  # those of the forward may be a mask's

    @torch.no_grad()
    def before_update(self, update: Update) -> None:
        self._before.pop(update.number, None)  # from a step that raised
        had, self._states[update.number] = self._states.get(update.number, 0), len(update.states)
        # A lost state, and a weight that was spoilt before the update, show in this step alone.
        if self.recorder.is_thinned and len(update.states) >= had and self.meter.faults == self._faults:
            return
        context, frame = self.context, self.recorder.frame
        histogram = self.features.parameters and context.wants_histograms()
        weights, values = context.values_of(update.weights)
        batch = self.meter.batch(values)
        measured: Block | list[Row]
        if batch:
            measured = context.block_of(weights, batch)
            if self.features.parameters:
                frame.blocks["param_origin"].append(measured)
            if histogram:
                counted = zip(measured.rows(), self.meter.count_bins_each(values), strict=True)
                frame.rows["histogram_param_origin"] += [row._replace(detail=counts) for row, counts in counted]
        else:
            rows = context.read_each(weights, values, histogram=histogram)
            if self.features.parameters:
                add_rows(frame, "param_origin", rows.values())
            weights, values = context.values_of([w for w in rows if w.parameter.layout is torch.strided])
            measured = [rows[weight] for weight in weights]
        if self.features.updates:
            states = update.states
            stateless = [not states.get(weight.held) for weight in weights]
            self._before[update.number] = _Before(weights, measured, Snapshot(values, batch), stateless)

    @torch.no_grad()
    def after_update(self, update: Update) -> None:
        if self.features.parameters:
            self.context.record("param_updated", *self.context.values_of(update.weights))
        if before := self._before.pop(update.number, None):
            self._add_changes(update, before)

    def _add_changes(self, update: Update, before: _Before) -> None:
        weights, measured, snapshot, stateless = before
        frame, states = self.recorder.frame, update.states
        all_groups = update.optimizer.param_groups if update.optimizer else []
        rates = {id(group): fetch_scalar(group["lr"]) for group in all_groups if group.get("lr") is not None}
        groups = [update.groups.get(id(weight.held)) for weight in weights]
        columns = (
            [rates.get(id(group)) for group in groups],
            [0 if group is None else update.number for group in groups],
            [was and bool(states.get(weight.held)) for weight, was in zip(weights, stateless, strict=True)],
        )
        together = snapshot.together
        changes = together.changes(self.meter.batch(snapshot.tensors), self.meter) if together else None
        if together and changes is not None and isinstance(measured, Block):
            updates = Updates(measured.values, together.layout.work[2] / together.plan.sizes, *columns)
            frame.blocks["update"].append(measured._replace(values=changes, updates=updates))
            return
        found = snapshot.changes(self.meter)
        rows = measured.rows() if isinstance(measured, Block) else measured
        for (origin, name, old, _), change, sampled, *rest in zip(rows, *found, *columns, strict=True):
            if change:
                detail = UpdateDetail(old, math.prod(old.shape) / sampled if sampled else 1.0, *rest)
                reading = Reading(change.source, change.row, old.shape, old.dtype)
                frame.rows["update"].append(Row(origin, name, reading, detail))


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
        seen, found = set(), {}
        for site in self._sites:
            for name, buffer in site.module._buffers.items():
                if buffer is not None and id(buffer) not in seen and not torch.nn.parameter.is_lazy(buffer):
                    seen.add(id(buffer))
                    found[site, name] = buffer
        origins, names = [Origin(site.vpp_stage) for site, _ in found], [site.path(name) for site, name in found]
        if batch := self.meter.batch(list(found.values())):
            layout, values = batch.layout, self.meter.measure_batch(batch)
            self.recorder.frame.blocks["buffer"].append(
                Block(origins, names, layout.shapes, layout.dtype_names, values)
            )
        else:
            for origin, path, buffer in zip(origins, names, found.values(), strict=True):
                add_row(self.recorder.frame, "buffer", self.context.read(origin, path, buffer))
