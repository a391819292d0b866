"""Watches one GradScaler. It has no hooks, so two methods of that instance are wrapped until `detach`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from monitor.pytorch.hooks import Hook
from monitor.pytorch.measure import Scale, fetch_scalar
from monitor.pytorch.wrapped import Wrapped
from monitor.recording.frame import Scalar


def calling_scaler() -> GradScaler | None:
    """The enabled scaler, if any, whose `step` is calling the optimizer."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(16):
        if frame is None:
            break
        # By name, since torch_npu's scaler has a `step` of its own.
        is_step = frame.f_code.co_name == "step" and frame.f_code.co_filename.endswith("grad_scaler.py")
        if is_step and isinstance(scaler := frame.f_locals.get("self"), GradScaler):
            return scaler if scaler.is_enabled() else None
        frame = frame.f_back
    return None


def _between(before: Hook, after: Hook, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before()
    result = method(*args, **kwargs)
    after(args[0] if args else kwargs.get("optimizer"))
    return result


class ScalerWatch:
    def __init__(self, scaler: GradScaler, guard: Callable[..., Hook], on_skip: Callable[[int], None]) -> None:
        """`on_skip` gets the id of an optimizer whose `step` was not called, so that none of its hooks ran."""
        self._scaler = scaler
        self._on_skip = on_skip
        self._called = self._is_skipping = False
        self._wrapped = [
            Wrapped(scaler, "step", partial(_between, guard(self._before_step), guard(self._after_step))),
            Wrapped(scaler, "update", partial(_between, guard(self._before_update), lambda _: None)),
        ]

    def detach(self) -> None:
        for wrapped in self._wrapped:
            wrapped.remove()

    def note_optimizer_call(self) -> None:
        self._called = True

    def scale(self) -> Scale | None:
        if not hasattr(self._scaler, "_scale"):
            return self._scaler.get_scale()  # which waits for the device
        scale = self._scaler._scale
        return None if scale is None else float(scale) if scale.is_cpu else scale.clone()

    def overflowed(self, optimizer: Optimizer) -> Scalar:
        """1 if the scaler found a non-finite gradient for this optimizer, else 0."""
        if self._is_skipping:  # torch_npu's scaler also skips for what it found in another optimizer
            return 1.0
        flags = list(self._scaler._per_optimizer_states.get(id(optimizer), {}).get("found_inf_per_device", {}).values())
        if not flags:
            return 0.0
        return fetch_scalar(torch.stack([flag.to(flags[0].device).sum() for flag in flags]).sum().clamp(max=1))

    def _before_step(self) -> None:
        self._called = False

    def _after_step(self, optimizer: Optimizer) -> None:
        if not self._called:
            self._is_skipping = True
            try:
                self._on_skip(id(optimizer))
            finally:
                self._is_skipping = False

    def _before_update(self) -> None:
        """A loop may unscale, see the overflow itself, and leave out `scaler.step`."""
        if not self._called:
            for optimizer_id, state in list(self._scaler._per_optimizer_states.items()):
                if state["stage"] is OptState.UNSCALED:
                    self._on_skip(optimizer_id)
        self._called = False
