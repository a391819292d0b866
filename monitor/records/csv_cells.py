"""Turns a block of CSV text into columns: by NumPy's C parser where it is as a job wrote it, else cell by cell."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from monitor.messages import InputError
from monitor.records.csv_text import RESTORE, Block, Header, line_error
from monitor.records.kinds import KEY_COLUMNS, KINDS
from monitor.records.table import Bools, Floats

TEXT_COLUMNS = ("name", "shape", "dtype", "bins")
INTEGER_COLUMNS = (*KEY_COLUMNS, "launch")
KNOWN_NUMBERS = {"id", *INTEGER_COLUMNS, *chain.from_iterable(kind.values for kind in KINDS.values())}

_DECIMAL_POINT = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?")
_SWAP_MARKS = str.maketrans(",.", ".,")
_TYPOGRAPHY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{INFINITY}": "inf", "_": "?"})
_PLAIN_NUMBERS = "Save the numbers with one decimal mark and no thousands separator."


@dataclass
class Columns:
    text: dict[str, Sequence[str]] = field(default_factory=dict)
    numbers: dict[str, Floats] = field(default_factory=dict)
    empty: dict[str, Bools] = field(default_factory=dict)


@dataclass
class Rows:
    """Cells as text, with the line that each row is on."""

    path: Path
    header: Header
    lines: list[int] = field(default_factory=list)
    cells: list[list[str]] = field(default_factory=list)

    def add(self, line: int, cells: list[str]) -> None:
        self.lines.append(line)
        self.cells.append(cells)

    def error(self, row: int, problem: str, fix: str = RESTORE) -> InputError:
        return line_error(self.path, self.lines[row], problem, fix)


def clean_columns(block: Block, header: Header) -> Columns | None:
    """None unless every row has all its cells and every number is plain."""
    if header.padded or header.delimiter == ";" or not all(header.columns) or block.text.isspace():
        return None
    dtype = [(column, object if column in TEXT_COLUMNS else np.float64) for column in header.columns]
    try:
        lines = io.StringIO(block.text, newline="")
        rows = np.loadtxt(lines, dtype, comments=None, delimiter=header.delimiter, quotechar='"', ndmin=1)
    except ValueError:
        return None
    return Columns(
        {column: rows[column].tolist() for column in header.columns if column in TEXT_COLUMNS},
        {column: rows[column].copy() for column in header.columns if column not in TEXT_COLUMNS},
    )


def split_rows(block: Block, header: Header, path: Path) -> Rows:
    rows = Rows(path, header)
    step = header.columns.index("step")
    try:
        for before, cells in header.split(block.text):
            repeats_header = len(cells) > step and cells[step].casefold() == "step"  # files joined with `cat`
            if not repeats_header:
                rows.add(block.line + before, cells)
    except csv.Error as error:
        raise line_error(path, rows.lines[-1] + 1 if rows.lines else block.line, str(error)) from error
    return rows


def any_columns(rows: Rows, known: Container[str] = KNOWN_NUMBERS) -> Columns:
    """A column that we do not know is kept if it holds numbers, and else taken for someone's notes."""
    titles = rows.header.columns
    width = max(position for position, title in enumerate(titles) if title) + 1
    for row, cells in enumerate(rows.cells):
        if len(cells) < width or any(map(str.strip, cells[len(titles) :])):
            found = rows.header.delimiter.join(cells)[:80]
            raise rows.error(row, f"expected {width} cells, found {len(cells)} in {found!r}")
    by_title = {title: cells for title, cells in zip(titles, zip(*rows.cells, strict=False), strict=False) if title}
    columns = Columns({title: cells for title, cells in by_title.items() if title in TEXT_COLUMNS})
    comma = _has_decimal_comma(rows, {title: cells for title, cells in by_title.items() if title in known})
    for title in by_title:
        if title in TEXT_COLUMNS:
            continue
        try:
            columns.numbers[title], empty = _numbers(rows, title, by_title[title], comma)
        except InputError:
            if title in known:
                raise
            continue
        if empty.all() and title not in known:
            del columns.numbers[title]
        elif empty.any():
            columns.empty[title] = empty
    return columns


def _has_decimal_comma(rows: Rows, numbers: dict[str, tuple[str, ...]]) -> bool:
    """`1,234` can be read two ways, so the cells that can be read only one way decide."""
    if rows.header.delimiter != ";" and not any("," in "".join(cells) for cells in numbers.values()):
        return False
    examples: dict[tuple[bool, bool], tuple[int, str]] = {}
    for cells in numbers.values():
        for row, cell in enumerate(map(str.strip, cells)):
            if "," in cell or "." in cell:
                as_point, as_comma = map(_DECIMAL_POINT.fullmatch, (cell, cell.translate(_SWAP_MARKS)))
                examples.setdefault((bool(as_point), bool(as_comma)), (row, cell))
    point, comma, either = (examples.get(reading) for reading in ((True, False), (False, True), (True, True)))
    if point and comma:
        problem = f"{comma[1]!r} has a decimal comma, but {point[1]!r} on line {rows.lines[point[0]]} has a point"
        raise rows.error(comma[0], problem, _PLAIN_NUMBERS)
    if either and not (point or comma or (rows.header.delimiter == ";" and "." not in either[1])):
        raise rows.error(either[0], f"the mark in {either[1]!r} may be for decimals or thousands", _PLAIN_NUMBERS)
    return not point


def _numbers(rows: Rows, title: str, cells: Sequence[str], comma: bool) -> tuple[Floats, Bools]:
    empty = np.array([not cell.strip() for cell in cells], dtype=bool)
    if not comma and "_" not in "".join(cells):
        try:
            return np.array([float(cell or "nan") for cell in cells]), empty
        except ValueError:
            pass
    values = np.full(len(cells), np.nan)
    for row in np.flatnonzero(~empty).tolist():
        text = cells[row].strip().translate(_TYPOGRAPHY)
        text = text.translate(_SWAP_MARKS) if comma else text
        try:
            values[row] = float(text.replace(",", "") if _DECIMAL_POINT.fullmatch(text) else text)
        except ValueError:
            fix = "Write a number, nan, inf or -inf there, or leave it empty for no value."
            if text == "#NAME?":
                fix = "A spreadsheet makes this of -inf: write that back."
            raise rows.error(row, f"{cells[row][:60]!r} in column {title!r} is not a number", fix) from None
    return values, empty
