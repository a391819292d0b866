"""Finds where one dump calls another API than the other, such as `relu` for `gelu`."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from dumps_to_tb.compare.calls import Call
from monitor.diagnosis.origin_calls import ALLOCATES, MOVES

_LOSS = re.compile(r".*(loss|entropy.*|kldiv)")
_SAME_INPUT = 0.05
"""Loose enough for another precision. Whether the inputs really agree is judged later."""


def replacements(a: list[Call], b: list[Call], pairs: Mapping[Call, Call]) -> dict[Call, Call]:
    """Where each dump has just one computing call of its own between two pairs, and gives it the same tensors."""
    ours, theirs = _lone_calls(a, pairs), _lone_calls(b, {other: other for other in pairs.values()})
    alike = [(one, theirs[after]) for after, one in ours.items() if after in theirs and _fit(one, theirs[after])]
    if not alike:
        return {}
    # A result that nothing uses was only logged.
    used = [{tensor.likeness for call in calls for tensor in call.side("input")} for calls in (a, b)]
    return {one: other for one, other in alike if _matters(one, used[0]) and _matters(other, used[1])}


def _lone_calls(calls: list[Call], in_b: Mapping[Call, Call]) -> dict[Call | None, Call]:
    """By B's last paired API call before them."""
    between: defaultdict[Call | None, list[Call]] = defaultdict(list)
    last = None
    for call in calls:
        if call.name.is_module or call.name.direction != "forward":
            continue
        if call in in_b:
            last = in_b[call]
        elif call.operation not in MOVES and not ALLOCATES.fullmatch(call.operation):
            between[last].append(call)
    return {after: own[0] for after, own in between.items() if len(own) == 1}


def _fit(one: Call, other: Call) -> bool:
    inputs, outputs = ([call.side(side) for call in (one, other)] for side in ("input", "output"))
    if not (all(inputs) and all(outputs) and len(inputs[0]) == len(inputs[1])):
        return False
    same_inputs = all(
        x.size == y.size and math.isclose(x.rms, y.rms, rel_tol=_SAME_INPUT) for x, y in zip(*inputs, strict=True)
    )
    x, y = outputs[0][0], outputs[1][0]
    return same_inputs and x.size == y.size and x.is_float and y.is_float


def _matters(call: Call, used: set[tuple[object, ...]]) -> bool:
    return call.side("output")[0].likeness in used or bool(_LOSS.fullmatch(call.operation))
