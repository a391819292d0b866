"""Finds the tensors in a module's arguments or output."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

MAX_DEPTH = 8
MAX_ITEMS = 1024
"""Of one container; a longer list is data, such as token ids, rather than structure."""

_SEQUENCES = (tuple, list)
_LEAVES = frozenset({type(None), bool, int, float, str})


def tensors_in(value: Any) -> list[Tensor]:
    """In order, through tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    _collect(value, found, ())
    return found


def _collect(container: Any, found: list[Tensor], outer: tuple[int, ...]) -> None:
    items: Any
    if isinstance(container, _SEQUENCES):
        items = container
    elif isinstance(container, Mapping):
        items = container.values()
    elif dataclasses.is_dataclass(container) and not isinstance(container, type):
        items = [getattr(container, field.name, None) for field in dataclasses.fields(container)]
    else:
        return
    if len(items) > MAX_ITEMS:
        return
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif (
            type(item) not in _LEAVES and len(outer) < MAX_DEPTH and id(item) not in (inner := (*outer, id(container)))
        ):
            _collect(item, found, inner)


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


def numbered(prefix: str, count: int) -> list[str]:
    return [prefix] if count == 1 else [f"{prefix}_{index}" for index in range(count)]
