"""What the user handed to `monitor()`, checked before anything is touched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
from mindspore import Parameter, nn

from monitor.config import Settings
from monitor.messages import InputError, warn
from monitor.mindspore.graphs import Runtime
from monitor.mindspore.inventory import Inventory
from monitor.mindspore.optimizers import Optimizer
from monitor.mindspore.process import in_graph_mode


@dataclass
class Parts:
    inventory: Inventory
    """Replaced when the model changes."""
    optimizers: list[Optimizer]
    scaler: Any

    @classmethod
    def check(cls, models: Sequence[Any], optimizers: Sequence[Any], scaler: Any) -> Parts:
        for model in models or [None]:
            if not isinstance(model, nn.Cell):
                hint = " Pass its train_network, or the cell that it was made from." * isinstance(model, ms.train.Model)
                raise InputError(
                    f"The model must be a mindspore.nn.Cell or a list of them, not a {type(model).__name__}.{hint}"
                )
        optimizers = optimizers or [model.optimizer for model in models if isinstance(model, nn.TrainOneStepCell)]
        for optimizer in optimizers:
            if not (
                isinstance(optimizer, nn.Cell) and isinstance(getattr(optimizer, "parameters", None), tuple | list)
            ):
                raise InputError(
                    f"Expected an optimizer of MindSpore, not a {type(optimizer).__name__}. "
                    "For another kind, pass no optimizer and call step() on the monitor after each update."
                )
        is_scaler = isinstance(getattr(scaler, "scale_value", None), Parameter)
        if not (scaler is None or is_scaler or isinstance(scaler, ms.amp.LossScaleManager)):
            raise InputError(
                f"scaler= takes a LossScaler or a LossScaleManager of mindspore.amp, not a {type(scaler).__name__}."
            )
        inventory = Inventory(models)
        distinct = {id(cell): cell for cell in optimizers}.values()
        found = [Optimizer(cell, number) for number, cell in enumerate(distinct, 1)]
        if any(all(id(weight.parameter) not in one.places for weight in inventory.weights) for one in found):
            warn("An optimizer holds none of the model's parameters, so its state is not recorded.")
        return cls(inventory, found, scaler)

    def check_actions(self, settings: Settings, is_cut_off: bool) -> None:
        """`is_cut_off`: there are other ranks, and no store through which to agree with them."""
        if (settings.stop_on or settings.skip_on) and in_graph_mode():
            raise InputError(
                "stop_on and skip_on cannot hold back an update inside a compiled graph. "
                "Use PYNATIVE_MODE, or look at the monitor's incidents between steps."
            )
        if settings.skip_on and is_cut_off:
            raise InputError("skip_on needs the ranks to agree, and MindSpore gives them no store for it. Use stop_on.")

    def new_inventory(self) -> Inventory:
        return self.inventory if Runtime.thread.is_in_graph else Inventory(self.inventory.models)
