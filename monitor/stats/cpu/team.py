"""Runs a kernel on the framework's own OpenMP threads.

They are already awake between two operators, and a second pool would fight them for the cores. numba's `parallel`
is not an option: it changes the process's thread count, and with it the bits of the user's sums.

A worker is a C function of one job, an int64 array. Each thread claims chunks of the job until none is left.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from monitor.stats.cpu.elements import pointer

NEXT_CHUNK, CHUNKS, SIZE, INPUT, ARGUMENT, OUTPUT = range(6)
BLOCK = 4096
_MIN_CHUNK = 8 * BLOCK
_MAX_CHUNKS = 64

# Sums may be reordered, which lets them vectorise; NaN and Inf keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

helper = numba.njit(**_OPTIONS)


def find_openmp(library: str) -> int:
    """The address of `GOMP_parallel` as a loaded library sees it, or 0. GNU, LLVM and Intel all export it."""
    try:
        return ctypes.cast(ctypes.CDLL(library).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


def _cached(decorator: Callable[..., Any], function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return decorator(*args, cache=True, **options, **_OPTIONS)(function)
    except (RuntimeError, OSError):  # nowhere to keep a cache
        return decorator(*args, **options, **_OPTIONS)(function)


def entry_point(function: Callable[..., Any]) -> Any:
    return _cached(numba.njit, function, nogil=True)


def compile_worker(function: Callable[..., Any], element_type: str) -> Any:
    """Keep the result for as long as its `address` is in use."""
    # A cache file of its own, since ranks that share one can overwrite each other's entries.
    function.__qualname__ = f"worker_{element_type}"
    return _cached(numba.cfunc, function, types.void(types.int64))


@intrinsic
def _fetch_and_increment(_context: Any, counter: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.Constant(ir.IntType(64), 1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def _call(_context: Any, function: Any, arguments: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[1], index) for index in range(len(arguments))]
        prototype = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), values)

    return types.void(types.int64, arguments), generate


@helper
def chunk_count(size: int) -> int:
    """It does not depend on the number of threads, so neither do the results."""
    return max(1, min(_MAX_CHUNKS, size // _MIN_CHUNK))


@helper
def run(worker: int, openmp: int, threads: int, chunks: int, size: int, address: int, argument: int, out: Any) -> None:
    job = np.empty(6, np.int64)
    job[NEXT_CHUNK], job[CHUNKS], job[SIZE], job[INPUT], job[ARGUMENT] = 0, chunks, size, address, argument
    job[OUTPUT] = out.ctypes.data
    if openmp and threads > 1 and chunks > 1:
        _call(openmp, (worker, np.int64(job.ctypes.data), np.int32(threads), np.int32(0)))
    else:
        _call(worker, (np.int64(job.ctypes.data),))
    job[NEXT_CHUNK] = 0  # numba frees an array after its last use


@helper
def claim(job_address: int) -> tuple[int, int, int]:
    """The next chunk's number and its range of elements; a number of -1 when none is left."""
    job = pointer(job_address, np.int64)
    chunk = _fetch_and_increment(job)
    if chunk >= job[CHUNKS]:
        return -1, 0, 0
    length = -(-job[SIZE] // (job[CHUNKS] * BLOCK)) * BLOCK
    return chunk, min(chunk * length, job[SIZE]), min((chunk + 1) * length, job[SIZE])
