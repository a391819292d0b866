"""What is read off a call as a whole: its arguments' shapes, its caller, and a model's own loss."""

from __future__ import annotations

from typing import Any

import mindspore as ms

from monitor.mindspore.graphs import Runtime
from monitor.mindspore.meter import Sent
from monitor.recording import first_calls, model_loss
from monitor.recording.calls import Visit
from monitor.recording.frame import Scalar


class CallStacks(first_calls.CallStacks):
    plumbing = (*first_calls.CallStacks.plumbing, ms.nn.cell.__file__)

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (Runtime.thread.is_in_graph or any(isinstance(one, Sent) for one in args)):
            super().enter(visit, args, kwargs)


class ModuleStructure(first_calls.ModuleStructure):
    tensor_types = (ms.Tensor, Sent)

    def has_gradient(self, tensor: Any) -> bool:
        return "Float" in str(tensor.dtype) and (isinstance(tensor, Sent) or tensor._requires_grad)


class ModelLoss(model_loss.ModelLoss):
    def loss_in(self, output: Any) -> Any:
        """A cell with its loss inside returns one 0-d number."""
        return output if getattr(output, "shape", None) == () else super().loss_in(output)

    def as_scalar(self, value: Any) -> Scalar | None:
        is_loss = isinstance(value, ms.Tensor | Sent) and set(value.shape) <= {1} and "Float" in str(value.dtype)
        return self.context.meter.scalar(value) if is_loss else None
