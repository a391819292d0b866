"""Parameters that are DTensors, as under tensor parallelism."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from monitor.pytorch.measure import local
from monitor.pytorch.stacks.home import Home


def home(parameter: Any) -> Home | None:
    if not hasattr(parameter, "_local_tensor"):
        return None

    def gradient() -> Tensor | None:
        return None if parameter.grad is None else _like(parameter, parameter.grad)

    return Home(
        tuple(parameter.shape),
        parameter,
        gradient,
        lambda: parameter,
        own_term,
        part=",".join(map(str, _sharded_coordinates(parameter))),
        is_split=bool(_sharded_coordinates(parameter)),
    )


def _like(parameter: Any, gradient: Any) -> Tensor | None:
    """A row-wise embedding's gradient is whole on every rank. Cutting a replica takes no communication."""
    differing = [own for own, wanted in zip(gradient.placements, parameter.placements, strict=True) if own != wanted]
    if any(own.is_partial() for own in differing):
        return gradient  # which the meter refuses, with a notice
    if not all(own.is_replicate() for own in differing):
        return None
    return local(gradient.detach().redistribute(placements=parameter.placements) if differing else gradient)


def members(group: Any) -> tuple[int, ...]:
    """Equal meshes may have groups of their own."""
    return tuple(dist.get_process_group_ranks(group))


def own_term(gradient: Tensor) -> Tensor:
    """Of a gradient that the ranks have yet to add up, this rank's term is its unreduced gradient."""
    return getattr(gradient, "_local_tensor", gradient)


def _sharded_coordinates(tensor: Any) -> list[int]:
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate() or (), tensor.placements, mesh.shape, strict=False)
    return [coordinate for coordinate, placement, size in places if size > 1 and not placement.is_replicate()]


def coordinates(models: Sequence[nn.Module], data_axes: Set[tuple[int, ...]]) -> dict[str, int]:
    """A mesh's axis is one of tensor parallelism unless FSDP uses it. `data_axes` has the members of their groups."""
    parameters: list[Any] = [parameter for model in models for parameter in model.parameters()]
    meshes = dict.fromkeys(one.device_mesh for one in parameters if hasattr(one, "_local_tensor"))
    for mesh in meshes:
        for group in mesh.get_all_groups() if mesh.get_coordinate() is not None else ():
            if group.size() > 1 and members(group) not in data_axes:
                return tensor_coordinates(group)
    return {}


def tensor_coordinates(group: Any) -> dict[str, int]:
    return {"tensor": dist.get_rank(group), "tensor_group": min(members(group))}
