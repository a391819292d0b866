"""Makes one step's entries of what graphs report.

Gradients come one tensor at a time, and nothing says which is a call's last. So they wait until the graph has run.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from monitor.dumping.collector import Call, Collector
from monitor.dumping.stacks import Stack
from monitor.dumping.values import NULL, Keys, object_text
from monitor.mindspore.dump.graph.cells import GraphCell
from monitor.mindspore.dump.graph.events import Event, Outline, filled, tensor_paths
from monitor.mindspore.dump.tensors import HostTensor
from monitor.recording.patches import Patch

_NO_STACK = Stack((), None)
_GRADIENT_OF = {"output": "input", "input": "output"}
"""The side of a backward entry that holds the gradients of each side of the forward call."""


@dataclass(slots=True, eq=False)
class _Visit:
    call: Call
    subject: int
    around: _Visit | None
    paths: dict[str, list[Keys]]
    """Of the tensors of each side."""
    backwards: int = 0


@dataclass(slots=True, eq=False)
class _Gradients:
    call: Call
    texts: dict[tuple[str, Keys], str] = field(default_factory=dict)
    outline: Outline = ()
    """Of a saved value."""


class GraphEntries:
    def __init__(self, collector: Collector, cells: Mapping[int, GraphCell]) -> None:
        self.collector, self.cells = collector, cells
        self._eager_modules = collector.thread.modules
        self._queue: deque[tuple[Event, list[Call]]] = deque()
        self._open: list[_Visit] = []
        self._visits: dict[int, _Visit] = {}
        self._backward: dict[_Visit, _Gradients] = {}
        self._saved: dict[int, _Gradients] = {}
        self._parameters: dict[int, dict[str, HostTensor]] = {}
        self._first_visits: dict[int, _Visit] = {}
        self._ended_at: dict[_Visit, int] = {}
        self._clock = itertools.count()
        self._end = collector.end
        self._patch = Patch(collector, "end", self._end_eager_call)

    def hear(self, event: Event) -> None:
        """It never waits for the lock, whose holder may be waiting for this graph."""
        if self.collector.lock.acquire(blocking=False):
            try:
                self._queue.append((event, self._eager_modules[-1:]))
                self._drain()
            finally:
                self.collector.lock.release()
        else:
            self._queue.append((event._replace(arrays=list(map(np.array, event.arrays))), self._eager_modules[-1:]))

    def settle(self) -> None:
        """For when no graph is running."""
        with self.collector.lock:
            self._drain()
            try:
                self._write_gradients()
            except Exception as error:
                self.collector.output.fail(error)

    def close(self) -> None:
        self.settle()
        with self.collector.lock:
            self._patch.remove()
            for gradients in self._saved.values():
                self._write_saved(gradients)

    def _end_eager_call(self, call: Call) -> None:
        if self._queue or self._ended_at or self._parameters:
            self.settle()
        self._end(call)

    def _drain(self) -> None:
        thread = self.collector.thread
        own_modules = thread.modules
        while self._queue:
            event, eager = self._queue.popleft()
            thread.modules = eager + [visit.call for visit in self._open]
            try:
                if self.collector.is_open:
                    getattr(self, f"_on_{event.site.kind}")(event)
            except Exception as error:
                self.collector.output.fail(error)
            finally:
                thread.modules = own_modules

    def _value(self, event: Event, where: str) -> Any:
        arrays = iter(event.arrays)

        def leaf(outline: Outline, _: Keys) -> HostTensor | None:
            if outline[0] == "unknown":
                why = "its shape is dynamic, or the compiler does not know its type"
                self.collector.output.gap("unknown", f"A value of {where} is left out: {why}.")
                return None
            _, dtype, shape = outline
            return HostTensor(next(arrays).reshape(shape) if math.prod(shape) else np.empty(shape, np.float32), dtype)

        return filled(event.site.outline, leaf)

    def _on_enter(self, event: Event) -> None:
        collector, subject = self.collector, event.site.subject
        cell = self.cells[subject]
        call = collector.begin(cell.label, cell.stack, is_module=True, is_recompute=bool(self._backward))
        paths = {"input": tensor_paths(event.site.outline[:3])}
        visit = _Visit(call, subject, self._open[-1] if self._open else None, paths)
        self._open.append(visit)
        if call.backward_listed:
            self._visits[event.call] = visit
        self._first_visits.setdefault(subject, visit)
        if collector.filter.input and call.content is not None:
            args, kwargs, values = self._value(event, call.name)
            collector.read(call, "input_args", args, may_change=True)
            collector.read(call, "input_kwargs", kwargs, may_change=True)
            parameters = dict(zip(cell.parameters, values, strict=False))
            for name, value in parameters.items():
                value.parameter = f"{cell.path}.{name}"
            if parameters or not cell.cell.cells():
                collector.read(call, "parameters", parameters, may_change=True)

    def _on_leave(self, event: Event) -> None:
        if not self._open or self._open[-1].subject != event.site.subject:
            return
        visit = self._open.pop()
        visit.paths["output"] = tensor_paths(event.site.outline)
        if self.collector.filter.output and visit.call.content is not None:
            output = self._value(event, visit.call.name)
            self.collector.read(visit.call, "output", output if isinstance(output, list) else [output], may_change=True)
        self._end(visit.call)

    def _on_gradient(self, event: Event) -> None:
        collector, (kind, _, _, path) = self.collector, event.site
        if (visit := self._visits.get(event.call)) is None:
            return
        if visit not in self._backward:
            self._backward[visit] = _Gradients(collector.begin_backward(visit.call, visit.backwards))
            visit.backwards += 1
        self._touch(visit)
        call, side = self._backward[visit].call, _GRADIENT_OF[kind]
        if call.content is not None and getattr(collector.filter, side):
            slot, value = (side, visit.paths[kind].index(path)), self._value(event, call.name)
            self._backward[visit].texts[kind, path] = collector.describe(call, value, slot, may_change=True)

    _on_input = _on_output = _on_gradient

    def _on_parameter(self, event: Event) -> None:
        """Each branch and loop around a use of the parameter sends its share. The last to come is the whole."""
        subject, (name,) = event.site.subject, event.site.path
        if subject in self._first_visits and self.collector.filter.backward and self.collector.reads:
            if self._first_visits[subject] not in self._ended_at:
                self._touch(self._first_visits[subject])
            gradient = self._value(event, name)
            self._parameters.setdefault(subject, {})[name] = HostTensor(np.array(gradient.array), gradient.dtype)

    def _touch(self, visit: _Visit | None) -> None:
        """A cell's backward ends after those of the cells in it."""
        while visit:
            self._ended_at[visit], visit = next(self._clock), visit.around

    def _write_gradients(self) -> None:
        collector = self.collector
        while self._open:  # the graph raised
            self._end(self._open.pop().call)
        ended_at, self._ended_at = self._ended_at, {}
        backward, self._backward = self._backward, {}
        parameters, self._parameters = self._parameters, {}
        for visit in sorted(ended_at, key=ended_at.__getitem__):
            if self._first_visits.get(visit.subject) is visit and visit.subject in parameters:
                call, totals = collector.begin_parameter_gradients(visit.call), parameters[visit.subject]
                for name in self.cells[visit.subject].parameters if call.content is not None else ():
                    if name in totals:
                        call.content[name] = f"[{collector.describe(call, totals[name], (name,))}]"
                self._end(call)
            if gradients := backward.get(visit):
                for kind, side in _GRADIENT_OF.items() if gradients.call.content is not None else ():
                    if getattr(collector.filter, side):
                        texts = (gradients.texts.get((kind, path), NULL) for path in visit.paths[kind])
                        gradients.call.content[side] = f"[{', '.join(texts)}]"
                self._end(gradients.call)
        for subject in parameters:
            del self._first_visits[subject]

    def _on_save(self, event: Event) -> None:
        collector, (name,) = self.collector, event.site.path
        call = collector.begin_saved(name, collector.next_number(name), _NO_STACK)
        if collector.filter.forward:
            call.content = collector.describe(call, self._value(event, call.name), ())
            self._end(call)

    def _on_save_grad(self, event: Event) -> None:
        collector, (name,) = self.collector, event.site.path
        call = collector.begin_saved(f"{name}_grad", collector.next_number(name), _NO_STACK)
        if collector.filter.backward:
            self._saved[event.call] = _Gradients(call, outline=event.site.outline)

    def _on_saved(self, event: Event) -> None:
        if gradients := self._saved.get(event.call):
            call, path = gradients.call, event.site.path[1:]
            gradients.texts["", path] = self.collector.describe(call, self._value(event, call.name), path)
            if len(gradients.texts) == len(tensor_paths(gradients.outline)):
                self._write_saved(self._saved.pop(event.call))

    def _write_saved(self, gradients: _Gradients) -> None:
        gradients.call.content = _text(filled(gradients.outline, lambda _, path: (gradients.texts.get(("", path)),)))
        self._end(gradients.call)


def _text(value: Any) -> str:
    """Of containers whose tensors are texts, each in a tuple."""
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return object_text({str(key): _text(item) for key, item in value.items()})
    return (value[0] if isinstance(value, tuple) else None) or NULL
