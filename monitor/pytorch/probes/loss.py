"""A model's own loss, for torch."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from monitor.pytorch.measure import fetch_scalar, local, readable
from monitor.recording import model_loss
from monitor.recording.frame import Scalar


class ModelLoss(model_loss.ModelLoss):
    def as_scalar(self, value: Any) -> Scalar | None:
        is_loss = isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
        return fetch_scalar(value) if is_loss and readable(local(value)) else None
