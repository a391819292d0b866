"""Values that the user saves at the level debug, and their gradients."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from monitor.dumping.collector import Call
from monitor.dumping.context import Context
from monitor.dumping.values import NULL, Describer, Keys
from monitor.recording.patches import Handle, remove_all

_SLOT = "\1"  # JSON text never holds one


@dataclass(eq=False)
class _Gradients:
    call: Call
    template: str = ""
    """The entry's text, with a `_SLOT` for each tensor that needs a gradient."""
    slots: list[str | None] = field(default_factory=list)
    handles: list[Handle] = field(default_factory=list)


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

    def _save(self, variable: Any, name: str, with_value: bool, with_gradients: bool) -> None:
        collector, stack = self._collector, self._context.stacks.take(sys._getframe())
        self._context.forget_statistics()  # no call was seen since the last value
        number = collector.next_number(name)
        if with_value and collector.filter.forward:
            call = collector.begin_saved(name, number, stack)
            call.content = collector.describe(call, variable, ())
            collector.end(call)
        if with_gradients and collector.filter.backward:
            gradients = _Gradients(collector.begin_saved(f"{name}_grad", number, stack))
            shape_only = Describer(self._context.tensors, partial(self._hook, gradients), only_tensors=True)
            gradients.template = shape_only.describe(variable)
            self._waiting.append(gradients)

    def _hook(self, gradients: _Gradients, tensor: Any, path: Keys) -> str:
        if not self._context.needs_gradient(tensor):
            return NULL
        hook = self._context.hook_tensor(tensor, self._on_gradient, gradients, len(gradients.slots), path)
        gradients.handles.append(hook)
        gradients.slots.append(None)
        return _SLOT

    def _arrive(self, gradients: _Gradients, slot: int, path: Keys, gradient: Any) -> None:
        if gradient is not None and gradients.slots[slot] is None:
            self._context.forget_statistics()
            gradients.slots[slot] = self._collector.describe(gradients.call, gradient, path)
            if all(gradients.slots):
                self._end(gradients)

    def _end(self, gradients: _Gradients) -> None:
        self._waiting.remove(gradients)
        remove_all(gradients.handles)
        start, *rest = gradients.template.split(_SLOT)
        filled = (f"{text or NULL}{after}" for text, after in zip(gradients.slots, rest, strict=True))
        gradients.call.content = start + "".join(filled)
        self._collector.end(gradients.call)
