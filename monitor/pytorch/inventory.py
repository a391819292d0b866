"""The modules and parameters of the models, under their unwrapped names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from monitor.pytorch.private import lacks
from monitor.pytorch.stacks import Home, Homes, find_homes, is_a
from monitor.recording.calls import Site
from monitor.recording.readings import Origin
from monitor.records.description import ModuleInfo, Shard

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "DeepSpeedEngine", "_BaseDataParallel", "Float16Module")
"""They keep the model as `module`."""


@dataclass(frozen=True, eq=False, slots=True)
class Weight:
    parameter: nn.Parameter
    origin: Origin
    """Of the rows that stand for a whole step."""
    name: str
    home: Home | None = None
    """Where a training stack keeps it."""

    @property
    def held(self) -> Tensor | None:
        """What an optimizer holds for it on this rank."""
        return self.parameter if self.home is None else self.home.held

    @property
    def values(self) -> Tensor | None:
        """This rank's elements of it."""
        home = self.home
        return self.parameter if home is None else None if home.held is None else home.cut(home.held)

    @property
    def trainable(self) -> bool:
        parameter = self.parameter
        return parameter.requires_grad and (type(parameter) is nn.Parameter or not nn.parameter.is_lazy(parameter))


def _unwrap(module: nn.Module) -> nn.Module:
    while True:
        children = module._modules
        names = ("module",) if "module" in children and is_a(module, *_WRAPPERS) else _WRAPPED_CHILDREN
        inner = next((children[name] for name in names if name in children), None)
        if inner is None:
            return module
        module = inner


def _is_flat(parameter: nn.Parameter) -> bool:
    """FSDP's buffer, which stands for several parameters."""
    return getattr(parameter, "_is_flat_param", False)


class Inventory:
    """A module or parameter that is registered twice keeps its first name, as in `named_parameters()`."""

    def __init__(self, models: Sequence[nn.Module], homes: Homes | None = None) -> None:
        self.models = models
        self.sites: list[Site] = []
        self.weights: list[Weight] = []
        self.modules: list[ModuleInfo] = []
        self._seen: set[int] = set()
        self._homes: set[Home | None] = set()
        for stage, model in enumerate(models):
            for site in self._walk(model, stage, ""):
                self._add(site, homes)
        self._members = self._list_members()
        self.why_no_weights: str | None = None

    @classmethod
    def with_homes(cls, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> Inventory:
        """Without weights where a stack's layout is not the one we know, since a part would pass for the whole."""
        try:
            return cls(models, find_homes(models, optimizers))
        except AttributeError as error:
            inventory = cls(models)
            inventory.weights, inventory.why_no_weights = [], lacks(f"{type(error.obj).__name__}.{error.name}")
            return inventory

    def is_outdated(self) -> bool:
        """Whether a module or parameter was added, replaced or removed since the last call."""
        earlier, self._members = self._members, self._list_members()
        return self._members != earlier

    def _list_members(self) -> list[int]:
        tables = (table.values() for site in self.sites for table in (site.module._modules, site.module._parameters))
        return list(map(id, chain.from_iterable(tables)))

    @property
    def device(self) -> torch.device:
        if self.weights:
            return self.weights[0].parameter.device
        return next((one.device for model in self.models for one in model.parameters()), torch.device("cpu"))

    def full_name(self, vpp_stage: int, name: str) -> str:
        """As in a dump, which has no column for the stage."""
        return f"{vpp_stage}.{name}" if len(self.models) > 1 else name

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {self.full_name(weight.origin.vpp_stage, weight.name): weight.parameter for weight in self.weights}

    @property
    def shards(self) -> list[Shard]:
        """Of the parameters that are not whole on this rank."""
        homes = ((weight, weight.home) for weight in self.weights if weight.home and not weight.home.is_whole)
        return [Shard(w.origin.vpp_stage, w.name, home.part, home.elements) for w, home in homes if home.elements]

    def same_as(self, other: Inventory) -> bool:
        return self._seen == other._seen and self.modules == other.modules

    def _first_sight(self, member: object) -> bool:
        new = id(member) not in self._seen
        self._seen.add(id(member))
        return new

    def _first_in_flat(self, flat: nn.Parameter, home: Home | None) -> bool:
        self._seen.add(id(flat))
        is_new = home not in self._homes
        self._homes.add(home)
        return is_new

    def _walk(self, module: nn.Module, stage: int, name: str) -> Iterator[Site]:
        site = Site(_unwrap(module), stage, name)
        if self._first_sight(site.module):
            yield site
            for child_name, child in site.module._modules.items():
                if child is not None:
                    yield from self._walk(child, stage, site.path(child_name))

    def _add(self, site: Site, homes: Homes | None) -> None:
        shapes = {}
        own: dict[str, tuple[nn.Parameter, Home | None]] = {
            name: (parameter, None)
            for name, parameter in site.module._parameters.items()
            if parameter is not None and (homes is None or not _is_flat(parameter))
        }
        for name, (parameter, home) in {**own, **(homes or {}).get(site.module, {})}.items():
            if self._first_in_flat(parameter, home) if home and _is_flat(parameter) else self._first_sight(parameter):
                self.weights.append(Weight(parameter, Origin(site.vpp_stage), site.path(name), home))
                shapes[name] = list(home.shape if home else () if nn.parameter.is_lazy(parameter) else parameter.shape)
        self.sites.append(site)
        self.modules.append(ModuleInfo(site.vpp_stage, site.name, type(site.module).__name__, shapes))
