"""Keeps a value that is slow to get up to date, without making a request wait for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from dumps_to_tb.task import Pending, Task

T = TypeVar("T")

_REST_FACTOR = 4
"""After a slow look comes a rest this many times as long, so that looking takes little of a machine."""
_MAX_REST_SECONDS = 5


class Refreshed(Generic[T]):
    def __init__(self, what: str, look: Callable[[], T], holds: Callable[[T], bool] = lambda _: True) -> None:
        """`holds` says whether a value can still be used: what it reads from may have been deleted."""
        self._what, self._look, self._holds = what, look, holds
        self._lock = threading.Lock()
        self._task: Task[T] | None = None
        self._values: list[T] = []
        """The latest, once there is one."""
        self._took = self._ended_at = 0.0
        self._has_failed = False

    def latest(self, wait: float | None) -> T:
        """Looks only if it has no value."""
        values = self._usable()
        return values[0] if values else self.fresh(wait)

    def fresh(self, wait: float | None) -> T:
        """From a look that starts now. Where that takes longer than `wait`, from the last one; or else Pending.

        A look that failed is reported once, and the next call tries again.
        """
        if wait is None and (task := self._task):
            task.join()
        with self._lock:
            task, is_slow = self._task, wait is not None and self._took > wait
            # After a failure the last value would only hide the next one.
            values = [] if self._has_failed else self._usable()
            rest = min(_REST_FACTOR * self._took, _MAX_REST_SECONDS)
            is_resting = is_slow and values and time.monotonic() < self._ended_at + rest
            if task is None or (task.ended and not (wait is not None and (task.failed or is_resting))):
                task = self._task = Task(self._what, self._timed)
        if values and not task.join(0 if is_slow else wait):
            return values[0]
        try:
            return task.result(wait)
        except Pending:
            raise
        except BaseException:
            with self._lock:
                self._task = None if self._task is task else self._task
            raise

    def _usable(self) -> list[T]:
        return list(filter(self._holds, self._values))

    def _timed(self) -> T:
        start = time.monotonic()
        try:
            value = self._look()
        except BaseException:
            self._has_failed = True
            raise
        self._ended_at = time.monotonic()
        self._values, self._took, self._has_failed = [value], self._ended_at - start, False
        return value
