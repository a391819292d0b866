"""Where each training stack keeps parameters, gradients and optimizer state.

No stack is imported, since a job has at most one of them; and nothing here communicates.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from monitor.pytorch.stacks import deepspeed, dtensor, fsdp, megatron
from monitor.pytorch.stacks.home import Home, Homes, is_a
from monitor.pytorch.stacks.optimizer import StackOptimizer

__all__ = ["Home", "Homes", "StackOptimizer", "coordinates", "engine_optimizers", "find_homes", "is_a", "own_optimizer"]


def own_optimizer(optimizer: Any) -> StackOptimizer | None:
    """For an optimizer that a stack brings along."""
    if is_a(optimizer, "MegatronOptimizer"):
        return megatron.MegatronOptimizer(optimizer)
    return deepspeed.DeepSpeedOptimizer(optimizer) if is_a(optimizer, "DeepSpeedOptimizer") else None


def engine_optimizers(models: Sequence[nn.Module]) -> list[StackOptimizer]:
    """Of the models that are trained by an optimizer inside them."""
    engines = [model for model in models if is_a(model, "DeepSpeedEngine")]
    return [deepspeed.DeepSpeedOptimizer(one.optimizer, one) for one in engines if deepspeed.trains(one)]


def find_homes(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> Homes:
    homes: Homes = {}
    for model in models:
        for module in model.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None and (home := _own_home(parameter, optimizers)):
                    homes.setdefault(module, {})[name] = (parameter, home)
        for module, name, parameter, home in fsdp.homes(model):
            homes.setdefault(module, {})[name] = (parameter, home)
    return homes


def _own_home(parameter: nn.Parameter, optimizers: Sequence[Any]) -> Home | None:
    found = (one.homes.get(id(parameter)) for one in optimizers if isinstance(one, StackOptimizer))
    return next(filter(None, found), None) or dtensor.home(parameter) or deepspeed.frozen_home(parameter)


def coordinates(models: Sequence[nn.Module]) -> dict[str, int]:
    """This rank's place along each kind of parallelism that a stack declares."""
    try:
        return dtensor.coordinates(models, fsdp.data_axes(models)) | megatron.coordinates()
    except AttributeError:  # a layout that we do not know, as `find_homes` finds too
        return {}
