"""Carries out `skip_on` and `stop_on`. An optimizer passes over a parameter with no gradient, so we hide them all."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from monitor.pytorch.npu import fused
from monitor.pytorch.parts import AnyOptimizer
from monitor.pytorch.stacks import StackOptimizer
from monitor.recording.frame import Frame
from monitor.recording.recorder import Recorder


class Gate:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hidden: dict[int, dict[Tensor, Tensor]] = {}
        self.stopping = False

    def guard(self, optimizer: AnyOptimizer | None, number: int, preview: Callable[[], Frame]) -> None:
        """Before the update; with a closure, after each call of it. `preview` gives the gradients' rows."""
        settings = self._recorder.settings
        if not (settings.stop_on or settings.skip_on):
            return
        if id(optimizer) not in self._hidden:
            action = self._recorder.decide(preview(), number)
            self.stopping |= action == "stop"
            if action is None:
                return
        if isinstance(optimizer, StackOptimizer):
            self._hidden[id(optimizer)], optimizer.passes_over = {}, True
        elif fused.pause(optimizer):
            self._hidden[id(optimizer)] = {}
        elif optimizer is not None:
            hidden = self._hidden.setdefault(id(optimizer), {})
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        hidden[parameter], parameter.grad = parameter.grad, None

    def release(self, optimizer: AnyOptimizer) -> bool:
        """Gives the gradients back. True if the update was skipped."""
        fused.resume(optimizer)
        hidden = self._hidden.pop(id(optimizer), None)
        for parameter, gradient in (hidden or {}).items():
            parameter.grad = gradient
        return hidden is not None
