"""Says which of the reference's gradients each recorded one is.

A dump lists them in autograd's order, which depends on the device and on strides, and it does not name them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from monitor.accuracy.bound import widened
from monitor.accuracy.calls import Array, Backward, Call, CannotCheck, leaves_in

Values = Sequence["np.ndarray | None"]


class Pick(NamedTuple):
    numbers: tuple[int, ...]
    """Of the gradients that add up to it: several where one tensor was passed twice."""
    transposed: bool = False

    def of(self, gradients: Values) -> np.ndarray:
        parts = [part for number in self.numbers if (part := gradients[number]) is not None]
        total = np.asarray(sum(parts[1:], parts[0]))
        return total.T if self.transposed else total


def given_by_output(call: Call, backward: Backward) -> list[Array | None]:
    """For each value that the call returned, the gradient that arrived at it."""
    outputs = list(leaves_in(call.outputs))
    places = [at for at, output in enumerate(outputs) if isinstance(output, Array)]
    given: list[Array | None] = [None] * len(outputs)
    for slot, gradient in enumerate(backward.given):
        if gradient is not None:
            if slot >= len(places) or outputs[places[slot]].size != gradient.size:
                raise CannotCheck("The recorded gradient is that of the tensor which its result is a view of.")
            given[places[slot]] = gradient
    if not any(given):
        raise CannotCheck("The dump lacks the gradients that arrived at it.")
    return given


def match(call: Call, backward: Backward, gradients: Values, order: list[int] | None) -> dict[int, Pick]:
    """By the place in `backward.results`. `order` is that of the reference's autograd node, if it has just one."""
    recorded = {slot: result for slot, result in enumerate(backward.results) if result is not None}
    inputs = call.inputs
    if backward.order == "arguments" and len(backward.results) == len(inputs):
        places = {slot: slot for slot in recorded if gradients[slot] is not None}
    elif backward.order in ("autograd", "last_node") and order and len(order) == len(recorded):
        places = dict(zip(recorded, order, strict=True))
    else:
        places = {}
    if places and all(inputs[number].shape == recorded[slot].shape for slot, number in places.items()):
        return {slot: Pick((number,)) for slot, number in places.items() if gradients[number] is not None}
    return _nearest(recorded, _candidates(call, backward, gradients), gradients, backward.order == "arguments")


def _candidates(call: Call, backward: Backward, gradients: Values) -> list[Pick]:
    inputs = call.inputs
    present = [number for number, gradient in enumerate(gradients) if gradient is not None]
    own = [number for number in present if number < len(inputs)]
    picks = [Pick((number,)) for number in (present if backward.order == "last_node" else own)]
    for number in own:
        twins = tuple(other for other in own if _are_alike(inputs[number], inputs[other]))
        if len(twins) > 1 and twins[0] == number:
            picks.append(Pick(twins))
    if call.label.endswith(".linear") and call.framework == "pytorch":
        picks += [Pick((number,), transposed=True) for number in own if number and len(inputs[number].shape) == 2]
    return picks


def _are_alike(a: Any, b: Any) -> bool:
    return a is b or (a.shape == b.shape and np.array_equal(a.values, b.values))


def _nearest(recorded: dict[int, Array], picks: list[Pick], gradients: Values, may_lack: bool) -> dict[int, Pick]:
    """The closest pairs first, each gradient once."""
    pairs = []
    for pick in picks:
        expected = pick.of(gradients)
        for slot, result in recorded.items():
            if result.values is not None and result.size == expected.size:
                pairs.append((_distance(result.values, expected), result.shape != expected.shape, slot, pick))
    chosen: dict[int, Pick] = {}
    used: set[int] = set()
    for _, _, slot, pick in sorted(pairs):
        if slot not in chosen and used.isdisjoint(pick.numbers):
            chosen[slot] = pick
            used.update(pick.numbers)
    if not chosen or (len(chosen) < len(recorded) and not may_lack):
        raise CannotCheck(
            "Its recorded gradients are not those of its arguments, but of a view's base or a step inside."
        )
    return dict(sorted(chosen.items()))


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """From 0 to 1, and little moved by a few wild elements."""
    with np.errstate(all="ignore"):
        actual, expected = widened(actual), widened(expected)
        shares = np.abs(actual - expected) / (np.abs(actual) + np.abs(expected))
        return float(np.nan_to_num(shares).sum() / max(shares.size, 1))
