"""Entries of the calls of cells and APIs."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import mindspore as ms
from mindspore import Tensor

from monitor.dumping.collector import Call
from monitor.dumping.risks import LEAST_RISK
from monitor.dumping.values import as_outputs
from monitor.mindspore.arrays import executor
from monitor.mindspore.dump.apis import Api
from monitor.mindspore.dump.cells import OPTIMIZERS, children, label_of, named_cells, own_parameters
from monitor.mindspore.dump.collectives import Transfers
from monitor.mindspore.dump.context import Context
from monitor.mindspore.dump.routes import Routes, Source, passed_through, route_of
from monitor.mindspore.nested import tensors_in


@dataclass(slots=True, eq=False)
class Running:
    subject: Any
    """An `Api`, or a cell."""
    args: Any
    kwargs: dict[str, Any]
    call: Call | None = None
    sources: list[Source] | None = None
    """None where its backward is not followed."""
    first_node: int = 0


@dataclass
class _Thread(threading.local):
    in_api: bool = False
    cells: list[Running] = field(default_factory=list)


class Calls:
    """Told of every call, through `begin` and then `end` or `raised`."""

    def __init__(self, context: Context) -> None:
        self.extra_apis = context.collector.settings.extra_apis
        self.has_apis = context.collector.settings.has_apis
        self.unit: tuple[Any, str] | None = None
        """A cell that is dumped under a name of the user's, and its label."""
        self._context, self._collector = context, context.collector
        self._least_risk = LEAST_RISK[context.collector.settings.risk_level]
        self._thread, self._routes, self._transfers = _Thread(), Routes(), Transfers(context)
        self._outer_backward = context.backward_number()
        self._before_api, self._before_cell = context.guard(self._begin_api), context.guard(self._begin_cell)
        self._after, self._after_raising = context.guard(self._end), context.guard(self._end_raised)
        self.follow(())

    @property
    def takes_apis(self) -> bool:
        return self.has_apis and not (self._thread.in_api or self._context.apis_paused)

    def follow(self, models: Sequence[Any]) -> None:
        self._home = threading.get_ident()
        self._cells = {id(cell): (cell, label_of(path, cell)) for path, cell in named_cells(models)}
        self._roots = set(map(id, models))

    def finish(self) -> None:
        self._transfers.finish()
        for running in reversed(self._thread.cells):
            if running.call is not None:
                self._collector.end(running.call)
                running.call = None

    def release(self) -> None:
        self._transfers.release()
        self.follow(())

    def begin(self, subject: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Running | None:
        thread, is_cell = self._thread, type(subject) is not Api
        # Other threads, such as a data loader's, count only inside the model.
        is_member = is_cell and (id(subject) in self._cells or not self._cells)
        if not (is_member or thread.cells or threading.get_ident() == self._home):
            return None
        running = Running(subject, args, kwargs)
        if is_cell:
            if id(subject) in self._roots:
                self._context.start_token()
            self._before_cell(running, caller)
            thread.cells.append(running)
        elif not self.takes_apis:
            return None
        else:
            self._before_api(running, caller)
            thread.in_api = True
        return running

    def end(self, running: Running, result: Any) -> None:
        try:
            if running.call is not None and running.call.kept:
                self._context.settle()
        except BaseException as error:
            self.raised(running, error)
            raise
        self._leave(running)
        self._after(running, result)

    def raised(self, running: Running, error: BaseException) -> None:
        self._leave(running)
        self._after_raising(running, type(error))

    def _leave(self, running: Running) -> None:
        if type(running.subject) is Api:
            self._thread.in_api = False
        else:
            self._thread.cells.pop()

    def _begin_api(self, running: Running, caller: FrameType) -> None:
        api, given = running.subject, (*running.args, *running.kwargs.values())
        # A cast to half precision can overflow, so no risk level leaves it out.
        if api.risk < self._least_risk and not any(one is ms.float16 for one in given):
            self._collector.next_number(api.label)
        else:
            self._open(running, api.label, caller)

    def _begin_cell(self, running: Running, caller: FrameType) -> None:
        cell, collector = running.subject, self._collector
        if self.unit and self.unit[0] is cell:
            label = self.unit[1]
        elif collector.settings.has_modules and id(cell) in self._cells and id(cell) not in self._roots:
            label = self._cells[id(cell)][1]
        else:
            return
        call, parameters = self._open(running, label, caller), own_parameters(cell)
        if collector.filter.input and (parameters or not children(cell)):
            collector.read(call, "parameters", parameters, may_change=True)
        if collector.filter.backward and collector.reads:
            self._context.backward.follow_parameters(call, parameters)

    def _open(self, running: Running, label: str, caller: FrameType) -> Call:
        context, collector = self._context, self._collector
        stack = context.stacks.take(caller)
        if any(isinstance(outer.subject, OPTIMIZERS) for outer in self._thread.cells):
            stack = replace(stack, pseudo_parent="optimizer")
        elif label.endswith(".clip_by_global_norm"):
            stack = replace(stack, pseudo_parent="clip_grad")
        is_recompute = context.backward_number() != self._outer_backward and executor.requires_grad()
        is_cell = type(running.subject) is not Api
        call = running.call = collector.begin(label, stack, is_module=is_cell, is_recompute=is_recompute)
        if collector.filter.input:
            collector.read(call, "input_args", running.args, may_change=True)
            collector.read(call, "input_kwargs", running.kwargs, may_change=True)
        if call.backward_listed and executor.enable_grad():
            running.sources = self._routes.sources(tensors_in((running.args, running.kwargs)))
            running.first_node = self._routes.next_node
        return call

    def _end(self, running: Running, result: Any) -> None:
        call, api = running.call, running.subject
        if call is None:
            return
        if not call.is_module and api.communicates:
            self._transfers.returned(call, running.args, running.kwargs, result)
        else:
            if result is None and not call.is_module and api.in_place and running.args:
                result = running.args[0]
            is_unread = not call.is_module and api.unread_output
            self._collector.end_returned(call, as_outputs(result, Tensor if is_unread else None))
        if (inputs := running.sources) is not None:
            self._follow(call, inputs, self._routes.sources(tensors_in(result)), running.first_node)

    def _follow(self, call: Call, inputs: list[Source], outputs: list[Source], first_node: int) -> None:
        backward = self._context.backward
        if call.is_module and (slot := passed_through(inputs, outputs)) is not None:
            backward.follow_passage(call, outputs[0].node, outputs[0].position, slot, len(inputs))
        else:
            backward.follow(call, route_of(inputs, outputs, first_node, is_cell=call.is_module), first_node)

    def _end_raised(self, running: Running, error: type[BaseException]) -> None:
        if running.call is not None:
            self._collector.end_raised(running.call, error)
