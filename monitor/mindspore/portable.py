"""The statistics in plain MindSpore operators, for devices. All but `count_bins` can be compiled into a graph.

None of them synchronises or makes a float64, and finite elements give no NaN or Inf on the way.
"""

from __future__ import annotations

import math
from functools import lru_cache

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from monitor.records.histogram import LAST_BIN, bin_edges
from monitor.stats.device_summaries import FOLD, HUGE

_LARGEST, _TINY = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


_cast, _reshape, _select, _stack = ops.Cast(), ops.Reshape(), ops.Select(), ops.Stack()
_sum, _least, _most = ops.ReduceSum(), ops.ReduceMin(), ops.ReduceMax()
_abs, _is_nan, _root = ops.Abs(), ops.IsNan(), ops.Sqrt()


@ops.constexpr
@lru_cache(maxsize=4096)
def _rows(shape: tuple[int, ...]) -> tuple[int, int]:
    """Sums are taken in two stages, since a plain float32 sum of millions loses digits."""
    size = math.prod(shape)
    length = next(length for length in range(math.isqrt(size), 0, -1) if size % length == 0)
    return size // length, length


def _total(values: Tensor) -> Tensor:
    return _sum(_sum(_cast(values, ms.float32), 1), 0)


def summarise(tensor: Tensor, eps: float) -> Tensor:
    """The `TENSOR_OPS` of a real tensor with at least one element. It is for `device_summaries.finish`."""
    rows = _rows(tensor.shape)
    values, size = _reshape(_cast(tensor, ms.float32), rows), rows[0] * rows[1]
    magnitudes = _abs(values)
    zeros, nans, infs = _total(magnitudes < eps), _total(_is_nan(values)), _total(magnitudes > _LARGEST)
    unit = _select(nans + infs > 0, nans + infs, _most(magnitudes, ()) + _TINY)  # then any finite one will do
    scaled = values / unit
    norm = _root(_total(scaled * scaled)) * _select(unit > HUGE, unit * FOLD, unit)
    mean = _total(scaled) / size * unit
    # MindSpore's extremes may pass over a NaN; the mean never does.
    low, high = _select(nans > 0, mean, _least(values, ())), _select(nans > 0, mean, _most(values, ()))
    return _stack((norm, low, high, mean, zeros / size, nans, infs))


def sample(tensor: Tensor, run: int, runs: Tensor | None) -> Tensor:
    """The chosen runs of elements, or a copy of all, in float32."""
    if runs is None:
        return ops.cast(tensor, ms.float32).reshape((-1,)) * 1.0
    return ops.cast(ops.gather(tensor.reshape((-1, run)), runs, 0), ms.float32).reshape((-1,))


def count_bins(tensor: Tensor, scale: float) -> Tensor:
    """The count of each bin from `-LAST_BIN` to `LAST_BIN`."""
    values = ops.cast(tensor, ms.float32).reshape((-1,)) / scale
    edges = Tensor(bin_edges(np.arange(2, LAST_BIN + 1))[0].astype(np.float32))
    distance = ops.searchsorted(edges, ops.abs(values), out_int32=True, right=True) + ops.cast(values != 0, ms.int32)
    place = LAST_BIN + ops.select(values < 0, -distance, distance)
    return ops.unsorted_segment_sum(ops.cast(ops.isfinite(values), ms.int32), place, 2 * LAST_BIN + 1)


def sign_agreement(left: Tensor, right: Tensor) -> Tensor:
    signs = [ops.cast(one > 0, ms.float32) - ops.cast(one < 0, ms.float32) for one in (left, right)]
    return (_total(_reshape(signs[0] * signs[1], _rows(left.shape))) / left.size + 1) / 2
