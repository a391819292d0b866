"""Writes tables as msprobe's CSV files: its columns first, then ours.

`launch` is always the last column, so a line that reaches it holds no number that was cut short.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from monitor.records.append_file import AppendFile
from monitor.records.histogram import format_bins
from monitor.records.kinds import COUNT_OPS, kind_of
from monitor.records.layout import CsvName
from monitor.records.table import Table

TEXT_GUARD = "'"
"""Goes before text that a spreadsheet would run as a formula, and before text that starts with it."""

_GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", TEXT_GUARD)
_OUR_TENSOR_VALUES = ("infs", "ratio", "sampled", "lr", "optimizer", "new_state")
_NAME, _TEXT = "name", "text"

_Column = tuple[str, list[Any], bool]
"""A pattern, the cells, and whether they are likely to be the same in the next step."""


@lru_cache(maxsize=2**16)
def text_cell(text: str) -> str:
    if text.startswith(_GUARDED_STARTS):
        text = TEXT_GUARD + text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def header_of(table: Table) -> tuple[str, ...]:
    ours = [op for op in table.values if op in _OUR_TENSOR_VALUES] if "shape" in table.objects else []
    return (
        *("vpp_stage", "name", "step"),
        *(key for key in ("micro_step",) if key in table.keys),
        *(op for op in table.values if op not in ours),
        *table.objects,
        *ours,
        *(key for key in ("call", "head") if key in table.keys),
        "launch",
    )


class RowFormatter:
    """One `%` over a whole table. What stays the same from step to step is already part of the format."""

    def __init__(self, launch: int) -> None:
        self._launch = launch
        self._fixed: list[Any] = []
        self._format = ""

    def text(self, table: Table, header: Sequence[str], ndigits: int) -> str:
        columns = [_column(table, column, ndigits) for column in header[:-1]]
        fixed = [(pattern, cells if is_fixed else None) for pattern, cells, is_fixed in columns]
        if fixed != self._fixed:
            self._fixed, self._format = fixed, self._new_format(columns, kind_of(table.kind).suffix)
        changing = [cells for _, cells, is_fixed in columns if not is_fixed]
        cells: list[Any] = [None] * (len(table) * len(changing))
        for position, values in enumerate(changing):
            cells[position :: len(changing)] = values
        return self._format % tuple(cells)

    def _new_format(self, columns: Sequence[_Column], suffix: str) -> str:
        def written(pattern: str, cells: list[Any], is_fixed: bool) -> Iterable[str]:
            if not is_fixed:
                return repeat(pattern, len(cells))
            if pattern in (_NAME, _TEXT):
                return map(_escaped, cells, repeat(suffix if pattern == _NAME else ""))
            return map(str, cells)

        end = f",{self._launch}\n"
        return "".join([",".join(row) + end for row in zip(*(written(*column) for column in columns), strict=True)])


@lru_cache(maxsize=2**16)
def _escaped(text: str, suffix: str) -> str:
    return text_cell(text + suffix).replace("%", "%%")


def _column(table: Table, column: str, ndigits: int) -> _Column:
    if column == "name":
        return _NAME, table.name.tolist(), True
    if column in table.keys:
        return "%d", table.keys[column].tolist(), column != "step"
    if column == "bins":
        return "%s", list(map(format_bins, table.objects[column])), False
    if column in table.objects:
        return _TEXT, table.objects[column].tolist(), True
    values = table.values[column]
    if column in table.missing:
        gone = table.missing[column].tolist()
        return "%s", ["" if g else f"{v:.{ndigits}g}" for v, g in zip(values.tolist(), gone, strict=True)], False
    if column in COUNT_OPS:
        return "%d", values.astype(np.int64).tolist(), True
    return f"%.{ndigits}g", values.tolist(), False


class CsvFiles:
    """The open CSV file of each kind. It never adds to a file that it did not create."""

    def __init__(self, directory: Path, launch: int) -> None:
        self._directory = directory
        self._formatters: defaultdict[str, RowFormatter] = defaultdict(partial(RowFormatter, launch))
        self._open: dict[str, tuple[CsvName, tuple[str, ...], AppendFile]] = {}

    def write(self, table: Table, step: int, steps_per_file: int, ndigits: int) -> int:
        """Returns the number of bytes written."""
        header = header_of(table)
        text = self._formatters[table.kind].text(table, header, ndigits)
        file = self._file(table.kind, header, step, steps_per_file)
        return file.write(text.encode("utf-8", "backslashreplace"))

    def flush(self) -> None:
        for _, _, file in self._open.values():
            file.flush()

    def close(self) -> None:
        with ExitStack() as closing:  # all of them, even if one fails
            while self._open:
                closing.callback(self._open.popitem()[1][2].close)

    def _file(self, kind: str, header: tuple[str, ...], step: int, steps_per_file: int) -> AppendFile:
        if kind in self._open:
            name, open_header, file = self._open[kind]
            if name.first <= step <= name.last and header == open_header:
                return file
            del self._open[kind]
            file.close()
        first = step - step % steps_per_file
        name = CsvName(kind, first, first + steps_per_file - 1)
        while True:
            try:
                file = AppendFile(self._directory / str(name))
                break
            except FileExistsError:
                name = CsvName(kind, step, name.last, name.part + (name.first == step))
        self._open[kind] = (name, header, file)
        file.write(",".join(header).encode() + b"\n")
        file.flush()  # other programs cannot open an empty file, as a killed job would leave
        return file
