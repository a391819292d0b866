"""Which steps are recorded, and which of them get the costly features."""

from __future__ import annotations

from monitor.config import Features, Settings


class Schedule:
    def __init__(self, settings: Settings, first_step: int, start_step: int | None) -> None:
        """`start_step` is None while recording is switched off."""
        self._start = start_step
        self._every = settings.step_interval
        self._remaining = settings.collect_times
        self._interval = Features.of(settings).interval
        self._next_features = -(-first_step // self._interval) * self._interval
        self._detail_until = -1

    @property
    def finished(self) -> bool:
        return self._start is None or self._remaining == 0

    def records(self, step: int) -> bool:
        start = self._start
        return start is not None and self._remaining > 0 and step >= start and (step - start) % self._every == 0

    def has_features(self, step: int) -> bool:
        """Features that fall on an unrecorded step move to the next recorded one."""
        return step >= self._next_features or step <= self._detail_until

    def count(self, step: int) -> None:
        self._remaining -= 1
        self._next_features = (step // self._interval + 1) * self._interval

    def look_closely_until(self, step: int) -> None:
        self._detail_until = max(self._detail_until, step)
