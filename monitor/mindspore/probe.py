"""What the probes have to work with in MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from monitor.config.selection import Selection
from monitor.mindspore.backward import Backward
from monitor.mindspore.hooks import Hook, shield
from monitor.mindspore.inventory import Inventory, Weight
from monitor.mindspore.meter import Meter
from monitor.mindspore.optimizers import Update
from monitor.recording.probes import BaseContext, BaseProbe
from monitor.recording.readings import Origin, Row


class Probe(BaseProbe["Context", Update]):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.meter = context.meter

    def hook(self, callback: Hook) -> Hook:
        """For the probe's own hooks."""
        return shield(callback, partial(self.context.fail, self), self.context.on_host)

    def arrive(self, weight: Weight, gradient: Any) -> None:
        """A backward's own gradient of a weight."""

    def reduced(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A `DistributedGradReducer` has run."""


class Context(BaseContext):
    def __init__(self, backward: Backward, inventory: Inventory, selection: Selection, on_host: bool) -> None:
        super().__init__(backward.recorder, selection)
        self.backward, self.inventory, self.on_host = backward, inventory, on_host
        self.meter = Meter(self.recorder.settings.eps, self._unreadable)
        self._chosen = {weight for weight in inventory.weights if weight.key in selection.parameters}

    def chosen(self, update: Update) -> list[Weight]:
        """Those of its weights that the config has rows for. The others are watched only for their stable rank."""
        return [weight for weight in update.weights if weight in self._chosen]

    def read(self, origin: Origin, name: str, value: Any, scale: float = 1.0, histogram: bool = False) -> Row | None:
        """The row's `detail` holds the bin counts, where a histogram is asked for."""
        reading = self.meter.measure(value, scale)
        return reading and Row(origin, name, reading, self.meter.count_bins(value, scale) if histogram else None)

    def read_each(
        self, weights: Sequence[Weight], values: dict[Weight, Any], histogram: bool = False
    ) -> dict[Weight, Row]:
        rows = ((w, self.read(w.origin, w.name, values[w], 1.0, histogram)) for w in weights if w in values)
        return {weight: row for weight, row in rows if row}

    def _unreadable(self, value: Any) -> None:
        reason = "Such a tensor is packed, holds no data, or has a dynamic shape in a graph."
        self.recorder.notice(f"some tensors of {value.dtype}", reason)
