"""Pairs the rows that two runs have of one kind in one step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dumps_to_tb.naming.matching import Naming
from monitor.records.table import Ints, Table


@dataclass(frozen=True)
class Pairing:
    """Row numbers in the tables of A and of B."""

    paired: tuple[Ints, Ints]
    alone: tuple[Ints, Ints]
    """Rows with no partner, though their name has had one."""


class RowMatcher:
    """For one kind. Most steps have the rows of the step before, and then nothing is looked up."""

    def __init__(self, kind: str, namings: tuple[Naming, Naming]) -> None:
        self.names: tuple[set[str], set[str]] = (set(), set())
        """All that each run has had."""
        self._kind = kind
        self._namings = namings
        self._columns: list[np.ndarray] = []
        self._pairing: Pairing | None = None

    def match(self, a: Table, b: Table) -> Pairing:
        keys = [key for key in a.keys if key in b.keys and key != "step"]
        columns = [column for table in (a, b) for column in (table.name, *(table.keys[key] for key in keys))]
        same = len(columns) == len(self._columns) and all(map(np.array_equal, columns, self._columns))
        if self._pairing is None or not same:
            in_a, in_b = self._rows(0, a, keys), self._rows(1, b, keys)
            shared = self.names[0] & self.names[1]
            both = [row for row in in_a if row in in_b]
            self._columns = columns
            self._pairing = Pairing(
                (_ints(in_a[row] for row in both), _ints(in_b[row] for row in both)),
                (
                    _ints(number for row, number in in_a.items() if row not in in_b and row[0] in shared),
                    _ints(number for row, number in in_b.items() if row not in in_a and row[0] in shared),
                ),
            )
        return self._pairing

    def _rows(self, side: int, table: Table, keys: list[str]) -> dict[tuple[str, ...], int]:
        names = table.name.tolist()
        common = [self._namings[side].common(self._kind, name) for name in names]
        self.names[side].update(common)
        rows: dict[tuple[str, ...], int] = {}
        for number, row in enumerate(zip(common, *(table.keys[key].tolist() for key in keys), strict=True)):
            # A wrapper and what it wraps get one name. The inner one is the module that the other run has.
            if row not in rows or len(names[number]) > len(names[rows[row]]):
                rows[row] = number
        return rows


def _ints(numbers: Iterable[int]) -> Ints:
    return np.fromiter(numbers, np.int64)
