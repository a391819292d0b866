"""A call as the page shows it: a row of the tree, or in full. NaN and Inf are given as text."""

from __future__ import annotations

import json
import math
from itertools import islice
from typing import Any

import numpy as np

from dumps_to_tb.dump_index.non_finite import GRADES, grade_of
from dumps_to_tb.dump_index.tree import CallTree
from monitor.records.dump import STATISTICS, Entry, EntryName, Frame, Leaf

MAX_SLOTS = 2000
"""Of one call, as where an optimizer passes every parameter."""
_MAX_TEXT = 300
_DIRECTIONS = ("forward", "backward", "parameters_grad")

Json = dict[str, Any]


def plain(number: float | None) -> float | str | None:
    if number is None or math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Inf" if number > 0 else "-Inf"


def rows(tree: CallTree, positions: np.ndarray) -> list[Json]:
    listed = positions.tolist()
    return [_row(tree, position, entry) for position, entry in zip(listed, tree.entries(listed), strict=True)]


def details(tree: CallTree, position: int) -> Json:
    entry = tree.entry(position)
    name, source = EntryName.parse(entry.name), Frame.source_among(entry.frames)
    leaves = list(entry.leaves()) if position < tree.summary.entries else []
    content = entry.content if isinstance(entry.content, dict) and name.direction != "debug" else {}
    others = (str(name._replace(direction=other)) for other in _DIRECTIONS if name.prefix and other != name.direction)  # type: ignore[arg-type]
    suspect = tree.summary.suspect
    # Past the limit, what is not finite and the outputs matter most.
    kept = sorted(range(len(leaves)), key=lambda at: (not grade_of(leaves[at]), leaves[at].side != "output"))
    return _row(tree, position, entry) | {
        "ancestors": [tree.names[above] for above in tree.ancestors(position)],
        "related": [
            {"name": other, "direction": EntryName.parse(other).direction}
            for other in others
            if tree.position(other) is not None
        ],
        "slots": [_slot(entry, leaves[at]) for at in sorted(kept[:MAX_SLOTS])],
        "slot_count": len(leaves),
        "code": source.code if source else "",
        "stack": [_frame(text) for text in entry.frames],
        "is_recompute": content.get("is_recompute") is True,
        "raised": content["raised"] if isinstance(content.get("raised"), str) else None,
        "cause": suspect.incident.message if suspect and suspect.position == position else None,
    }


def _row(tree: CallTree, position: int, entry: Entry | None) -> Json:
    name, suspect = EntryName.parse(tree.names[position]), tree.summary.suspect
    is_recorded = position < tree.summary.entries
    tensors = [leaf for leaf in entry.leaves() if leaf.is_tensor] if entry and is_recorded else []
    output = max(islice((leaf for leaf in tensors if leaf.side == "output"), MAX_SLOTS), key=grade_of, default=None)
    return {
        "name": tree.names[position],
        "position": position if is_recorded else None,
        "label": name.module_path or "(model)" if name.is_module else name.label if name.prefix else name.subject,
        "class": name.subject.rpartition(".")[2] if name.is_module else None,
        "direction": name.direction,
        "number": name.number,
        "module": entry and entry.module_path,
        "source": entry and entry.source,
        "children": len(tree.children(position)),
        "holds": GRADES[tree.grades[position]],
        "within": GRADES[tree.grades_within[position]],
        "is_origin": bool(suspect and suspect.position == position),
        "is_damaged": entry is None,
        "output": _tensor(output) if output else None,
    }


def _tensor(leaf: Leaf) -> Json:
    numbers = {key.lower(): plain(leaf.number(key)) for key in STATISTICS}
    return {"dtype": leaf.dtype, "shape": leaf.shape, "holds": GRADES[grade_of(leaf)], **numbers}


def _slot(entry: Entry, leaf: Leaf) -> Json:
    if not leaf.is_tensor:
        return {"slot": leaf.slot, "side": leaf.side, "tensor": None, "value": _written(leaf)}
    facts = {
        "weight": entry.weight_name(leaf) or None,
        "requires_grad": leaf.get("requires_grad") is True,
        "checksum": leaf.get("md5") and str(leaf.get("md5"))[:_MAX_TEXT],
        "placements": leaf.get("placements") and json.dumps(leaf.get("placements"))[:_MAX_TEXT],
        "is_stored": leaf.is_stored,
    }
    return {"slot": leaf.slot, "side": leaf.side, "tensor": _tensor(leaf) | facts, "value": None}


def _written(leaf: Leaf) -> str:
    """Much as Python would write it."""
    if leaf.value is None:
        return "None"
    kind, rest = leaf.value["type"], {key: value for key, value in leaf.value.items() if key != "type"}
    text = str(next(iter(rest.values())) if len(rest) == 1 else rest or "")
    if kind == "str":
        return repr(text[:_MAX_TEXT])
    is_plain = kind in ("int", "float", "bool", "ellipsis", "mindspore.dtype") or text.startswith("torch.")
    return text[:_MAX_TEXT] if is_plain else f"{kind}({text[:_MAX_TEXT]})"


def _frame(text: str) -> Json:
    """One of no known form is all code."""
    frame = Frame.parse(text)
    if frame is None:
        return {"place": "", "function": "", "code": text, "is_framework": False}
    return {"place": frame.place, "function": frame.function, "code": frame.code, "is_framework": frame.is_framework}
