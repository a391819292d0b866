"""Turns arguments and results into JSON text. Text, not dicts, so that a tensor seen twice is formatted once."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from monitor.recording.readings import Pending, Reading
from monitor.records.tensor_file import StoredTensor

MAX_DEPTH = 8
MAX_ITEMS = 50_000
"""In one argument or result. What is past it becomes null."""
MAX_SCALARS = 1024
"""A longer list that starts with a number is data, such as token ids, and becomes null."""
MAX_TEXT = 1000

NULL = "null"
NO_STATISTICS = '"Max": null, "Min": null, "Mean": null, "Norm": null'

Keys = tuple[Any, ...]


class Unread(NamedTuple):
    """A tensor whose elements mean nothing yet."""

    tensor: Any


class Late(NamedTuple):
    """A tensor's text, but for the statistics that are still on its device."""

    head: str
    reading: Reading
    tail: str

    @property
    def source(self) -> Pending:
        return self.reading.source

    def text(self) -> str:
        return self.head + statistics_text(self.reading) + self.tail


class Deferred(NamedTuple):
    """Any other text that depends on numbers from a device."""

    source: Pending
    describe: Callable[[Any], str]

    def text(self) -> str:
        return self.describe(self.source.result())


class Tensors(Protocol):
    """What the dump needs of a framework."""

    framework: str
    file_suffix: str
    types: tuple[type, ...]

    def describe(self, tensor: Any) -> str | Late: ...

    def describe_other(self, value: Any, describe: Callable[[Any], str]) -> str | None:
        """For the framework's own types, such as a dtype."""

    def hold(self, tensor: Any, *, copy: bool) -> Any:
        """The elements with no graph, for `save`. None where there are none to be had."""

    def save(self, held: Any, file: BinaryIO) -> None: ...

    def to_host(self, held: Any) -> StoredTensor:
        """A copy of what `hold` gave. Elements of a dtype that NumPy lacks are widened, or are their bits."""

    def send(self) -> None:
        """Starts the copy of all readings that wait on a device."""


@lru_cache(maxsize=4096)
def tensor_head(kind: str, dtype: Any, shape: tuple[int, ...]) -> str:
    return f'{{"type": "{kind}", "dtype": {quoted(str(dtype))}, "shape": {list(shape)}, '


def tensor_tail(members: Mapping[str, Any]) -> str:
    return f", {json.dumps(members)[1:]}" if members else "}"


def statistics_text(reading: Reading) -> str:
    norm, low, high, mean, _, nans, infs = reading.source.result()[reading.row].tolist()
    dtype, shown_norm = reading.dtype, norm if reading.shape else high
    if not norm < math.inf:
        counts = {"nans": int(nans), "infs": int(infs)} if nans or infs else {}
        return json.dumps({"Max": high, "Min": low, "Mean": mean, "Norm": shown_norm} | counts)[1:-1]
    if "loat" not in dtype:
        if dtype.lower().endswith("bool"):
            return json.dumps({"Max": bool(high), "Min": bool(low), "Mean": None, "Norm": None})[1:-1]
        if "int" in dtype.lower() and "qint" not in dtype and "quint" not in dtype:
            low, high = int(low), int(high)
    return f'"Max": {high!r}, "Min": {low!r}, "Mean": {mean!r}, "Norm": {shown_norm!r}'


def object_text(members: Mapping[str, str]) -> str:
    return "{" + ", ".join([f"{quoted(key)}: {text}" for key, text in members.items()]) + "}"


def with_member(text: str, key: str, value: Any) -> str:
    return f'{text[:-1]}, "{key}": {json.dumps(value)}}}'


def typed(kind: str, value: Any) -> str:
    return json.dumps({"type": kind, "value": value})


def as_outputs(result: Any, unread: type | None = None) -> list[Any]:
    """An entry's `output`. Those of the type `unread` are memory that nothing has written yet."""
    outputs = list(result) if isinstance(result, (tuple, list)) else [result]
    return [Unread(one) if isinstance(one, unread) else one for one in outputs] if unread else outputs


class Describer:
    def __init__(self, tensors: Tensors, on_tensor: Callable[[Any, Keys], str], *, only_tensors: bool = False) -> None:
        """With `only_tensors`, all else but the containers becomes null."""
        self._tensors = tensors
        self._tensor_types = tensors.types
        self._on_tensor = on_tensor
        self._only_tensors = only_tensors
        self._items_left = 0

    def describe(self, value: Any, path: Keys = ()) -> str:
        self._items_left = MAX_ITEMS
        return self._any(value, path)

    def _any(self, value: Any, path: Keys) -> str:
        kind = type(value)
        if kind is tuple or kind is list:
            return self._sequence(value, path)
        if kind is dict:
            return self._mapping(value, path) if value else "{}"
        if value is None:
            return NULL
        if self._only_tensors:
            return self._on_tensor(value, path) if isinstance(value, self._tensor_types) else self._other(value, path)
        if kind is int or (kind is float and math.isfinite(value)):
            return f'{{"type": "{kind.__name__}", "value": {value!r}}}'
        if isinstance(value, self._tensor_types):
            return self._on_tensor(value, path)
        own = _scalar(value) or self._tensors.describe_other(value, lambda part: self._any(part, path))
        return own or self._other(value, path)

    def _has_room(self, count: int, path: Keys) -> bool:
        fits = count <= self._items_left and len(path) <= MAX_DEPTH
        self._items_left -= count * fits
        return fits

    def _sequence(self, items: Any, path: Keys) -> str:
        count = len(items)
        if (count > MAX_SCALARS and isinstance(items[0], int | float | str)) or not self._has_room(count, path):
            return NULL
        return "[" + ", ".join([self._any(item, (*path, index)) for index, item in enumerate(items)]) + "]"

    def _mapping(self, items: Mapping[Any, Any], path: Keys) -> str:
        if not self._has_room(len(items), path):
            return NULL
        return object_text({str(key): self._any(item, (*path, key)) for key, item in items.items()})

    def _other(self, value: Any, path: Keys) -> str:
        if isinstance(value, tuple | list):
            names = getattr(value, "_fields", ())
            return self._mapping(dict(zip(names, value, strict=False)), path) if names else self._sequence(value, path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._mapping({f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}, path)
        return NULL


def _scalar(value: Any) -> str | None:
    if isinstance(value, str):
        return typed("str", value[:MAX_TEXT])
    if isinstance(value, bool | float | np.number | np.bool_):
        return typed(type(value).__name__, _plain(value))
    if isinstance(value, complex):
        return typed("complex", str(value))
    if isinstance(value, slice):
        return typed("slice", [_plain(part) for part in (value.start, value.stop, value.step)])
    return typed("ellipsis", "...") if value is Ellipsis else None


def _plain(number: Any) -> Any:
    """None for a tensor, whose value may be on a device."""
    number = number.item() if isinstance(number, np.generic) else number
    return number if isinstance(number, int | float) else None
