"""Holds one result against its reference and its error bound."""

from __future__ import annotations

import math

import numpy as np

from monitor.accuracy.formats import FORMATS, SINGLE, Format

DEVIATIONS = 7
"""An element may be this many standard deviations off, beside one unit in its last place."""
TYPICAL_DEVIATIONS = 2
"""And all elements together this many, which shows a small error that they share."""


def error_excess(dtype: str) -> int:
    """Up to this multiple of the bound is a warning. In float32, a fast `exp` or `tanh` may take that much."""
    return 8 if FORMATS[dtype].digits >= SINGLE.digits else 2


def widened(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.complex128 if values.dtype.kind == "c" else np.float64).ravel()


def differing(actual: np.ndarray, expected: np.ndarray, dtype: str) -> np.ndarray:
    """Where they are not the same, once the reference is rounded to `dtype`."""
    actual, expected = actual.ravel(), expected.ravel()
    differs = (actual != expected) & ~((actual != actual) & (expected != expected))
    if dtype in FORMATS and differs.any():
        differs &= actual != FORMATS[dtype].rounded(widened(expected))
    return differs


class Bound:
    """Each sample is the reference again, with other rounding errors."""

    def __init__(self, actual: np.ndarray, expected: np.ndarray, dtype: str) -> None:
        self._format: Format = FORMATS[dtype]
        self._is_nan = np.isnan(expected).ravel()
        self._expected = self._finite(expected)
        # Where the exponent reaches as far as float32's, a device may flush what is subnormal to zero.
        flushed = 2.0**self._format.least_exponent * (self._format.least_exponent < -100)
        self._spacing = np.maximum(self._format.spacing(self._expected), flushed)
        self._squares = np.zeros(self._expected.size)
        self.samples = 0
        self._actual = actual
        self._error = self._distance(actual)
        self._allowed = np.ones(self._expected.size)

    def add(self, sample: np.ndarray) -> None:
        distance = self._distance(sample)
        self._error[np.isinf(distance) & np.isinf(self._error)] = 0  # rounding alone can make that NaN
        with np.errstate(over="ignore"):
            self._squares += np.where(np.isfinite(distance), distance, 1) ** 2
        self.samples += 1
        if self.samples > 1:
            self._allowed = np.maximum(self._allowed, 1 + DEVIATIONS * np.sqrt(self._squares / self.samples))

    @property
    def excess(self) -> float:
        """The error as a multiple of the bound."""
        return self._excess(self._error)

    def around(self, other: np.ndarray) -> float:
        """The excess, were `other` the reference."""
        with np.errstate(over="ignore"):
            distance = np.abs(self._finite(self._actual) - self._finite(other)) / self._spacing
        return self._excess(np.where(np.isnan(self._actual).ravel() != np.isnan(other).ravel(), np.inf, distance))

    def beside(self, other: np.ndarray) -> float:
        """The error as a multiple of another's, in the worst element or in all together."""
        with np.errstate(all="ignore"):
            own, theirs = self._error / self._allowed, self._distance(other) / self._allowed
            ratios = np.array([own.max() / theirs.max(), np.linalg.norm(own) / np.linalg.norm(theirs)])
        return float(np.nan_to_num(ratios, nan=np.inf).max())

    @property
    def outside(self) -> np.ndarray:
        return self._error > self._allowed

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element, the error that is allowed and the one that is usual."""
        return self._allowed * self._spacing, np.sqrt(self._variance()) * self._spacing

    def _variance(self) -> np.ndarray:
        return 0.25 + self._squares / max(self.samples, 1)

    def worst(self) -> tuple[int, float]:
        """The element that is furthest outside, and the error that it was allowed."""
        with np.errstate(invalid="ignore"):
            at = int(np.argmax(self._error / self._allowed))
        return at, float(self._allowed[at] * self._spacing[at])

    def _excess(self, error: np.ndarray) -> float:
        if not error.any():
            return 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            single = float(np.nan_to_num(error / self._allowed, nan=np.inf, posinf=np.inf).max())
            scores = np.minimum(error**2 / self._variance(), (8 * DEVIATIONS) ** 2)
        count = max(np.count_nonzero((error > 0) | (self._expected != 0)), 1)
        typical = math.sqrt(np.nansum(scores) / count) / (TYPICAL_DEVIATIONS + DEVIATIONS / math.sqrt(count))
        return max(single, typical)

    def _distance(self, values: np.ndarray) -> np.ndarray:
        """In units in the last place; infinite where only one is NaN."""
        is_nan = np.isnan(values).ravel()
        with np.errstate(over="ignore"):
            distance = np.abs(self._finite(values) - self._expected) / self._spacing
        return np.where(is_nan != self._is_nan, np.inf, distance)

    def _finite(self, values: np.ndarray) -> np.ndarray:
        """An overflow is as good as the largest number."""
        wide, largest = np.nan_to_num(widened(values)), self._format.largest
        return wide if wide.dtype.kind == "c" else np.clip(wide, -largest, largest)
