"""Holds one result against its reference and its error bound."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from monitor.accuracy.formats import FORMATS, SINGLE

DEVIATIONS = 7
"""An element may be this many standard deviations off, beside one unit in its last place."""
TYPICAL_DEVIATIONS = 2
"""And all elements together this many, which shows a small error that they share."""
_LARGEST_SCORE = (8 * DEVIATIONS) ** 2
_FURTHEST = 1e17
"""Sums of its square fit float32."""
_UNLUCKY_SHARE = 0.02
_BLOCK = 2**15


def error_excess(dtype: str) -> int:
    """Up to this multiple of the bound is a warning. In float32, a fast `exp` or `tanh` may take that much."""
    return 8 if FORMATS[dtype].digits >= SINGLE.digits else 2


def widened(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.complex128 if values.dtype.kind == "c" else np.float64).ravel()


def blocks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Flat pieces that fit a cache. Those of a contiguous array are views."""
    flat = [array.ravel() for array in arrays]
    for start in range(0, flat[0].size, _BLOCK):
        yield tuple(array[start : start + _BLOCK] for array in flat)


def differing(actual: np.ndarray, expected: np.ndarray, dtype: str) -> np.ndarray:
    """Where they are not the same, once the reference is rounded to `dtype`."""
    actual, expected = actual.ravel(), expected.ravel()
    differs = (actual != expected) & ~((actual != actual) & (expected != expected))
    if dtype in FORMATS and differs.any():
        differs &= actual != FORMATS[dtype].rounded(widened(expected))
    return differs


class Bound:
    """Each sample is the reference again, with other rounding errors. Errors are in units in the last place."""

    def __init__(self, actual: np.ndarray, expected: np.ndarray, dtype: str) -> None:
        self._format = FORMATS[dtype]
        self._actual, self._expected = actual.ravel(), expected.ravel()
        self._error = self._distance(actual, expected)
        self._squares = np.zeros(expected.size, np.float32)
        self._allowed = np.ones(expected.size, np.float32)
        self._samples = 0
        self.excess = self._excess(self._error)
        """The error as a multiple of the bound."""

    def add(self, sample: np.ndarray) -> None:
        self._samples += 1
        distances = self._distance(sample, self._expected)
        for distance, error, squares, allowed in blocks(distances, self._error, self._squares, self._allowed):
            is_nan = np.isinf(distance)
            error[is_nan & np.isinf(error)] = 0  # rounding alone can make that NaN
            squares += np.where(is_nan, 1, distance) ** 2
            if self._samples > 1:
                np.maximum(allowed, 1 + DEVIATIONS * np.sqrt(squares / self._samples), out=allowed)
        if self._samples > 1 and self._format.digits >= SINGLE.digits:
            self._pool()
        self.excess = self._excess(self._error)

    def around(self, other: np.ndarray) -> float:
        """The excess, were `other` the reference."""
        return self._excess(self._distance(self._actual, other))

    def beside(self, other: np.ndarray) -> float:
        """The error as a multiple of another's, in the worst element or in all together."""
        with np.errstate(all="ignore"):
            own, theirs = self._error / self._allowed, self._distance(other, self._expected) / self._allowed
            ratios = np.array([own.max() / theirs.max(), np.linalg.norm(own) / np.linalg.norm(theirs)])
        return float(np.nan_to_num(ratios, nan=np.inf).max())

    @property
    def outside(self) -> int:
        return int(np.count_nonzero(self._error > self._allowed))

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element, the error that is allowed and the one that is usual."""
        spacing = self._spacing(self._expected)
        return self._allowed * spacing, np.sqrt(self._variance(self._squares)) * spacing

    def worst(self) -> tuple[int, float]:
        """The element that is furthest outside, and the error that it was allowed."""
        at = int(np.argmax(self._error / self._allowed))
        return at, float(self._allowed[at] * self._spacing(self._expected[at : at + 1])[0])

    def _pool(self) -> None:
        """By chance, a few elements hardly move in the first samples. They get the tensor's median deviation."""
        few = np.flatnonzero(self._error > self._allowed)
        if 0 < few.size <= _UNLUCKY_SHARE * self._error.size:
            some = slice(None, None, self._error.size // _BLOCK + 1)
            usual = np.median(np.sqrt(self._squares[some] / self._samples) * self._spacing(self._expected[some]))
            pooled = np.minimum(DEVIATIONS * usual / self._spacing(self._expected[few]), _FURTHEST)
            self._allowed[few] = np.maximum(self._allowed[few], pooled)

    def _variance(self, squares: np.ndarray) -> np.ndarray:
        return 0.25 + squares / max(self._samples, 1)

    def _excess(self, errors: np.ndarray) -> float:
        single, scores, count = 0.0, 0.0, 0
        for error, allowed, squares, expected in blocks(errors, self._allowed, self._squares, self._expected):
            single = max(single, float((error / allowed).max()))
            scores += float(np.minimum(error**2 / self._variance(squares), _LARGEST_SCORE).sum())
            count += int(np.count_nonzero((error > 0) | (expected != 0)))
        count = max(count, 1)
        return max(single, math.sqrt(scores / count) / (TYPICAL_DEVIATIONS + DEVIATIONS / math.sqrt(count)))

    def _distance(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        """Infinite where only one is NaN."""
        distances = np.empty(self._expected.size, np.float32)
        with np.errstate(over="ignore"):
            for distance, a, b, expected in blocks(distances, these, those, self._expected):
                distance[:] = np.minimum(np.abs(self._finite(a) - self._finite(b)) / self._spacing(expected), _FURTHEST)
                distance[np.isnan(a) != np.isnan(b)] = np.inf
        return distances

    def _spacing(self, expected: np.ndarray) -> np.ndarray:
        # Where the exponent reaches as far as float32's, a device may flush what is subnormal to zero.
        flushed = 2.0**self._format.least_exponent * (self._format.least_exponent < -100)
        return np.maximum(self._format.spacing(self._finite(expected)), flushed)

    def _finite(self, values: np.ndarray) -> np.ndarray:
        """An overflow is as good as the largest number."""
        wide, largest = widened(values), self._format.largest
        wide = wide if np.isfinite(wide).all() else np.nan_to_num(wide)
        return wide if wide.dtype.kind == "c" else np.clip(wide, -largest, largest)
