"""Follows module calls, and tells training from evaluation and from recomputation."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from monitor.pytorch.backward import in_backward, inside_custom_function
from monitor.pytorch.events import Forward, Visit
from monitor.pytorch.fast_path import LiftedHooks, may_take_fast_path
from monitor.pytorch.hooks import ModuleHooks, eager_only, shield
from monitor.pytorch.inventory import Site
from monitor.pytorch.probe import Context, Probe

PART = "module calls"

_Listeners = tuple[list[Probe], list[Probe]]
"""The probes that watch a module: in an ordinary forward, and in a detailed one."""


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Site, Visit | None]] = []
        """The modules that this thread is inside; with no visit where the call is not recorded."""


class ForwardTracker:
    def __init__(self, context: Context, is_rehearsal: Callable[[], bool]) -> None:
        self._is_rehearsal = is_rehearsal
        self.saw_training = False
        self._first_step: int | None = None
        self._context = context
        self._recorder = context.recorder
        self._calls = _Calls()
        self._hooks: dict[nn.Module, ModuleHooks] = {}
        self._lifted: dict[Site, LiftedHooks] = {}

    def attach(self) -> None:
        afters = {}
        for site in self._context.inventory.sites:
            probes = [probe for probe in self._context.probes if probe.watches(site)]
            listeners = ([probe for probe in probes if probe.watches_every_step], probes)
            needed = probes or not site.name or isinstance(site.module, nn.TransformerEncoderLayer)
            if needed and not isinstance(site.module, torch.jit.ScriptModule):
                before, afters[site] = (
                    eager_only(shield(partial(handler, site, listeners), self._fail))
                    for handler in (self._enter, self._leave)
                )
                self._hooks[site.module] = ModuleHooks(site.module, before, afters[site])
                self._hooks[site.module].add()
        for site, after in afters.items():
            if isinstance(site.module, nn.TransformerEncoderLayer):
                self._lifted[site] = LiftedHooks(site.module, self._hooks, after)

    def detach(self) -> None:
        self.unwind()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def unwind(self) -> None:
        """Forgets calls that never ended: torch runs no hook after a KeyboardInterrupt."""
        if self._calls.stack:
            self._calls.stack.clear()
            self._context.emit("end_forward")
            for lifted in self._lifted.values():
                lifted.restore()

    def _fail(self, error: Exception) -> None:
        self._recorder.fail(PART, error)
        self._context.emit("end_forward")

    def _enter(self, site: Site, listeners: _Listeners, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module is not site.module:  # a shallow copy shares the hooks
            return
        stack = self._calls.stack
        if in_backward():
            if self._recorder.active:
                self._context.emit("recompute", site, "input", (args, kwargs), among=listeners[False])
        else:
            if stack and stack[0][0] is site and not site.name:
                self.unwind()
            outer = stack[-1][1] if stack else None
            forward = outer.forward if outer else None if stack else self._start(site)
            visit = None
            if forward is not None and PART not in self._recorder.switched_off:
                visit = Visit(site, forward.new_origin(site, site.vpp_stage), forward, not stack)
            stack.append((site, visit))
            if visit is not None:
                self._context.emit("enter", visit, args, kwargs, among=listeners[visit.forward.detailed])
        if site in self._lifted and may_take_fast_path(module, (args, kwargs)):
            self._lifted[site].lift()

    def _leave(
        self, site: Site, listeners: _Listeners, module: nn.Module, _args: Any, _kwargs: Any, output: Any
    ) -> None:
        if module is not site.module:
            return
        stack = self._calls.stack
        if in_backward():
            if self._recorder.active:
                self._context.emit("recompute", site, "output", output, among=listeners[False])
            return
        if not stack or stack[-1][0] is not site:  # an earlier hook raised before ours could run
            return
        visit = stack.pop()[1]
        if visit is not None:
            self._context.emit("leave", visit, output, among=listeners[visit.forward.detailed])
            if visit.outermost:
                self._context.emit("end_forward")
                self._context.backward.watch_outputs(visit.forward, output)
                visit.forward.seen.clear()

    def _start(self, site: Site) -> Forward | None:
        if not (torch.is_grad_enabled() or inside_custom_function()) or self._is_rehearsal():
            return None
        self._context.backward.running = False  # a backward that raised never ended
        self._recorder.begin()
        if self._recorder.active and self._first_step is None:
            self._first_step = self._recorder.step
        detailed = self._recorder.features_due or self._recorder.step == self._first_step
        forward = Forward(self._recorder, site, detailed)
        self.saw_training = True
        if site.module.training:
            forward.confirm()
        return forward if self._recorder.active else None
