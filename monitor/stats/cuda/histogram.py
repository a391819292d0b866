"""Counts the finite elements in the bins of `monitor.records.histogram`."""

import numpy as np
import triton.language as tl

from monitor.records.histogram import LAST_BIN, MANTISSA_SHIFT
from monitor.stats.cuda.elements import load_float64
from monitor.stats.cuda.kernel import float_bits, kernel
from monitor.stats.cuda.work import Divisor, Work, bounds, divisor_value, find_chunk

HISTOGRAM_WIDTH = 1 << (2 * LAST_BIN + 1).bit_length()
"""Triton wants a power of two. The last place takes what is not counted."""

_WIDTH, _ZERO_BIN, _SHIFT = map(tl.constexpr, (HISTOGRAM_WIDTH, LAST_BIN, MANTISSA_SHIFT))
_FLOAT32_MAX = tl.constexpr(float(np.finfo(np.float32).max))
_BLOCK = tl.constexpr(2048)


@kernel(warps=8)
def _count(table: tl.int64, tensors: tl.int64, scale_bits: tl.int64, scale_address: tl.int64, out: tl.int64) -> None:
    tensor, chunk, chunks, address, element_type, size = find_chunk(table, tensors)
    first, last = bounds(chunk, chunks, size)
    factor = 1 / divisor_value(scale_bits, scale_address)
    counts = tl.full([_WIDTH], 0, tl.int32)
    for start in range(first, last, _BLOCK):
        index = tl.arange(0, _BLOCK).to(tl.int64) + start
        values = load_float64(address, element_type, index, index < last) * factor
        magnitude = tl.abs(values)
        limited = tl.minimum(magnitude.to(tl.float32), _FLOAT32_MAX)
        distance = (limited.to(tl.int32, bitcast=True) >> _SHIFT) + (magnitude > 0).to(tl.int32)
        place = _ZERO_BIN + tl.where(values < 0, -distance, distance)
        counts += tl.histogram(tl.where((index < last) & (magnitude < float("inf")), place, _WIDTH - 1), _WIDTH)
    totals = out.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor * _WIDTH + tl.arange(0, _WIDTH)
    tl.atomic_add(totals, counts.to(tl.int64), counts > 0, sem="relaxed")


def count_bins(work: Work, scale: Divisor, out: int) -> None:
    """Adds to `HISTOGRAM_WIDTH` int64 counts for each tensor, which start with bin `-LAST_BIN`."""
    _count(work.programs, work.address, work.tensors, float_bits(scale.number), scale.address, out)
