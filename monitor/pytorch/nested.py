"""Finds the tensors in a module's arguments or output."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from monitor.recording.nested import MAX_DEPTH, MAX_ITEMS, instances_in

tensors_in: Callable[[Any], list[Tensor]] = partial(instances_in, Tensor)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, depth: int = 0) -> Any:
    """Through plain tuples, lists and dicts, which it copies. It runs none of the user's code."""
    if isinstance(value, Tensor):
        return change(value)
    kind = type(value)
    if kind not in (tuple, list, dict) or depth > MAX_DEPTH or len(value) > MAX_ITEMS:
        return value
    if kind is dict:
        return {key: map_tensors(change, item, depth + 1) for key, item in value.items()}
    return kind(map_tensors(change, item, depth + 1) for item in value)
