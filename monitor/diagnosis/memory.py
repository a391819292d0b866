"""What rules keep between steps, in memory that does not grow with the run, and how it goes into a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from monitor.records.table import Bools, Floats, Ints

T = TypeVar("T")

_DENSE = 10
"""Between samples that are this near, nothing is guessed."""


class Remembers:
    remembers: ClassVar[tuple[str, ...]] = ()
    """Attributes that are plain values, float arrays, or that remember in turn."""

    def state_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, Remembers):
                return value.state_dict()
            return value.tolist() if isinstance(value, np.ndarray | np.generic) else copy.deepcopy(value)

        return {name: plain(getattr(self, name)) for name in self.remembers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What the state lacks, being from an earlier release, is learnt anew."""
        for name in filter(state.__contains__, self.remembers):
            own = getattr(self, name)
            if isinstance(own, Remembers):
                own.load_state_dict(state[name])
            else:
                setattr(self, name, np.array(state[name], float) if isinstance(own, np.ndarray) else state[name])


def padded(values: Floats, length: int, fill: float = np.nan) -> Floats:
    """With room along the last axis for names that are new."""
    extra = length - values.shape[-1]
    return values if extra <= 0 else np.concatenate([values, np.full((*values.shape[:-1], extra), fill)], -1)


class Slots(dict[tuple[int, str, int], int]):
    """Gives each (stage, name, head) a lasting place in the rules' arrays."""

    def __init__(self) -> None:
        self.labels: list[tuple[int, str, int]] = []
        self._derived: dict[tuple[str, str], tuple[Any, Any]] = {}

    def derived(self, kind: str, what: str, source: Any, make: Callable[[], T]) -> T:
        """What `make` gave in the last step, if its source is still the same. Nobody may change the result."""
        last = self._derived.get((kind, what))
        if last is None or last[0] != source:
            last = self._derived[kind, what] = source, make()
        return last[1]

    def __missing__(self, label: tuple[int, str, int]) -> int:
        self[label] = len(self.labels)
        self.labels.append(label)
        return self[label]


class Streaks(Remembers):
    """For each slot, how many tests in a row it has failed, and since which step."""

    remembers = ("length", "since")

    def __init__(self) -> None:
        self.length, self.since = np.zeros(0), np.zeros(0)
        self.is_undecided = False
        """Whether `groups` last met a streak that is too short yet."""

    def add(self, step: int, failed: Bools, passed: Bools) -> None:
        """A slot that did neither keeps its streak."""
        length, since = padded(self.length, len(failed), 0), padded(self.since, len(failed), 0)
        self.since = np.where(failed & (length == 0), step, since)
        self.length = np.where(passed, 0, length + failed)

    def groups(self, failed: Bools, patience: float | Floats) -> Iterator[tuple[int, Ints]]:
        """Streaks that are long enough, as a step and the slots that began in it: the oldest group and the newest."""
        self.is_undecided = False
        if not failed.any():
            return
        ripe = failed & (self.length >= patience)
        self.is_undecided = bool((failed & ~ripe).any())
        if ripe.any():
            for began in sorted({self.since[ripe].min(), self.since[ripe].max()}):
                yield int(began), np.flatnonzero(ripe & (self.since == began))


class Trail(Remembers):
    """Some past samples of many series: dense lately, and ever sparser back to the first."""

    remembers = ("steps", "values")
    LENGTH = 48

    def __init__(self) -> None:
        self.steps, self.values = np.zeros(0), np.zeros((0, 0))

    def add(self, step: int, values: Floats) -> None:
        earlier = padded(self.values, len(values)) if len(self.steps) else np.zeros((0, len(values)))
        self.steps, self.values = np.append(self.steps, step), np.vstack([earlier, values])
        if len(self.steps) > self.LENGTH:
            hole_left = (self.steps[2:] - self.steps[:-2]) / np.sqrt(step + 1 - self.steps[1:-1])
            keep = np.arange(len(self.steps)) != 1 + hole_left.argmin()
            self.steps, self.values = self.steps[keep], self.values[keep]

    def of(self, slot: int) -> tuple[Floats, Floats]:
        known = np.isfinite(self.values[:, slot])
        return self.steps[known], self.values[known, slot]


def onset(steps: Floats, values: Floats) -> tuple[int, int]:
    """Where the rise that ends a series began, and the index of the last sample before it.

    Rise over the root of time is largest at the foot of a ramp, and at the last sample before a jump.
    """
    if len(steps) < 2:
        return int(steps[0]), 0
    foot = int(((values[-1] - values[:-1]) / np.sqrt(steps[-1] - steps[:-1])).argmax())
    pace = (values[-1] - values[foot]) / (steps[-1] - steps[foot])
    gaps, rises = np.diff(steps), np.diff(values)
    while foot and gaps[foot - 1] > _DENSE and rises[foot - 1] > 0.3 * pace * gaps[foot - 1] > 0:
        foot -= 1
    first = foot + 1
    slope = (values[-1] - values[first]) / max(steps[-1] - steps[first], 1)
    is_jump = values[-1] - values[first] <= max(0.2 * (values[-1] - values[foot]), 0)
    if is_jump or gaps[foot] <= _DENSE:
        return int(steps[first]), foot
    # Going back along the slope overshoots where a rise flattens out, so go half of the way.
    back = min((values[first] - values[foot]) / slope, steps[first] - steps[foot])
    return round(float(steps[first] - back / 2)), foot
