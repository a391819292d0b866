"""The largest singular value of a matrix, by Lanczos iteration.

The iteration runs on the matrix's device with nothing but operators that every array library has, and never reads
a value back. It leaves a small tridiagonal matrix, which is solved on the host.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.records.kinds import TENSOR_OPS
from monitor.records.table import Floats

ITERATIONS = 32
"""The error shrinks with the square of this for any spectrum; random matrices, the worst case, are within 0.2%."""


@lru_cache(maxsize=64)
def start_vector(size: int) -> NDArray[np.float32]:
    vector = np.random.default_rng(0).standard_normal(size)
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def lanczos(matrix: Any, vector: Any, magnitude: Any) -> list[Any]:
    """Diagonal and off-diagonal entries, in turn, for the Gram matrix of `matrix / magnitude`.

    `vector` is the start vector for the matrix's columns. Dividing by the largest magnitude keeps squares in range.
    """
    entries: list[Any] = []
    previous = None
    for _ in range(min(ITERATIONS, len(vector) + 2)):
        image = (matrix @ vector / magnitude) @ matrix / magnitude
        diagonal = image @ vector
        image = image - diagonal * vector
        if previous is not None:
            image = image - entries[-1] * previous
        length = (image @ image) ** 0.5
        entries += [diagonal, length]
        previous, vector = vector, image / (length + 1e-30)
    return entries


def lanczos_on_host(matrix: NDArray[Any]) -> NDArray[Any]:
    """The matrix's magnitude, followed by what `lanczos` gives."""
    with np.errstate(all="ignore"):
        magnitude = np.maximum(np.abs(matrix).max(), np.finfo(matrix.dtype).tiny)
        return np.array([magnitude, *lanczos(matrix, start_vector(matrix.shape[1]), magnitude)])


def largest_singular_value(entries: Floats, magnitude: float) -> float:
    if not math.isfinite(magnitude) or not np.isfinite(entries).all():
        return magnitude if math.isinf(magnitude) else math.nan
    diagonal, off_diagonal = entries[0::2], entries[1:-1:2]
    # Past the matrix's rank the iteration works on rounding noise.
    exhausted = np.flatnonzero(off_diagonal <= 1e-5 * diagonal.max())
    size = exhausted[0] + 1 if len(exhausted) else len(diagonal)
    tridiagonal = np.diag(diagonal[:size]) + np.diag(off_diagonal[: size - 1], -1)
    return magnitude * math.sqrt(max(np.linalg.eigvalsh(tridiagonal)[-1], 0))


def stable_rank(row: int, summaries: Any, entries: Any) -> Any:
    """The row of `linear_hook`, from the matrix's summary, and its magnitude followed by what `lanczos` gave."""
    norm = summaries[row, TENSOR_OPS.index("norm")]
    largest = largest_singular_value(entries[1:].astype(np.float64), float(entries[0]))
    if norm == 0:
        return np.ma.array([[0.0, 0.0]], mask=[[True, False]])
    return np.array([[norm / largest, largest]])
