"""Reads our CSV files and msprobe's as tables, a block at a time, and goes on where it stopped as a file grows.

A file reads the same after a spreadsheet saved it again, or raises InputError with the line, value and fix.
The tables have one more key than a recorded one: `launch`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from monitor.records.csv_cells import INTEGER_COLUMNS, Columns, Rows, any_columns, clean_columns, split_rows
from monitor.records.csv_text import Block, Header, line_error, open_utf8, read_blocks, read_header, read_tail
from monitor.records.csv_writer import TEXT_GUARD
from monitor.records.histogram import parse_bins
from monitor.records.kinds import COUNT_OPS, HISTOGRAM_PREFIX, kind_of
from monitor.records.msprobe_rows import COMMUNICATION, split_communication, without_placeholders
from monitor.records.table import Ints, Objects, Table, object_column

_WHOLE_DTYPE = re.compile(r"nan|(\w+\.)?(bool|(b?float|u?int|complex)(16|32|64|128)|u?int8)", re.IGNORECASE)


class CsvReader:
    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self.offset = 0
        """The end of the last whole line that was read. Set it and `line` to go on where another reader stopped."""
        self.line = 0
        """The number of the line that starts there."""
        self.unended: list[Table] = []
        """The last row, where it is whole but has no line break. `read` looks at it again each time."""
        self.unended_bytes = 0
        self.cut: str | None = None
        """Says what was left out, where the file ends in the middle of a line."""
        self._kind = kind
        self._header: Header | None = None
        self._launch: str | None = None

    def read(self) -> Iterator[Table]:
        """The lines that were added since the last call. msprobe's `other` files hold two kinds."""
        self.unended, self.unended_bytes, self.cut = [], 0, None
        with open_utf8(self.path) as file:
            if self._header is None:
                found = read_header(file, self.path)
                if found is None:
                    self.cut = f"{self.path} ends before its header does, so it holds no rows."
                    return
                self._header = found[0]
                if not self.offset:
                    self.line, self.offset = found[1] + 1, file.tell()
            file.seek(self.offset)
            for block in read_blocks(file, self.path, self.line):
                tables = self._parse(block, self._header)
                self.offset += block.size
                self.line += block.text.count("\n")
                yield from tables
            tail, surely_cut = read_tail(file, self.path, self.line, self._header)
        block = Block(tail, self.line, 0)
        rows = split_rows(block, self._header, self.path).cells
        if rows and not surely_cut and self._is_whole(rows[-1], tail, self._header):
            self.unended, self.unended_bytes = self._parse(block, self._header), len(tail.encode())
        elif rows or surely_cut:
            self.cut = (
                f"{self.path}, line {self.line}: left out the last line, which looks half-written. "
                "If it is whole, end it with a line break."
            )

    def _is_whole(self, cells: list[str], text: str, header: Header) -> bool:
        """Only where the last cell shows that it was not cut: any number could have gone on."""
        if len(cells) < len(header.columns):
            return False
        if header.saved_again or text.endswith("\r") or not header.columns[-1]:
            return True
        if len(cells) > len(header.columns):
            # msprobe pads an `other` row to the length of a communication row.
            return cells[-1] == "nan" and (len(cells) - 2) % max(len(header.columns) - 3, 1) == 0
        if header.columns[-1] == "launch":
            return cells[-1] != "" and self._launch in (None, cells[-1])
        return header.columns[-1] == "dtype" and bool(_WHOLE_DTYPE.fullmatch(cells[-1]))

    def _parse(self, block: Block, header: Header) -> list[Table]:
        tables = self._clean(block, header) or self._unclean(split_rows(block, header, self.path))
        tables = [table for table in tables if len(table)]
        if tables:
            self._launch = str(tables[0].keys["launch"][-1])
        return tables

    def _clean(self, block: Block, header: Header) -> list[Table]:
        if self._kind.startswith(HISTOGRAM_PREFIX) and "bins" not in header.columns:
            raise line_error(self.path, 1, "a histogram file needs a column 'bins'", "Restore that column.")
        columns = clean_columns(block, header)
        try:
            return [without_placeholders(_table(self._kind, columns))] if columns else []
        except _BadCell:
            return []  # The slower path knows the line.

    def _unclean(self, rows: Rows) -> list[Table]:
        parts = {self._kind: rows}
        if self._kind == "other" and "launch" not in rows.header.columns and "vpp_stage" in rows.header.columns:
            parts["other"], parts[COMMUNICATION] = split_communication(rows)
        tables = []
        for kind, part in parts.items():
            try:
                if part.cells:
                    table = _table(kind, any_columns(part))
                    tables.append(table if kind == COMMUNICATION else without_placeholders(table))
            except _BadCell as error:
                row, column, expected = error.args
                cell = part.cells[row][part.header.columns.index(column)]
                raise part.error(row, f"{cell[:60]!r} in column {column!r}: {expected}") from None
        return tables


class _BadCell(Exception):
    """Holds the row, the column and what was expected."""


def _table(kind: str, columns: Columns) -> Table:
    names = columns.text["name"]
    spec = kind_of(kind)
    implied = {"vpp_stage", "launch", *(key for key in spec.keys if key == "call")}
    keys = {
        key: _integers(columns, key) if key in columns.numbers else np.zeros(len(names), np.int64)
        for key in INTEGER_COLUMNS
        if key in columns.numbers or key in implied
    }
    objects: dict[str, Objects] = {
        title: object_column(list(map(text_reader(""), columns.text[title])))
        for title in ("shape", "dtype")
        if title in columns.text and (kind != COMMUNICATION or "launch" in columns.numbers)
    }
    if "bins" in columns.text:
        objects["bins"] = object_column([_bins(row, cell) for row, cell in enumerate(columns.text["bins"])])
    values = {op: column for op, column in columns.numbers.items() if op not in INTEGER_COLUMNS}
    for op in COUNT_OPS & values.keys():
        if (broken := values[op] > np.floor(values[op])).any():
            raise _BadCell(int(broken.argmax()), op, "expected a count, with no thousands separator")
    return Table(kind, object_column(list(map(text_reader(spec.suffix), names))), keys, values, columns.empty, objects)


@lru_cache
def text_reader(suffix: str) -> Callable[[str], str]:
    """Cached, which also makes the many rows of one name share one string."""
    return lru_cache(maxsize=2**16)(lambda cell: cell.removeprefix(TEXT_GUARD).removesuffix(suffix))


def _integers(columns: Columns, key: str) -> Ints:
    values = columns.numbers[key]
    bad = ~((values >= 0) & (values < 2**53) & (values == np.floor(values)))
    if bad.any():
        raise _BadCell(int(bad.argmax()), key, "expected a whole number from 0")
    return values.astype(np.int64)


def _bins(row: int, cell: str) -> Ints:
    try:
        return parse_bins(cell.strip())
    except ValueError as error:
        raise _BadCell(row, "bins", str(error)) from None
