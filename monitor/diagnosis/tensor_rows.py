"""Which rows of a table are not finite, and how the rows of activations belong to modules."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from monitor.records.table import Bools, Floats, Table

Side = Literal["input", "output"]
_ACTIVATION = re.compile(r"(?P<module>.*)\.(?P<side>input|output)(?:_\d+)?", re.DOTALL)


class Call(NamedTuple):
    """A module in one micro-step."""

    vpp_stage: int
    micro_step: int
    module: str

    def ancestors(self) -> Iterator[Call]:
        module = self.module
        while module:
            module = module.rpartition(".")[0]
            yield self._replace(module=module)


class TensorRows:
    """Works from whichever ops the table has: msprobe's files never count infinities."""

    def __init__(self, table: Table) -> None:
        self.table = table
        column = self._column
        if "nans" in table.values:
            self.nan: Bools = column("nans") > 0
        else:
            self.nan = np.isnan(column("norm")) | np.isnan(column("min")) | np.isnan(column("max"))
        if "infs" in table.values:
            infinite = column("infs") > 0
        else:
            infinite = np.isinf(column("norm")) | np.isinf(column("min")) | np.isinf(column("max"))
            infinite |= ~np.isfinite(column("mean")) & ~self.nan
        self.bad: Bools = self.nan | infinite
        # Without `max` or `mean` the sign is unknown, and a mask is the likelier source.
        positive = (column("max") == np.inf) | (column("mean") == np.inf) | np.isnan(column("mean"))
        self.minus_inf: Bools = infinite & ~self.nan & ~positive
        """Only -inf, which masks hold on purpose."""

    def _column(self, op: str) -> Floats:
        values = self.table.values.get(op)
        if values is None:
            return np.zeros(len(self.table))
        return np.where(self.table.missing[op], 0.0, values) if op in self.table.missing else values

    def key(self, row: int, column: str) -> int:
        return int(self.table.keys[column][row]) if column in self.table.keys else 0

    def shape(self, row: int) -> str:
        return self.table.objects["shape"][row] if "shape" in self.table.objects else ""

    def size(self, row: int) -> int | None:
        return math.prod(map(int, re.findall(r"\d+", self.shape(row)))) if self.shape(row) else None

    def is_additive_mask(self, row: int) -> bool:
        """Nothing but -inf and zeros."""
        values, size = self.table.values, self.size(row)
        if size and "infs" in values and "zeros" in values:
            return bool(values["infs"][row] / size + values["zeros"][row] > 1 - 1e-4)
        return "max" in values and values["max"][row] == 0

    def place(self, row: int) -> tuple[Call, Side]:
        match = _ACTIVATION.fullmatch(self.table.name[row])
        module = match["module"] if match else self.table.name[row]
        side: Side = "input" if match and match["side"] == "input" else "output"
        return Call(self.key(row, "vpp_stage"), self.key(row, "micro_step"), module), side

    def rows_of(self, call: Call, side: Side) -> list[int]:
        return self._by_place.get((call, side), [])

    def recorded(self, call: Call) -> bool:
        return bool(self.rows_of(call, "input") or self.rows_of(call, "output"))

    @cached_property
    def _by_place(self) -> dict[tuple[Call, Side], list[int]]:
        rows: dict[tuple[Call, Side], list[int]] = {}
        for row in range(len(self.table)):
            rows.setdefault(self.place(row), []).append(row)
        return rows

    def content(self, row: int) -> str:
        """Such as `3 NaN and 1 Inf in 512 values`."""
        values = self.table.values
        counts = [
            f"{values[op][row]:.0f} {label}"
            for op, label in (("nans", "NaN"), ("infs", "Inf"))
            if op in values and values[op][row] > 0
        ]
        size = self.size(row)
        if counts and size and size > 1:
            return f"{' and '.join(counts)} in {size} values"
        return "NaN" if self.nan[row] else "Inf"

    def evidence(self, row: int) -> dict[str, Any]:
        table = self.table
        evidence = {"kind": table.kind, "row": table.name[row]}
        for op, values in table.values.items():
            value = float(values[row])
            evidence[op] = value if math.isfinite(value) else str(value)
        return evidence | {key: column[row] for key, column in table.objects.items()}
