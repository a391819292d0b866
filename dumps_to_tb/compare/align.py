"""Pairs the calls of two dumps, in order, whatever their counters say and whichever has calls of its own.

A long stretch is split at anchors: calls of a description that both dumps have equally often. A short one is solved
exactly, for the pairing that is most alike. A backward call follows its forward call.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dumps_to_tb.compare.calls import Call
from dumps_to_tb.compare.replaced import replacements
from dumps_to_tb.naming.mapping import Mapping
from monitor.diagnosis.origin_calls import MOVES
from monitor.records.dump import UPDATING

_WINDOW = 48
"""How many calls of each dump are solved exactly at a time."""
_MAX_DEPTH = 8
_CHOOSES = frozenset({"maskedfill", "where", "clamp", "clampmin", "clampmax", "threshold", "pad", "topk", "nantonum"})


class _Traits(NamedTuple):
    call: Call
    kind: tuple[bool, str, str]
    """Whether it is a module, its direction, and its operation."""
    sizes: Hashable
    values: Hashable
    arguments: Hashable
    line: str
    norm: float

    @classmethod
    def of(cls, call: Call) -> _Traits:
        data = [tensor for tensor in call.tensors if tensor.leaf.side != "parameters"]
        outputs = call.side("output")[:1]
        frames = call.entry.frames
        return cls(
            call,
            (call.name.is_module, call.name.direction, call.operation),
            tuple(sorted({tensor.size for tensor in [*call.side("input")[:1], *outputs]})),
            hash(tuple(str(tensor.likeness) for tensor in data)),
            hash(tuple(str(leaf.get("value")) for leaf in call.arguments if leaf.get("type") in ("int", "float"))),
            frames[0].partition("\n")[2] if frames else "",
            outputs[0].rms if outputs else 0.0,
        )

    def key(self, level: int) -> Hashable:
        """Each level says less."""
        if level == 0:
            return self.kind, self.values, self.arguments
        return (self.kind, self.call.scope, self.sizes, self.arguments, self.line)[: 6 - level]


def align(a: list[Call], b: list[Call], mapping: Mapping, ported: bool) -> dict[Call, Call]:
    """From A's calls to B's."""
    told = _told(a, b, mapping)
    a, b = ([call for call in calls if not ported or _is_in_any_port(call)] for calls in (a, b))
    forwards = [[call for call in calls if call.name.direction in ("forward", "debug")] for calls in (a, b)]
    pairs = _aligned(*forwards)
    if ported:  # a port may call its layers in another order
        pairs = _overridden(pairs, _by_path(*forwards))
        pairs = {one: other for one, other in pairs.items() if one.name.is_module or _may_be_ported(one, other)}
    pairs = _overridden(pairs | replacements(a, b, pairs), told)
    forward = {one.name: other.name for one, other in pairs.items()}
    in_b = {call.name: call for call in b}
    modules = {one.subject: other for one, other in forward.items() if one.is_module}
    for call in a:
        name, direction = call.name, call.name.direction
        if direction == "backward" and (other := forward.get(name.forward)):
            partner = in_b.get(other._replace(direction=direction))
        elif direction == "parameters_grad" and (other := modules.get(name.subject)):
            partner = in_b.get(other._replace(direction=direction, number=name.number))
        else:
            continue
        if partner:
            pairs[call] = partner
    paired = {*pairs, *pairs.values()}
    recomputes = any(map(_is_recomputed, (*a, *b)))
    orphans = [list(_orphans(calls, paired, recomputes)) for calls in (a, b)]
    return _overridden(pairs | _overridden(_aligned(*orphans), _by_path(*orphans)), told)


def _is_in_any_port(call: Call) -> bool:
    """Each framework has its own ways to move values, and to update weights."""
    only_moves = call.operation in MOVES and call.operation not in _CHOOSES and not call.name.is_module
    return not only_moves and call.entry.parent not in UPDATING


def _may_be_ported(one: Call, other: Call) -> bool:
    sizes = [{tensor.size for tensor in call.tensors if tensor.size > 1} for call in (one, other)]
    return bool(sizes[0] & sizes[1]) or not any(sizes)


def _by_path(a: list[Call], b: list[Call]) -> dict[Call, Call]:
    """The calls of each module that both call equally often."""
    groups: dict[Hashable, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
    for side, calls in enumerate((a, b)):
        for call in calls:
            if call.name.is_module:
                groups[call.scope, call.name.direction, call.operation][side].append(call)
    return {x: y for xs, ys in groups.values() if len(xs) == len(ys) for x, y in zip(xs, ys, strict=True)}


def _told(a: list[Call], b: list[Call], mapping: Mapping) -> dict[Call, Call]:
    in_a, in_b = ({call.entry.name: call for call in calls} if mapping.tensors else {} for calls in (a, b))
    named = [(entry, other) for entry, slots in mapping.tensors.items() for other, _ in slots.values()]
    one_way = {x: y for x, y in named if x in in_a and y in in_b}
    other_way = {y: x for x, y in named if y in in_a and x in in_b}
    one_each = {y: x for x, y in (one_way if len(one_way) >= len(other_way) else other_way).items()}
    return {in_a[x]: in_b[y] for y, x in one_each.items()}


def _overridden(pairs: dict[Call, Call], better: dict[Call, Call]) -> dict[Call, Call]:
    taken = set(better.values())
    return {one: other for one, other in pairs.items() if other not in taken} | better


def _orphans(calls: list[Call], paired: set[Call], recomputes: bool) -> Iterator[Call]:
    """Gradients whose forward call was not recorded, or that one dump may have under a recomputed call's number."""
    by_name = {call.name: call for call in calls}
    for call in calls:
        if call.name.direction in ("backward", "parameters_grad") and call not in paired:
            forward = by_name.get(call.name.forward)
            if forward is None or _is_recomputed(forward) or (recomputes and forward in paired):
                yield call


def _is_recomputed(call: Call) -> bool:
    return call.name.direction == "forward" and bool(call.entry.content.get("is_recompute"))


def _aligned(a: list[Call], b: list[Call]) -> dict[Call, Call]:
    return {one.call: other.call for one, other in _pairs([*map(_Traits.of, a)], [*map(_Traits.of, b)], 0)}


def _pairs(a: list[_Traits], b: list[_Traits], depth: int) -> Iterator[tuple[_Traits, _Traits]]:
    if not a or not b:
        return
    if len(a) == len(b) and all(one.key(3) == other.key(3) for one, other in zip(a, b, strict=True)):
        yield from zip(a, b, strict=True)
        return
    anchors = _anchors(a, b) if len(a) * len(b) > _WINDOW**2 and depth < _MAX_DEPTH else []
    if not anchors:
        yield from _by_windows(a, b)
        return
    start_a = start_b = 0
    for i, j in [*anchors, (len(a), len(b))]:
        yield from _pairs(a[start_a:i], b[start_b:j], depth + 1)
        if i < len(a):
            yield a[i], b[j]
        start_a, start_b = i + 1, j + 1


def _anchors(a: list[_Traits], b: list[_Traits]) -> list[tuple[int, int]]:
    """By the fullest description that gives many. A few could be calls that one dump makes at another time."""
    best: list[tuple[int, int]] = []
    for level in range(6):
        places: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, traits in enumerate((a, b)):
            for position, one in enumerate(traits):
                places[one.key(level)][side].append(position)
        equal = (zip(in_a, in_b, strict=True) for in_a, in_b in places.values() if len(in_a) == len(in_b))
        best = max(best, _rising(sorted(pair for pairs in equal for pair in pairs)), key=len)
        if len(best) * 4 >= min(len(a), len(b)):
            break
    return best


def _rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest subsequence whose second numbers rise."""
    ends: list[int] = []
    lengths = []
    for _, j in pairs:
        lengths.append(bisect_left(ends, j))
        ends[lengths[-1] : lengths[-1] + 1] = [j]
    chain: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - 1 - len(chain):
            chain.append(pair)
    return chain[::-1]


def _by_windows(a: list[_Traits], b: list[_Traits]) -> Iterator[tuple[_Traits, _Traits]]:
    i = j = 0
    while i < len(a) and j < len(b):
        # A short side may find its partners far ahead in the other.
        spans = [max(_WINDOW, _WINDOW**2 // left) for left in (len(b) - j, len(a) - i)]
        found = _best_pairs(a[i : i + spans[0]], b[j : j + spans[1]])
        is_last = i + spans[0] >= len(a) and j + spans[1] >= len(b)
        kept = found if is_last else found[: len(found) // 2 + 1]
        yield from ((a[i + di], b[j + dj]) for di, dj in kept)
        if is_last:
            return
        if kept:
            i, j = i + kept[-1][0] + 1, j + kept[-1][1] + 1
        elif len(a) - i > len(b) - j:
            i += _WINDOW // 2
        else:
            j += _WINDOW // 2


def _best_pairs(a: list[_Traits], b: list[_Traits]) -> list[tuple[int, int]]:
    totals = [[0.0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i in reversed(range(len(a))):
        one, row, below = a[i], totals[i], totals[i + 1]
        for j in reversed(range(len(b))):
            row[j] = max(below[j], row[j + 1], below[j + 1] + _likeness(one, b[j]))
    pairs, i, j = [], 0, 0
    while i < len(a) and j < len(b) and totals[i][j]:
        if (score := _likeness(a[i], b[j])) and totals[i][j] == totals[i + 1][j + 1] + score:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif totals[i][j] == totals[i][j + 1]:
            j += 1
        else:
            i += 1
    return pairs


def _axes(call: Call) -> list[int]:
    return [len(tensor.shape) for tensor in call.tensors[:1]]


def _likeness(a: _Traits, b: _Traits) -> float:
    """0 for calls that must not be paired."""
    same_scope = a.call.scope == b.call.scope
    if a.kind != b.kind:  # a module's class may have another name
        return float(same_scope and a.kind[0] and a.kind[:2] == b.kind[:2])
    # Another batch size keeps the place and the number of axes.
    if a.sizes != b.sizes and (a.call.operation in MOVES or not same_scope or _axes(a.call) != _axes(b.call)):
        return 0.0
    closeness = (min(a.norm, b.norm) / max(a.norm, b.norm)) ** 16 if a.norm and b.norm else 0.5
    alike = (same_scope, a.sizes == b.sizes, a.values == b.values, a.arguments == b.arguments, a.line == b.line)
    return 0.5 + sum(alike) + 2 * closeness
