"""Turns a dump's entries, ours or msprobe's, into calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from monitor.accuracy.calls import Array, Backward, Call, CannotCheck, Statistics, Symbol
from monitor.accuracy.options import MAX_ELEMENTS, too_large
from monitor.records.dump import Entry, EntryName, Leaf

MAX_NESTING = 16
MAX_VALUES = 100_000

Load = Callable[[Leaf], "np.ndarray | None"]


class CallEntries(NamedTuple):
    forward: Entry | None
    backwards: list[Entry]

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in (self.forward, *self.backwards) if entry]


def api_calls(entries: Iterable[Entry]) -> list[CallEntries]:
    """Each API call with its backward passes, in the dump's order."""
    found: dict[EntryName, CallEntries] = {}
    for entry in entries:
        name = EntryName.parse(entry.name)
        if name.is_module or name.direction not in ("forward", "backward"):
            continue
        key = name.forward if name.forward in found else name.forward_call
        group = found.setdefault(key, CallEntries(None, []))
        if name.direction == "forward":
            found[key] = group._replace(forward=entry)
        else:
            group.backwards.append(entry)
    return list(found.values())


def call_from(
    forward: Entry | None,
    backwards: Sequence[Entry],
    load: Load,
    *,
    framework: str = "pytorch",
    is_ours: bool = True,
    step: int = 0,
    rank: int = 0,
    max_elements: int = MAX_ELEMENTS,
) -> Call:
    """`load` gives a tensor's values, or None. Raises `CannotCheck` where the entries do not describe a call."""
    if forward is None:
        raise CannotCheck("The dump lacks its forward call.")
    content, decode = forward.content, _Decoder(load, max_elements).decode
    if content.get("raised"):
        raise CannotCheck("The call raised an exception.")
    args, kwargs = content.get("input_args"), content.get("input_kwargs", {})
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise CannotCheck("The dump lacks its arguments.")
    passes = [
        Backward(
            entry.name,
            _gradients(decode(entry.content.get("input"))),
            _gradients(decode(entry.content.get("output"))),
            _order(entry, framework, is_ours),
        )
        for entry in backwards
    ]
    outputs = decode(content.get("output", []))
    outputs = outputs if isinstance(outputs, list) else [outputs]
    keywords = {key: decode(value) for key, value in kwargs.items()}
    return Call(forward.name, decode(args), keywords, outputs, passes, framework, step, rank)


def _order(entry: Entry, framework: str, is_ours: bool) -> Literal["arguments", "autograd", "composite", "last_node"]:
    if framework != "pytorch":
        return "arguments"
    return "last_node" if not is_ours else "composite" if entry.content.get("composite") else "autograd"


def _gradients(side: Any) -> list[Array | None]:
    if not isinstance(side, list):
        return [side] if isinstance(side, Array) else []
    return [one for item in side for one in (_gradients(item) or [None])]


class _Decoder:
    def __init__(self, load: Load, max_elements: int) -> None:
        self._max_elements = max_elements
        self._elements = 0
        self._load = load
        self._left = MAX_VALUES

    def decode(self, value: Any, depth: int = 0) -> Any:
        self._left -= 1
        if depth > MAX_NESTING or self._left < 0:
            raise CannotCheck(f"Its values pass the limit of {MAX_NESTING} levels, or of {MAX_VALUES:,} items.")
        if isinstance(value, list):
            return [self.decode(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if not isinstance(value.get("type"), str):
            return {key: self.decode(item, depth + 1) for key, item in value.items()}
        leaf = Leaf("input", (), value)
        return self._array(leaf) if leaf.is_tensor else _other(value)

    def _array(self, leaf: Leaf) -> Array:
        if leaf.get("placements") is not None:
            raise CannotCheck("It takes or returns a DTensor, of which the dump holds one shard.")
        if list(leaf.shape) != leaf.get("shape") or min(leaf.shape, default=0) < 0:
            raise CannotCheck("The shape of one of its tensors is damaged.")
        self._elements += leaf.size
        if self._elements > self._max_elements:
            raise too_large(self._elements, self._max_elements)
        values = self._load(leaf)
        if values is not None and values.shape != leaf.shape:
            raise CannotCheck(f"A tensor's file has the shape {list(values.shape)}, not {list(leaf.shape)}.")
        statistics = Statistics(*map(leaf.number, ("Min", "Max", "Mean", "Norm")))
        return Array(leaf.dtype, leaf.shape, values, leaf.get("requires_grad") is True, statistics)


def _other(described: dict[str, Any]) -> Any:
    kind = described["type"].rpartition(".")[2]
    value: Any = described.get("value", described.get("format"))
    if kind in ("dtype", "device", "layout", "memory_format"):
        return Symbol(kind, str(value).rpartition(".")[2].lower())
    if kind == "ellipsis":
        return ...
    is_numbers = isinstance(value, list) and all(item is None or type(item) is int for item in value)
    if kind == "slice" and is_numbers and len(value) == 3:
        return slice(*value)
    if kind == "Size" and is_numbers:
        return value
    if kind.startswith(("complex", "float")) and isinstance(value, str):  # old files spell inf as text
        try:
            return complex(value) if kind.startswith("complex") else float(value)
        except ValueError:
            pass
    elif isinstance(value, bool | int | float) or (kind == "str" and isinstance(value, str)):
        return value
    raise CannotCheck(f"An argument of the type {described['type'][:60]} cannot be rebuilt from a dump.")
