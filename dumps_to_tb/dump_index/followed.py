"""What is derived from files that a job may still be writing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from dumps_to_tb.task import Pending, Task

T = TypeVar("T")


class Followed(Generic[T]):
    """While a new value is in the making, the last one stands. Safe on several threads."""

    def __init__(self, what: str, derive: Callable[[T | None], T]) -> None:
        """`derive` gets the last value, and returns it where nothing has changed."""
        self._what, self._derive = what, derive
        self._lock = threading.Lock()
        self._value: T | None = None
        self._task: Task[T] | None = None

    def latest(self, wait: float | None) -> T:
        return self.refreshed(wait) if self._value is None else self._value

    def refreshed(self, wait: float | None) -> T:
        """Raises Pending only while there has been no value."""
        with self._lock:
            task = self._task = self._task or Task(self._what, self._renew)
        try:
            return task.result(wait)
        except Pending:
            if self._value is None:
                raise
            return self._value
        finally:
            with self._lock:
                # An error stays until somebody has heard it.
                if task.ended and self._task is task:
                    self._task = None

    def _renew(self) -> T:
        self._value = value = self._derive(self._value)
        return value
