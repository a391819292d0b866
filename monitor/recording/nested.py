"""Finds the tensors in a module's arguments or output."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

Tensor = TypeVar("Tensor")

MAX_DEPTH = 8
MAX_ITEMS = 1024
"""Of one container; a longer list is data, such as token ids, rather than structure."""

_SEQUENCES = (tuple, list)
_LEAVES = frozenset({type(None), bool, int, float, str})


def instances_in(kind: type[Tensor], value: Any) -> list[Tensor]:
    """In order, through tuples, lists, mappings and dataclasses."""
    if isinstance(value, kind):
        return [value]
    found: list[Tensor] = []
    _collect(kind, value, found, ())
    return found


def _collect(kind: type[Tensor], container: Any, found: list[Tensor], outer: tuple[int, ...]) -> None:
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
        if isinstance(item, kind):
            found.append(item)
        elif (
            type(item) not in _LEAVES and len(outer) < MAX_DEPTH and id(item) not in (inner := (*outer, id(container)))
        ):
            _collect(kind, item, found, inner)


def numbered(prefix: str, count: int) -> list[str]:
    return [prefix] if count == 1 else [f"{prefix}_{index}" for index in range(count)]
