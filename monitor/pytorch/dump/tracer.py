"""All that a dump puts on torch for one step. Between `detach` and `attach` nothing of it is there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from monitor.dumping.collector import Collector
from monitor.dumping.stacks import Stacks
from monitor.pytorch.dump.context import Context
from monitor.pytorch.dump.eager import force_eager, release_eager
from monitor.pytorch.dump.every_module import EveryModule
from monitor.pytorch.dump.interception import Interception, drop_stale_modes
from monitor.pytorch.dump.modules import ModuleCalls
from monitor.pytorch.dump.saved import SavedValues
from monitor.pytorch.dump.tensors import TorchTensors
from monitor.pytorch.dump.watch import Watch
from monitor.pytorch.hooks import shield
from monitor.pytorch.inventory import Inventory
from monitor.recording.exits import close_at_exit


class Tracer:
    def __init__(self, collector: Collector, tensors: TorchTensors, stacks: Stacks, watch: Watch | None = None) -> None:
        self.context = context = Context(collector, tensors, stacks, watch)
        self.interception = Interception(context) if collector.settings.has_apis else None
        self.attached = False
        self._collector = collector
        self._modules, self._unit = ModuleCalls(context), ModuleCalls(context)
        self._every_module = EveryModule(context, self.interception, self._modules)
        self._saved = SavedValues(context)
        self._closed = False
        # `save` needs no `start`.
        self._is_debug = context.active = collector.settings.real_level == "debug"
        close_at_exit(self)

    def attach(
        self, models: Sequence[nn.Module], *, tokens: range | None = None, root: str = "", eager: bool = True
    ) -> None:
        """`root` is the path of the model within a larger one. `eager` forces compiled code to run eagerly."""
        if not (self.attached or self._closed or self._is_debug):
            self.attached = True
            self._safely(self._attach, models, tokens, root, eager)

    def detach(self) -> None:
        if self._closed:
            return
        if self.attached:
            self._safely(self._finish_calls)
            self._remove()
        self._safely(self._flush, True)

    def save(self, variable: Any, name: str, with_gradients: bool) -> None:
        self._saved.save(variable, name, with_gradients)

    def begin_unit(self, module: nn.Module, name: str) -> None:
        if self.attached:
            self.end_unit()
            self.context.apis_paused = True
            self._unit.attach([(name, module)])

    def end_unit(self) -> None:
        self._unit.detach()
        self.context.apis_paused = False

    def close(self, failure: BaseException | None = None) -> None:
        if self._closed:
            return
        was_cut_short = self.attached and failure is not None
        self._safely(self._saved.finish)
        self.detach()
        if was_cut_short:
            self._safely(self._flush, False)
        self._closed, self.context.active = True, False
        with self._collector.lock:
            self._collector.close()
        drop_stale_modes()

    def abandon(self) -> None:
        self._closed, self.context.active = True, False
        if self.attached:
            self._remove()

    def _safely(self, action: Callable[..., object], *args: Any) -> None:
        with self._collector.lock:
            shield(action, self._collector.output.fail)(*args)

    def _attach(self, models: Sequence[nn.Module], tokens: range | None, root: str, eager: bool) -> None:
        context, inventory, prefix = self.context, Inventory(models), root and f"{root}."
        self._collector.output.mark(complete=False)
        context.tensors.memo.clear()
        context.tensors.parameter_names = {
            id(value): prefix + name for name, value in inventory.named_parameters().items()
        }
        context.active = True
        if self._collector.settings.has_modules:
            inner = (site for site in inventory.sites if site.name)
            self._modules.attach((prefix + inventory.full_name(*site.key), site.module) for site in inner)
        roots = {site.module for site in inventory.sites if not site.name}
        self._every_module.attach(roots, {site.module for site in inventory.sites}, tokens)
        if self.interception:
            self.interception.attach()
        if eager:
            force_eager(self)

    def _finish_calls(self) -> None:
        self._modules.finish()
        self.context.backward.finish()
        if self.context.watch:
            self.context.watch.finish()
        if self.interception:
            self.interception.collectives.finish()

    def _remove(self) -> None:
        self.attached = self.context.active = False
        self.end_unit()
        self._modules.detach()
        self._every_module.detach()
        self.context.backward.release_parameters()
        if self.interception:
            self.interception.detach()
        release_eager(self)

    def _flush(self, complete: bool) -> None:
        self._collector.flush(wait=True)
        self._collector.output.mark(complete=complete)
