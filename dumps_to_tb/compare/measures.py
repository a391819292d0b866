"""How far apart two tensors are: by msprobe's measures, and in the two numbers on which a verdict rests."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dumps_to_tb.compare.calls import Tensor
from monitor.diagnosis.origin_calls import is_floor

_CHUNK = 2**20
MASKED = -9e3
"""A value below this may stand for -Inf, as in a mask, whatever its dtype's lowest number is."""


class Elementwise(NamedTuple):
    """B is the reference. NaN and Inf that both hold in one place count as 0."""

    cosine: float
    distance: float
    max_error: float
    max_relative_error: float
    within_thousandth: float
    within_five_thousandths: float


@dataclass(slots=True, eq=False)
class Gap:
    a: Tensor
    b: Tensor
    scale: float = 0.0
    """The larger L2 norm. The next two are on its scale, and are Inf where shapes, or NaN and Inf, disagree."""
    bulk: float = 0.0
    """Between the norms, in which the rounding of many elements cancels."""
    spread: float = 0.0
    """Between the elements: their distance, or else what the extremes and the means suggest of it."""
    elementwise: Elementwise | None = None
    same_checksum: bool | None = None
    is_measured: bool = True

    @property
    def relative(self) -> float:
        worst = max(self.bulk, self.spread)
        return worst and (worst / self.scale if self.scale and worst < math.inf else math.inf)

    @property
    def differs(self) -> bool:
        return bool(self.bulk or self.spread) or self.same_checksum is False


def statistic_errors(a: float | None, b: float | None) -> tuple[float | None, float | None]:
    """A minus B, and its size relative to B."""
    if a is None or b is None:
        return None, None
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0.0, 0.0
    return a - b, abs((a - b) / b) if b else math.inf


def measure(a: Tensor, b: Tensor, values: tuple[np.ndarray, np.ndarray] | None) -> Gap:
    gap = Gap(a, b)
    sums = a.leaf.get("md5"), b.leaf.get("md5")
    # A checksum with no statistics beside it is an XOR, and else a CRC.
    if all(sums) and a.dtype == b.dtype and (a.high is None) == (b.high is None):
        gap.same_checksum = sums[0] == sums[1]
    if a.size != b.size:
        gap.bulk = gap.spread = math.inf
    elif values and values[0].size:
        _by_elements(gap, values[0].ravel(), values[1].ravel())
    elif None not in (a.high, a.low, b.high, b.low):
        _by_statistics(gap)
    else:
        gap.is_measured = gap.same_checksum is not None
    return gap


def _is_masked(tensor: Tensor) -> bool:
    return (tensor.low or 0.0) < MASKED and (tensor.low == -math.inf or is_floor(tensor.leaf))


def _by_statistics(gap: Gap) -> None:
    a, b = gap.a, gap.b
    extremes = [(a.high or 0.0, b.high or 0.0), (a.low or 0.0, b.low or 0.0)]
    # A mask's depth would drown all else, and depends on the dtype.
    if is_masked := _is_masked(a) and _is_masked(b):
        extremes = [pair for pair in extremes if max(pair) > MASKED]
    if any(str(x) != str(y) for x, y in extremes if not math.isfinite(x + y)):
        gap.bulk = gap.spread = math.inf
        return
    finite = [(x, y) for x, y in extremes if math.isfinite(x + y)]
    largest, root = max((max(abs(x), abs(y)) for x, y in finite), default=0.0), math.sqrt(a.size)
    has_norms = not is_masked and all(t.norm is not None and math.isfinite(t.norm) for t in (a, b))
    gap.scale = max(a.rms, b.rms) * root if has_norms and a.norm and b.norm else largest * root
    if largest:
        gap.spread = max(abs(x - y) for x, y in finite) / largest * gap.scale
    if has_norms:
        means = abs(statistic_errors(a.mean, b.mean)[0] or 0.0) * root
        gap.bulk, gap.spread = abs(a.rms - b.rms) * root, max(gap.spread, means if math.isfinite(means) else 0.0)


def _by_elements(gap: Gap, a: np.ndarray, b: np.ndarray) -> None:
    sums, largest, within, unmasked = np.zeros(4), np.zeros(2), np.zeros(2), np.zeros(3)
    with np.errstate(all="ignore"):
        for start in range(0, len(a), _CHUNK):
            x, y = (_real(values[start : start + _CHUNK]) for values in (a, b))
            alike = ~np.isfinite(x) & ((x == y) | (np.isnan(x) & np.isnan(y)))
            x[alike] = y[alike] = 0
            error = np.abs(x - y)
            relative = np.where(error == 0, 0, error / np.abs(y))
            sums += x @ x, y @ y, error @ error, x @ y
            largest = np.maximum(largest, (error.max(), relative.max()))
            within += np.count_nonzero(relative < 0.001), np.count_nonzero(relative < 0.005)
            kept = ~((x < MASKED) & (y < MASKED)) if _is_masked(gap.a) and _is_masked(gap.b) else slice(None)
            unmasked += [np.square(values[kept]).sum() for values in (x, y, error)]
        norm_a, norm_b, distance = np.sqrt(sums[:3])
        cosine = np.clip(sums[3] / norm_a / norm_b, -1, 1) if distance else 1.0
    count = len(a) * (2 if np.iscomplexobj(a) else 1)
    gap.elementwise = Elementwise(*map(float, (cosine, distance, *largest, *(within / count))))
    norm_a, norm_b, distance = np.sqrt(unmasked).tolist()
    if not math.isfinite(distance):
        gap.bulk = gap.spread = math.inf
    elif math.isfinite(norm_a + norm_b):
        gap.scale, gap.bulk, gap.spread = max(norm_a, norm_b), abs(norm_a - norm_b), distance


def _real(values: np.ndarray) -> np.ndarray:
    """A float64 copy; of complex numbers, both parts."""
    return values.astype(np.complex128).view(np.float64) if np.iscomplexobj(values) else values.astype(np.float64)
