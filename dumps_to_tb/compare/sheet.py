"""A row of measures for each pair of tensors, under msprobe's headings. A is its NPU, and B its Bench."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from dumps_to_tb.compare.calls import Call, Tensor
from dumps_to_tb.compare.measures import Gap, statistic_errors
from monitor.messages import InputError
from monitor.records.csv_writer import text_cell

_SIDES = ("NPU", "Bench")
_STATISTICS = {"max": "high", "min": "low", "mean": "mean", "l2norm": "norm"}
_DIFFERENCES = ("Max diff", "Min diff", "Mean diff", "L2norm diff")
_RELATIVE = ("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr")
_ELEMENTWISE = (
    "Cosine",
    "EucDist",
    "MaxAbsErr",
    "MaxRelativeErr",
    "One Thousandth Err Ratio",
    "Five Thousandths Err Ratio",
)
_COLUMNS = (
    *("Step", "Rank"),
    *(f"{side} {word}" for word in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for side in _SIDES),
    *("Result", "Err_message", *_ELEMENTWISE, *_DIFFERENCES, *_RELATIVE[1:]),
    *(f"{side} {word}" for side in _SIDES for word in (*_STATISTICS, "MD5")),
    "Source",
)


def described(side: int, call: Call, tensor: Tensor) -> dict[str, Any]:
    cells = {
        "Name": f"{call.entry.name}.{tensor.leaf.slot}",
        "Dtype": tensor.leaf.get("dtype"),
        "Tensor Shape": list(tensor.shape),
        "Requires_grad": tensor.leaf.get("requires_grad"),
        "MD5": tensor.leaf.get("md5"),
    } | {word: getattr(tensor, field) for word, field in _STATISTICS.items()}
    return {f"{_SIDES[side]} {word}": value for word, value in cells.items()}


def measures(a: Call, b: Call, gap: Gap) -> dict[str, Any]:
    row = described(0, a, gap.a) | described(1, b, gap.b)
    for field, difference, relative in zip(_STATISTICS.values(), _DIFFERENCES, _RELATIVE, strict=True):
        row[difference], row[relative] = statistic_errors(getattr(gap.a, field), getattr(gap.b, field))
    row |= zip(_ELEMENTWISE, gap.elementwise or (), strict=False)  # MaxRelativeErr is msprobe's name for both
    return {column: row[column] for column in _COLUMNS if row.get(column) is not None}


class Sheet:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        file.write(",".join(_COLUMNS) + "\n")

    def add(self, row: dict[str, Any]) -> None:
        self._file.write(",".join(_cell(row.get(column)) for column in _COLUMNS) + "\n")


def _cell(value: Any) -> str:
    return "" if value is None else str(value) if isinstance(value, int | float) else text_cell(str(value))


@contextmanager
def open_sheet(path: Path | None) -> Iterator[Sheet | None]:
    if path is None:
        yield None
        return
    try:
        with open(os.path.expanduser(path), "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield Sheet(file)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give --csv a file in a writable directory.") from None
