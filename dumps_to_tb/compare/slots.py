"""Pairs the tensors of two aligned calls."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product

from dumps_to_tb.compare.calls import Call, Tensor
from dumps_to_tb.naming.mapping import Mapping
from dumps_to_tb.naming.ports import common_path

_COMMUTES = frozenset({"add", "mul", "maximum", "minimum", "eq", "ne", "and", "or"})
_MAX_SEARCHED = 32


def pair_tensors(a: Call, b: Call, mapping: Mapping, ported: bool) -> list[tuple[Tensor, Tensor]]:
    """By slot where the calls are written alike; else by size, and among equal sizes by likeness."""
    slots = [{_slot(call, tensor, mapping, ported): tensor for tensor in call.tensors} for call in (a, b)]
    is_backward = a.name.direction == "backward"
    same_slots = slots[0].keys() == slots[1].keys()
    # Gradients have no names, and the tools differ in which of those that are None they list.
    shifted = is_backward and not (same_slots and a.entry.content.get("composite") == b.entry.content.get("composite"))
    swaps = a.operation in _COMMUTES and not a.name.is_module
    pairs = dict(_told(a, b, mapping))
    for slot, one in slots[0].items():
        other = slots[1].get(slot)
        # Two frameworks order a function's arguments, and its further results, in their own ways.
        is_free = ported and not a.name.is_module and a.name.direction != "debug"
        if one in pairs or (mapping.tensors and other in pairs.values()):
            continue
        if is_free and (is_backward or slot != ("output", ("0",))):
            continue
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


def _slot(call: Call, tensor: Tensor, mapping: Mapping, ported: bool) -> tuple[str, tuple[str, ...]]:
    side, path = tensor.leaf[:2]
    if path and (side == "parameters" or call.name.direction == "parameters_grad"):
        name = mapping.replaced(path[0])
        return side, (common_path(name) if ported else name, *path[1:])
    return side, path


def _told(a: Call, b: Call, mapping: Mapping) -> Iterator[tuple[Tensor, Tensor]]:
    for ours, theirs in ((a, b), (b, a)):
        for slot, (entry, other_slot) in mapping.tensors.get(ours.entry.name, {}).items():
            for one, other in product(ours.tensors, theirs.tensors if entry == theirs.entry.name else ()):
                if (one.leaf.slot, other.leaf.slot) == (slot, other_slot):
                    yield (one, other) if ours is a else (other, one)


def _may_be_one(x: Tensor, y: Tensor, call: Call) -> bool:
    # What has a name of its own on both sides, such as a module's keyword, is not taken for another.
    is_named = call.name.is_module and not any(t.leaf.path[:1] and t.leaf.path[0].isdigit() for t in (x, y))
    alike = x.leaf.side == y.leaf.side and x.size == y.size and x.is_float == y.is_float
    return alike and not (is_named and x.leaf.side == "input")


def _distance(pair: Sequence[Tensor]) -> tuple[float, bool]:
    one, other = pair
    numbers = (one.high, other.high), (one.low, other.low), (one.rms or None, other.rms or None)
    gaps = [abs(x - y) for x, y in numbers if x is not None and y is not None]
    return sum(gap for gap in gaps if math.isfinite(gap)), one.leaf.path != other.leaf.path
