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
from contextlib import suppress
from typing import TypeVar

from monitor.messages import InputError, TrainerMonWarning, warn

T = TypeVar("T")

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from dumps_to_tb.workers import serve; serve()"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """With a count of 1, calls run in this process."""

    def __init__(self, count: int) -> None:
        self._processes = [_start() for _ in range(count if count > 1 else 0)]
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(max(count, 1))

    def run(self, calls: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Each call's index and result as it ends. Calls must pickle; their warnings and errors come back."""
        if not self._processes:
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
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            with suppress(OSError), process:
                pass

    def _remote(self, call: Callable[[], T]) -> tuple[T, list[str]]:
        process = self._idle.get()
        assert process.stdin and process.stdout
        try:
            pickle.dump(call, process.stdin)
            process.stdin.flush()
            result, error, messages = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ChildProcessError(
                f"A worker process ended with status {process.wait()}. If memory ran out, use fewer processes."
            ) from None
        finally:
            self._idle.put(process)
        if error:
            raise error
        return result, messages


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _SERVE, *map(str, sys.path)]
    # Each BLAS library would start a thread for every core in every worker.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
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
            pickle.dump((result, error, [str(warning.message) for warning in caught]), replies)
            replies.flush()
