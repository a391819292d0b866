"""Follows cell calls, in Python and as graphs report them, and tells training from evaluation and recomputation."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from monitor.mindspore.arrays import executor
from monitor.mindspore.backward import in_backward
from monitor.mindspore.hooks import shield
from monitor.mindspore.meter import Sent
from monitor.mindspore.nested import tensors_in
from monitor.mindspore.probe import Context
from monitor.recording.calls import Forward, Site, Visit
from monitor.recording.nested import MAX_ITEMS
from monitor.recording.probes import AnyProbe

PART = "module calls"
_MAX_WAITING = 20_000
"""Calls from graphs that wait for their parent's end, or for gradients that may never come."""


def recomputed_block() -> FrameType | None:
    """The call of the reentrant `recompute`, or of the cell with a `bprop`, that the caller is inside."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_call_custom_bprop":
        frame = frame.f_back
    return frame


class Modes(NamedTuple):
    """Which were in train mode when a graph was compiled."""

    model: bool
    cell: bool


@dataclass(eq=False)
class _Reported:
    site: Site
    modes: Modes
    is_training: bool
    """If not, only a gradient can show that it was no evaluation."""
    inputs: list[Sent]
    outputs: list[Sent]
    token: int
    started: float
    children: list[_Reported] = field(default_factory=list)

    def is_inside(self, site: Site) -> bool:
        is_below = self.site.name.startswith(f"{site.name}.") if site.name else bool(self.site.name)
        return is_below and self.site.vpp_stage == site.vpp_stage


class ForwardTracker:
    def __init__(self, context: Context, before_forward: Callable[[], None]) -> None:
        self.latest: Forward | None = None
        self._context, self._recorder = context, context.recorder
        self._before_forward = before_forward
        self._stack: list[tuple[Site, Visit | None, Sequence[AnyProbe]]] = []
        self._first_step: int | None = None
        self._first: Site | None = None
        """Thinned steps record it too, since it gives the batch's size."""
        self._reported: list[_Reported] = []
        self._awaited: dict[int, tuple[Forward, list[Callable[[Sent], None] | None]]] = {}
        self._listeners: dict[Site, tuple[list[AnyProbe], list[AnyProbe]]] = {}
        for site in context.inventory.sites:
            probes = [probe for probe in context.probes if probe.watches(site)]
            self._listeners[site] = [probe for probe in probes if probe.watches_every_step], probes
        self._arrive = shield(context.backward.reach, partial(self._recorder.fail, "gradients"), context.on_host)

    def passes_over(self, site: Site) -> bool:
        """A thinned step has no rows for most inner calls, and need not wait for their operators."""
        is_inner = bool(self._stack) and self._stack[0][0] is not site
        return is_inner and self._recorder.is_thinned and self._first not in (None, site)

    def enter(self, site: Site, args: Any, kwargs: Any) -> None:
        if in_backward():
            self._recompute(site, "input", (args, kwargs))
            return
        self.replay_reports()
        if self._stack and self._stack[0][0] is site:
            self.unwind()
        if self._stack or executor.requires_grad() or (executor.grad_flag() and recomputed_block()):
            self._enter(site, args, kwargs)
        else:
            self._stack.append((site, None, ()))

    def leave(self, site: Site, output: Any) -> None:
        if in_backward():
            self._recompute(site, "output", output)
            return
        self.replay_reports()
        if all(call[0] is not site for call in reversed(self._stack)):  # an earlier hook raised before ours could run
            return
        while self._stack[-1][0] is not site:
            self._stack.pop()
        visit = self._leave(output)
        if visit and visit.outermost:
            for tensor in tensors_in(output):
                if tensor._requires_grad and not tensor._is_leaf:
                    tensor._grad_node.register_prehook(partial(self._reach, visit.forward))

    def unwind(self) -> None:
        """Forgets calls that never ended: MindSpore runs no hook after a KeyboardInterrupt."""
        if self._stack:
            self._stack.clear()
            self._context.emit("end_forward")

    def hear_call(self, site: Site, modes: Modes, inputs: list[Sent], outputs: list[Sent], token: int) -> None:
        """A graph reports a call at its end, so it waits for those around it, to be told in the order of Python."""
        last = self._reported[-1] if self._reported else None
        if last and last.site.vpp_stage == site.vpp_stage and last.modes.model != modes.model:
            self.replay_reports()  # training and evaluation are never one forward
        is_training = modes.cell and site.module.training
        call, waiting = _Reported(site, modes, is_training, inputs, outputs, token, time.perf_counter()), self._reported
        first = next((place for place, other in enumerate(waiting) if other.is_inside(site)), len(waiting))
        call.children, waiting[first:] = waiting[first:], []
        call.started = call.children[0].started if call.children else call.started
        if not site.name or len(waiting) > _MAX_WAITING:
            self.replay_reports()
        self._reported.append(call)

    def hear_gradient(self, gradient: Sent, token: int) -> None:
        self.replay_reports()
        place = token % MAX_ITEMS
        forward, listeners = self._awaited.get(token - place, (None, []))
        if forward and self._context.backward.reach(forward) and (listener := listeners[place]):
            listener(gradient)

    def replay_reports(self) -> None:
        if not self._reported:
            return
        calls, self._reported, shared = self._reported, [], None
        for call in calls:
            # Parts of a model that were called one by one are one forward.
            visit = self._replay(call, shared if call.site.name else None)
            shared = visit.forward if visit and call.site.name else None

    def end_step(self) -> None:
        self._awaited = {
            token: one for token, one in self._awaited.items() if one[0] is self.latest and not one[0].expired
        }

    def _reach(self, forward: Forward, _gradients: Any) -> None:
        self._arrive(forward)

    def _recompute(self, site: Site, side: str, value: Any) -> None:
        self._reported.clear()
        if self._recorder.active:
            self._context.emit("recompute", site, side, value, among=self._listeners[site][False])

    def _replay(self, call: _Reported, forward: Forward | None = None) -> Visit | None:
        self._enter(call.site, tuple(call.inputs), {}, call, forward)
        for child in call.children:
            self._replay(child)
        visit = self._leave(call.outputs[0] if len(call.outputs) == 1 else tuple(call.outputs))
        if visit:
            if len(self._awaited) > _MAX_WAITING:
                del self._awaited[next(iter(self._awaited))]
            self._awaited[call.token] = visit.forward, [output.on_gradient for output in call.outputs]
        return visit

    def _enter(
        self, site: Site, args: Any, kwargs: Any, reported: _Reported | None = None, forward: Forward | None = None
    ) -> None:
        stack, recorder = self._stack, self._recorder
        if stack:
            forward = stack[0][1].forward if stack[0][1] else None
            self._first = self._first or site
        elif forward is None:
            forward = self._start(site, reported)
        if (
            forward is None
            or PART in recorder.switched_off
            or (stack and recorder.is_thinned and site is not self._first)
        ):
            stack.append((site, None, ()))
            return
        visit = Visit(site, forward.new_origin(site, site.vpp_stage), forward, not stack)
        probes = self._listeners[site][forward.detailed] if recorder.active else ()
        stack.append((site, visit, probes))
        self._context.emit("enter", visit, args, kwargs, among=probes)

    def _leave(self, output: Any) -> Visit | None:
        _, visit, probes = self._stack.pop()
        if visit is not None:
            self._context.emit("leave", visit, output, among=probes)
            if visit.outermost:
                self._context.emit("end_forward")
                visit.forward.seen.clear()
        return visit

    def _start(self, site: Site, reported: _Reported | None) -> Forward | None:
        recorder = self._recorder
        self._before_forward()
        recorder.begin()
        if recorder.active and self._first_step is None:
            self._first_step = recorder.step
        forward = self.latest = Forward(recorder, site, recorder.features_due or recorder.step == self._first_step)
        if reported.is_training if reported else site.module.training:
            self._context.backward.confirm(forward, reported.started if reported else None)
        return forward if recorder.active else None
