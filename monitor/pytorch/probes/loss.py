"""The scalar `loss` in a model's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from monitor.pytorch.events import Visit
from monitor.pytorch.inventory import Site
from monitor.pytorch.measure import fetch_scalar, local, readable
from monitor.pytorch.probe import Probe


class ModelLoss(Probe):
    part = "the model's own loss"

    def watches(self, site: Site) -> bool:
        return not site.name

    def leave(self, visit: Visit, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point() and readable(local(loss)):
            visit.forward.frame.noticed_scalars["loss"].append(fetch_scalar(loss))
