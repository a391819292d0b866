"""What all charts do to their numbers: steps go into bins, and values are rounded and given their state."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dumps_to_tb.index.segments import FINITE, INF, MINUS_INF, NAN, STATES
from dumps_to_tb.index.snapshot import Range
from monitor.records.kinds import COUNT_OPS
from monitor.records.table import Bools, Floats, Ints, Objects

_DIGITS = 6
_EXACT_POWERS = 22
"""Up to this, a power of ten is a float, so that scaling by it rounds as printing does."""


@dataclass(frozen=True)
class Bins:
    """Equal runs of steps, aligned so that they stay in place while a run grows."""

    start: int = 0
    width: int = 1
    count: int = 0

    @classmethod
    def over(cls, steps: Ints, shown: Range, limit: int) -> Bins:
        inside = steps[within(steps, shown)]
        if not len(inside):
            return cls()
        first, last = int(inside.min()), int(inside.max())
        # What is recorded every 50 steps gets bins of 50, not 49 empty ones in between.
        stride = int(np.gcd.reduce(steps - first)) or 1
        width = stride * max(1, math.ceil((last - first) / stride / (limit - 1)))
        return cls(first - first % width, width, last // width - first // width + 1)

    def of(self, steps: Ints) -> Ints:
        return (steps - self.start) // self.width

    def sql(self, column: str) -> str:
        return f"(({column} - {self.start}) // {self.width})"


def within(steps: Ints, shown: Range) -> Bools:
    return (steps >= shown[0]) & (steps <= shown[1])


def latest(steps: Ints, step: int) -> int | None:
    """Of the rising steps that a kind was recorded in, the last up to `step`, or else the first."""
    return int(steps[max(int(np.searchsorted(steps, step, "right")) - 1, 0)]) if len(steps) else None


def from_last_sample(steps: Ints, shown: Range) -> Range:
    """Reaches back to the sample that still holds at the start of `shown`."""
    held = latest(steps, shown[0])
    return shown if held is None else (min(held, shown[0]), shown[1])


def state_sql(op: str, value: str = "value0") -> str:
    """An index into `STATES`. The tensor decides: a mask's norm is +Inf, and a tensor of NaN has a harmless 0 zeros."""
    own = f"WHEN isnan({value}) THEN {NAN} WHEN {value} > 0 THEN {INF} ELSE {MINUS_INF} END"
    if op in COUNT_OPS:
        return f"CASE WHEN isfinite({value}) THEN {FINITE} {own}"
    return (
        f"CASE WHEN state >= {INF} THEN state WHEN isfinite({value}) THEN {FINITE} "
        f"WHEN state = {MINUS_INF} THEN state {own}"
    )


def rounded(values: Floats) -> Floats:
    with np.errstate(all="ignore"):
        places = _DIGITS - 1 - np.floor(np.log10(np.abs(values)))
        power = 10.0 ** np.abs(places)
        result = np.where(places >= 0, np.round(values * power) / power, np.round(values / power) * power)
    extreme = np.flatnonzero(~(np.abs(places) <= _EXACT_POWERS) & (values != 0))
    result[values == 0] = 0
    result[extreme] = [float(f"{value:.{_DIGITS}g}") for value in values[extreme].tolist()]
    return result


def readings(values: Floats, states: Ints) -> Objects:
    """Each a number, or the name of its state."""
    cells = rounded(np.where(states == FINITE, values, 0)).astype(object)
    cells[states != FINITE] = np.array(STATES, dtype=object)[states[states != FINITE]]
    return cells
