"""Says which of the reference's gradients each recorded one is.

A dump lists them in autograd's order, which depends on the device and on strides, and it does not name them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from monitor.accuracy.bound import widened
from monitor.accuracy.calls import Array, Backward, Call, CannotCheck, leaves_in

OF_A_BASE = (
    "It works in place on a view, or its view was changed so, and the dump has the gradient of the whole tensor."
)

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
            output = outputs[places[slot]] if slot < len(places) else None
            is_shaped = backward.order == "last_node" or (output and output.shape == gradient.shape)
            if not (output and is_shaped and output.size == gradient.size):
                raise CannotCheck(OF_A_BASE)
            given[places[slot]] = gradient
    if not any(given):
        raise CannotCheck("The dump lacks the gradients that arrived at it.")
    return given


def match(call: Call, backward: Backward, gradients: Values, order: list[int] | None) -> dict[int, Pick]:
    """By the place in `backward.results`. `order` is that of the reference's autograd node, if it has just one."""
    recorded = {slot: result for slot, result in enumerate(backward.results) if result is not None}
    inputs = call.inputs
    lacking = [inputs[at] for at, one in enumerate(gradients[: len(inputs)]) if one is not None and at not in recorded]
    is_summed = backward.order == "arguments" and any(
        _are_alike(one, other) for one in lacking for at, other in enumerate(inputs) if at in recorded
    )
    if backward.order == "arguments" and len(backward.results) == len(inputs) and not is_summed:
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


def is_rearranged(recorded: Array, expected: np.ndarray) -> bool:
    """Whether it has the reference's values, in other places."""
    assert recorded.values is not None
    in_order = _distance(np.sort(recorded.values, None), np.sort(expected, None))
    return _distance(recorded.values, expected) > max(0.05, 3 * in_order) and in_order < 0.05


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """From 0 to 1, and little moved by a few wild elements."""
    with np.errstate(all="ignore"):
        actual, expected = widened(actual), widened(expected)
        shares = np.abs(actual - expected) / (np.abs(actual) + np.abs(expected))
        return float(np.nan_to_num(shares).sum() / max(shares.size, 1))
