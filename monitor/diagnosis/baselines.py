"""What is usual in this run. NaN is never learnt, and a spike moves neither a median nor a clipped mean."""

from __future__ import annotations

import math
from statistics import median

import numpy as np

from monitor.diagnosis.memory import Remembers, padded
from monitor.records.table import Floats

_FADE = 0.5 ** (1 / 2000)
"""A record that a healthy step set counts half after this many steps."""


class Levels(Remembers):
    """For each slot, the typical size of a positive value, and the highest that a calm step has shown."""

    remembers = ("typical", "high", "count")

    def __init__(self) -> None:
        self.typical, self.high, self.count = np.zeros(0), np.zeros(0), np.zeros(0)

    def fit(self, length: int) -> Levels:
        if length > len(self.count):
            self.typical, self.high = padded(self.typical, length), padded(self.high, length)
            self.count = padded(self.count, length, 0)
        return self

    def learn(self, values: Floats, calm: bool) -> None:
        self.fit(len(values))
        usable = (values > 0) & (values < np.inf)
        values = np.where(usable, values, np.nan)
        self.count = self.count + usable
        moved = self.typical * np.minimum(np.maximum(values / self.typical, 0.1), 10) ** np.maximum(1 / self.count, 0.1)
        self.typical = np.where(usable, np.where(self.count == 1, values, moved), self.typical)
        self.high = np.fmax(self.high * _FADE, values if calm else self.typical)


class Series(Remembers):
    """One noisy number, such as the loss."""

    remembers = ("window", "median", "spread", "peak", "lowest", "excess", "highest", "count", "_waiting")
    WINDOW = 32
    MATURE = 8

    def __init__(self) -> None:
        self.window: list[float] = []
        self.median = self.spread = 0.0
        self.peak = 0.0
        """The highest median, which is mostly the untrained model's."""
        self.lowest = 0.0
        """The lowest median."""
        self.excess = self.highest = 0.0
        """The most that a calm step lay above the median, and its highest value."""
        self.count = 0
        self._waiting: list[list[float]] = []
        """Records count only after some steps, or a fast climb would keep raising its own bar."""

    @property
    def mature(self) -> bool:
        return self.count >= self.MATURE

    def sigmas(self, value: float) -> float:
        return (value - self.median) / max(self.spread, 1e-3 * abs(self.median), 1e-300)

    def learn(self, value: float | None, calm: bool) -> None:
        if value is None or not math.isfinite(value):
            return
        if not calm:
            self._waiting.clear()
        else:
            self._waiting.append([value - self.median if self.count else 0.0, value])
        self.excess, self.highest = self.excess * _FADE, self.highest * _FADE
        while len(self._waiting) > min(self.MATURE, self.count // 2):
            excess, old = self._waiting.pop(0)
            self.excess, self.highest = max(self.excess, excess), max(self.highest, old)
        self.count += 1
        self.window = [*self.window[1 - self.WINDOW :], value]
        self.median = median(self.window)
        self.lowest = min(self.lowest, self.median) if self.count > self.MATURE else self.median
        # Of the changes from step to step, so that a trend is not taken for noise.
        changes = [abs(b - a) for a, b in zip(self.window, self.window[1:], strict=False)]
        self.spread = 1.05 * median(changes) if changes else 0.0
        if calm or self.count == 1:
            self.peak = max(self.peak, abs(self.median))
