"""Entries of module calls."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from monitor.dumping.collector import Call
from monitor.dumping.values import as_outputs
from monitor.pytorch.dump.call_sites import caller_of
from monitor.pytorch.dump.context import Context
from monitor.pytorch.dump.routes import Edges, input_edges, module_route, passed_through
from monitor.pytorch.fast_path import LiftedHooks, may_take_fast_path
from monitor.pytorch.hooks import ModuleHooks
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.private import next_node_number


@dataclass(slots=True, eq=False)
class _Visit:
    module: nn.Module
    call: Call
    edges: Edges
    input_count: int = 0
    first_node: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.visits: list[_Visit] = []


def label_of(path: str, module: nn.Module) -> str:
    kind = module.original_name if isinstance(module, torch.jit.RecursiveScriptModule) else type(module).__name__
    return f"Module.{path}.{kind}"


class ModuleCalls:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._collector = context.collector
        self._thread = _Thread()
        self._hooks: dict[nn.Module, ModuleHooks] = {}
        self._lifted: dict[nn.Module, LiftedHooks] = {}
        self._scripted: dict[nn.Module, str] = {}
        self._before, self._after = context.guard(self._enter), context.guard(self._leave)

    def attach(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        for path, module in modules:
            label = label_of(path, module)
            if isinstance(module, torch.jit.ScriptModule):
                self._scripted[module] = label
            else:
                self._hooks[module] = ModuleHooks(module, partial(self._before, module, label), self._after)
                self._hooks[module].add()
        for module in self._hooks:
            if isinstance(module, nn.TransformerEncoderLayer):
                self._lifted[module] = LiftedHooks(module, self._hooks, self._after)

    def detach(self) -> None:
        while self._lifted:
            self._lifted.popitem()[1].restore()
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._scripted.clear()

    def finish(self) -> None:
        """Ends the calls that `stop`, or an interrupt, came in the middle of."""
        while self._thread.visits:
            self._collector.end(self._thread.visits.pop().call)

    def enter_scripted(self, module: nn.Module, args: Any) -> None:
        """A scripted module takes no hooks of its own, so the global ones bring it here."""
        if self._scripted and module in self._scripted:
            self._before(module, self._scripted[module], module, args, {})

    def leave_scripted(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._scripted and module in self._scripted:
            self._after(module, args, {}, output)

    def _enter(self, own: nn.Module, label: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        collector = self._collector
        call = self._context.begin(label, caller_of(sys._getframe(1)), is_module=True)
        visit = _Visit(module, call, {})
        self._thread.visits.append(visit)
        parameters = {name: parameter for name, parameter in module._parameters.items() if parameter is not None}
        if collector.filter.input:
            collector.read(call, "input_args", args, may_change=True)
            collector.read(call, "input_kwargs", kwargs, may_change=True)
            if parameters or not module._modules:
                collector.read(call, "parameters", parameters)
        if collector.filter.backward and collector.reads and module is own:
            self._context.backward.follow_parameters(call, parameters)
        if call.backward_listed and torch.is_grad_enabled():
            inputs = tensors_in((args, kwargs))
            visit.edges, visit.input_count = input_edges(inputs), len(inputs)
        visit.first_node = next_node_number()
        if module in self._lifted and may_take_fast_path(module, (args, kwargs)):
            self._lifted[module].lift()

    def _leave(self, module: nn.Module, *arguments_and_output: Any) -> None:
        visits, output = self._thread.visits, arguments_and_output[-1]
        if not visits or visits[-1].module is not module:  # `start` came inside it, or an earlier hook raised
            return
        visit = visits.pop()
        call, made = visit.call, range(visit.first_node, next_node_number())
        self._collector.end_returned(call, as_outputs(output))
        if call.backward_listed and torch.is_grad_enabled():
            outputs, backward = tensors_in(output), self._context.backward
            if (slot := passed_through(outputs, visit.edges)) is not None:
                backward.follow_passage(call, outputs[0].grad_fn, outputs[0].output_nr, slot, visit.input_count)
            else:
                backward.follow(call, module_route(outputs, made, visit.edges, visit.input_count), made.start)
