"""Keeps a value that is slow to get up to date, without making a request wait for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from dumps_to_tb.task import Task

T = TypeVar("T")

_REST_FACTOR = 4
"""After a slow look comes a rest this many times as long, so that looking takes little of a machine."""
_MAX_REST_SECONDS = 5


class Refreshed(Generic[T]):
    def __init__(self, what: str, look: Callable[[], T]) -> None:
        self._what, self._look = what, look
        self._lock = threading.Lock()
        self._task: Task[T] | None = None
        self._values: list[T] = []
        """The latest, once there is one."""
        self._took = self._ended_at = 0.0

    def latest(self, wait: float | None) -> T:
        """Looks only if it never has."""
        return self._values[0] if self._values else self.fresh(wait)

    def fresh(self, wait: float | None) -> T:
        """From a look that starts now. Where that takes longer than `wait`, from the last one; or else Pending."""
        if wait is None and self._task:
            self._task.join()
        with self._lock:
            task, is_slow = self._task, wait is not None and self._took > wait
            if task and task.ended and task.failed:
                self._task = None
                if wait is not None:
                    return task.result()
            is_resting = is_slow and time.monotonic() < self._ended_at + min(
                _REST_FACTOR * self._took, _MAX_REST_SECONDS
            )
            if task is None or (task.ended and not (is_resting and self._values)):
                task = self._task = Task(self._what, self._timed)
        if self._values and (is_slow or not task.join(wait)):
            return self._values[0]
        return task.result(wait)

    def _timed(self) -> T:
        start = time.monotonic()
        self._values = [value := self._look()]
        self._ended_at = time.monotonic()
        self._took = self._ended_at - start
        return value
