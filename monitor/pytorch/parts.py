"""What the user handed to `monitor()`, checked before anything is touched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from monitor.messages import InputError, warn
from monitor.pytorch.inventory import Inventory


@dataclass
class Parts:
    inventory: Inventory
    """Replaced when the model changes."""
    optimizers: list[Optimizer]
    scaler: GradScaler | None

    @classmethod
    def check(cls, models: Sequence[Any], optimizers: Sequence[Any], scaler: Any) -> Parts:
        check_models(models)
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise InputError(f"scaler= takes a torch.amp.GradScaler, not a {type(scaler).__name__}.")
        inventory, real = Inventory(models), list(dict.fromkeys(map(_real_optimizer, optimizers)))
        own = {id(weight.parameter) for weight in inventory.weights}
        if any(own.isdisjoint(parameter_ids(optimizer)) for optimizer in real):
            warn("An optimizer holds none of the model's parameters, so its state is not recorded.")
        return cls(inventory, real, scaler if scaler is not None and scaler.is_enabled() else None)


def check_models(models: Sequence[Any]) -> None:
    for model in models or [None]:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module or a list of them, not a {type(model).__name__}.")


def has_closure(args: Sequence[Any], kwargs: dict[str, Any] | None) -> bool:
    """For the arguments that an optimizer's step hook gets, the first of which is the optimizer."""
    return any(map(callable, (*args[1:], (kwargs or {}).get("closure"))))


def parameter_ids(optimizer: Optimizer) -> list[int]:
    return [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def _real_optimizer(optimizer: Any) -> Optimizer:
    """Looks through wrappers that keep the optimizer as `.optimizer`."""
    inner = optimizer
    for _ in range(4):
        if isinstance(inner, Optimizer) and "_optimizer_step_pre_hooks" in vars(inner):
            return inner
        inner = getattr(inner, "optimizer", None)
    raise InputError(
        f"Expected a torch.optim.Optimizer, not a {type(optimizer).__name__}. "
        "For another kind, pass no optimizer and call step() on the monitor after each update."
    )
