"""What a hook leaves behind: where its numbers will be, without waiting for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from monitor.records.kinds import TENSOR_OPS
from monitor.records.table import Floats

PAGE_ROWS = 1024

Tuple = TypeVar("Tuple", bound=tuple[Any, ...])


class Pending(Protocol):
    """An array that may still be on its way from a device."""

    def ready(self) -> bool: ...

    def result(self) -> Any:
        """Waits if need be. A masked array marks missing values."""


class Ready:
    def __init__(self, values: Any) -> None:
        self.values = values

    def ready(self) -> bool:
        return True

    def result(self) -> Any:
        return self.values


class HostPage(Ready):
    """Preallocated rows that CPU kernels write into."""

    ROW_BYTES = len(TENSOR_OPS) * 8

    def __init__(self) -> None:
        super().__init__(np.empty((PAGE_ROWS, len(TENSOR_OPS))))
        self.address: int = self.values.ctypes.data
        self.used = 0


class Derived:
    """Host arithmetic on other pending arrays, put off until they have arrived."""

    def __init__(self, compute: Callable[..., Any], *sources: Pending) -> None:
        self._compute = compute
        self._sources = sources

    def ready(self) -> bool:
        return all(source.ready() for source in self._sources)

    def result(self) -> Any:
        return self._compute(*(source.result() for source in self._sources))


EMPTY_TENSOR = Ready(np.ma.array(np.zeros((1, len(TENSOR_OPS))), mask=[[op in TENSOR_OPS[1:5] for op in TENSOR_OPS]]))
UNKNOWN = Ready(np.ma.array(np.zeros((1, len(TENSOR_OPS))), mask=True))


class Reading(NamedTuple):
    """One row of a pending table, whose columns are the kind's values."""

    source: Pending
    row: int = 0
    shape: tuple[int, ...] = ()
    dtype: str = ""


@dataclass(slots=True, eq=False)
class Origin:
    """Where in the step a row comes from. Mutable, since a forward learns only later whether it was training."""

    vpp_stage: int
    micro_step: int = -1
    """Negative for a row that stands for the whole step."""
    call: int = 0


class Row(NamedTuple):
    origin: Origin
    name: str
    reading: Reading
    detail: Any = None
    """For a histogram, its pending bin counts; for an update, an `UpdateDetail`."""


class UpdateDetail(NamedTuple):
    weight: Reading
    elements_per_sample: float
    lr: float | Pending | None
    optimizer: int
    """Its place among the monitored optimizers, from 1; 0 where none holds the parameter."""
    new_state: bool


class Updates(NamedTuple):
    """A column for each field of `UpdateDetail`."""

    weights: Floats
    elements_per_sample: Sequence[float] | Floats
    lr: Sequence[float | Pending | None]
    optimizer: Sequence[int]
    new_state: Sequence[bool]


class Block(NamedTuple):
    """Rows that one call of a kernel has measured. As columns they cost no Python object each."""

    origins: Sequence[Origin]
    names: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[str]
    values: Floats
    updates: Updates | None = None

    def rows(self) -> list[Row]:
        readings = many(Reading, repeat(Ready(self.values)), count(), self.shapes, self.dtypes)
        details: Iterable[Any] = repeat(None)
        if self.updates:
            weights = many(Reading, repeat(Ready(self.updates.weights)), count(), self.shapes, self.dtypes)
            details = many(UpdateDetail, weights, *self.updates[1:])
        return many(Row, self.origins, self.names, readings, details)


one: Callable[[type[Tuple], tuple[Any, ...]], Tuple] = tuple.__new__
"""A named tuple from all its fields, without a Python call."""


def many(kind: type[Tuple], *columns: Iterable[Any]) -> list[Tuple]:
    """Named tuples from a column for each field, without a Python call for each."""
    return list(map(tuple.__new__, repeat(kind), zip(*columns, strict=False)))
