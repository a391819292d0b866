"""All that a dump puts on torch for one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from monitor.dumping import tracer
from monitor.dumping.collector import Collector
from monitor.dumping.stacks import Stacks
from monitor.dumping.watch import Watch
from monitor.pytorch.dump.apis import Api, Writes
from monitor.pytorch.dump.context import Context
from monitor.pytorch.dump.eager import force_eager, release_eager
from monitor.pytorch.dump.every_module import EveryModule
from monitor.pytorch.dump.interception import Interception, drop_stale_modes
from monitor.pytorch.dump.modules import ModuleCalls
from monitor.pytorch.dump.tensors import TorchTensors
from monitor.pytorch.inventory import Inventory


class Tracer(tracer.Tracer):
    context: Context

    def __init__(self, collector: Collector, tensors: TorchTensors, stacks: Stacks, watch: Watch | None = None) -> None:
        context = Context(collector, tensors, stacks, watch)
        super().__init__(context)
        self.interception = Interception(context) if collector.settings.has_apis else None
        self._modules, self._unit = ModuleCalls(context), ModuleCalls(context)
        self._every_module = EveryModule(context, self.interception, self._modules)

    def begin_unit(self, module: nn.Module, name: str) -> None:
        if self.attached:
            self.end_unit()
            self.context.apis_paused = True
            self._unit.attach([(name, module)])

    def end_unit(self) -> None:
        self._unit.detach()
        self.context.apis_paused = False

    def close(self, failure: BaseException | None = None) -> None:
        if not self._closed:
            super().close(failure)
            drop_stale_modes()

    def run_registered(self, label: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.interception is None:
            return function(*args, **kwargs)
        return self.interception.run(Api(label, writes=Writes.ANY), function, args, kwargs)

    def _attach(self, models: Sequence[nn.Module], root: str = "", eager: bool = True) -> None:
        """`root` is the path of the model within a larger one. `eager` forces compiled code to run eagerly."""
        context, inventory, prefix = self.context, Inventory(models), root and f"{root}."
        context.tensors.memo.clear()
        context.tensors.parameter_names = {
            id(value): prefix + name for name, value in inventory.named_parameters().items()
        }
        context.active = True
        if self._collector.settings.has_modules:
            inner = (site for site in inventory.sites if site.name)
            self._modules.attach((prefix + inventory.full_name(*site.key), site.module) for site in inner)
        roots = {site.module for site in inventory.sites if not site.name}
        self._every_module.attach(roots, {site.module for site in inventory.sites})
        if self.interception:
            self.interception.attach()
        if eager:
            force_eager(self)

    def _finish_calls(self) -> None:
        self._unit.finish()
        self._modules.finish()
        self.context.backward.finish()
        if self.context.watch:
            self.context.watch.finish()
        if self.interception:
            self.interception.collectives.finish()

    def _remove(self) -> None:
        self._modules.detach()
        self._every_module.detach()
        self.context.backward.release_parameters()
        if self.interception:
            self.interception.detach()
        release_eager(self)
