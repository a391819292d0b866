"""The columnar form in which numbers travel: from the hooks to the rules and writers, and back from files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Objects = NDArray[np.object_]


@dataclass(frozen=True)
class Table:
    """Rows of one kind, in the order in which they were recorded. All columns have one length."""

    kind: str
    name: Objects
    """Module or parameter paths, without the `.linear` or `.attention` suffix that files add."""
    keys: Mapping[str, Ints]
    """Always `vpp_stage` and `step`; `micro_step`, `call` and `head` where the kind has them."""
    values: Mapping[str, Floats]
    missing: Mapping[str, Bools] = field(default_factory=dict)
    """True where a column of `values` has no value (the minimum of an empty tensor), as opposed to NaN."""
    objects: Mapping[str, Objects] = field(default_factory=dict)
    """`shape` and `dtype` as text; in a histogram, `bins` as integer arrays of (bin, count) pairs."""

    def __len__(self) -> int:
        return len(self.name)

    def take(self, rows: Any) -> Table:
        """The rows that an index array, a mask or a slice selects."""
        return Table(
            self.kind,
            self.name[rows],
            {key: column[rows] for key, column in self.keys.items()},
            {key: column[rows] for key, column in self.values.items()},
            {key: column[rows] for key, column in self.missing.items()},
            {key: column[rows] for key, column in self.objects.items()},
        )

    def to_dicts(self) -> list[dict[str, Any]]:
        """A plain dict for each row, with None for a missing value."""
        values = {op: np.ma.array(column, mask=self.missing.get(op, False)) for op, column in self.values.items()}
        columns = {key: c.tolist() for key, c in {"name": self.name, **self.keys, **values, **self.objects}.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@dataclass(frozen=True)
class StepRecord:
    """What one rank recorded in one step."""

    step: int
    tables: Mapping[str, Table]
    wall_time: float = 0.0

    def scalar(self, name: str) -> float | None:
        scalars = self.tables.get("scalars")
        if scalars is None:
            return None
        rows = np.flatnonzero(scalars.name == name)
        return float(scalars.values["value"][rows[-1]]) if len(rows) else None


def object_column(items: Any) -> Objects:
    """A one-dimensional array of the items, even where they are arrays themselves."""
    return np.fromiter(items, dtype=object, count=len(items))
