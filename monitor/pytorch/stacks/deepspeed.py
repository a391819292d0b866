"""DeepSpeed. Its `safe_get_full_*` functions are collectives, so the partitions are read where they lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from monitor.pytorch.measure import Scale
from monitor.pytorch.stacks.home import Home, is_a
from monitor.pytorch.stacks.optimizer import StackOptimizer

_Found = tuple[int, Any, Home]
"""With the index of its group."""


def trains(engine: Any) -> bool:
    return engine.optimizer is not None and not is_a(getattr(engine.optimizer, "optimizer", None), "DummyOptim")


def frozen_home(parameter: Any) -> Home | None:
    """Of a parameter that ZeRO-3 has partitioned, and that its optimizer does not hold."""
    if not hasattr(parameter, "ds_shape"):
        return None
    return Home(tuple(parameter.ds_shape), None, lambda: None, lambda: None, is_gathered=True)


class DeepSpeedOptimizer(StackOptimizer):
    def __init__(self, outer: Any, engine: Any = None) -> None:
        # Without ZeRO it is the engine that clips.
        by_engine = engine is not None and not engine.zero_optimization()
        super().__init__(*((engine, "_take_model_step") if by_engine else (outer, "step")))
        self._outer = outer
        if hasattr(outer, "grad_position") and hasattr(outer, "sub_group_to_group_id"):
            found = list(_partitioned(outer))
        elif groups := getattr(outer, "bit16_groups", None) or getattr(outer, "bf16_groups", None):
            found = list(_fragments(groups, outer.optimizer.param_groups))
        else:
            groups = getattr(outer, "fp16_groups", None) or [group["params"] for group in outer.param_groups]
            found = [(index, one, _replica(one)) for index, group in enumerate(groups) for one in group]
        self.homes = {id(parameter): home for _, parameter, home in found}
        indices = range(len(self.inner()[0].param_groups))
        self.hold([home.held for group, _, home in found if group == index] for index in indices)

    def inner(self) -> Sequence[Any]:
        return [getattr(self._outer, "optimizer", self._outer)]

    def loss_scale(self) -> Scale | None:
        scale = getattr(self._outer, "loss_scale", None)
        is_scaling = scale is not None and (scale != 1 or getattr(self._outer, "dynamic_loss_scale", False))
        return float(scale) if scale is not None and is_scaling else None

    def overflowed(self) -> bool:
        return bool(getattr(self._outer, "overflow", False))

    def gradient_norm(self) -> Any:
        return None if self.overflowed() else getattr(self._outer, "_global_grad_norm", None)


def _replica(parameter: Any) -> Home:
    return Home(
        tuple(parameter.shape), parameter, lambda: parameter.grad, lambda: parameter, is_reduced_in_backward=False
    )


def _fragments(groups: Any, inner_groups: Any) -> Iterator[_Found]:
    """Stages 1 and 2: each group is one flat buffer, of which each rank has a stretch."""
    for index, group in enumerate(groups):
        yield from ((index, parameter, _fragment(parameter, inner_groups[index]["params"][0])) for parameter in group)


def _fragment(parameter: Any, flat: Tensor) -> Home:
    shape, mapping = tuple(parameter.shape), parameter._hp_mapping
    if mapping is None:
        return Home(shape, None, lambda: None, lambda: parameter, is_reduced_in_backward=False)

    def gradient() -> Tensor | None:
        try:
            return home.shaped(parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten())
        except ValueError:  # no backward since the last step
            return None

    place = mapping.hp_fragment_address
    span, part = slice(place.start, place.start + place.numel), str(mapping.lp_fragment_address.start)
    home = Home(shape, flat, gradient, lambda: parameter, span=span, part=part, is_reduced_in_backward=False)
    return home


def _partitioned(outer: Any) -> Iterator[_Found]:
    """Stage 3: each rank has an equal stretch of each parameter, the last ones padded."""
    for sub_group, parameters in enumerate(outer.fp16_groups):
        for position, parameter in enumerate(parameters):
            yield outer.sub_group_to_group_id[sub_group], parameter, _partition(outer, parameter, position)


def _partition(outer: Any, parameter: Any, position: int) -> Home:
    sub_group, offset, padded = outer.grad_position[outer.get_param_id(parameter)]
    start = dist.get_rank(parameter.ds_process_group) * padded
    size = min(max(parameter.ds_numel - start, 0), padded)
    flat = outer.fp32_partitioned_groups_flat[sub_group]

    def gradient() -> Tensor | None:
        if outer.offload_optimizer:
            return None if flat.grad is None else home.cut(flat.grad)
        found = outer.averaged_gradients.get(sub_group)
        return home.shaped(found[position].view(-1)[:size]) if found else None

    home = Home(
        tuple(parameter.ds_shape),
        flat if size else None,
        gradient,
        lambda: parameter,
        span=slice(offset, offset + size),
        part=str(start),
        is_gathered=True,
        is_reduced_in_backward=False,
    )
    return home
