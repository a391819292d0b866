"""Turns arguments and results into the JSON values of an entry."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from monitor.recording.readings import Reading

MAX_DEPTH = 8
MAX_ITEMS = 50_000
"""In one argument or result. What is past it becomes null."""
MAX_SCALARS = 1024
"""A longer list that starts with a number is data, such as token ids, and becomes null."""
MAX_TEXT = 1000

Value = dict[str, Any]
Keys = tuple[Any, ...]

_SCALARS = {bool: "bool", int: "int", float: "float"}


class Tensors(Protocol):
    """What the dump needs of a framework."""

    framework: str
    file_suffix: str
    types: tuple[type, ...]

    def describe(self, tensor: Any) -> tuple[Value, Reading | None]:
        """Its statistics are null; the reading, if there is one, will give them."""

    def describe_other(self, value: Any, describe: Callable[[Any], Any]) -> Value | None:
        """For the framework's own types, such as a dtype."""

    def hold(self, tensor: Any, *, copy: bool) -> Any:
        """The elements with no graph, for `save`. None where there are none to be had."""

    def save(self, held: Any, path: Path) -> None: ...

    def send(self) -> None:
        """Starts the copy of all readings that wait on a device."""


def fill_in(value: Value, reading: Reading) -> None:
    norm, low, high, mean, _, nans, infs = reading.source.result()[reading.row].tolist()
    if value["dtype"].lower().endswith("bool"):
        value["Max"], value["Min"] = bool(high), bool(low)
        return
    if "int" in value["dtype"].lower() and not value["dtype"].startswith("torch.q"):
        low, high = int(low), int(high)
    value["Max"], value["Min"], value["Mean"], value["Norm"] = high, low, mean, norm if value["shape"] else high
    if nans or infs:
        value["nans"], value["infs"] = int(nans), int(infs)


class Describer:
    """For one argument or result."""

    __slots__ = ("_items_left", "_on_tensor", "_tensors")

    def __init__(self, tensors: Tensors, on_tensor: Callable[[Any, Keys], Value]) -> None:
        self._tensors = tensors
        self._on_tensor = on_tensor
        self._items_left = MAX_ITEMS

    def describe(self, value: Any, path: Keys = ()) -> Any:
        kind = type(value)
        self._items_left -= 1
        if value is None or self._items_left < 0 or len(path) > MAX_DEPTH:
            return None
        if kind in _SCALARS:
            return {"type": _SCALARS[kind], "value": value}
        if isinstance(value, self._tensors.types):
            return self._on_tensor(value, path)
        if kind is tuple or kind is list:
            return self._sequence(value, path)
        if kind is dict:
            return self._mapping(value, path)
        return self._tensors.describe_other(value, lambda part: self.describe(part, path)) or self._rarer(value, path)

    def _sequence(self, items: Any, path: Keys) -> Any:
        if len(items) > self._items_left or (len(items) > MAX_SCALARS and isinstance(items[0], int | float | str)):
            return None
        return [self.describe(item, (*path, index)) for index, item in enumerate(items)]

    def _mapping(self, items: Mapping[Any, Any], path: Keys) -> Any:
        if len(items) > self._items_left:
            return None
        return {str(key): self.describe(item, (*path, key)) for key, item in items.items()}

    def _rarer(self, value: Any, path: Keys) -> Any:
        if isinstance(value, str):
            return {"type": "str", "value": value[:MAX_TEXT]}
        if isinstance(value, np.number | np.bool_):
            return {"type": type(value).__name__, "value": _plain(value)}
        if isinstance(value, complex):
            return {"type": "complex", "value": str(value)}
        if isinstance(value, slice):
            return {"type": "slice", "value": [_plain(part) for part in (value.start, value.stop, value.step)]}
        if value is Ellipsis:
            return {"type": "ellipsis", "value": "..."}
        if isinstance(value, tuple | list):
            fields = getattr(value, "_fields", ())
            return (
                self._mapping(dict(zip(fields, value, strict=False)), path) if fields else self._sequence(value, path)
            )
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._mapping({f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}, path)
        return None


def _plain(number: Any) -> Any:
    """None for a tensor, whose value may be on a device."""
    number = number.item() if isinstance(number, np.generic) else number
    return number if type(number) in _SCALARS else None
