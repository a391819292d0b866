"""How far the signs of two tensors agree."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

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
    helper,
    run,
)


@helper
def _sign_product(a: float, b: float) -> Any:
    sign = np.int32(1) if b > 0 else np.int32(-1) if b < 0 else np.int32(0)
    return sign if a > 0 else np.int32(-sign) if a < 0 else np.int32(0)


@cache
def _worker(element_type: str) -> Any:
    element = ELEMENT_TYPES[element_type]

    def worker(job_address: int) -> None:
        job = pointer(job_address, np.int64)
        left, right = pointer(job[INPUT], element), pointer(job[ARGUMENT], element)
        chunk, first, last = claim(job_address)
        while chunk >= 0:
            balance = 0
            for start in range(first, last, BLOCK):
                block: Any = np.int32(0)
                for index in range(start, min(start + BLOCK, last)):
                    block = np.int32(block + _sign_product(as_float64(left[index]), as_float64(right[index])))
                balance += block
            pointer(job[OUTPUT], np.int64)[chunk] = balance
            chunk, first, last = claim(job_address)

    return compile_worker(worker, element_type)


@entry_point
def _balance(worker: int, openmp: int, threads: int, left: int, right: int, size: int) -> int:
    parts = np.empty(chunk_count(size), np.int64)
    run(worker, openmp, threads, len(parts), size, left, right, parts)
    return parts.sum()


def sign_agreement(element_type: str, openmp: int, threads: int, left: int, right: int, size: int) -> float:
    """(mean(sign a * sign b) + 1) / 2 over two arrays of one layout. The sign of NaN is 0, as in torch."""
    return (_balance(_worker(element_type).address, openmp, threads, left, right, size) / size + 1) / 2
