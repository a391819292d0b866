"""Work that may take longer than a request should."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from dumps_to_tb.progress import Progress, listener
from dumps_to_tb.workers import Worker

T = TypeVar("T")

FEW_ROWS = 50_000
"""Reading fewer takes less time than starting a process."""


class Pending(Exception):
    """The answer is not ready: ask again."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress.what)
        self.progress = progress


class Task(Generic[T]):
    """Starts at once, on a thread that does not keep the program alive."""

    def __init__(self, what: str, call: Callable[[], T], *, apart: bool = False) -> None:
        """With `apart` the call, which must pickle, runs in a process of its own and of low priority.

        That costs a second, but leaves the interpreter to the requests, and gives the memory back.
        """
        self.progress = Progress(what)
        self._worker = Worker(background=True) if apart else None
        self._ended = threading.Event()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=[call], name="trainermon-task", daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def join(self, wait: float | None = None) -> bool:
        """Whether it has ended within `wait` seconds."""
        return self._ended.wait(wait)

    def result(self, wait: float | None = None) -> T:
        """Raises what the call raised, or Pending after `wait` seconds."""
        if not self.join(wait):
            raise Pending(self.progress)
        if self._error:
            raise self._error.with_traceback(self._traceback)
        return self._result

    def cancel(self) -> None:
        """Only a task that runs apart can be stopped."""
        if self._worker:
            self._worker.kill()

    def _run(self, call: Callable[[], T]) -> None:
        listener.set(lambda progress: setattr(self, "progress", progress))
        try:
            self._result: T = self._worker.call(call)[0] if self._worker else call()
        except BaseException as error:
            self._error, self._traceback = error, error.__traceback__
        finally:
            if self._worker:
                self._worker.close()
            self._ended.set()
