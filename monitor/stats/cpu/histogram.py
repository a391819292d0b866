"""Counts the finite elements in the bins of `monitor.records.histogram`."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from monitor.records.histogram import LAST_BIN, MANTISSA_SHIFT
from monitor.records.table import Ints
from monitor.stats.cpu.elements import ELEMENT_TYPES, as_float64, pointer
from monitor.stats.cpu.team import (
    ARGUMENT,
    BLOCK,
    INPUT,
    OUTPUT,
    chunk_count,
    claim,
    compile_worker,
    entry_point,
    run,
)

_NOT_FINITE = 2 * LAST_BIN + 1
_WIDTH = _NOT_FINITE + 1
# Neighbours often fall in one bin; counting them in turn in several copies keeps the increments independent.
_COPIES = 4
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@cache
def _worker(element_type: str) -> Any:
    element = ELEMENT_TYPES[element_type]

    def worker(job_address: int) -> None:
        job = pointer(job_address, np.int64)
        items = pointer(job[INPUT], element)
        factor = np.int64(job[ARGUMENT]).view(np.float64)
        places = np.empty(BLOCK, np.uint16)
        chunk, first, last = claim(job_address)
        while chunk >= 0:
            counts = pointer(job[OUTPUT] + chunk * _COPIES * _WIDTH * 8, np.int64)
            for start in range(first, last, BLOCK):
                length = min(BLOCK, last - start)
                for offset in range(length):
                    value = as_float64(items[start + offset]) * factor
                    magnitude = abs(value)
                    limited = magnitude if magnitude < _FLOAT32_MAX else _FLOAT32_MAX
                    distance = (np.float32(limited).view(np.int32) >> MANTISSA_SHIFT) + (magnitude > 0)
                    place = LAST_BIN - distance if value < 0 else LAST_BIN + distance
                    places[offset] = (place if magnitude < np.inf else _NOT_FINITE) * _COPIES + (offset & _COPIES - 1)
                for offset in range(length):
                    counts[places[offset]] += 1
            chunk, first, last = claim(job_address)

    return compile_worker(worker, element_type)


@entry_point
def _count(worker: int, openmp: int, threads: int, address: int, size: int, scale: float) -> Ints:
    chunks = min(chunk_count(size), threads)
    parts = np.zeros((chunks, _WIDTH, _COPIES), np.int64)
    run(worker, openmp, threads, chunks, size, address, np.float64(1 / scale).view(np.int64), parts)
    counts = np.zeros(_NOT_FINITE, np.int64)
    for chunk in range(chunks):
        for place in range(_NOT_FINITE):
            for copy in range(_COPIES):
                counts[place] += parts[chunk, place, copy]
    return counts


def count_bins(element_type: str, openmp: int, threads: int, address: int, size: int, scale: float) -> Ints:
    """The count of each bin from `-LAST_BIN` to `LAST_BIN`, of the elements divided by `scale`."""
    return _count(_worker(element_type).address, openmp, threads, address, size, scale)
