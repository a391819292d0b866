"""Norm, extremes, mean, zeros, NaNs and Infs in one pass."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from monitor.records.table import Floats, Ints
from monitor.stats.cpu.elements import ELEMENT_TYPES, as_float64, float32_bits, pointer
from monitor.stats.cpu.lanes import whole_vectors
from monitor.stats.cpu.team import (
    ARGUMENT,
    BLOCK,
    INPUT,
    OUTPUT,
    chunk_count,
    claim,
    compile_worker,
    entry_point,
    helper,
    run,
)

_WIDTH = 8  # a chunk's result fills one cache line
_INT32_MAX = 0x7FFFFFFF
_INT64_MAX = 0x7FFFFFFFFFFFFFFF
# Between these magnitudes a block's squares neither overflow nor vanish in float32.
_SAFE_LOW, _SAFE_HIGH = 1e-15, 1e15


@helper
def _ordered64(bits: Any) -> Any:
    """Integers that sort as the floats do, since float min and max do not vectorise. Its own inverse."""
    return np.int64(bits ^ ((bits >> 63) & _INT64_MAX))


@helper
def _fast_block(items: Any, start: int, stop: int, eps_bits: Any) -> tuple[Any, ...]:
    # As a signed integer the largest float has the most bits; as an unsigned one, the most negative float.
    rest, positive, negative, nearest_zero, zeros, total, squares = whole_vectors(items, start, stop, eps_bits)
    for index in range(rest, stop):
        bits = np.int32(float32_bits(items[index]))
        positive = max(positive, bits)
        negative, nearest_zero = max(negative, np.uint32(bits)), min(nearest_zero, np.uint32(bits))
        zeros = np.int32(zeros + np.int32(np.int32(bits & _INT32_MAX) < eps_bits))
        value = np.int32(bits).view(np.float32)
        total += value
        squares += value * value
    smallest = np.float64(np.uint32(negative if negative > _INT32_MAX else nearest_zero).view(np.float32))
    largest = np.float64(np.uint32(positive if positive >= 0 else nearest_zero).view(np.float32))
    return smallest, largest, np.float64(total), np.float64(squares), np.int64(zeros), 0, 0


@helper
def _careful_block(items: Any, start: int, stop: int, eps: float) -> tuple[Any, ...]:
    low, high = np.int64(_INT64_MAX), np.int64(-_INT64_MAX - 1)
    zeros = nans = infs = 0
    total = squares = 0.0
    for index in range(start, stop):
        value = as_float64(items[index])
        key = _ordered64(np.float64(value).view(np.int64))
        low, high = min(low, key), max(high, key)
        zeros += abs(value) < eps
        nans += value != value
        infs += abs(value) == np.inf
        total += value
        squares += value * value
    smallest, largest = np.int64(_ordered64(low)).view(np.float64), np.int64(_ordered64(high)).view(np.float64)
    return smallest, largest, total, squares, zeros, nans, infs


@helper
def _narrow_block(items: Any, start: int, stop: int, eps: float) -> tuple[Any, ...]:
    eps_bits = np.float32(eps).view(np.int32)
    block = _fast_block(items, start, stop, np.int32(eps_bits + (np.float32(eps) < eps)))
    low, high = abs(block[0]), abs(block[1])
    if low < _SAFE_HIGH and high < _SAFE_HIGH and (max(low, high) > _SAFE_LOW or low == high == 0):
        return block
    return _careful_block(items, start, stop, eps)


@cache
def summary_worker(element_type: str) -> Any:
    element = ELEMENT_TYPES[element_type]
    wide = element.bitwidth == 64

    def worker(job_address: int) -> None:
        job = pointer(job_address, np.int64)
        items = pointer(job[INPUT], element)
        eps = np.int64(job[ARGUMENT]).view(np.float64)
        chunk, first, last = claim(job_address)
        while chunk >= 0:
            low, high, total, squares, zeros, nans, infs = np.inf, -np.inf, 0.0, 0.0, 0, 0, 0
            for start in range(first, last, BLOCK):
                stop = min(start + BLOCK, last)
                block = _careful_block(items, start, stop, eps) if wide else _narrow_block(items, start, stop, eps)
                low, high = min(low, block[0]), max(high, block[1])
                total, squares = total + block[2], squares + block[3]
                zeros, nans, infs = zeros + block[4], nans + block[5], infs + block[6]
            out = pointer(job[OUTPUT] + chunk * _WIDTH * 8, np.float64)
            out[0], out[1], out[2], out[3], out[4], out[5], out[6] = low, high, total, squares, zeros, nans, infs
            chunk, first, last = claim(job_address)

    return compile_worker(worker, element_type)


@entry_point
def summarise(
    worker: int, openmp: int, threads: int, address: int, size: int, eps: float, scale: float, out_address: int
) -> bool:
    """Writes the `TENSOR_OPS` of `size` (at least 1) elements, each divided by `scale`, as float64.

    True if any is NaN or Inf. `worker` is the address of the element type's `summary_worker`; `openmp` comes from
    `find_openmp`.
    """
    chunks = chunk_count(size)
    parts = np.empty((chunks, _WIDTH))
    run(worker, openmp, threads, chunks, size, address, np.float64(eps * scale).view(np.int64), parts)
    low, high, total, squares, zeros, nans, infs = np.inf, -np.inf, 0.0, 0.0, 0.0, 0.0, 0.0
    for chunk in range(chunks):
        low, high = min(low, parts[chunk, 0]), max(high, parts[chunk, 1])
        total, squares = total + parts[chunk, 2], squares + parts[chunk, 3]
        zeros, nans, infs = zeros + parts[chunk, 4], nans + parts[chunk, 5], infs + parts[chunk, 6]
    if nans:
        low = high = np.nan
    out = pointer(out_address, np.float64)
    out[0], out[1], out[2], out[3] = np.sqrt(squares) / scale, low / scale, high / scale, total / size / scale
    out[4], out[5], out[6] = zeros / size, nans, infs
    return nans + infs > 0


@entry_point
def summarise_each(tensors: Ints, openmp: int, threads: int, eps: float, scale: float, out: Floats) -> bool:
    """`summarise` for each column of `tensors`, which holds a worker, an address and a size, into a row of `out`."""
    found = False
    for index in range(tensors.shape[1]):
        worker, address, size = tensors[0, index], tensors[1, index], tensors[2, index]
        found |= summarise(worker, openmp, threads, address, size, eps, scale, np.int64(out[index].ctypes.data))
    return found
