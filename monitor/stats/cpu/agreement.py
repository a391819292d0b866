"""How far the signs of two tensors agree."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from monitor.records.table import Floats, Ints
from monitor.stats.cpu.elements import ELEMENT_TYPES, as_float, pointer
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
def _sign_product(a: Any, b: Any) -> Any:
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
                    block = np.int32(block + _sign_product(as_float(left[index]), as_float(right[index])))
                balance += block
            pointer(job[OUTPUT], np.int64)[chunk] = balance
            chunk, first, last = claim(job_address)

    return compile_worker(worker, element_type)


@entry_point
def _agreements(worker: int, openmp: int, threads: int, lefts: Ints, rights: Ints, sizes: Ints) -> Floats:
    found = np.empty(len(sizes))
    for index, size in enumerate(sizes):
        parts = np.empty(chunk_count(size), np.int64)
        run(worker, openmp, threads, len(parts), size, lefts[index], rights[index], parts)
        found[index] = (parts.sum() / size + 1) / 2
    return found


def sign_agreements(element_type: str, openmp: int, threads: int, lefts: Ints, rights: Ints, sizes: Ints) -> Floats:
    """(mean(sign a * sign b) + 1) / 2 over pairs of arrays of one layout. The sign of NaN is 0, as in torch."""
    return _agreements(_worker(element_type).address, openmp, threads, lefts, rights, sizes)


def sign_agreement(element_type: str, openmp: int, threads: int, left: int, right: int, size: int) -> float:
    return sign_agreements(element_type, openmp, threads, *np.array([[left], [right], [size]], np.int64)).item()
