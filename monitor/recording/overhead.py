"""Plans how much to record so that the measured cost stays within `overhead_budget`.

The features are taken less often first. If that is not enough, only a share of the steps gets its rows.
"""

from __future__ import annotations

import math
from collections import deque
from statistics import median_low
from typing import Literal, NamedTuple

Detail = Literal["thinned", "full", "features"]

WARM_UP = 8
"""Steps that are never thinned: the rules learn what is usual, and the kernels are compiled."""
LEAST_SHARE = 1 / 50
LONGEST_FEATURE_INTERVAL = 1000
_UNTYPICAL = 2
"""The first steps."""
_SAMPLES = 15
_REPORTED_STEPS = 200
_FOR_FEATURES = 0.2
"""Of the budget, where it does not cover every step."""
_AIM = 0.9


class Plan(NamedTuple):
    share: float = 1.0
    """Of the steps, those that are recorded in full."""
    stretch: int = 1
    """Multiplies `feature_interval`. A power of two, so that ranks have feature steps in common."""


class Totals(NamedTuple):
    """Seconds since some fixed time."""

    wall: float
    spent: float
    background: float


class OverheadBudget:
    def __init__(self, budget: float, feature_interval: float) -> None:
        """The interval counts recorded steps."""
        self.plan = Plan()
        self.is_out_of_reach = False
        """Whether the thinnest plan costs more than the budget."""
        self._budget = budget
        self._interval = max(feature_interval, 1)
        self._steps = 0
        self._totals: deque[Totals] = deque(maxlen=_REPORTED_STEPS + 1)
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        self._costs: dict[Detail, deque[float]] = {}

    @property
    def overhead(self) -> float | None:
        """Our time over training's own, in the latest steps."""
        wall, spent, background = self._latest()
        return (spent + background) / (wall - spent) if wall > spent else None

    def add_step(self, detail: Detail, totals: Totals) -> None:
        """`totals` are from when the step had been through the rules."""
        self._steps += 1
        if self._steps <= _UNTYPICAL:
            self._totals.clear()
        else:
            spent = totals.spent - self._totals[-1].spent
            self._plain.append(totals.wall - self._totals[-1].wall - spent)
            self._costs.setdefault(detail, deque(maxlen=_SAMPLES)).append(spent)
        self._totals.append(totals)
        if self._steps >= WARM_UP:
            self._replan()

    def _latest(self) -> Totals:
        first, last = (self._totals[0], self._totals[-1]) if self._totals else (Totals(0, 0, 0),) * 2
        return Totals(*(b - a for a, b in zip(first, last, strict=True)))

    def _replan(self) -> None:
        # The writer works in batches, so its time is spread over the steps in proportion to their other costs.
        _, spent, background = self._latest()
        allowed = self._budget * median_low(self._plain) / (1 + background / spent if spent > 0 else 1)
        # What has not been tried counts as free, and so gets tried.
        thinned, full, features = (median_low(self._costs.get(one, [0.0])) for one in ("thinned", "full", "features"))
        extra = max(features - full, 0) / self._interval
        room, stretch = max(_AIM * allowed - full, _FOR_FEATURES * allowed), 1
        longest = 2 ** max(math.floor(math.log2(LONGEST_FEATURE_INTERVAL / self._interval)), 0)
        while extra > room * stretch and stretch < longest:
            stretch *= 2
        left = _AIM * allowed - extra / stretch
        share = 1.0 if full <= left else (left - thinned) / (full - thinned) if thinned < left else 0.0
        self.plan = Plan(max(share, LEAST_SHARE), stretch)
        least = thinned + LEAST_SHARE * (full - thinned)
        self.is_out_of_reach = len(self._costs.get("thinned", ())) == _SAMPLES and least > allowed
