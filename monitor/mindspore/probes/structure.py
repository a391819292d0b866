"""What is read off a call as a whole: its arguments' shapes, its caller, and a model's own loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mindspore as ms

from monitor.mindspore.graphs import Runtime
from monitor.mindspore.meter import Sent
from monitor.mindspore.probe import Probe
from monitor.recording import first_calls
from monitor.recording.calls import Site, Visit


class CallStacks(first_calls.CallStacks):
    plumbing = (*first_calls.CallStacks.plumbing, ms.nn.cell.__file__)

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (Runtime.thread.is_in_graph or any(isinstance(one, Sent) for one in args)):
            super().enter(visit, args, kwargs)


class ModuleStructure(first_calls.ModuleStructure):
    tensor_types = (ms.Tensor, Sent)

    def has_gradient(self, tensor: Any) -> bool:
        return "Float" in str(tensor.dtype) and (isinstance(tensor, Sent) or tensor._requires_grad)


class ModelLoss(Probe):
    """A `loss` in the model's output, or an output that is one 0-d number, as a cell with its loss inside returns."""

    part = "the model's own loss"

    def watches(self, site: Site) -> bool:
        return not site.name

    def leave(self, visit: Visit, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if loss is None and getattr(output, "shape", None) == ():
            loss = output
        if isinstance(loss, ms.Tensor | Sent) and set(loss.shape) <= {1} and "Float" in str(loss.dtype):
            visit.forward.frame.noticed_scalars["loss"].append(self.meter.scalar(loss))
