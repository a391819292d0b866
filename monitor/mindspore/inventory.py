"""The cells and parameters of the models, under their unwrapped names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mindspore import Parameter, nn

from monitor.recording.calls import Site
from monitor.recording.readings import Origin
from monitor.records.description import ModuleInfo, Shard

_WRAPPERS = ("WithLossCell", "_OutputTo16", "_OutputTo32")
"""MindSpore's own, which keep the model as `_backbone`."""
_STATISTICS = ("moving_", "running_", "num_batches_tracked")
"""Normalisation layers keep their buffers as parameters."""


@dataclass(frozen=True, eq=False, slots=True)
class Weight:
    parameter: Parameter
    origin: Origin
    name: str
    site: Site
    shape: tuple[int, ...]

    @property
    def key(self) -> tuple[int, str]:
        return self.origin.vpp_stage, self.name


def _unwrap(cell: nn.Cell) -> nn.Cell:
    if isinstance(cell, nn.TrainOneStepCell):
        return _unwrap(cell.network)
    is_wrapper = any(
        kind.__name__ in _WRAPPERS and kind.__module__.startswith("mindspore.") for kind in type(cell).mro()
    )
    return _unwrap(cell._backbone) if is_wrapper else cell


class Inventory:
    """A cell or parameter that is registered twice keeps its first name, as in `parameters_and_names()`."""

    def __init__(self, models: Sequence[nn.Cell]) -> None:
        self.models = models
        self.sites: list[Site] = []
        self.weights: list[Weight] = []
        self.buffers: list[Weight] = []
        self.modules: list[ModuleInfo] = []
        self.shards: list[Shard] = []
        self._seen: dict[int, Any] = {}
        for stage, model in enumerate(models):
            self._walk(model, stage, "")
        self._members = self._list_members()

    def is_outdated(self) -> bool:
        """Whether a cell or parameter was added, replaced or removed since the last call."""
        earlier, self._members = self._members, self._list_members()
        return earlier != self._members

    def same_as(self, other: Inventory) -> bool:
        return self._seen.keys() == other._seen.keys() and self.modules == other.modules

    def _list_members(self) -> list[int]:
        cells = (site.module for site in self.sites)
        return [id(one) for cell in cells for one in chain(cell._cells.values(), cell._params.values())]

    def _is_new(self, member: Any) -> bool:
        if member is None or id(member) in self._seen:
            return False
        self._seen[id(member)] = member
        return True

    def _walk(self, wrapped: nn.Cell, stage: int, name: str) -> None:
        cell = _unwrap(wrapped)
        if not self._is_new(cell):
            return
        site, shapes = Site(cell, stage, name), dict[str, list[int]]()
        for own, tensor in (*cell._params.items(), *cell._buffers.items()):
            if self._is_new(tensor):
                is_buffer = own in cell._buffers or (own.startswith(_STATISTICS) and not tensor.requires_grad)
                weight = Weight(tensor, Origin(stage), site.path(own), site, tuple(tensor.shape))
                (self.buffers if is_buffer else self.weights).append(weight)
                shapes |= {} if is_buffer else {own: list(tensor.shape)}
        self.sites.append(site)
        self.modules.append(ModuleInfo(stage, name, type(cell).__name__, shapes))
        for own, child in cell._cells.items():
            if child is not None:
                self._walk(child, stage, site.path(own))
