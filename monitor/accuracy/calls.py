"""One call of an operator, as plain data: no framework, no file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from monitor.records.dump import EntryName

NO_KERNEL = "The dump holds only its statistics, and its kernel is not installed here to be run again."


class CannotCheck(Exception):
    """The call is skipped. The message says why."""


def first_line(error: Exception) -> str:
    """A framework's errors run to pages."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


class Statistics(NamedTuple):
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    norm: float | None = None


@dataclass(frozen=True, eq=False)
class Array:
    dtype: str
    """The same for every framework, such as `bfloat16`."""
    shape: tuple[int, ...]
    values: np.ndarray | None = None
    """bfloat16 and float8 are held as float32. None where only statistics were recorded."""
    requires_grad: bool = False
    statistics: Statistics = field(default_factory=Statistics)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


class Symbol(NamedTuple):
    """One of a framework's constants, by its bare name: `Symbol("dtype", "float32")`."""

    kind: Literal["dtype", "device", "layout", "memory_format"]
    name: str


@dataclass(frozen=True)
class Backward:
    name: str
    given: Sequence[Array | None]
    """The gradient of each tensor that the call returned."""
    results: Sequence[Array | None]
    """The gradients of its arguments."""
    order: Literal["arguments", "autograd", "composite", "last_node"] = "autograd"
    """Of `results`: that of the arguments, of one autograd node, of several, or as msprobe takes them."""


@dataclass(frozen=True)
class Call:
    """Arguments are `Array`, `Symbol`, None, numbers, text, slices and Ellipsis, and lists and dicts of them."""

    name: str
    """Its forward entry, such as `Functional.linear.0.forward`."""
    args: Sequence[Any]
    """As they were before the call."""
    kwargs: dict[str, Any]
    outputs: Sequence[Any]
    backwards: Sequence[Backward] = ()
    framework: str = "pytorch"
    step: int = 0
    rank: int = 0

    @property
    def label(self) -> str:
        """Such as `Functional.linear`."""
        return EntryName.parse(self.name).label

    @property
    def inputs(self) -> list[Array]:
        return arrays_in((self.args, self.kwargs))


def leaves_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict) and not isinstance(value, Symbol):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_in(item)
    else:
        yield value


def arrays_in(value: Any) -> list[Array]:
    return [leaf for leaf in leaves_in(value) if isinstance(leaf, Array)]


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """With each leaf changed. Sequences become lists."""
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, Symbol):
        return [mapped(item, change) for item in value]
    return change(value)
