"""The modules and parameters of the models, under their unwrapped names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from monitor.recording.readings import Origin
from monitor.records.description import ModuleInfo

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    module: nn.Module
    vpp_stage: int
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return self.vpp_stage, self.name

    def path(self, member: str) -> str:
        return f"{self.name}.{member}" if self.name else member


@dataclass(frozen=True, eq=False, slots=True)
class Weight:
    parameter: nn.Parameter
    origin: Origin
    """Of the rows that stand for a whole step."""
    name: str

    @property
    def trainable(self) -> bool:
        parameter = self.parameter
        return parameter.requires_grad and (type(parameter) is nn.Parameter or not nn.parameter.is_lazy(parameter))


def _unwrap(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
            continue
        children = module._modules
        inner = next((children[name] for name in _WRAPPED_CHILDREN if name in children), None)
        if inner is None:
            return module
        module = inner


class Inventory:
    """A module or parameter that is registered twice keeps its first name, as in `named_parameters()`."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models = models
        self.sites: list[Site] = []
        self.weights: list[Weight] = []
        self.modules: list[ModuleInfo] = []
        self._seen: set[int] = set()
        for stage, model in enumerate(models):
            for site in self._walk(model, stage, ""):
                self._add(site)
        self._members = self._list_members()

    def is_outdated(self) -> bool:
        """Whether a module or parameter was added, replaced or removed since the last call."""
        earlier, self._members = self._members, self._list_members()
        return self._members != earlier

    def _list_members(self) -> list[int]:
        tables = (table.values() for site in self.sites for table in (site.module._modules, site.module._parameters))
        return list(map(id, chain.from_iterable(tables)))

    @property
    def device(self) -> torch.device:
        return self.weights[0].parameter.device if self.weights else torch.device("cpu")

    def full_name(self, vpp_stage: int, name: str) -> str:
        """As in a dump, which has no column for the stage."""
        return f"{vpp_stage}.{name}" if len(self.models) > 1 else name

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {self.full_name(weight.origin.vpp_stage, weight.name): weight.parameter for weight in self.weights}

    def same_as(self, other: Inventory) -> bool:
        return self._seen == other._seen and self.modules == other.modules

    def _first_sight(self, member: object) -> bool:
        new = id(member) not in self._seen
        self._seen.add(id(member))
        return new

    def _walk(self, module: nn.Module, stage: int, name: str) -> Iterator[Site]:
        site = Site(_unwrap(module), stage, name)
        if self._first_sight(site.module):
            yield site
            for child_name, child in site.module._modules.items():
                if child is not None:
                    yield from self._walk(child, stage, site.path(child_name))

    def _add(self, site: Site) -> None:
        shapes = {}
        for name, parameter in site.module._parameters.items():
            if parameter is not None and self._first_sight(parameter):
                self.weights.append(Weight(parameter, Origin(site.vpp_stage), site.path(name)))
                shapes[name] = [] if nn.parameter.is_lazy(parameter) else list(parameter.shape)
        self.sites.append(site)
        self.modules.append(ModuleInfo(site.vpp_stage, site.name, type(site.module).__name__, shapes))
