"""Runs one comparison at a time, since that of two large dumps takes a gigabyte."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

from dumps_to_tb.dump_files import DumpFiles
from dumps_to_tb.dump_index.side_by_side import SideBySide, comparison_file, write_comparison
from dumps_to_tb.progress import Progress
from dumps_to_tb.task import Pending, Task
from monitor.messages import InputError

_ABANDONED_SECONDS = 2
"""A page that still wants a comparison asks more often than this."""


class Comparer:
    """Safe on several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._job: _Job | None = None
        self._files: dict[object, Path] = {}
        self._read = lru_cache(maxsize=2)(lambda path: Task("Reading the comparison", partial(SideBySide, path)))

    def compare(self, a: DumpFiles, b: DumpFiles, cache: Path, *, fresh: bool, wait: float | None) -> SideBySide:
        """Unless `fresh`, it is that of the dumps as they were when they were last compared."""
        subject = (*a.places, None, *b.places)
        with self._lock:
            job = self._job
            is_running = job is not None and job.subject == subject
            if not is_running and (fresh or subject not in self._files):
                self._files[subject] = comparison_file(a, b, cache)
            path = self._files[subject]
        if not is_running and path.exists():
            with suppress(OSError, ValueError):
                return self._read(path).result(wait)
            self._read.cache_clear()
        job = self._turn(subject, partial(write_comparison, a, b, path), wait)
        try:
            with job.awaited() as task:
                task.result(wait)
        except Pending:
            raise
        except OSError as error:
            self._forget(job)
            raise InputError(f"The comparison failed: {error} Try `trainermon compare`.") from error
        except BaseException:
            self._forget(job)
            raise
        self._forget(job)
        return self._read(path).result(wait and wait / 4)

    def _turn(self, subject: object, call: partial[None], wait: float | None) -> _Job:
        while True:
            with self._lock:
                job = self._job
                if job and job.subject != subject and (job.task.ended or job.is_abandoned):
                    job.task.cancel()
                    job = None
                job = self._job = job or _Job(subject, Task("Comparing the dumps", call, apart=True))
            if job.subject == subject:
                return job
            time.sleep(0.1 if wait is None else wait)
            if wait is not None:
                raise Pending(Progress("Waiting for another comparison to end"))

    def _forget(self, job: _Job) -> None:
        with self._lock:
            self._job = None if self._job is job else self._job


class _Job:
    def __init__(self, subject: object, task: Task[None]) -> None:
        self.subject, self.task = subject, task
        self._waiting: set[int] = set()
        self._asked_at = time.monotonic()

    @property
    def is_abandoned(self) -> bool:
        return not self._waiting and time.monotonic() - self._asked_at > _ABANDONED_SECONDS

    @contextmanager
    def awaited(self) -> Iterator[Task[None]]:
        self._waiting.add(threading.get_ident())
        try:
            yield self.task
        finally:
            self._asked_at = time.monotonic()
            self._waiting.discard(threading.get_ident())
