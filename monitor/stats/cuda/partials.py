"""Each chunk leaves a partial result, and one later launch combines those of many tensors into their rows.

The order of every sum is fixed, so equal tensors give equal bits, which atomic additions would not. Until it is
combined, a row holds where its partials are.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from monitor.records.kinds import TENSOR_OPS
from monitor.stats.cuda.kernel import float_bits, kernel
from monitor.stats.cuda.work import MAX_CHUNKS

_OPS = tl.constexpr(len(TENSOR_OPS))
PARTIAL_BYTES = 8 * len(TENSOR_OPS)
SUMMARY, AGREEMENT = tl.constexpr(0), tl.constexpr(1)


class Target(NamedTuple):
    """The addresses of a launch's first float64 row and of its first partial. It writes a partial a program."""

    rows: int
    partials: int


@triton.jit
def _line(address: tl.tensor, index: tl.tensor) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(tl.float64)) + index.to(tl.int64) * _OPS


@triton.jit
def own_partial(partials: tl.tensor) -> tl.tensor:
    """Takes the minimum, maximum, sum, sum of squares, zeros, NaNs and Infs; for an agreement, only a sum."""
    return _line(partials, tl.program_id(0))


@triton.jit
def open_row(
    rows: tl.tensor,
    tensor: tl.tensor,
    first_partial: tl.tensor,
    chunks: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    meaning: tl.constexpr,
) -> None:
    row = _line(rows, tensor)
    tl.store(row, first_partial.to(tl.int64).to(tl.float64, bitcast=True))
    tl.store(row + 1, chunks.to(tl.float64))
    tl.store(row + 2, size.to(tl.float64))
    tl.store(row + 3, scale)
    tl.store(row + 4, meaning)


@kernel(warps=4)
def _combine(rows: tl.int64, eps_bits: tl.int64) -> None:
    row = _line(rows, tl.program_id(0))
    chunk = tl.arange(0, MAX_CHUNKS)
    parts, inside = _line(tl.load(row).to(tl.int64, bitcast=True), chunk), chunk < tl.load(row + 1).to(tl.int32)
    size, scale, meaning = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    mean = tl.sum(tl.load(parts + 2, inside, 0), 0) / size
    if meaning == AGREEMENT:
        mean = (mean + 1) / 2
        norm, low, high, nans, infs = mean, mean, mean, mean * 0, mean * 0
        zeros = (mean < eps_bits.to(tl.int64).to(tl.float64, bitcast=True)).to(tl.float64)
    else:
        low = tl.min(tl.load(parts, inside, float("inf")), 0) / scale
        high = tl.max(tl.load(parts + 1, inside, float("-inf")), 0) / scale
        norm = tl.sqrt(tl.sum(tl.load(parts + 3, inside, 0), 0)) / scale
        zeros = tl.sum(tl.load(parts + 4, inside, 0), 0) / size
        nans, infs = tl.sum(tl.load(parts + 5, inside, 0), 0), tl.sum(tl.load(parts + 6, inside, 0), 0)
        # Minimum and maximum pass over a NaN; the sum does not.
        low, high, mean = tl.where(nans > 0, mean, low), tl.where(nans > 0, mean, high), mean / scale
    tl.debug_barrier()  # every thread has read the row
    tl.store(row, norm)
    tl.store(row + 1, low)
    tl.store(row + 2, high)
    tl.store(row + 3, mean)
    tl.store(row + 4, zeros)
    tl.store(row + 5, nans)
    tl.store(row + 6, infs)


def combine(rows: int, count: int, eps: float) -> None:
    """Fills `count` open rows with their `TENSOR_OPS`, once. After it their partials may be overwritten."""
    _combine(count, rows, float_bits(eps))
