"""The scalar `loss` in a model's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monitor.recording.calls import Site, Visit
from monitor.recording.frame import Scalar
from monitor.recording.probes import BaseProbe


class ModelLoss(BaseProbe[Any, Any]):
    part = "the model's own loss"

    def watches(self, site: Site) -> bool:
        return not site.name

    def leave(self, visit: Visit, output: Any) -> None:
        if (loss := self.as_scalar(self.loss_in(output))) is not None:
            visit.forward.frame.noticed_scalars["loss"].append(loss)

    def loss_in(self, output: Any) -> Any:
        return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)

    def as_scalar(self, value: Any) -> Scalar | None:
        """None for anything but a tensor of one floating-point element."""
        raise NotImplementedError
