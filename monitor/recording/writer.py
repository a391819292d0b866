"""The thread that does all formatting and I/O, behind a bounded queue."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from monitor.messages import logger

CAPACITY = 64
TICK_SECONDS = 0.5
STALL_SECONDS = 10.0
"""Training waits for a writer that is behind, but not for one that has finished nothing in this long."""

Job = Callable[[], None]


class Writer:
    """Runs jobs in order. It wakes twice a second, not for each job, since each wake takes the GIL from training."""

    def __init__(self, before_batch: Job, after_batch: Job) -> None:
        self._before_batch = before_batch
        self._after_batch = after_batch
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._hurry = False
        self._stopping = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="trainermon-writer", daemon=True)
        self._thread.start()

    def submit(self, job: Job, *, urgent: bool = False) -> bool:
        """False if the job was dropped, because the queue is full and the writer is stuck."""
        with self._changed:
            if not self._wait_until(lambda: len(self._jobs) < CAPACITY):
                return False
            self._jobs.append(job)
            if urgent or len(self._jobs) >= CAPACITY // 2:
                self._hurry = True
                self._changed.notify_all()
        return True

    def drain(self) -> bool:
        """Waits until all that was submitted is written. False if the writer is stuck."""
        with self._changed:
            return self._wait_until(lambda: not self._jobs and self._busy_since is None)

    def stop(self) -> bool:
        drained = self.drain()
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        if drained and threading.current_thread() is not self._thread:
            self._thread.join(STALL_SECONDS)
        return drained

    def _wait_until(self, done: Callable[[], bool]) -> bool:
        while not done() and threading.current_thread() is not self._thread:
            stuck = self._busy_since is not None and time.monotonic() - self._busy_since > STALL_SECONDS
            if stuck or not self._thread.is_alive():
                return False
            self._hurry = True
            self._changed.notify_all()
            self._changed.wait(TICK_SECONDS)
        return True

    def _run(self) -> None:
        while not self._stopping or self._jobs:
            with self._changed:
                self._changed.wait_for(lambda: self._hurry or self._stopping, TICK_SECONDS)
                self._hurry = False
            self._do(self._before_batch)
            for _ in range(len(self._jobs)):
                self._do(self._jobs[0])
                self._jobs.popleft()
            self._do(self._after_batch)
            with self._changed:
                self._busy_since = None
                self._changed.notify_all()

    def _do(self, job: Job) -> None:
        self._busy_since = time.monotonic()
        try:
            job()
        except Exception:  # jobs report their own faults; the thread must outlive any that they miss
            logger.exception("A write failed.")
