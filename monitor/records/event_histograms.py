"""Our fixed bins as TensorBoard's buckets. A table's histograms are worked out together, since each is small."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto

from monitor.records.histogram import bin_edges
from monitor.records.table import Floats, Ints

FLOAT32_MAX = float(np.finfo(np.float32).max)
_SLIVER = 2.0**-22
"""A relative width that float32 still tells from none."""


def histogram_protos(histograms: Sequence[Ints], lows: Floats, highs: Floats) -> Iterator[HistogramProto]:
    """Each histogram is pairs of a bin and its count, at least one. `lows` and `highs` are the tensors' extremes."""
    if not histograms:
        return
    sizes = np.fromiter(map(len, histograms), np.int64)
    lasts = np.cumsum(sizes) - 1
    firsts = lasts - sizes + 1
    bins, counts = np.concatenate(histograms).T
    lower, upper = _edges(bins, firsts, lasts, lows, highs)
    middles = np.where(bins == 0, 0.0, (lower + upper) / 2)
    sums = np.add.reduceat([counts, counts * middles, counts * middles**2], firsts, axis=1)
    # Buckets touch, so an empty one fills each space between two bins.
    follows_space = lower > np.roll(upper, 1)
    follows_space[firsts] = False
    is_bucket = np.column_stack([follows_space, np.ones_like(follows_space)])
    limits = np.column_stack([lower, upper])[is_bucket].tolist()
    filled = np.column_stack([np.zeros(len(counts)), counts])[is_bucket].tolist()
    stops = np.cumsum(follows_space + 1)[lasts].tolist()
    totals = np.vstack([lower[firsts], upper[lasts], sums]).T.tolist()
    for start, stop, (low, high, count, total, squares) in zip([0, *stops], stops, totals, strict=False):
        yield HistogramProto(
            min=low,
            max=high,
            num=count,
            sum=total,
            sum_squares=squares,
            bucket_limit=limits[start:stop],
            bucket=filled[start:stop],
        )


def _edges(bins: Ints, firsts: Ints, lasts: Ints, lows: Floats, highs: Floats) -> tuple[Floats, Floats]:
    """The outermost bins end at the extremes, where those are finite."""
    lower, upper = bin_edges(bins)
    low = np.clip(np.where(np.isfinite(lows), lows, -np.inf), lower[firsts], upper[firsts])
    high = np.clip(np.where(np.isfinite(highs), highs, np.inf), np.maximum(low, lower[lasts]), upper[lasts])
    lower[firsts], upper[lasts] = low, high
    # TensorBoard spreads a count over its bucket's float32 width, and can lose a bucket that has none.
    narrow = upper - lower < np.abs(upper) * _SLIVER
    lower = np.where(narrow & (bins < 0), np.maximum(lower * (1 + _SLIVER), -FLOAT32_MAX), lower)
    upper = np.where(narrow & (bins > 0), np.minimum(upper * (1 + _SLIVER), FLOAT32_MAX), upper)
    first_positive = np.minimum.reduceat(np.where(bins > 0, lower, np.inf), firsts)
    width_of_zero = np.minimum(first_positive, np.where(high > low, (high - low) * 1e-9, 1e-12))
    return lower, np.where(bins == 0, np.repeat(width_of_zero, lasts - firsts + 1), upper)
