"""The time that monitoring has taken in this process."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    is_in_background = False


class Costs:
    """A hook counts itself with `mark = COSTS.now() - COSTS.spent`, and at its end `COSTS.spent = COSTS.now() - mark`.

    That needs no call of ours, and counts a hook inside another hook once.
    """

    __slots__ = ("_thread", "background", "now", "spent", "waited")

    def __init__(self) -> None:
        self.now = time.perf_counter
        self.spent = 0.0
        """Seconds for which training stood still in our code. They include the threads of the kernels."""
        self.waited = 0.0
        """The part of them in which it waited for other ranks, as it would have in its next collective."""
        self.background = 0.0
        """CPU seconds of our own threads."""
        self._thread = _Thread()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For work that any thread may do."""
        mark = self.now() - self.spent
        try:
            yield
        finally:
            if not self._thread.is_in_background:
                self.spent = self.now() - mark

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = self.now()
        try:
            yield
        finally:
            self.waited += self.now() - start

    @contextmanager
    def in_background(self) -> Iterator[None]:
        self._thread.is_in_background, start = True, time.thread_time()
        try:
            yield
        finally:
            self.background += time.thread_time() - start


COSTS = Costs()
