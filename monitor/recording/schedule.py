"""Which steps are recorded, which of them get the costly features, and which are thinned."""

from __future__ import annotations

from monitor.config import Features, Settings
from monitor.recording.overhead import Plan
from monitor.records.thinning import is_sampled

SPARE_STEPS = 50
"""Full steps beyond the plan that can be saved up for the rules. Half of them are only for a rule that asks."""
_SPARE_PER_FULL_STEP = 0.1


class Schedule:
    def __init__(self, settings: Settings, first_step: int, start_step: int | None) -> None:
        """`start_step` is None while recording is switched off."""
        self.plan = Plan()
        self._start = start_step
        self._every = settings.step_interval
        self._remaining = settings.collect_times
        self._interval = Features.of(settings).interval
        self._last_recorded = first_step - 1
        self._detail_until = self._spared = -1
        self._spare = float(SPARE_STEPS)

    @property
    def finished(self) -> bool:
        return self._start is None or self._remaining == 0

    def records(self, step: int) -> bool:
        start = self._start
        return start is not None and self._remaining > 0 and step >= start and (step - start) % self._every == 0

    def has_features(self, step: int) -> bool:
        """Features that fall on an unrecorded step move to the next recorded one."""
        interval = self._interval * self.plan.stretch
        return step // interval > self._last_recorded // interval or step <= self._detail_until

    def is_thinned(self, step: int) -> bool:
        return not (is_sampled(step // self._every, self.plan.share) or self.has_features(step) or step == self._spared)

    def count(self, step: int) -> None:
        self._remaining -= 1
        self._last_recorded = step
        self._spare = min(self._spare + _SPARE_PER_FULL_STEP * self.plan.share, SPARE_STEPS)

    def spare(self, step: int, *, for_a_rule: bool) -> None:
        """Takes a step in full that the plan would thin, if enough is saved up."""
        if self.records(step) and self.is_thinned(step) and self._spare >= (1 if for_a_rule else SPARE_STEPS / 2):
            self._spare, self._spared = self._spare - 1, step

    def look_closely_until(self, step: int) -> None:
        self._detail_until = max(self._detail_until, step)
