"""Forward entries of API calls."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from monitor.dumping.collector import Call
from monitor.dumping.risks import LEAST_RISK
from monitor.dumping.values import as_outputs
from monitor.pytorch.dump.apis import Api, Writes
from monitor.pytorch.dump.call_sites import arguments_at, caller_of, label_at
from monitor.pytorch.dump.context import Context
from monitor.pytorch.dump.routes import api_route
from monitor.pytorch.hooks import Hook
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.private import next_node_number

_CASTS = ("Tensor.to", "Tensor.type", "Tensor.type_as")


@dataclass(slots=True, eq=False)
class Running:
    api: Api
    args: Any
    kwargs: dict[str, Any]
    call: Call | None = None
    first_node: int = 0

    def written(self) -> list[Tensor]:
        writes, kwargs = self.api.writes, self.kwargs
        if writes is Writes.ANY:
            return tensors_in((self.args, kwargs))
        found = tensors_in(kwargs["out"]) if "out" in kwargs else []
        if writes is Writes.FIRST or kwargs.get("inplace"):
            found += tensors_in(self.args[0] if self.args else kwargs)
        return found


class ApiCalls:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._collector = context.collector
        self._least_risk = LEAST_RISK[context.collector.settings.risk_level]
        self._before, self._after, self._raised = map(context.guard, (self.begin, self._end, self.end_raised))
        self._watch = context.watch and (context.guard(context.watch.before), context.guard(context.watch.after))

    def run(self, api: Api, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        running = Running(api, args, kwargs)
        self._before(running, sys._getframe(1))
        if self._watch and running.call and running.call.kept:
            func = partial(_between, *self._watch, running.call, func)
        try:
            result = func(*args, **kwargs)
        except BaseException as error:
            self._raised(running, type(error))
            raise
        self._after(running, result)
        return result

    def begin(self, running: Running, frame: FrameType) -> None:
        api, context = running.api, self._context
        caller = caller_of(frame)
        # Neither the gradient that a backward starts from, nor its operators as they pass a user's dispatch mode.
        if caller.f_code.co_filename == torch.autograd.__file__ or caller.f_code.co_name == "__torch_dispatch__":
            return
        label = label_at(api, caller)
        if api.risk < self._least_risk and not _narrows(running):
            self._collector.next_number(label)
            return
        call = running.call = context.begin(label, caller)
        if call.content is not None and self._collector.filter.input:
            args, kwargs = arguments_at(api, caller, running.args, running.kwargs)
            may_change = api.writes is not Writes.NOTHING or bool(kwargs)
            self._collector.read(call, "input_args", args, may_change=may_change)
            self._collector.read(call, "input_kwargs", kwargs, may_change=may_change)
        if context.on_call:
            context.on_call(call, running.args, running.kwargs, running.written())
        running.first_node = next_node_number()

    def end_raised(self, running: Running, error: type[BaseException]) -> None:
        self._context.tensors.memo.forget(running.written())
        if running.call is not None:
            self._collector.end_raised(running.call, error)

    def _end(self, running: Running, result: Any) -> None:
        api, call = running.api, running.call
        made = range(running.first_node, next_node_number())
        if api.writes is not Writes.NOTHING or running.kwargs:
            self._context.tensors.memo.forget(running.written())
        if call is None:
            return
        if result is None and api.writes is not Writes.NOTHING and running.args:
            result = running.args[0]
        self._collector.end_returned(call, as_outputs(result, Tensor if api.unread_output else None))
        if made and call.backward_listed and torch.is_grad_enabled():
            route = api_route(tensors_in(result), made, is_linear=api.label == "Functional.linear")
            self._context.backward.follow(call, route, made.start)


def _between(before: Hook, after: Hook, call: Call, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before(call)
    try:
        return func(*args, **kwargs)
    finally:
        after(call)


def _narrows(running: Running) -> bool:
    """A cast to half precision can overflow, so no risk level leaves it out."""
    if running.api.label not in _CASTS:
        return False
    targets = [getattr(value, "dtype", value) for value in (*running.args[1:], *running.kwargs.values())]
    return any(target is torch.float16 for target in targets) and running.args[0].dtype is not torch.float16
