"""Where elements are equal, `max`, `sort` and their kin may name any of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from monitor.accuracy.calls import Call


def choose_alike(source: np.ndarray, actual: np.ndarray, expected: np.ndarray, unordered: int | None) -> bool:
    """Whether both sets of positions lead to the same values, along some axis."""
    for values, axis in _layouts(source):
        with suppress(ValueError, IndexError):
            shape = (*values.shape[:axis], -1, *values.shape[axis + 1 :])
            ours, theirs = (np.take_along_axis(values, one.reshape(shape), axis) for one in (actual, expected))
            if unordered is not None:
                ours, theirs = np.sort(ours, unordered), np.sort(theirs, unordered)
            if np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f"):
                return True
    return False


def _layouts(source: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    for axis in range(source.ndim):
        yield source, axis
        yield source.reshape(*source.shape[:axis], -1), axis  # as pooling counts, and `argmax` with no axis


def unordered_axis(call: Call) -> int | None:
    """The axis along which `topk(sorted=False)` may return any order."""
    given = dict(zip(("input", "k", "dim", "largest", "sorted"), call.args, strict=False)) | call.kwargs
    if not call.label.endswith(".topk") or given.get("sorted", True):
        return None
    return -1 if given.get("dim") is None else given["dim"]
