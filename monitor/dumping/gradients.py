"""Backward entries, from hooks on the nodes that a route names. No node is added, so sums keep their order.

The nodes of both frameworks have `register_hook`, `register_prehook` and `_sequence_nr`.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from monitor.dumping.collector import Call
from monitor.dumping.context import Context
from monitor.dumping.routes import Port, Route
from monitor.dumping.values import NULL
from monitor.dumping.watch import Watch
from monitor.recording.patches import Handle

Tensor = Any
Gradients = Sequence[Tensor]


@dataclass(slots=True, eq=False)
class _Tap:
    """Holds no node, since a node holds it."""

    forward: Call
    first_node: int
    order: int
    route: Route
    summed: set[int]
    nodes: int
    """An API's entry ends when this many have run. 0 for a module, whose entry waits for all inside it."""
    backwards: int = 0


@dataclass(slots=True, eq=False)
class _Open:
    call: Call
    thread: int
    nodes_left: int
    sides: dict[str, list[str]]
    arrived: set[int] = field(default_factory=set)
    sums: dict[int, Tensor] = field(default_factory=dict)
    own_sums: set[int] = field(default_factory=set)
    """The first piece of a sum is autograd's, and must not be changed."""


class BackwardEntries:
    def __init__(self, context: Context, watch: Watch | None = None) -> None:
        self._context = context
        self._collector = context.collector
        guard = context.guard
        self._watch = watch
        self._order = itertools.count()
        self._open: dict[int, dict[_Tap, _Open]] = {}
        """By graph task."""
        self._parameter_calls: dict[int, dict[str, Call]] = {}
        self._parameter_hooks: dict[tuple[str, int], tuple[Handle, Tensor]] = {}
        self._on_node, self._on_parameter = guard(self._node_ran), guard(self._parameter_gradient)
        self._on_passage, self._on_end = guard(self._passed), guard(self._end_task)
        self._on_node_start = guard(lambda tap, number, _gradients: self._state(tap, number))
        self.on_gradients: Callable[[Call, int, Tensor], None] | None = None
        """Told of each gradient that arrives at a call."""

    def follow(self, forward: Call, route: Route, first_node: int) -> None:
        if not route.ports:
            return
        summed, ports = route.summed_slots(), dict(route.ports)
        route.ports.clear()
        tap = _Tap(forward, first_node, next(self._order), route, summed, 0 if forward.is_module else len(ports))
        for node, (arriving, leaving) in ports.items():
            node.register_hook(partial(self._on_node, tap, node._sequence_nr(), arriving, leaving))
            if self._watch and not forward.is_module:
                node.register_prehook(partial(self._on_node_start, tap, node._sequence_nr()))

    def follow_passage(self, forward: Call, node: Any, position: int, slot: int, input_count: int) -> None:
        """For a module that made no node: its entry shows the whole gradient of the tensor that it passed on."""
        tap = _Tap(forward, 0, next(self._order), Route(1, input_count), set(), 1)
        node.register_prehook(partial(self._on_passage, tap, node._sequence_nr(), position, slot))

    def follow_parameters(self, forward: Call, parameters: dict[str, Any]) -> None:
        context = self._context
        trainable = {name: parameter for name, parameter in parameters.items() if context.needs_gradient(parameter)}
        for name, parameter in trainable.items():
            if (key := (forward.label, id(parameter))) not in self._parameter_hooks:
                hook = context.hook_tensor(parameter, self._on_parameter, forward, name, len(trainable))
                self._parameter_hooks[key] = (hook, parameter)

    def finish(self) -> None:
        """Ends what a backward that raised has left open."""
        for task in list(self._open):
            self._end_task(task)

    def release_parameters(self) -> None:
        while self._parameter_hooks:
            self._parameter_hooks.popitem()[1][0].remove()

    def _task(self) -> int:
        task = self._context.backward_number()
        if task not in self._open:
            self._open[task], self._parameter_calls[task] = {}, {}
            self._context.after_backward(partial(self._on_end, task))
        return task

    def _state(self, tap: _Tap, number: int) -> tuple[dict[_Tap, _Open], _Open]:
        opened, thread = self._open[self._task()], threading.get_ident()
        # A thread runs nodes from the newest to the oldest, so every call that began after this one is done.
        if done := [other for other, state in opened.items() if other.first_node > number and state.thread == thread]:
            self._close(opened, done)
        return opened, opened.get(tap) or self._begin(opened, tap, thread)

    def _node_ran(
        self, tap: _Tap, number: int, arriving: list[Port], leaving: list[Port], results: Gradients, given: Gradients
    ) -> None:
        opened, state = self._state(tap, number)
        if state.call.content is not None:
            for port in arriving:
                if port.slot not in state.arrived and (gradient := _at(port, given)) is not None:
                    state.arrived.add(port.slot)
                    self._read(state, "input", port.slot, gradient)
                    if self.on_gradients:
                        self.on_gradients(tap.forward, port.slot, gradient)
            for port in leaving if "output" in state.sides else ():
                if (gradient := _at(port, results)) is None:
                    continue
                if port.slot in tap.summed:
                    self._add(state, port.slot, gradient)
                else:
                    self._read(state, "output", port.slot, gradient)
        state.nodes_left -= 1
        if not state.nodes_left:
            self._close(opened, [tap])

    def _add(self, state: _Open, slot: int, gradient: Tensor) -> None:
        total = state.sums.get(slot)
        state.sums[slot] = self._context.add_gradients(total, gradient, owns_total=slot in state.own_sums)
        if total is not None:
            state.own_sums.add(slot)

    def _passed(self, tap: _Tap, number: int, position: int, slot: int, gradients: Gradients) -> None:
        self._node_ran(tap, number, [Port(0, position)], [Port(slot, position)], gradients, gradients)

    def _begin(self, opened: dict[_Tap, _Open], tap: _Tap, thread: int) -> _Open:
        call, chosen = self._collector.begin_backward(tap.forward, tap.backwards), self._collector.filter
        tap.backwards += 1
        state = opened[tap] = _Open(call, thread, tap.nodes, {})
        if chosen.input:
            state.sides["input"] = [NULL] * tap.route.inputs
        if chosen.output:
            state.sides["output"] = [NULL] * tap.route.outputs
        if self._watch and call.kept and not call.is_module:
            self._watch.before(call)
        return state

    def _read(self, state: _Open, side: str, slot: int, gradient: Tensor) -> None:
        if side in state.sides:
            state.sides[side][slot] = self._collector.describe(state.call, gradient, (side, slot), may_change=True)

    def _close(self, opened: dict[_Tap, _Open], taps: list[_Tap]) -> None:
        for tap in sorted(taps, key=lambda tap: (-tap.first_node, tap.order)):
            state = opened.pop(tap)
            if self._watch and state.call.kept and not state.call.is_module:
                self._watch.after(state.call)
            for slot, total in state.sums.items():
                self._read(state, "output", slot, total)
            if (content := state.call.content) is not None:
                for side, slots in state.sides.items():
                    content[side] = f"[{', '.join(slots)}]"
                if tap.route.composite:
                    content["composite"] = "true"
            self._collector.end(state.call)

    def _parameter_gradient(self, forward: Call, name: str, count: int, gradient: Tensor | None) -> None:
        collector, calls = self._collector, self._parameter_calls[self._task()]
        if forward.label not in calls:
            calls[forward.label] = collector.begin_parameter_gradients(forward)
        call = calls[forward.label]
        if call.content is not None:
            call.content[name] = f"[{collector.describe(call, gradient, (name,), may_change=True)}]"
            if len(call.content) == count:
                collector.end(calls.pop(forward.label))

    def _end_task(self, task: int) -> None:
        for call in self._parameter_calls.pop(task, {}).values():
            self._collector.end(call)
        opened = self._open.pop(task, {})
        self._close(opened, list(opened))


def _at(port: Port, gradients: Gradients) -> Tensor | None:
    gradient = gradients[port.position]
    return gradient if gradient is None or port.shape is None else gradient.detach().reshape(port.shape)
