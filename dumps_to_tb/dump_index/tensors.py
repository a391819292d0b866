"""The histogram and a slice of a stored tensor, in memory that does not grow with the tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dumps_to_tb.dump_index.calls import Json, plain
from dumps_to_tb.progress import report_progress
from monitor.messages import InputError
from monitor.records.tensor_file import StoredTensor, open_tensor

BINS = 64
SLICE = (32, 32)
"""Rows and columns."""
MAPPED_BYTES = 32 * 2**20

_CHUNK = 2**20
_LEAST_EXPONENT = -1074
"""Of float64."""


def distribution(path: Path) -> Json:
    """Counts of the finite values, in equal bins and by power of two. Of complex numbers, those of the modulus."""
    tensor = open_tensor(path, MAPPED_BYTES)
    size = tensor.elements.size
    counts = dict.fromkeys(("NaN", "Inf", "-Inf", "zero"), 0)
    firsts: dict[str, int] = {}
    low, high, by_exponent = math.inf, -math.inf, np.zeros(1025 - _LEAST_EXPONENT, np.int64)
    for start, values in _chunks(tensor):
        report_progress("Reading the tensor", start, 2 * size)
        marks = np.isnan(values), values == np.inf, values == -np.inf, values == 0
        for word, marked in zip(counts, marks, strict=True):
            if count := int(np.count_nonzero(marked)):
                counts[word] += count
                firsts.setdefault(word, start + int(marked.argmax()))
        finite = values[np.isfinite(values)]
        low, high = min(low, finite.min(initial=low)), max(high, finite.max(initial=high))
        by_exponent += np.bincount(np.frexp(finite[finite != 0])[1] - 1 - _LEAST_EXPONENT, minlength=len(by_exponent))
    edges = _edges(
        float(low), float(high), is_whole=tensor.elements.dtype.kind in "biu" and "float" not in tensor.dtype
    )
    by_value = np.zeros(max(len(edges) - 1, 0), np.int64)
    for start, values in _chunks(tensor) if len(edges) else ():
        report_progress("Reading the tensor", size + start, 2 * size)
        by_value += np.histogram(values[np.isfinite(values)], edges)[0]
    used = np.flatnonzero(by_exponent)
    least, greatest = (int(used[0]), int(used[-1])) if len(used) else (0, -1)
    first = next((firsts[word] for word in ("NaN", "Inf", "-Inf") if word in firsts), None)
    return {
        "size": size,
        "counts": counts,
        "is_complex": "complex" in tensor.dtype,
        "first_non_finite": None if first is None else list(map(int, np.unravel_index(first, tensor.elements.shape))),
        "by_value": {"edges": edges.tolist(), "counts": by_value.tolist()},
        "by_magnitude": {"exponent": least + _LEAST_EXPONENT, "counts": by_exponent[least : greatest + 1].tolist()},
    }


def window(path: Path, corner: Sequence[int] | None) -> Json:
    """Rows and columns along the last two axes, from the element at `corner`."""
    tensor = open_tensor(path, MAPPED_BYTES)
    shape = tensor.elements.shape
    corner = [0] * len(shape) if corner is None else corner
    is_inside = len(corner) == len(shape) and all(at < max(size, 1) for at, size in zip(corner, shape, strict=True))
    if not is_inside:
        raise InputError(f"The index {list(corner)} lies outside the tensor, whose shape is {list(shape)}.")
    spans = (slice(at, at + length) for at, length in zip(corner[-2:], SLICE, strict=False))
    values = np.atleast_2d(tensor.part((*corner[:-2], *spans))).tolist() if tensor.elements.size else []
    return {"shape": shape, "corner": corner, "values": [list(map(_cell, row)) for row in values]}


def corner_near(index: Sequence[int]) -> list[int]:
    """Of the window that shows that element without scrolling, after a few of its neighbours."""
    return [*index[:-2], *(at - 2 if at > 4 else 0 for at in index[-2:])]


def _cell(value: Any) -> Any:
    """As text where a JavaScript number would not hold it."""
    if isinstance(value, float):
        return plain(value)
    return str(value).strip("()") if isinstance(value, complex) or abs(value) > 2**53 else int(value)


def _edges(low: float, high: float, is_whole: bool) -> np.ndarray:
    if low > high:
        return np.zeros(0)
    if is_whole and max(-low, high) < 2**50:
        width = math.ceil((high - low + 1) / BINS)
        return np.arange(low - 0.5, high + width, width)
    share = np.linspace(0, 1, BINS + 1)
    edges = np.unique(np.clip(low * (1 - share) + high * share, low, high))  # high - low may overflow
    return edges if len(edges) > 1 else np.array([low, high])


def _chunks(tensor: StoredTensor) -> Iterator[tuple[int, np.ndarray]]:
    """Flat and in order, each with the position of its first value."""
    start = 0
    pieces = np.nditer(tensor.elements, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_CHUNK)
    for elements in pieces:
        values = tensor._replace(elements=np.asarray(elements)).part()
        with np.errstate(all="ignore"):
            values = (np.abs(values) if np.iscomplexobj(values) else values).astype(np.float64)
        yield start, values
        start += len(values)
