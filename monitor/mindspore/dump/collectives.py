"""The end of a collective's entry. An asynchronous one's result is read when the `wait` of its handle returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mindspore import Tensor

from monitor.dumping.collector import Call
from monitor.dumping.values import as_outputs
from monitor.mindspore.dump.context import Context
from monitor.mindspore.nested import tensors_in
from monitor.recording.patches import Patch, after_wait


@dataclass(eq=False)
class _Transfer:
    call: Call
    outputs: list[Any]
    handles: list[Any]


class Transfers:
    def __init__(self, context: Context) -> None:
        self._collector = context.collector
        self._open: list[_Transfer] = []
        self._patches: dict[type, Patch] = {}
        self._after_wait = context.guard(self._waited)

    def returned(self, call: Call, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Some return their result, with or without a handle. The others write to their arguments."""
        returned = as_outputs(result)
        handles = [one for one in returned if not isinstance(one, Tensor) and hasattr(type(one), "wait")]
        written = [*args, *(value for value in kwargs.values() if tensors_in(value))]
        self._open.append(_Transfer(call, returned if tensors_in(returned) else written, handles))
        for kind in set(map(type, handles)) - set(self._patches):
            self._patches[kind] = after_wait(kind, self._after_wait)
        self._waited(None)

    def finish(self) -> None:
        """We never wait ourselves: the other rank may not have sent yet."""
        while self._open:
            self._collector.end_unawaited(self._open.pop(0).call)

    def release(self) -> None:
        while self._patches:
            self._patches.popitem()[1].remove()

    def _waited(self, handle: Any) -> None:
        for transfer in list(self._open):
            transfer.handles = [own for own in transfer.handles if own is not handle]
            if not transfer.handles:
                self._open.remove(transfer)
                self._collector.end_returned(transfer.call, transfer.outputs)
