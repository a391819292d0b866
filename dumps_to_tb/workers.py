"""Runs calls in other processes.

`multiprocessing` either forks, which is unsafe beside threads, or imports the user's script again, which is unsafe
without a `__main__` guard. These workers are new interpreters that import only what the calls need.
"""

from __future__ import annotations

import os
import pickle
import queue
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from typing import TypeVar

from dumps_to_tb.progress import Progress, listener, report_progress
from monitor.messages import InputError, TrainerMonWarning, warn

T = TypeVar("T")

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from dumps_to_tb.workers import serve; serve()"
_BACKGROUND_NICENESS = 10


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """Takes one call at a time. Calls must pickle; their progress, warnings and errors come back."""

    def __init__(self, *, background: bool = False) -> None:
        command = [sys.executable, "-c", _SERVE, *map(str, sys.path)]
        # Each BLAS library would start a thread for every core in every worker.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        if background and hasattr(os, "setpriority"):
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, _BACKGROUND_NICENESS)

    def call(self, call: Callable[[], T]) -> tuple[T, list[str]]:
        """Its result and warnings."""
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump(call, process.stdin)
            process.stdin.flush()
            while isinstance(reply := pickle.load(process.stdout), Progress):
                report_progress(*reply)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ChildProcessError(
                f"A worker process ended with status {process.wait()}. If memory ran out, use fewer processes."
            ) from None
        result, error, messages = reply
        if error:
            raise error
        return result, messages

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError), self._process:
            pass


class Workers:
    """With a count of 1, calls run in this process."""

    def __init__(self, count: int) -> None:
        self._workers = [Worker() for _ in range(count if count > 1 else 0)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(max(count, 1))

    def run(self, calls: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Each call's index and result as it ends."""
        if not self._workers:
            yield from ((index, call()) for index, call in enumerate(calls))
            return
        futures = {self._threads.submit(self._remote, call): index for index, call in enumerate(calls)}
        for future in as_completed(futures):
            result, messages = future.result()
            for message in messages:
                warn(message)
            yield futures[future], result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def _remote(self, call: Callable[[], T]) -> tuple[T, list[str]]:
        worker = self._idle.get()
        try:
            return worker.call(call)
        finally:
            self._idle.put(worker)


def apart_if(is_heavy: bool, call: Callable[[], T]) -> T:
    """Keeps heavy work from holding this interpreter and its memory. Another process costs a second."""
    if not is_heavy:
        return call()
    with closing(Worker(background=True)) as worker:
        return worker.call(call)[0]


def serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr

    def reply(content: object) -> None:
        pickle.dump(content, replies)
        replies.flush()

    listener.set(reply)
    with suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        while True:
            call = pickle.load(sys.stdin.buffer)
            result = error = None
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", TrainerMonWarning)
                try:
                    result = call()
                except (InputError, OSError) as raised:
                    error = raised
            reply((result, error, [str(warning.message) for warning in caught]))
