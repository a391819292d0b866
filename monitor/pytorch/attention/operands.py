"""Gets at the tensors of an attention call, or says why that cannot be done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from monitor.pytorch.measure import local, readable


class Unreadable(Exception):
    """The call is attention, but we cannot give true numbers for it. The message is for the user."""


class Empty(Exception):
    """The call has no scores on this rank."""


def own_part(tensor: Tensor, independent_axes: Sequence[int] = ()) -> Tensor:
    """A plain tensor. A DTensor may be sharded only along axes that no softmax spans: batch and heads."""
    for placement in _placements(tensor):
        axis = getattr(placement, "dim", None)
        is_independent = axis is not None and (axis in independent_axes or axis - tensor.dim() in independent_axes)
        if not (placement.is_replicate() or is_independent):
            raise Unreadable("It is sharded otherwise than by batch or head, so no rank has a whole softmax")
    tensor = local(tensor)
    if tensor.is_nested or not readable(tensor):
        raise Unreadable("Its tensors are nested, wrapped or hold no data")
    if not tensor.numel():
        raise Empty
    return tensor.detach()


def query_and_key(query: Tensor, key: Tensor, independent_axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    parts = own_part(query, independent_axes), own_part(key, independent_axes)
    # Split unevenly, a head may be on another rank than the keys of its group.
    shares = (
        {part.shape[at] / whole.shape[at] for part, whole in zip(parts, (query, key), strict=True)}
        for at in independent_axes
    )
    if not sharded_alike(query, key) or (_placements(query) and any(len(share) > 1 for share in shares)):
        raise Unreadable("Its q and k are not sharded alike")
    return parts


def sharded_alike(one: Tensor, other: Tensor) -> bool:
    return _placements(one) == _placements(other)


def _placements(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.placements) if hasattr(tensor, "_local_tensor") else ()
