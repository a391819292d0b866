"""Where the loss scale is kept: in a scaler, in a training cell, or in the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, amp, nn

from monitor.mindspore.arrays import to_numpy
from monitor.mindspore.graphs import Runtime
from monitor.mindspore.optimizers import Optimizer


class Scaling:
    def __init__(self, scaler: Any, optimizers: Sequence[Optimizer]) -> None:
        self.scaler = scaler
        self.trainer: nn.TrainOneStepCell | None = None
        self.reported: float | None = None
        """By the latest graph."""
        self._fixed = next((one.loss_scale for one in optimizers if one.loss_scale != 1), None)

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        """For a graph to report."""
        return (self.scaler.scale_value,) if hasattr(self.scaler, "scale_value") else ()

    def read(self) -> float | None:
        """On a device this waits, as does the loop's own test for an overflow."""
        trainer = self.trainer
        if parameters := self.parameters or ((trainer.scale_sense,) if hasattr(trainer, "scale_sense") else ()):  # type: ignore[union-attr]
            is_reported = Runtime.thread.is_in_graph or self.reported is not None
            return self.reported if is_reported else float(to_numpy(parameters[0]).item())
        if self.scaler is not None:
            return float(self.scaler.get_loss_scale())
        sens = getattr(trainer, "sens", 1)
        return float(sens) if isinstance(sens, int | float) and sens != 1 else self._fixed

    def falls_on_overflow(self, scale: float) -> bool:
        is_dynamic = isinstance(self.scaler, amp.DynamicLossScaler) or isinstance(
            getattr(self.trainer, "loss_scaling_manager", None), nn.DynamicLossScaleUpdateCell
        )
        return is_dynamic and scale > 1
