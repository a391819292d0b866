"""Norm, extremes, mean, zeros, NaNs and Infs in one pass.

Sums are in float64, where no square of a narrower type overflows or vanishes. Only a chunk whose squares are not
finite is read again, to count its NaNs and Infs.
"""

import triton
import triton.language as tl

from monitor.stats.cuda.elements import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, pointer, widened
from monitor.stats.cuda.kernel import float_bits, kernel
from monitor.stats.cuda.partials import SUMMARY, Target, open_row, own_partial
from monitor.stats.cuda.work import TILE, Divisor, Work, bounds, chunk_count, divisor_value, find_chunk

# A tile is several lines, which keeps many loads in flight with few running totals.
_LANES = tl.constexpr(1024)
_LINES = tl.constexpr(TILE.value // _LANES.value)


@triton.jit
def _rounded_up(eps: tl.tensor) -> tl.tensor:
    """The float32 below which lie just the float32 values that are below `eps`."""
    nearest = eps.to(tl.float32)
    return (nearest.to(tl.int32, bitcast=True) + (nearest.to(tl.float64) < eps)).to(tl.float32, bitcast=True)


@triton.jit
def _summarise_chunk(
    address: tl.tensor, first: tl.tensor, last: tl.tensor, eps: tl.tensor, out: tl.tensor, element_type: tl.constexpr
) -> None:
    items, lane = pointer(address, element_type), tl.arange(0, _LANES)
    if element_type != FLOAT64:
        eps = _rounded_up(eps)
    low, high = tl.full([_LANES], float("inf"), eps.dtype), tl.full([_LANES], float("-inf"), eps.dtype)
    total, squares = tl.full([_LANES], 0, tl.float64), tl.full([_LANES], 0, tl.float64)
    zeros = tl.full([_LANES], 0, tl.int32)
    # Whole tiles of an aligned tensor need no mask, and are loaded 16 bytes at a time.
    ragged = tl.where(address % 16 == 0, first + (last - first) // TILE * TILE, first)
    for start in range(first, ragged, TILE):
        tile = tl.multiple_of(items + start, 16)
        for line in tl.static_range(_LINES):
            values = widened(tl.load(tile + line * _LANES + lane))
            low, high = tl.minimum(low, values), tl.maximum(high, values)
            zeros += (tl.abs(values) < eps).to(tl.int32)
            wide = values.to(tl.float64)
            total, squares = total + wide, squares + wide * wide
    for start in range(ragged, last, _LANES):
        inside = lane < last - start
        values = widened(tl.load(items + start + lane, inside, 0))
        low, high = tl.where(inside, tl.minimum(low, values), low), tl.where(inside, tl.maximum(high, values), high)
        zeros += (inside & (tl.abs(values) < eps)).to(tl.int32)
        wide = values.to(tl.float64)
        total, squares = total + wide, squares + wide * wide
    all_squares = tl.sum(squares, 0)
    tl.store(out, tl.min(low, 0).to(tl.float64))
    tl.store(out + 1, tl.max(high, 0).to(tl.float64))
    tl.store(out + 2, tl.sum(total, 0))
    tl.store(out + 3, all_squares)
    tl.store(out + 4, tl.sum(zeros, 0).to(tl.float64))
    if all_squares < float("inf"):
        tl.store(out + 5, 0)
        tl.store(out + 6, 0)
    else:
        _count_non_finite(items, first, last, out)


@triton.jit
def _count_non_finite(items: tl.tensor, first: tl.tensor, last: tl.tensor, out: tl.tensor) -> None:
    lane, nans, infs = tl.arange(0, _LANES), tl.full([_LANES], 0, tl.int32), tl.full([_LANES], 0, tl.int32)
    for start in range(first, last, _LANES):
        values = widened(tl.load(items + start + lane, lane < last - start, 0))
        nans += (values != values).to(tl.int32)
        infs += (tl.abs(values) == float("inf")).to(tl.int32)
    tl.store(out + 5, tl.sum(nans, 0).to(tl.float64))
    tl.store(out + 6, tl.sum(infs, 0).to(tl.float64))


@kernel(warps=4)
def _summarise(
    table: tl.int64,
    tensors: tl.int64,
    lone_address: tl.int64,
    lone_type: tl.int64,
    lone_size: tl.int64,
    eps_bits: tl.int64,
    scale_bits: tl.int64,
    scale_address: tl.int64,
    rows: tl.int64,
    partials: tl.int64,
) -> None:
    if table != 0:
        tensor, chunk, chunks, address, element_type, size = find_chunk(table, tensors)
    else:
        chunk, chunks = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
        tensor, address = chunk * 0, lone_address.to(tl.int64)
        element_type, size = lone_type.to(tl.int64), lone_size.to(tl.int64)
    first, last = bounds(chunk, chunks, size)
    scale, out = divisor_value(scale_bits, scale_address), own_partial(partials)
    eps = eps_bits.to(tl.int64).to(tl.float64, bitcast=True) * scale
    if chunk == 0:
        open_row(rows, tensor, out, chunks, size, scale, SUMMARY)
    if element_type == FLOAT32:
        _summarise_chunk(address, first, last, eps, out, FLOAT32)
    elif element_type == BFLOAT16:
        _summarise_chunk(address, first, last, eps, out, BFLOAT16)
    elif element_type == FLOAT16:
        _summarise_chunk(address, first, last, eps, out, FLOAT16)
    else:
        _summarise_chunk(address, first, last, eps, out, FLOAT64)


def summarise(address: int, element_type: int, size: int, eps: float, scale: Divisor, target: Target) -> None:
    """Opens a row for `size` (at least 1) elements, each divided by `scale`. It needs no table on the device."""
    numbers = float_bits(eps), float_bits(scale.number), scale.address
    _summarise(chunk_count(size), 0, 0, address, element_type, size, *numbers, *target)


def summarise_each(work: Work, eps: float, scale: Divisor, target: Target) -> None:
    numbers = float_bits(eps), float_bits(scale.number), scale.address
    _summarise(work.programs, work.address, work.tensors, 0, 0, 0, *numbers, *target)
