"""Parameters before and after the step, their real change, and buffers."""

from __future__ import annotations

import torch
from torch import Tensor

from monitor.pytorch.events import Update
from monitor.pytorch.inventory import Weight
from monitor.pytorch.probe import Context, Probe, add_row
from monitor.recording.readings import Origin, Reading, Row, UpdateDetail
from monitor.stats.sampling import UPDATE_EXACT_UP_TO, UPDATE_SAMPLE, spread


class Parameters(Probe):
    part = "parameters"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[Weight, tuple[Reading, Tensor]] = {}
        self._samples: dict[tuple[int, torch.device], Tensor] = {}

    def wanted(self) -> bool:
        return self.features.parameters or self.features.updates

    @torch.no_grad()
    def before_update(self, update: Update) -> None:
        histogram = self.features.parameters and self.context.wants_histograms()
        for weight in update.weights:
            parameter = weight.parameter
            row = self.context.read(Origin(weight.vpp_stage), weight.name, parameter, histogram=histogram)
            if self.features.parameters:
                add_row(self.recorder.frame, "param_origin", row)
            if self.features.updates and row and parameter.layout is torch.strided:
                sample = self._sample(parameter)
                self._before[weight] = (row.reading, sample.clone() if sample is parameter else sample)

    @torch.no_grad()
    def after_update(self, update: Update) -> None:
        frame = self.recorder.frame
        for weight in update.weights:
            origin, parameter = Origin(weight.vpp_stage), weight.parameter
            if self.features.parameters:
                add_row(frame, "param_updated", self.context.read(origin, weight.name, parameter))
            before, old = self._before.pop(weight, (None, None))
            if before is None or old is None or before.shape != parameter.shape:
                continue
            if change := self.meter.measure(torch.sub(self._sample(parameter), old, out=old)):
                reading = Reading(change.source, change.row, before.shape, before.dtype)
                detail = UpdateDetail(before, parameter.numel() / old.numel() if old.numel() else 1.0)
                frame.rows["update"].append(Row(origin, weight.name, reading, detail))

    def _sample(self, values: Tensor) -> Tensor:
        """In at least float32, so that a difference is not rounded."""
        size = values.numel()
        if size > UPDATE_EXACT_UP_TO:
            key = (size, values.device)
            if key not in self._samples:
                self._samples[key] = torch.from_numpy(spread(size, UPDATE_SAMPLE)).to(values.device, non_blocking=True)
            values = values.reshape(-1).index_select(0, self._samples[key])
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
