"""The fused CPU kernels as a source of readings. An adapter's meter adds what its tensors need. Loads numba."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, SupportsFloat

import numpy as np

from monitor.recording.readings import PAGE_ROWS, HostPage, Reading, Ready
from monitor.records.kinds import TENSOR_OPS
from monitor.records.table import Floats, Ints
from monitor.stats import cpu


@cache
def worker_for(element_type: str) -> int:
    return cpu.summary_worker(element_type).address


class HostMeter:
    def __init__(self, eps: float, openmp: int, threads: Callable[[], int], float32: str) -> None:
        """`float32` is the framework's name for that type."""
        self._eps = eps
        self._openmp, self._threads = openmp, threads
        self._float32 = float32
        self._page = HostPage()
        self.doubts = 0
        """Rises with each measurement that found NaN or Inf, or whose result is not known yet."""
        self._unknown = 0

    @property
    def faults(self) -> int:
        """Rises with each measurement that is known to have found NaN or Inf."""
        return self.doubts - self._unknown

    def measure_parts(self, values: Any, starts: Ints, sizes: Ints) -> Floats:
        """The `TENSOR_OPS` of stretches of a float32 array, none empty."""
        work = np.array([np.full(len(sizes), worker_for("float32")), values.ctypes.data + 4 * starts, sizes])
        return self._summarise_each(work, 1.0).values

    def constants(self, values: Floats) -> Floats:
        """The `TENSOR_OPS` of 0-d tensors that hold finite values."""
        sizes, none = np.abs(values), np.zeros(len(values))
        return np.array([sizes, values, values, values, sizes < self._eps, none, none]).T

    def constant(self, value: float) -> Reading:
        """The reading of a 0-d tensor that holds a finite value."""
        page, row = self._next_row()
        page.values[row] = (abs(value), value, value, value, abs(value) < self._eps, 0, 0)
        return Reading(page, row, (), self._float32)

    def _note_unknown(self) -> None:
        self.doubts += 1
        self._unknown += 1

    def _next_row(self) -> tuple[HostPage, int]:
        page = self._page
        if page.used >= PAGE_ROWS:
            page = self._page = HostPage()
        row = page.used
        page.used = row + 1
        return page, row

    def _summarise(self, worker: int, address: int, size: int, scale: SupportsFloat) -> tuple[HostPage, int]:
        page = self._page  # `_next_row`, which every hook would pay a call for
        if (row := page.used) >= PAGE_ROWS:
            page, row = self._next_row()
        page.used = row + 1
        out = page.address + row * page.ROW_BYTES
        self.doubts += cpu.summarise(worker, self._openmp, self._threads(), address, size, self._eps, float(scale), out)
        return page, row

    def _summarise_each(self, work: Ints, scale: SupportsFloat) -> Ready:
        page = Ready(np.empty((work.shape[1], len(TENSOR_OPS))))
        self.doubts += cpu.summarise_each(work, self._openmp, self._threads(), self._eps, float(scale), page.values)
        return page
