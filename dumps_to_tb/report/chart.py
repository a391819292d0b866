"""A line chart as SVG. The page's style sheet gives the colours, and no script is needed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from dumps_to_tb.report.curves import Curve
from dumps_to_tb.text import printable
from monitor.records.incidents import Incident

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 170, 54, 12, 16, 22
_LOG_FROM = 100
"""The ratio of the largest value to the smallest from which the axis is logarithmic."""
_DOTS_UP_TO = 40


def figure(curve: Curve, marks: Sequence[tuple[int, Incident]], width: int) -> str:
    """`marks` are incidents with their numbers. Empty where the curve has no points."""
    line = curve.line
    crosses = sorted({step for steps in line["non_finite"].values() for step in steps})
    steps = [*line["step"], *crosses]
    if not steps:
        return ""
    steps += [incident.step for _, incident in marks]
    first, last = min(steps), max(max(steps), min(steps) + 1)
    axis = _Axis([*line["low"], *line["high"]])
    floor, right = _HEIGHT - _BOTTOM, width - _RIGHT

    def x(step: float) -> str:
        return f"{_LEFT + (step - first) / (last - first) * (right - _LEFT):.1f}"

    def y(value: float) -> str:
        return f"{floor - axis.share(value) * (floor - _TOP - 8):.1f}"

    parts = [f'<path class="axis" d="M{_LEFT} {floor}H{right}"/>']
    for value, label in axis.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{right}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{label}</text>')
    for step in _round_numbers(first, last, least_gap=1):
        parts.append(f'<text x="{x(step)}" y="{_HEIGHT - 6}" text-anchor="middle">{step:.0f}</text>')
    labelled = -math.inf
    for number, incident in marks:
        parts.append(f'<path class="mark {incident.severity}" d="M{x(incident.step)} {_TOP - 3}V{floor}"/>')
        if float(x(incident.step)) - labelled > 16:
            labelled = float(x(incident.step))
            parts.append(
                f'<text class="{incident.severity}" x="{labelled}" y="10" text-anchor="middle">{number}</text>'
            )
    # The line breaks where values are not finite.
    stretches = np.searchsorted(crosses, line["step"])
    for stretch in np.unique(stretches):
        own = np.flatnonzero(stretches == stretch).tolist()
        high, low = ([f"{x(line['step'][i])} {y(line[end][i])}" for i in own] for end in ("high", "low"))
        style, path = ("line", " ".join(high)) if low == high else ("line band", " ".join(high + low[::-1]) + "Z")
        parts.append(f'<path class="{style}" d="M{path}"/>')
        if len(line["step"]) <= _DOTS_UP_TO or len(own) == 1:
            parts.append(f'<path class="dots" d="{"".join(f"M{point}h0" for point in high)}"/>')
    if crosses:
        strokes = "".join(f"M{x(step)} {_TOP + 1}m-2.5-2.5l5 5m0-5l-5 5" for step in crosses)
        parts.append(f'<path class="cross" d="{strokes}"/>')
    states = " or ".join(state for state, found in line["non_finite"].items() if found)
    remarks = ["log scale"] * axis.is_log + [f"\N{MULTIPLICATION SIGN} is {states}"] * bool(states)
    remark = f' <span class="muted">({", ".join(remarks)})</span>' if remarks else ""
    title = escape(printable(curve.title))
    return (
        f'<figure style="flex-basis: {width * 0.9:.0f}px"><figcaption>{title}{remark}</figcaption>'
        f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="{title}, by step">{"".join(parts)}</svg></figure>'
    )


class _Axis:
    def __init__(self, values: list[float]) -> None:
        self._values = values
        positive = [value for value in values if value > 0]
        self.is_log = bool(positive) and min(values) >= 0 and max(positive) / _LOG_FROM > min(positive)
        levels = [self._level(value) for value in (positive if self.is_log else values)] or [0.0]
        self._low, self._high = min(levels), max(levels)
        self._floor = 0.2 if self.is_log and min(values) == 0 else 0.0
        """A logarithmic scale has no place for zero, which gets a line of its own below."""

    def share(self, value: float) -> float:
        if self.is_log and value == 0:
            return 0.0
        if self._high == self._low:
            return 0.5
        return self._floor + (1 - self._floor) * ((self._level(value) - self._low) / (self._high - self._low))

    def ticks(self) -> list[tuple[float, str]]:
        if self.is_log:
            values = [10.0**power for power in _round_numbers(self._low, self._high, least_gap=1)]
            values += [0.0] if self._floor else []
        else:
            values = [4 * level for level in self._linear_ticks()]
        labels = (f"{value:.6g}" if 1e-3 <= abs(value) < 1e5 else f"{value:.3g}" for value in values)
        return [(value, label.replace("e+", "e")) for value, label in zip(values, labels, strict=True)]

    def _linear_ticks(self) -> list[float]:
        if self._high - self._low < 1e-300 or self._high - self._low > 1e300:
            return sorted({self._low, self._high}) if self._values else []
        return [value / 4 for value in _round_numbers(4 * self._low, 4 * self._high)]

    def _level(self, value: float) -> float:
        return math.log10(value) if self.is_log else value / 4  # so that no difference overflows


def _round_numbers(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Two to five multiples of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10((high - low) / 4.9))
    gap = max(next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) < 5), least_gap)
    return [multiple * gap for multiple in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
