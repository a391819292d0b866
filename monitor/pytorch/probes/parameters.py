"""Parameters before and after the step, their real change, and buffers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.events import Update
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import fetch_scalar
from monitor.pytorch.probe import Context, Probe, add_row, add_rows
from monitor.recording.readings import Origin, Reading, Row, UpdateDetail
from monitor.stats.sampling import UPDATE_EXACT_UP_TO, update_sample


def _with_rate(update: Update) -> list[dict[str, Any]]:
    return [
        group for group in (update.optimizer.param_groups if update.optimizer else ()) if group.get("lr") is not None
    ]


class Parameters(Probe):
    part = "parameters"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[Weight, tuple[Reading, Tensor]] = {}
        self._stateless: set[Weight] = set()
        self._samples: dict[tuple[torch.Size, torch.device], tuple[int, Tensor]] = {}

    def wanted(self) -> bool:
        return self.features.parameters or self.features.updates

    @torch.no_grad()
    def before_update(self, update: Update) -> None:
        histogram = self.features.parameters and self.context.wants_histograms()
        rows = self.context.read_each(update.weights, [w.parameter for w in update.weights], histogram=histogram)
        if self.features.parameters:
            add_rows(self.recorder.frame, "param_origin", rows.values())
        if self.features.updates:
            state = update.optimizer.state if update.optimizer else {}
            self._stateless = {weight for weight in update.weights if not state.get(weight.parameter)}
            # Backwards, since the last that were read are still in the cache.
            for weight, row in reversed(rows.items()):
                if weight.parameter.layout is torch.strided:
                    sample = self._sample(weight.parameter)
                    self._before[weight] = (row.reading, sample.clone() if sample is weight.parameter else sample)

    @torch.no_grad()
    def after_update(self, update: Update) -> None:
        frame = self.recorder.frame
        if self.features.parameters:
            rows = self.context.read_each(update.weights, [weight.parameter for weight in update.weights])
            add_rows(frame, "param_updated", rows.values())
        earlier = [(weight, *self._before.pop(weight)) for weight in update.weights if weight in self._before]
        earlier = [entry for entry in earlier if entry[1].shape == entry[0].parameter.shape]
        changes = [torch.sub(self._sample(weight.parameter), old, out=old) for weight, _, old in earlier]
        state, groups = update.optimizer.state if update.optimizer else {}, update.groups
        rates = {id(group): fetch_scalar(group["lr"]) for group in _with_rate(update)}
        for (weight, before, old), change in zip(earlier, self.meter.measure_each(changes), strict=True):
            if change:
                reading = Reading(change.source, change.row, before.shape, before.dtype)
                parameter, group = weight.parameter, groups.get(id(weight.parameter))
                detail = UpdateDetail(
                    before,
                    parameter.numel() / old.numel() if old.numel() else 1.0,
                    rates.get(id(group)),
                    0 if group is None else update.number,
                    weight in self._stateless and bool(state.get(parameter)),
                )
                frame.rows["update"].append(Row(weight.origin, weight.name, reading, detail))

    def _sample(self, values: Tensor) -> Tensor:
        """In at least float32, so that a difference is not rounded."""
        if values.numel() > UPDATE_EXACT_UP_TO:
            key = (values.shape, values.device)
            if key not in self._samples:
                run, chosen = update_sample(len(values), values.numel())
                self._samples[key] = run, torch.from_numpy(chosen).to(values.device, non_blocking=True)
            run, indices = self._samples[key]
            values = values.reshape((-1, run) if run > 1 else -1).index_select(0, indices)
        return values if values.itemsize >= 4 else values.float()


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
