"""Knows when a backward starts and ends, which micro-step it serves, and the loss scale that it carries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from monitor.pytorch.hooks import shield
from monitor.pytorch.measure import Scale, fetch_scalar
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.private import engine, graph_task
from monitor.recording.calls import Forward
from monitor.recording.recorder import Recorder

NO_TASK = -1


def in_backward() -> bool:
    return graph_task() != NO_TASK


def inside_custom_function() -> bool:
    """In an `autograd.Function.forward`, such as a reentrant checkpoint's. `no_grad` leaves forward AD on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class BackwardTracker:
    def __init__(self, recorder: Recorder, emit: Callable[[str], None]) -> None:
        self.running = self.ever_ran = False
        self.micro_step = 0
        self.noticed_at: object = None
        """Where no module has hooks: the parameter that had its new gradient before the backward was noticed."""
        self.scale: Scale = 1.0
        self.read_scale: Callable[[], Scale | None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self.attached = True
        self._recorder = recorder
        self._emit = emit
        fail = partial(recorder.fail, "gradients")
        self._arrive = shield(lambda forward, _gradients: self.reach(forward), fail)
        self._finish = shield(self._end, fail)

    def watch_outputs(self, forward: Forward, output: Any) -> None:
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                # A view that is later changed in place gets no gradient of its own; its base does.
                for node in (tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn):
                    if node is not None:
                        node.register_prehook(partial(self._arrive, forward))

    def reach(self, forward: Forward | None = None, *, recomputing: bool = False, at: object = None) -> bool:
        """Called by every gradient hook. False if there is nothing to record."""
        recorder = self._recorder
        if not self.attached or (forward is not None and forward.frame.step is not None):  # expired
            return False
        if forward is not None and forward.micro_step is None:
            forward.confirm()
        if not self.running:
            # A gradient penalty's backward, which builds a graph, is part of the forward.
            ends_micro_step = recomputing or not torch.is_grad_enabled()
            self.noticed_at = at
            self._start(None if forward is None else forward.micro_step, ends_micro_step)
        return recorder.active

    def _start(self, micro_step: int | None, ends_micro_step: bool) -> None:
        self.running = self.ever_ran = True
        recorder = self._recorder
        self.micro_step = recorder.micro_steps.start_backward() if micro_step is None else micro_step
        recorder.note_training(self.micro_step)
        if recorder.active:
            scale = self.read_scale()
            self.scale = 1.0 if scale is None else scale
            if scale is not None:
                recorder.frame.noticed_scalars["loss_scale"] = [fetch_scalar(scale)]
            self._emit("start_backward")
        # Queued twice over, to come after the callback in which DDP writes back the reduced gradients.
        engine.queue_callback(partial(engine.queue_callback, partial(self._finish, ends_micro_step)))

    def _end(self, ends_micro_step: bool) -> None:
        self.running = False
        if ends_micro_step:
            self._recorder.micro_steps.finish()
        if self._recorder.active and self.attached:
            self._emit("end_backward")
            self.on_end()
