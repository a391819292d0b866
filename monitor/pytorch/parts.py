"""What the user handed to `monitor()`, checked before anything is touched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from inspect import isfunction
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from monitor.config import Settings
from monitor.messages import InputError, warn
from monitor.pytorch.accelerate import find_scaler
from monitor.pytorch.inventory import Inventory
from monitor.pytorch.private import JOINT_RUN, why_off
from monitor.pytorch.stacks import StackOptimizer, engine_optimizers, is_a, own_optimizer

AnyOptimizer = Optimizer | StackOptimizer


@dataclass
class Parts:
    inventory: Inventory
    """Replaced when the model changes."""
    optimizers: list[AnyOptimizer]
    scaler: GradScaler | None

    @classmethod
    def check(cls, models: Sequence[Any], optimizers: Sequence[Any], scaler: Any) -> Parts:
        check_models(models)
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise InputError(f"scaler= takes a torch.amp.GradScaler, not a {type(scaler).__name__}.")
        real: list[AnyOptimizer] = [*engine_optimizers(models)] or _real_optimizers(optimizers)
        scaler = find_scaler(optimizers) if scaler is None else scaler
        inventory = Inventory.with_homes(models, real)
        own = {id(weight.held) for weight in inventory.weights}
        is_foreign = any((held := parameter_ids(optimizer)) and own.isdisjoint(held) for optimizer in real)
        if is_foreign and not inventory.why_no_weights:
            warn("An optimizer holds none of the model's parameters, so its state is not recorded.")
        return cls(inventory, real, scaler if scaler is not None and scaler.is_enabled() else None)

    def check_actions(self, settings: Settings, is_cut_off: bool) -> None:
        """`is_cut_off`: there are other ranks, and no store through which to agree with them."""
        if settings.skip_on and is_cut_off:
            remedy = why_off(JOINT_RUN) or "Call init_process_group before monitor()."
            raise InputError(f"skip_on needs the ranks to agree. {remedy}")
        if settings.skip_on and not all(one.can_skip for one in self.optimizers if isinstance(one, StackOptimizer)):
            raise InputError("skip_on cannot leave out a step of DeepSpeed, which skips overflows itself. Use stop_on.")

    def has_uneven_inputs(self) -> bool:
        """Under DDP's `join`, a rank that has run out of batches takes no steps, so the ranks' step numbers part."""
        return any(getattr(vars(model).get("_join_config"), "enable", False) for model in self.inventory.models)

    def new_inventory(self) -> Inventory:
        return Inventory.with_homes(self.inventory.models, self.optimizers)


def check_models(models: Sequence[Any]) -> None:
    for model in models or [None]:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module or a list of them, not a {type(model).__name__}.")


def has_closure(args: Sequence[Any], kwargs: dict[str, Any] | None) -> bool:
    """For the arguments that an optimizer's step hook gets, the first of which is the optimizer."""
    return any(callable(one) and not _is_empty(one) for one in (*args[1:], (kwargs or {}).get("closure")))


def _is_empty(closure: Any) -> bool:
    """Lightning passes a closure even where the user gave none. No backward will come in it."""
    bound = closure.args if isinstance(closure, partial) else ()
    return any(isfunction(one) and one.__name__ == "do_nothing_closure" for one in bound)


def parameter_ids(optimizer: AnyOptimizer) -> list[int]:
    return [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def _real_optimizers(given: Sequence[Any]) -> list[AnyOptimizer]:
    distinct = {id(inner): inner for inner in map(_unwrapped, given)}
    return [own_optimizer(inner) or inner for inner in distinct.values()]


def _has_own_hooks(optimizer: Optimizer) -> bool:
    """A wrapper inherits from Optimizer too, but has no table of hooks, or hands on that of the one inside."""
    try:
        with Optimizer.register_step_pre_hook(optimizer, lambda *_: None) as handle:
            return any(table is handle.hooks_dict_ref() for table in vars(optimizer).values())
    except AttributeError:
        return False


def _unwrapped(optimizer: Any) -> Any:
    """Looks through wrappers that keep the optimizer as `.optimizer`."""
    inner = optimizer
    for _ in range(4):
        if (isinstance(inner, Optimizer) and _has_own_hooks(inner)) or is_a(
            inner, "MegatronOptimizer", "DeepSpeedOptimizer"
        ):
            return inner
        inner = getattr(inner, "optimizer", None)
    raise InputError(
        f"Expected a torch.optim.Optimizer, not a {type(optimizer).__name__}. "
        "For another kind, pass no optimizer and call step() on the monitor after each update."
    )
