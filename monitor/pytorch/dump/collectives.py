"""Entries of collectives and point-to-point calls. An asynchronous one's result is read when its `wait` returns."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch.distributed as dist

from monitor.pytorch.dump.apis import Api, Role, Writes
from monitor.pytorch.dump.call_sites import caller_of
from monitor.pytorch.dump.calls import ApiCalls, Running
from monitor.pytorch.dump.context import Context
from monitor.pytorch.nested import tensors_in
from monitor.recording.patches import Patch, after_wait

_BATCH = "batch_isend_irecv"
_OLDER_NAMES = ("all_gather_into_tensor", "_all_gather_base", "reduce_scatter_tensor", "_reduce_scatter_base")
"""These call a newer function, and only that reaches a mode."""


@dataclass(eq=False)
class _Transfer:
    running: Running
    calls_left: int = 1
    """A batch is one entry for several calls."""
    works: list[Any] = field(default_factory=list)
    has_unknown_work: bool = False
    """A backend that joins calls makes one work for all of them, which we first see when it is waited for."""


class Collectives:
    def __init__(self, context: Context, calls: ApiCalls) -> None:
        self._context = context
        self._calls = calls
        self._transfers: list[_Transfer] = []
        self._patch: Patch | None = None
        self._before, self._after = context.guard(self._begin), context.guard(self._returned)
        self._raised, self._after_wait = context.guard(self._abort), context.guard(self._waited)

    def run(self, api: Api, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        begun: list[_Transfer] = []
        self._before(Running(api, args, kwargs), sys._getframe(1), begun)
        try:
            work = func(*args, **kwargs)
        except BaseException as error:
            self._raised(begun, type(error))
            raise
        self._after(begun, work, bool(kwargs.get("async_op")) or api.label.endswith((".isend", ".irecv")))
        return work

    def finish(self) -> None:
        """We never wait ourselves: a second `wait` on a send or a receive hangs."""
        while self._transfers:
            if call := self._transfers.pop(0).running.call:
                self._context.collector.end_unawaited(call)

    def detach(self) -> None:
        patch, self._patch = self._patch, None
        if patch:
            patch.remove()

    def _begin(self, running: Running, frame: FrameType, begun: list[_Transfer]) -> None:
        outer, calls = _outer_function(frame), 1
        if outer and outer.f_code.co_name == _BATCH:
            batch = outer.f_locals[outer.f_code.co_varnames[0]]
            begun += [t for t in self._transfers if t.calls_left and t.running.args[0] is batch]
            running, calls = (
                Running(Api(f"Distributed.{_BATCH}", Role.COLLECTIVE, Writes.ANY), (batch,), {}),
                len(batch),
            )
        elif outer:
            running.api = replace(running.api, label=f"Distributed.{outer.f_code.co_name}")
        if not begun:
            self._calls.begin(running, frame)
            begun.append(_Transfer(running, calls))
            self._transfers += begun
        self._context.tensors.memo.expose(_tensors(running))

    def _returned(self, begun: list[_Transfer], work: Any, is_async: bool) -> None:
        for transfer in begun:
            transfer.calls_left -= 1
            if is_async:
                self._patch = self._patch or after_wait(dist.Work, self._after_wait)
                if isinstance(work, dist.Work) and type(work).__name__ != "_IllegalWork":
                    transfer.works.append(work)
                else:
                    transfer.has_unknown_work = True
        self._end_finished()

    def _abort(self, begun: list[_Transfer], error: type[BaseException]) -> None:
        for transfer in begun:
            self._transfers.remove(transfer)
            self._calls.end_raised(transfer.running, error)

    def _waited(self, work: Any) -> None:
        owners = [transfer for transfer in self._transfers if any(own is work for own in transfer.works)]
        for transfer in owners:
            transfer.works = [own for own in transfer.works if own is not work]
        if not owners and (unknown := next((t for t in self._transfers if t.has_unknown_work), None)):
            unknown.has_unknown_work = False
        self._end_finished()

    def _end_finished(self) -> None:
        for transfer in [t for t in self._transfers if not (t.calls_left or t.works or t.has_unknown_work)]:
            self._transfers.remove(transfer)
            running = transfer.running
            if running.call is not None:
                named = [value for value in running.kwargs.values() if tensors_in(value)]
                self._context.collector.end_returned(running.call, [*running.args, *named])


def _outer_function(frame: FrameType) -> FrameType | None:
    """The frame of the function that the user called, where the mode is told of another."""
    caller, inner = caller_of(frame), frame
    while inner is not caller and inner.f_back is not None:
        if inner.f_code.co_name in (_BATCH, *_OLDER_NAMES):
            return inner
        inner = inner.f_back
    return None


def _tensors(running: Running) -> list[Any]:
    return [op.tensor for op in running.args[0]] if running.api.label.endswith(_BATCH) else running.written()
