"""Makes a dump's calls to the disk in a thread, since a call that stalls in the kernel cannot be left.

The caller waits for each, so what it wrote survives a crash in its next line. It does not wait for one that is stuck.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from monitor.messages import logger
from monitor.recording import writer

MAX_BACKLOG = 1000
_LOOKS = 20
"""A wait is counted in parts, so that a process that was suspended does not blame the disk."""
_COPIED_BYTES = 2**18
_PIECE_BYTES = 2**24
"""A large file goes in pieces, so that a slow disk is not taken for one that stalls."""

Result = TypeVar("Result")


class StallError(OSError):
    def __init__(self) -> None:
        super().__init__("the disk does not respond")


class _Job:
    __slots__ = ("args", "error", "function", "result", "unfinished")

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args
        self.result: Any = None
        self.error: BaseException | None = None
        self.unfinished = threading.Lock()
        self.unfinished.acquire()


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        try:
            job.result = job.function(*job.args)
        except BaseException as error:
            job.error = error
        job.unfinished.release()
        del job  # it refers to the thread's owner, whose end is the thread's end


class DiskThread:
    """Runs from its first job until `close`, or until it is dropped."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._process = 0
        self._stuck: _Job | None = None

    @property
    def is_stalled(self) -> bool:
        return self._stuck is not None and self._stuck.unfinished.locked() and self._process == os.getpid()

    def do(self, function: Callable[..., Result], *args: Any) -> Result:
        """After a StallError the job still runs, in its turn, if the disk responds again and the backlog has room."""
        job = _Job(function, args)
        if self._process != os.getpid():
            self._start()
        if self._stuck and self.is_stalled:
            if self._jobs.qsize() < MAX_BACKLOG:
                self._jobs.put(job)
            raise StallError
        self._jobs.put(job)
        for _ in range(_LOOKS):
            if job.unfinished.acquire(True, writer.STALL_SECONDS / _LOOKS):
                if job.error:
                    raise job.error
                return job.result
        self._stuck = job
        logger.warning("%s does not respond. Nothing is dumped until it does; training goes on.", self._root)
        raise StallError

    def write_file(self, path: Path, write: Callable[[Any], object]) -> int:
        """Returns its size. `write` is given a binary file, in the caller's thread, where its tensors are safe."""
        file = _File(self, path)
        try:
            write(file)
            return file.finish()
        except BaseException:
            with suppress(OSError):
                self.do(path.unlink)
            raise

    def close(self) -> None:
        if self._thread and self._process == os.getpid() and not self.is_stalled:
            self._process = 0
            self._jobs.put(None)
            self._thread.join(writer.STALL_SECONDS)

    def _start(self) -> None:
        self._jobs, self._stuck = SimpleQueue(), None
        self._thread = threading.Thread(target=_serve, args=(self._jobs,), name="trainermon-dump", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise OSError(str(error)) from error
        self._process = os.getpid()
        weakref.finalize(self, self._jobs.put, None).atexit = False


class _File:
    """Gathers small writes. A fault waits for `finish`, since a serialiser would hide it behind one of its own."""

    def __init__(self, thread: DiskThread, path: Path) -> None:
        self._thread, self._path = thread, path
        self._gathered = bytearray()
        self._size = 0
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if len(self._gathered) + len(view) <= _COPIED_BYTES:
            self._gathered += view
        else:
            for start in range(0, len(view), _PIECE_BYTES):
                self._hand_over(view[start : start + _PIECE_BYTES])
        return len(view)

    def flush(self) -> None:
        """torch asks for it."""

    def finish(self) -> int:
        self._hand_over()
        if self._error:
            raise self._error
        return self._size

    def _hand_over(self, *more: memoryview) -> None:
        pieces, self._gathered = (memoryview(self._gathered), *more), bytearray()
        if not self._error:
            try:
                self._thread.do(_append, self._path, pieces, not self._size)
                self._size += sum(map(len, pieces))
            except OSError as error:
                self._error = error


def _append(path: Path, pieces: tuple[memoryview, ...], is_new: bool) -> None:
    if is_new:
        path.parent.mkdir(exist_ok=True)
    # After a stall a piece's memory may be freed. With no buffer only the kernel reads it, which cannot crash.
    with path.open("wb" if is_new else "ab", buffering=0) as file:
        for piece in pieces:
            done = 0
            while done < len(piece):
                done += file.write(piece[done:])
