"""The thread that does all formatting and I/O, behind a bounded queue.

It takes no lock, since Ctrl-C or a signal handler that closes the monitor may cut into any line of the caller.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from monitor.messages import logger
from monitor.recording.costs import COSTS

CAPACITY = 64
TICK_SECONDS = 0.5
STALL_SECONDS = 10.0
"""Training waits for a writer that is behind, but not for one that has finished nothing in this long."""
_LOOK_SECONDS = 0.05

Job = Callable[[], None]


class _Bell:
    """Stays rung until one waiter has heard it."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            self._rings.get(timeout=seconds)


class Writer:
    """Runs jobs in order. It wakes twice a second, not for each job, since each wake takes the GIL from training."""

    def __init__(self, before_batch: Job, after_batch: Job) -> None:
        self._before_batch = before_batch
        self._after_batch = after_batch
        self._jobs: deque[Job] = deque()
        self._hurry, self._batch_done = _Bell(), _Bell()
        self._stopping = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="trainermon-writer", daemon=True)
        self._thread.start()

    def has_room(self) -> bool:
        """Waits for room in the queue. False if it is full and the writer is stuck."""
        return self._wait_until(lambda: len(self._jobs) < CAPACITY)

    def submit(self, job: Job, *, urgent: bool = False) -> None:
        """Never waits or drops. For a job of each step, ask `has_room` first."""
        self._jobs.append(job)
        if urgent or len(self._jobs) >= CAPACITY // 2:
            self._hurry.ring()

    def drain(self) -> bool:
        """Waits until all that was submitted is written. False if the writer is stuck."""
        return self._wait_until(lambda: not self._jobs and self._busy_since is None)

    def stop(self) -> bool:
        drained = self.drain()
        self._stopping = True
        self._hurry.ring()
        if drained and threading.current_thread() is not self._thread:
            self._thread.join(STALL_SECONDS)
        return drained

    def _wait_until(self, done: Callable[[], bool]) -> bool:
        while not done() and threading.current_thread() is not self._thread:
            busy_since = self._busy_since
            if (
                busy_since is not None and time.monotonic() - busy_since > STALL_SECONDS
            ) or not self._thread.is_alive():
                return done()
            if busy_since is None:
                self._hurry.ring()
            self._batch_done.wait(_LOOK_SECONDS)
        return True

    def _run(self) -> None:
        while not self._stopping or self._jobs:
            self._hurry.wait(TICK_SECONDS)
            self._do(self._before_batch)
            for _ in range(len(self._jobs)):
                self._do(self._jobs[0])
                self._jobs.popleft()
            self._do(self._after_batch)
            self._busy_since = None
            self._batch_done.ring()

    def _do(self, job: Job) -> None:
        self._busy_since = time.monotonic()
        try:
            with COSTS.in_background():
                job()
        except BaseException:  # jobs report their own faults; the thread must outlive even a callback's sys.exit
            logger.exception("A write failed.")
