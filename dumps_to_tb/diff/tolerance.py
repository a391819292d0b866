"""When two stored statistics count as different."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from monitor.messages import InputError
from monitor.records.grad_probe_reader import element_count
from monitor.records.table import Bools, Floats, Table

DEFAULT_RTOL = 1e-5
"""The accuracy to which statistics are computed."""

_COUNTS = ("nans", "infs")
_FRACTIONS = ("zeros", "softmax_max", "router_weight_similarity", "load")
_element_count = lru_cache(maxsize=4096)(element_count)


@dataclass(frozen=True)
class Precision:
    """What storing a value kept of it."""

    digits: int | None = None
    """Significant ones."""
    decimals: int | None = None
    """With neither, it is a float32."""

    def error(self, values: Floats) -> Floats:
        """Half a unit in the last place."""
        if self.decimals is not None:
            return np.full(len(values), 0.5 * 10.0**-self.decimals)
        if self.digits is None:
            return np.maximum(_finite_size(values) * 2.0**-24, 2.0**-150)
        return 0.5 * 10.0 ** (np.floor(np.log10(_finite_size(values))) + 1 - self.digits)


@dataclass(frozen=True)
class Tolerance:
    rtol: float = DEFAULT_RTOL
    atol: float = 0.0

    def __post_init__(self) -> None:
        for option, value in (("--rtol", self.rtol), ("--atol", self.atol)):
            if not 0 <= value < math.inf:
                raise InputError(f"{option} must be a finite number from 0, not {value}.")


@dataclass(frozen=True)
class Gaps:
    """How far apart the rows of two aligned tables are."""

    ops: list[str]
    unequal: Bools
    """An op on each line and a row in each column, as in the next two."""
    beyond: Bools
    relative: Floats
    """Inf where a side is not finite, or a count or shape differs; 0 where they are equal."""


def measure(
    a: Table, b: Table, ops: list[str], tolerance: Tolerance, stored: tuple[Precision, Precision], by_size: bool = False
) -> Gaps:
    """With `by_size`, shapes of as many elements are the same."""
    unequal, beyond = (np.zeros((len(ops), len(a)), bool) for _ in range(2))
    relative = np.zeros((len(ops), len(a)))
    # Rounding keeps equal values equal, so with no tolerance any difference between like files is a real one.
    exact = stored[0] == stored[1] and not (tolerance.rtol or tolerance.atol)
    for line, op in enumerate(ops):
        gone = a.missing.get(op, np.False_) | b.missing.get(op, np.False_)
        if op == "shape":
            other_shape = _sizes(a) != _sizes(b) if by_size else a.objects[op] != b.objects[op]
            unequal[line] = beyond[line] = other_shape & ~gone
            relative[line, unequal[line]] = np.inf
            continue
        x, y = a.values[op], b.values[op]
        differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
        if not differs.any():
            continue
        differs &= ~gone
        with np.errstate(all="ignore"):
            gap, scale = np.abs(x - y), np.maximum(_scale(a, op), _scale(b, op))
            allowed = tolerance.rtol * scale + stored[0].error(x) + stored[1].error(y)
            # One element that lies at the bound for zeros may fall on either side of it.
            allowed += np.nan_to_num(1 / _sizes(a), posinf=0) if op == "zeros" else tolerance.atol
            measurable = np.isfinite(gap) & (op not in _COUNTS)
            unequal[line] = differs
            beyond[line] = differs if exact else differs & ~(measurable & (gap <= allowed))
            relative[line] = np.where(differs, np.where(measurable, gap / scale, np.inf), 0)
    return Gaps(ops, unequal, beyond, relative)


def _scale(table: Table, op: str) -> Floats:
    """A mean or a minimum may lie near zero by chance, so it is held against the size of the tensor's values."""
    own = _finite_size(table.values[op])
    if op in _FRACTIONS:
        return np.ones(len(table))
    if op == "mean" and "norm" in table.values and "shape" in table.objects:
        return np.maximum(own, _finite_size(table.values["norm"] / np.sqrt(_sizes(table))))
    if op in ("mean", "min", "max"):
        extremes = (_finite_size(table.values[end]) for end in ("min", "max") if end in table.values)
        return np.maximum.reduce([own, *extremes])
    return own


def _finite_size(values: Floats) -> Floats:
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def _sizes(table: Table) -> Floats:
    if "shape" not in table.objects:
        return np.full(len(table), np.inf)
    return np.fromiter(map(_element_count, table.objects["shape"]), np.float64, len(table))
