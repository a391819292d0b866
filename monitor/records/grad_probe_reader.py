"""Reads one rank's directory of the task `grad_probe`: a summary for each step, and the signs of the gradients."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from monitor.messages import InputError, warn
from monitor.records.csv_cells import Rows, any_columns
from monitor.records.csv_text import line_error
from monitor.records.csv_writer import TEXT_GUARD
from monitor.records.grad_probe_writer import FORMAT_VERSION
from monitor.records.json_file import read_versioned
from monitor.records.layout import file_name
from monitor.records.sheet import read_sheet
from monitor.records.table import Table, object_column

KIND = "grad_probe"
SUMMARY_FILE = re.compile(r"grad_summary_(\d{1,18})\.csv")
MAX_SUMMARY_BYTES = 256 * 2**20

_STATISTICS = ("max", "min", "norm")
_HEADINGS = ("param_name", *_STATISTICS, "shape")
_INTERVAL = re.compile(r"\(([^,]+), ?([^,]+)[\])]")
_SHAPE = re.compile(r"\[[\d, ]*\]")


@dataclass(frozen=True)
class _Versioned:
    format_version: int


def check_version(directory: Path) -> None:
    """msprobe writes no such file."""
    if (path := directory / "grad_probe.json").exists():
        read_versioned(path, _Versioned, FORMAT_VERSION)


def interval(column: str) -> tuple[float, float] | None:
    """The bounds of a column that holds the share of the elements between them."""
    found = _INTERVAL.fullmatch(column)
    try:
        return (float(found[1]), float(found[2])) if found else None
    except ValueError:
        return None


def read_summary(path: Path, step: int) -> Table:
    """Values are `max`, `min`, `norm` and, at level L2, `zeros` and the intervals. Objects are `shape` and `md5`."""
    rows = _rows(path)
    titles = rows.header.columns
    # A checksum may look like a number, and notes in further columns are none.
    wanted = ("name", "shape", "zeros", *_STATISTICS)
    kept = tuple(title if title in wanted or interval(title) else "" for title in titles)
    columns = any_columns(replace(rows, header=replace(rows.header, columns=kept)), set(kept) - {"name", "shape"})
    for row, shape in enumerate(columns.text["shape"]):
        if not _SHAPE.fullmatch(shape):
            raise rows.error(row, f"{shape[:60]!r} in column 'shape' is not a shape such as [16, 8]")
    objects = {"shape": object_column(columns.text["shape"])}
    if "md5" in titles:
        objects["md5"] = object_column([cells[titles.index("md5")].lower().zfill(8) for cells in rows.cells])
    names = object_column([name.removeprefix(TEXT_GUARD) for name in columns.text["name"]])
    keys = {"vpp_stage": np.zeros(len(names), np.int64), "step": np.full(len(names), step)}
    return Table(KIND, names, keys, columns.numbers, columns.empty, objects)


def element_count(shape: str) -> float:
    return math.prod(map(float, re.findall(r"\d+", shape)))


def direction_file(summary: Path, step: int, name: str) -> Path | None:
    """None at level L0. We encode what is unsafe in a file name, and msprobe does not."""
    paths = (summary.parent / f"step{step}" / file for file in (file_name(name, ".npy"), f"{name}.npy"))
    root = os.path.realpath(summary.parent)
    return next((path for path in paths if os.path.exists(path) and path.resolve().is_relative_to(root)), None)


def _rows(path: Path) -> Rows:
    rows, text = read_sheet(path, _HEADINGS, _title, MAX_SUMMARY_BYTES)
    if rows is None:
        first_line = text[:60].partition("\n")[0]
        problem = f"expected a header such as {','.join(_HEADINGS)!r}, found {first_line!r}"
        raise line_error(path, 1, problem, "Restore the header.")
    if rows.cells and not text.endswith("\n") and not any(map(_SHAPE.fullmatch, rows.cells[-1])):
        warn(f"{path}, line {rows.lines.pop()}: the file ends in half a line, which was left out.")
        rows.cells.pop()
    if not rows.cells:
        raise InputError(f"{path} has a header and no rows.")
    return rows


def _title(cell: str) -> str:
    title = cell.strip().casefold()
    # A spreadsheet takes `=0` for a formula, and saves its result.
    return "zeros" if title in ("=0", "'=0", "0") else "name" if re.fullmatch(r"param[ _-]name", title) else title
