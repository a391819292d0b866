"""All that one monitor has put on the models, optimizers and scaler."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from monitor.config.selection import select
from monitor.pytorch.forward import ForwardTracker
from monitor.pytorch.hooks import shield
from monitor.pytorch.measure import fetch_scalar
from monitor.pytorch.parts import Parts
from monitor.pytorch.private import COLLECTIVES, JOINT_RUN, MODULE_CALLS, disable_dynamo, why_off
from monitor.pytorch.probe import Context
from monitor.pytorch.probes import PROBES
from monitor.pytorch.process import is_distributed
from monitor.pytorch.stacks.pipelining import PipelineWatch
from monitor.pytorch.stepping import PART, StepTracker
from monitor.recording.attachment import NOT_A_NUMBER, BaseAttachment, is_number
from monitor.recording.recorder import Recorder


class Attachment(BaseAttachment):
    _context: Context | None

    def __init__(self, recorder: Recorder, parts: Parts, main_grad: bool | None, reload: Callable[[], bool]) -> None:
        super().__init__(recorder, parts, reload)
        recorder.has_uneven_inputs = parts.has_uneven_inputs
        self._main_grad = main_grad
        self._forward: ForwardTracker | None = None
        self._pipeline = PipelineWatch(self._join_pipeline, shield(self._end_reduction, partial(recorder.fail, PART)))
        self._steps = StepTracker(recorder, parts.optimizers, self._rebuild, self._between_steps)
        if parts.scaler:
            self._steps.watch_scaler(parts.scaler)
        for part in (JOINT_RUN, COLLECTIVES) if is_distributed() else ():
            self._can_have(part)
        self._rebuild()

    @disable_dynamo
    def end_step(self, *, only_if_started: bool = False) -> None:
        end = partial(self._steps.end_by_hand, only_if_started=only_if_started)
        shield(end, partial(self.recorder.fail, PART))()
        if not only_if_started:
            self._steps.raise_if_stopped()

    @disable_dynamo
    def log(self, name: str, value: Any) -> None:
        if value.numel() == 1 and not value.is_complex() if isinstance(value, torch.Tensor) else is_number(value):
            record = partial(self._log, name, value if isinstance(value, torch.Tensor | numbers.Real) else value.item())
            shield(record, partial(self.recorder.fail, f"the scalar {name!r}"))()
        elif value is not None:
            self.recorder.notice(f"the scalar {name!r}", NOT_A_NUMBER)

    @disable_dynamo
    def measure(self, name: str, tensor: torch.Tensor) -> None:
        shield(partial(self._measure, name, tensor), partial(self.recorder.fail, "adhoc_check"))()

    def restart(self) -> None:
        self._steps.forget_step()
        self._rebuild()

    def detach(self) -> None:
        self._steps.detach()
        self._pipeline.detach()
        self._remove_probes()

    def _log(self, name: str, value: Any) -> None:
        self.recorder.log(name, fetch_scalar(value))

    def _join_pipeline(self, stage: Any) -> None:
        self.recorder.micro_steps.count_model_calls()
        if stage.group_size > 1:
            self.recorder.join_pipeline(stage.group_rank)

    def _end_reduction(self) -> None:
        if self._context and self.recorder.active:
            self._context.emit("end_reduction")

    def _between_steps(self) -> None:
        if self._context:
            self._context.emit("between_steps")
        if self._forward:
            self._forward.unwind()
            if self._context and self._context.backward.ever_ran:
                self._forward.explain_gaps()
        self._catch_up()

    def _remove_probes(self) -> None:
        context, self._context = self._context, None
        self._steps.use(None)
        if self._forward:
            self._forward.detach()
            self._forward = None
        if context:
            context.backward.attached = False
            context.meter.send()
            for probe in context.probes:
                shield(probe.detach, partial(self.recorder.fail, probe.part))()

    def _add_probes(self) -> None:
        recorder = self.recorder
        if reason := self._parts.inventory.why_no_weights:
            recorder.notice("parameters, their gradients and their state", reason)
        selection = select(recorder.settings, self._parts.inventory.modules)
        context = self._context = Context(recorder, self._parts.inventory, selection, self._main_grad)
        for make in PROBES:
            try:
                probe = make(context)
                if probe.wanted() and probe.part not in recorder.switched_off and self._can_have(probe.part):
                    context.add(probe)
            except Exception as error:
                recorder.fail(make.part, error)
        whole = [w for w in context.weights if not w.home or w.home.is_whole or not w.parameter.requires_grad]
        recorder.has_every_gradient = len(whole) == len(self._parts.inventory.weights)
        self._steps.use(context)
        if self._can_have(MODULE_CALLS):
            self._forward = ForwardTracker(context, self._pipeline.is_rehearsal)
            self._forward.attach()
        context.emit("attach")

    def _can_have(self, part: str) -> bool:
        if reason := why_off(part):
            self.recorder.notice(part, reason)
        return not reason
