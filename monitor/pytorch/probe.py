"""What the probes have to work with in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

from torch import Tensor

from monitor.config.selection import Selection
from monitor.pytorch.backward import BackwardTracker
from monitor.pytorch.compiled.regions import Regions
from monitor.pytorch.events import Update
from monitor.pytorch.hooks import Hook, shield
from monitor.pytorch.inventory import Inventory, Weight
from monitor.pytorch.measure import Meter, Scale, cuda
from monitor.pytorch.measure.batches import Batch
from monitor.pytorch.stacks import is_a
from monitor.recording.probes import BaseContext, BaseProbe, add_rows
from monitor.recording.readings import Block, Origin, Row, many
from monitor.recording.recorder import Recorder
from monitor.records.table import Floats

_ORIGIN, _NAME, _PARAMETER = map(attrgetter, ("origin", "name", "parameter"))


class Probe(BaseProbe["Context", Update]):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.meter = context.meter

    def hook(self, callback: Callable[..., object]) -> Hook:
        """For the probe's own hooks."""
        return shield(callback, partial(self.context.fail, self))


class Context(BaseContext):
    def __init__(self, recorder: Recorder, inventory: Inventory, selection: Selection, main_grad: bool | None) -> None:
        super().__init__(recorder, selection)
        self.inventory = inventory
        self.weights = [w for w in inventory.weights if (w.origin.vpp_stage, w.name) in selection.parameters]
        self.has_homes = any(weight.home for weight in self.weights)
        self.meter = Meter(recorder.settings.eps, self._unreadable)
        self.backward = BackwardTracker(recorder, self.emit)
        self.regions = Regions(recorder, inventory)
        self._main_grad = main_grad

    def quietly(self, callback: Callable[[], None]) -> None:
        shield(callback, lambda _: None)()

    def gradient_of(self, weight: Weight) -> Tensor | None:
        if weight.home:
            return weight.home.gradient() if weight.home.held is not None else None
        main_grad = None if self._main_grad is False else getattr(weight.parameter, "main_grad", None)
        return weight.parameter.grad if main_grad is None else main_grad

    def main_gradient_of(self, weight: Weight) -> Tensor | None:
        return None if self._main_grad is False or weight.home else getattr(weight.parameter, "main_grad", None)

    def values_of(self, weights: Sequence[Weight]) -> tuple[Sequence[Weight], list[Tensor]]:
        """The weights that are in memory, and their values."""
        if not self.has_homes:
            return weights, list(map(_PARAMETER, weights))
        found = {weight: values for weight in weights if (values := weight.values) is not None}
        if len(found) < len(weights):
            self.recorder.notice("weights that are swapped out", "Their values are not in memory at the step.")
        return list(found), list(found.values())

    def block_of(self, weights: Sequence[Weight], batch: Batch, values: Floats | None = None) -> Block:
        """A row for each weight: the batch's own statistics, unless `values` are given."""
        origins, names = list(map(_ORIGIN, weights)), list(map(_NAME, weights))
        values = self.meter.measure_batch(batch) if values is None else values
        return Block(origins, names, batch.layout.shapes, batch.layout.dtype_names, values)

    def record(self, kind: str, weights: Sequence[Weight], tensors: Sequence[Tensor]) -> None:
        """Adds a row for a tensor of each weight."""
        if batch := self.meter.batch(tensors):
            self.recorder.frame.blocks[kind].append(self.block_of(weights, batch))
        else:
            add_rows(self.recorder.frame, kind, self.read_each(weights, tensors).values())

    def read(
        self, origin: Origin, name: str, tensor: Tensor, scale: Scale = 1.0, histogram: bool = False
    ) -> Row | None:
        """The row's `detail` holds the bin counts, where a histogram is asked for."""
        reading = self.meter.measure(tensor, scale)
        if reading is None:
            return None
        return Row(origin, name, reading, self.meter.count_bins(tensor, scale) if histogram else None)

    def read_each(
        self, weights: Sequence[Weight], tensors: Sequence[Tensor], scale: Scale = 1.0, histogram: bool = False
    ) -> dict[Weight, Row]:
        """As `read`, for a tensor of each weight."""
        readings = self.meter.measure_each(tensors, scale)
        counts: Iterable[Any] = repeat(None)
        if histogram:
            counts = self.meter.count_bins_each([seen and t for t, seen in zip(tensors, readings, strict=True)], scale)
        rows = many(Row, map(_ORIGIN, weights), map(_NAME, weights), readings, counts)
        return {weight: row for weight, row in zip(weights, rows, strict=True) if row.reading}

    def _unreadable(self, tensor: Tensor) -> None:
        if is_a(tensor, "DTensor"):
            self.recorder.notice("DTensors that are partial sums", "Their values take communication to know.")
        elif cuda.is_capturing(tensor.device):
            self.recorder.notice("what runs in a CUDA graph", "Its replays call no hooks.")
        else:
            self.recorder.notice(
                f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device.type}",
                "Such a tensor is wrapped, packed or holds no data, so its elements cannot be read.",
            )
