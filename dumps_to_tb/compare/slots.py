"""Pairs the tensors of two aligned calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

from dumps_to_tb.compare.calls import Call, Tensor

_COMMUTES = frozenset({"add", "mul", "maximum", "minimum", "eq", "ne", "and", "or"})
_MAX_SEARCHED = 32


def pair_tensors(a: Call, b: Call) -> list[tuple[Tensor, Tensor]]:
    """By slot where the calls are written alike; else by size, and among equal sizes by likeness."""
    slots = [{tensor.leaf[:2]: tensor for tensor in call.tensors} for call in (a, b)]
    is_backward = a.name.direction == "backward"
    same_slots = slots[0].keys() == slots[1].keys()
    # Gradients have no names, and the tools differ in which of those that are None they list.
    shifted = is_backward and not (same_slots and a.entry.content.get("composite") == b.entry.content.get("composite"))
    swaps = a.operation in _COMMUTES and not a.name.is_module
    pairs = {}
    for slot, one in slots[0].items():
        other = slots[1].get(slot)
        is_operand = one.leaf.side == ("output" if is_backward else "input")
        if other and not shifted and not (is_operand and (swaps or (one.size != other.size and not same_slots))):
            pairs[one] = other
    taken = set(pairs.values())
    left = [
        [t for t in a.tensors if t not in pairs][:_MAX_SEARCHED],
        [t for t in b.tensors if t not in taken][:_MAX_SEARCHED],
    ]
    options = [(x, y) for x, y in product(*left) if _may_be_one(x, y, a)]
    for one, other in sorted(options, key=_distance):
        if one not in pairs and other not in taken:
            pairs[one] = other
            taken.add(other)
    return [(one, pairs[one]) for one in a.tensors if one in pairs and one.is_float == pairs[one].is_float]


def _may_be_one(x: Tensor, y: Tensor, call: Call) -> bool:
    # What has a name of its own on both sides, such as a module's keyword, is not taken for another.
    is_named = call.name.is_module and not any(t.leaf.path[:1] and t.leaf.path[0].isdigit() for t in (x, y))
    alike = x.leaf.side == y.leaf.side and x.size == y.size and x.is_float == y.is_float
    return alike and not (is_named and x.leaf.side == "input")


def _distance(pair: Sequence[Tensor]) -> tuple[float, bool]:
    one, other = pair
    gaps = [abs(x - y) for x, y in ((one.high, other.high), (one.low, other.low), (one.rms, other.rms)) if x and y]
    return sum(gap for gap in gaps if math.isfinite(gap)), one.leaf.path != other.leaf.path
