"""Notices from the writer thread that steps have stopped coming, so that a hung job says where each rank is."""

from __future__ import annotations

import time
from collections.abc import Callable

from monitor.messages import logger
from monitor.records.description import Whereabouts

Locate = Callable[[int, float, BaseException | None], Whereabouts]
"""Takes the step, for how many seconds it has stalled, and what ended the job."""

_LEAST_STALL_SECONDS = 5.0
_STEPS_IN_A_STALL = 5
_REFRESH_SECONDS = 30.0


class Pulse:
    def __init__(self, locate: Locate | None, step: int) -> None:
        """Without `locate`, as in a single process, it says nothing."""
        self.whereabouts: Whereabouts | None = None
        self._locate = locate
        self._step, self._last_beat, self._step_seconds = step, time.monotonic(), 0.0
        self._next_look = 0.0

    def beat(self, next_step: int) -> None:
        now = time.monotonic()
        self._step, self._last_beat, self._step_seconds = next_step, now, now - self._last_beat

    def check(self) -> None:
        if self._locate is None:
            return
        now = time.monotonic()
        stalled = now - self._last_beat
        if stalled < min(max(_LEAST_STALL_SECONDS, _STEPS_IN_A_STALL * self._step_seconds), _REFRESH_SECONDS * 10):
            self.whereabouts, self._next_look = None, 0.0
        elif now >= self._next_look:
            self._next_look = now + min(stalled, _REFRESH_SECONDS)
            self._look(stalled, None)

    def end(self, failure: BaseException | None) -> None:
        self._look(0.0, failure)
        self._locate = None

    def _look(self, stalled: float, failure: BaseException | None) -> None:
        try:
            if self._locate:
                self.whereabouts = self._locate(self._step, stalled, failure)
        except Exception as error:
            self._locate = None
            logger.debug("The rank's whereabouts are unknown:", exc_info=error)
