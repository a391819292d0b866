"""Copies samples of many float32 tensors into one array, or takes that copy from what they hold now."""

from __future__ import annotations

from typing import Any

import numpy as np

from monitor.records.table import Ints
from monitor.stats.cpu.elements import pointer
from monitor.stats.cpu.team import entry_point, helper
from monitor.stats.sampling import UPDATE_RUN


@helper
def _move(source: int, target: int, length: int, subtract: bool) -> None:
    now, copy = pointer(source, np.float32), pointer(target, np.float32)
    for offset in range(length):
        copy[offset] = now[offset] - copy[offset] if subtract else now[offset]


@entry_point
def gather_each(addresses: Ints, plans: Ints, out: Any, subtract: bool) -> None:
    """A row of `plans` has a run's length, the number of runs, and the address of their indices (0: just one run)."""
    target = np.int64(out.ctypes.data)
    for tensor in range(len(addresses)):
        source, run, runs = addresses[tensor], plans[tensor, 0], plans[tensor, 1]
        chosen = pointer(plans[tensor, 2], np.int64)
        # Loops of a known length are unrolled, which lets many cache misses overlap.
        if not plans[tensor, 2]:
            _move(source, target, run, subtract)
        elif run == 1:
            for index in range(runs):
                _move(source + 4 * chosen[index], target + 4 * index, 1, subtract)
        else:
            for index in range(runs):
                _move(source + 4 * UPDATE_RUN * chosen[index], target + 4 * UPDATE_RUN * index, UPDATE_RUN, subtract)
        target += 4 * run * runs
