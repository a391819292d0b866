"""The fixed bins of every histogram: four to each power of two, on both sides of a bin for zero.

Bin `k > 0` holds the values whose float32 bits, shifted right by `MANTISSA_SHIFT`, equal `k - 1`; bin `-k`
holds their negatives. The bins never move, so histograms of any scale, step or rank can be added.
"""

from __future__ import annotations

import numpy as np

from monitor.records.table import Floats, Ints

MANTISSA_SHIFT = 21
LAST_BIN = 0x7F800000 >> MANTISSA_SHIFT

_MAGNITUDES = (np.arange(LAST_BIN + 1, dtype=np.uint32) << np.uint32(MANTISSA_SHIFT)).view(np.float32)
_MAGNITUDES = np.minimum(_MAGNITUDES, np.finfo(np.float32).max).astype(np.float64)


def bin_edges(bins: Ints) -> tuple[Floats, Floats]:
    """The lower and upper edge of each bin. Both are 0 for bin 0."""
    outer = _MAGNITUDES[np.abs(bins)]
    inner = _MAGNITUDES[np.maximum(np.abs(bins) - 1, 0)]
    return np.where(bins < 0, -outer, inner), np.where(bins < 0, -inner + 0.0, outer)


def format_bins(pairs: Ints) -> str:
    """`[bin:count ...]`; the brackets keep a spreadsheet from seeing a time or a formula."""
    return "[" + ("%d:%d " * len(pairs) % tuple(pairs.ravel().tolist()))[:-1] + "]"


def parse_bins(text: str) -> Ints:
    """The inverse of `format_bins`. Raises ValueError for anything else."""
    if not (text.startswith("[") and text.endswith("]")):
        raise ValueError("expected [bin:count ...]")
    try:
        pairs = np.array(text[1:-1].replace(":", " ").split(), dtype=np.int64).reshape(-1, 2)
    except OverflowError:
        raise ValueError("a count is too large") from None
    bins, counts = pairs.T
    if np.any((bins < -LAST_BIN) | (bins > LAST_BIN) | (counts < 0)) or np.any(np.diff(bins) <= 0):
        raise ValueError(f"expected rising bins within ±{LAST_BIN}, and counts from 0")
    return pairs
