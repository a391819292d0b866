"""Values that the user saves at the level debug, and their gradients."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from monitor.dumping.collector import Call
from monitor.dumping.values import Describer, Keys
from monitor.pytorch.dump.context import Context


@dataclass(eq=False)
class _Gradients:
    call: Call
    slots: dict[Keys, dict[str, Any]] = field(default_factory=dict)
    """Of the tensors whose gradients are still to come, their places in the entry."""
    handles: list[RemovableHandle] = field(default_factory=list)


class SavedValues:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._collector = context.collector
        self._waiting: list[_Gradients] = []
        self.save = context.guard(self._save)
        self._on_gradient = context.guard(self._arrive)

    def finish(self) -> None:
        while self._waiting:
            self._end(self._waiting[0])

    def _save(self, variable: Any, name: str, with_gradients: bool) -> None:
        collector, stack = self._collector, self._context.stacks.take(sys._getframe())
        self._context.tensors.memo.clear()  # no call was seen since the last value
        number = collector.next_number(name)
        if collector.filter.forward:
            call = collector.begin_saved(name, number, stack)
            call.content = collector.describe(call, variable, ())
            collector.end(call)
        if with_gradients and collector.filter.backward:
            gradients = _Gradients(collector.begin_saved(f"{name}_grad", number, stack))
            gradients.call.content = Describer(self._context.tensors, partial(self._hook, gradients)).describe(variable)
            self._waiting.append(gradients)

    def _hook(self, gradients: _Gradients, tensor: Any, path: Keys) -> dict[str, Any]:
        slot: dict[str, Any] = {"type": "pending"}
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            gradients.slots[path] = slot
            hook: Any = partial(self._on_gradient, gradients, path)
            hook.__torch_unserializable__ = True
            gradients.handles.append(tensor.register_hook(hook))
        return slot

    def _arrive(self, gradients: _Gradients, path: Keys, gradient: Tensor | None) -> None:
        if gradient is not None and (slot := gradients.slots.pop(path, None)) is not None:
            self._context.tensors.memo.clear()
            slot["gradient"] = self._collector.describe(gradients.call, gradient, path)
            if not gradients.slots:
                self._end(gradients)

    def _end(self, gradients: _Gradients) -> None:
        self._waiting.remove(gradients)
        gradients.slots.clear()
        for handle in gradients.handles:
            handle.remove()
        gradients.call.content = _gradients_only(gradients.call.content)
        self._collector.end(gradients.call)


def _gradients_only(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_gradients_only, value))
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("type"), str):
        return value.get("gradient")
    return {key: _gradients_only(item) for key, item in value.items()}
