"""The rows of msprobe's CSV files that do not mean what their header says."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from monitor.records.csv_cells import Rows
from monitor.records.csv_text import line_error
from monitor.records.table import Table

COMMUNICATION = "cc"
"""The kind that we give to the communication rows of msprobe's `other` files."""

_NOTHING = ("", "nan")
_FUNCTION = re.compile(r"[a-z_]*(send|recv|broadcast|reduce|scatter|gather|to_all)[a-z_]*")
_KEYS = ("vpp_stage", "name", "step")


def without_placeholders(table: Table) -> Table:
    """msprobe writes `nan` for what is no tensor, and as the `id` of a tensor that is no scalar."""
    if "shape" not in table.objects:
        return table
    shapes = table.objects["shape"]
    if "id" in table.values:
        no_id = np.isnan(table.values["id"]) & (shapes != "[]") | table.missing.get("id", False)
        table = replace(table, missing={**table.missing, "id": no_id})
    placeholder = np.isin(shapes, [shape for shape in set(shapes) if shape.casefold() in _NOTHING])
    if not placeholder.any():
        return table
    for values in table.values.values():
        placeholder &= np.isnan(values)
    return table.take(~placeholder)


def split_communication(rows: Rows) -> tuple[Rows, Rows]:
    """The rows of an `other` file less their padding, and a well-formed row for each communicated tensor.

    A communication row is the function, the first value, the step and the other values: every op for each
    tensor before the call, then for each after it. It does not say which is which, so they are numbered.
    """
    titles = tuple(filter(None, rows.header.columns))
    own, calls = Rows(rows.path, rows.header), Rows(rows.path, rows.header)
    stage = rows.header.columns.index("vpp_stage")
    for line, cells in zip(rows.lines, rows.cells, strict=True):
        if len(cells) > stage + 3 and _FUNCTION.fullmatch(cells[stage].strip()):
            calls.add(line, cells)
        else:
            own.add(line, cells[: len(rows.header.columns)] if _is_blank(cells[len(rows.header.columns) :]) else cells)
    tensors = Rows(rows.path, replace(rows.header, columns=titles))
    if calls.cells and (titles[:3] != _KEYS or len(titles) == 3):
        fix = "Put the columns back in the order in which msprobe wrote them."
        raise calls.error(0, f"the values of {calls.cells[0][stage]!r} are known only by their position", fix)
    ops = titles[3:]
    calls_in_step = Counter(cells[stage + 2] for cells in calls.cells)
    for line, cells in zip(calls.lines, calls.cells, strict=True):
        function, first, step, *others = cells[stage:]
        values = [first, *others]
        if len(values) < len(ops):
            raise line_error(rows.path, line, f"{function!r} has {len(values)} values, and needs {len(ops)}")
        groups = [values[start : start + len(ops)] for start in range(0, len(values) - len(ops) + 1, len(ops))]
        # Padding looks like a tensor of NaNs, but only a longer row in the same step causes it.
        may_be_padded = "nans" in ops or calls_in_step[step] > 1
        while len(groups) > 1 and (not any(groups[-1]) or (may_be_padded and _is_blank(groups[-1]))):
            groups.pop()
        for index, group in enumerate(groups):
            kept = ("" if op in ("shape", "dtype", "id") else cell for op, cell in zip(ops, group, strict=True))
            tensors.add(line, ["0", f"{function.strip()}.{index}", step, *kept])
    return own, tensors


def _is_blank(cells: list[str]) -> bool:
    return all(cell.strip().casefold() in _NOTHING for cell in cells)
