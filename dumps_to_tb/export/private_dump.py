"""Copies a replay's dump into a slice: its calls, shapes and stacks, and no value that may be the data."""

from __future__ import annotations

import json
import math
from contextlib import closing
from pathlib import Path
from typing import Any

from dumps_to_tb.export.private_rows import LEAST_ELEMENTS, rounded
from monitor.diagnosis.origin_calls import is_floor
from monitor.records.dump import MAX_NESTING, EntryName, Leaf
from monitor.records.dump_reader import DumpPart
from monitor.records.dump_writer import DumpWriter

_HEADER = {"task": "statistics", "level": "mix", "framework": "pytorch", "dump_data_dir": None}
_FLAGS = ("is_recompute", "composite", "raised")
_OF_A_TENSOR = ("type", "dtype", "shape", "requires_grad", "nans", "infs", "parameter")
_STATISTICS = ("Max", "Min", "Mean", "Norm")
_NO_DATA = ("bool", "ellipsis", "torch.dtype", "torch.device", "torch.Size", "torch.layout", "torch.memory_format")


def write_shared_dump(part: DumpPart, directory: Path) -> None:
    with closing(DumpWriter(directory, _HEADER)) as writer:
        for entry in part.entries:
            is_gradient = EntryName.parse(entry.name).direction in ("backward", "parameters_grad")
            content = {
                key: value if key in _FLAGS else _shared(value, is_gradient, key == "parameters", MAX_NESTING)
                for key, value in entry.content.items()
            }
            writer.add(entry.name, json.dumps(content), entry.parent, entry.frames or None)
        writer.add_gap("It is part of a slice: values that may be training data are withheld, and others rounded.")
        if part.caveats:
            writer.add_gap("The dump that it was made from is incomplete.")
        writer.mark(complete=True)


def _shared(value: Any, is_gradient: bool, is_weight: bool, depth: int) -> Any:
    if not isinstance(value, list | dict) or not depth:
        return None
    if isinstance(value, list):
        return [_shared(item, is_gradient, is_weight, depth - 1) for item in value]
    if not isinstance(value.get("type"), str):
        return {key: _shared(item, is_gradient, is_weight, depth - 1) for key, item in value.items()}
    leaf = Leaf("input", (), value)
    if not leaf.is_tensor:
        number = leaf.number("value") if value["type"] != "str" else None
        is_fill = number is not None and (not math.isfinite(number) or is_floor(leaf))
        return {"type": value["type"], "value": value.get("value") if is_fill or value["type"] in _NO_DATA else None}
    kept = {key: value[key] for key in _OF_A_TENSOR if key in value}
    if is_weight or "parameter" in value:
        return kept | {key: value.get(key) for key in _STATISTICS}
    return kept | {key: _statistic(leaf, key, is_gradient) for key in _STATISTICS}


def _statistic(leaf: Leaf, key: str, is_gradient: bool) -> float | None:
    number = leaf.number(key)
    if number is None or not math.isfinite(number):
        return number
    if "float" not in leaf.dtype or leaf.size < LEAST_ELEMENTS:
        return None
    low, high = leaf.number("Min"), leaf.number("Max")
    # By these a reader tells a mask from a fault.
    if number == 0 or (low, high) == (0, 1) or (key == "Min" and is_floor(leaf)):
        return number
    came_through_weights = is_gradient or leaf.get("requires_grad")
    return rounded(number) if came_through_weights or (key in ("Mean", "Norm") and low != high) else None
