"""Follows module calls, and tells training from evaluation and from recomputation."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from monitor.pytorch.backward import NO_TASK, inside_custom_function
from monitor.pytorch.compiled.call_hooks import CallHooks
from monitor.pytorch.compiled.runtime import Flags, Traced
from monitor.pytorch.compiled.tracing import can_observe_graphs
from monitor.pytorch.fast_path import LiftedHooks, may_take_fast_path
from monitor.pytorch.hooks import shield
from monitor.pytorch.private import MODULE_CALLS, graph_task
from monitor.pytorch.probe import Context
from monitor.pytorch.probes import IN_GRAPHS, NOT_IN_GRAPHS, WITH_MODES, WORTH_A_CHANGED_GRAPH
from monitor.recording.calls import Forward, Site, Visit
from monitor.recording.probes import AnyProbe

_Listeners = tuple[list[AnyProbe], list[AnyProbe]]
"""The probes that watch a module: in an ordinary forward, and in a detailed one."""


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Site, Visit | None, Sequence[AnyProbe]]] = []
        """The modules that this thread is inside, and who was told; with no visit where the call is not recorded."""


def _listeners(probes: list[AnyProbe]) -> _Listeners:
    return [probe for probe in probes if probe.watches_every_step], probes


class ForwardTracker:
    def __init__(self, context: Context, is_rehearsal: Callable[[], bool]) -> None:
        self._is_rehearsal = is_rehearsal
        self.saw_training = False
        self._first_step: int | None = None
        self._context = context
        self._recorder = context.recorder
        self._calls = _Calls()
        self._hooks: dict[nn.Module, CallHooks] = {}
        self._lifted: dict[Site, LiftedHooks] = {}
        self._regions = context.regions
        self._surveyed: int | None = None
        self._in_graphs: set[Site] = set()
        """The modules whose calls a compiled graph is to report."""
        self._always: set[Site] = set()
        """The modules that thinned steps record too: the outermost, and the first with rows, which sizes the batch."""
        self._has_first = False
        self._taken_off: list[CallHooks] | None = None

    def attach(self) -> None:
        sites = [site for site in self._context.inventory.sites if not isinstance(site.module, torch.jit.ScriptModule)]
        for site in sites:
            probes = [probe for probe in self._context.probes if probe.watches(site)]
            resting = CallHooks.resting_on(site.module)
            if self._recorder.settings.leave_graph_alone:
                if resting:
                    resting.remove()
            elif probes or resting or not site.name or isinstance(site.module, nn.TransformerEncoderLayer):
                self._hook(site, probes)
        if not self._recorder.settings.leave_graph_alone:
            for site in sites:
                if isinstance(site.module, nn.TransformerEncoderLayer):
                    self._lifted[site] = LiftedHooks(site.module, self._hooks, self._hooks[site.module].leave)
            if self._in_graphs:  # the model's own call ties the rows of one forward together
                self._open_ports([site for site in sites if site in self._in_graphs or not site.name])
            self._survey()

    def detach(self) -> None:
        self.unwind()
        self._fit_hooks(is_thinned=False)
        self._regions.survey()
        compiled = {site.module for site in self._regions.inside}
        while self._hooks:
            module, hooks = self._hooks.popitem()
            hooks.rest()
            hooks.is_in_a_graph |= module in compiled
            if not hooks.is_in_a_graph:
                hooks.remove()

    def explain_gaps(self) -> None:
        """After a step that had a backward."""
        features = self._recorder.features
        wants_activations = features.activations or features.activation_gradients
        if not (wants_activations or features.layer_features):
            return
        if self._recorder.settings.leave_graph_alone:
            self._recorder.notice("activations and attention", "leave_graph_alone keeps all hooks off the modules.")
        elif self._first_step is not None:
            left_out = (probe.part for probe in self._context.probes if isinstance(probe, NOT_IN_GRAPHS))
            self._regions.explain(self._in_graphs, left_out)
        elif not self.saw_training:
            finding = "No module call was seen: the forward is scripted or compiled."
            if wants_activations:
                self._regions.notice_missing("activations", finding)
            else:
                self._recorder.notice("attention", finding)

    def unwind(self) -> None:
        """Forgets calls that never ended: torch runs no hook after a KeyboardInterrupt."""
        if self._calls.stack:
            self._calls.stack.clear()
            self._context.emit("end_forward")
            for lifted in self._lifted.values():
                lifted.restore()
        self._fit_hooks(self._recorder.is_thinned)

    def _fit_hooks(self, is_thinned: bool) -> None:
        """A module with hooks is slow to call even if they do nothing. Dynamo would compile it again without them."""
        if is_thinned and not self._regions.touched:
            if self._taken_off is None:
                stay = {site.module for site in (*self._always, *self._lifted)}
                self._taken_off = [hooks for module, hooks in self._hooks.items() if module not in stay]
                self._taken_off = [hooks for hooks in self._taken_off if hooks.is_alone and not hooks.is_in_a_graph]
                for hooks in self._taken_off:
                    hooks.remove()
        elif self._taken_off is not None:
            for hooks in self._taken_off:
                hooks.add()
            self._taken_off = None

    def _fail(self, error: Exception) -> None:
        self._recorder.fail(MODULE_CALLS, error)
        self._context.emit("end_forward")

    def _hook(self, site: Site, probes: list[AnyProbe]) -> None:
        hooks = self._hooks[site.module] = CallHooks.resting_on(site.module) or CallHooks(site.module)
        in_graphs: list[AnyProbe] = [probe for probe in probes if isinstance(probe, IN_GRAPHS)]
        hooks.enter = shield(partial(self._enter, site, _listeners(probes)), self._fail)
        hooks.leave = shield(partial(self._leave, site, _listeners(probes)), self._fail)
        hooks.port.listener = shield(partial(self._hear_graph, site, _listeners(in_graphs)), self._fail)
        hooks.add()
        if any(isinstance(probe, WORTH_A_CHANGED_GRAPH) for probe in in_graphs):
            self._in_graphs.add(site)

    def _open_ports(self, sites: Collection[Site]) -> None:
        for site in sites:
            if site.module not in self._hooks:
                self._hook(site, [])
            self._hooks[site.module].port.is_open = can_observe_graphs()

    def _survey(self) -> None:
        if self._regions.survey():
            hooked = [site for site in self._context.inventory.sites if site.module in self._hooks]
            for site in self._regions.twins_of(hooked):
                if site.module not in self._hooks:
                    self._hook(site, [])
            self._open_ports(self._regions.twins_of(self._in_graphs))

    def _enter(
        self, site: Site, listeners: _Listeners, module: nn.Module, args: Any, kwargs: Any, under_dynamo: bool
    ) -> None:
        if module is not site.module:  # a shallow copy shares the hooks
            return
        if under_dynamo and type(args) is not Traced:
            self._regions.note_call_under_dynamo(site)
        stack = self._calls.stack
        if graph_task() != NO_TASK:
            if self._recorder.active:
                inputs = args if type(args) is Traced else (args, kwargs)
                self._context.emit("recompute", site, "input", inputs, among=listeners[False])
        else:
            if stack and stack[0][0] is site and not site.name:
                self.unwind()
            outer = stack[-1][1] if stack else None
            forward = outer.forward if outer else None if stack else self._start(site, args)
            if forward is None or MODULE_CALLS in self._recorder.switched_off:
                stack.append((site, None, ()))
            elif not (stack and self._recorder.is_thinned) or site in self._always:
                if not (stack and self._has_first):
                    self._always.add(site)
                    self._has_first = self._has_first or site.key in self._context.selection.activations
                visit = Visit(site, forward.new_origin(site, site.vpp_stage), forward, not stack)
                probes = self._in_detail(site, listeners[True]) if forward.detailed else listeners[False]
                stack.append((site, visit, probes))
                for probe in probes:  # as `emit` would, which is too slow for every module
                    try:
                        if probe.part not in self._recorder.switched_off:
                            probe.enter(visit, args, kwargs)
                    except Exception as error:
                        self._context.fail(probe, error)
        if site in self._lifted and not under_dynamo and may_take_fast_path(module, (args, kwargs)):
            self._lifted[site].lift()

    def _leave(
        self, site: Site, listeners: _Listeners, module: nn.Module, _args: Any, _kwargs: Any, output: Any
    ) -> None:
        if module is not site.module:
            return
        stack = self._calls.stack
        if graph_task() != NO_TASK:
            if self._recorder.active:
                self._context.emit("recompute", site, "output", output, among=listeners[False])
            return
        if not stack or stack[-1][0] is not site:
            if all(call[0] is not site for call in stack):  # an earlier hook raised before ours could run
                return
            while stack[-1][0] is not site:  # a graph that raised reported no ends
                stack.pop()
        _, visit, probes = stack.pop()
        if visit is not None:
            for probe in probes:
                try:
                    if probe.part not in self._recorder.switched_off:
                        probe.leave(visit, output)
                except Exception as error:
                    self._context.fail(probe, error)
            if visit.outermost:
                self._context.emit("end_forward")
                self._context.backward.watch_outputs(visit.forward, output)
                visit.forward.seen.clear()

    def _hear_graph(self, site: Site, listeners: _Listeners, traced: Traced) -> None:
        if site not in self._regions.reported:
            self._regions.note_report(site, [call[0] for call in self._calls.stack])
        if traced.flags & Flags.LEAVING:
            self._leave(site, listeners, site.module, (), {}, traced)
        else:
            self._enter(site, listeners, site.module, traced, {}, True)

    def _in_detail(self, site: Site, probes: list[AnyProbe]) -> list[AnyProbe]:
        """Dynamo guards on function modes, so one that is on in some steps has to stay away from compiled code."""
        self._regions.called.add(site)
        return [p for p in probes if not isinstance(p, WITH_MODES)] if site in self._regions.touched else probes

    def _start(self, site: Site, args: Any) -> Forward | None:
        if not (torch.is_grad_enabled() or inside_custom_function()) or self._is_rehearsal():
            return None
        if type(args) is Traced and args.is_paused:
            return None
        self._context.backward.running = False  # a backward that raised never ended
        self._recorder.begin()
        self._fit_hooks(self._recorder.is_thinned)
        if self._recorder.active and self._first_step is None:
            self._first_step = self._recorder.step
        detailed = self._recorder.features_due or self._recorder.step == self._first_step
        if detailed and self._recorder.active and self._surveyed != self._recorder.step:
            self._surveyed = self._recorder.step
            self._survey()
        forward = Forward(self._recorder, site, detailed)
        self.saw_training = True
        if site.module.training:
            forward.confirm()
        return forward if self._recorder.active else None
