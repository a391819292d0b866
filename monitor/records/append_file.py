"""A new file that grows by whole batches."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


class AppendFile:
    """Unlike a buffered file it writes only when told to, so a forked child cannot write its parent's rows again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("xb", buffering=0)
        self._batch: list[bytes] = []
        self._size = 0

    def write(self, data: bytes) -> int:
        self._batch.append(data)
        return len(data)

    def flush(self) -> None:
        """A batch that the disk refuses is dropped whole."""
        if not self._batch:
            return
        batch, self._batch = memoryview(b"".join(self._batch)), []
        try:
            self._path.stat()  # a deleted file takes writes without complaint
            done = 0
            while done < len(batch):
                done += self._file.write(batch[done:])
        except OSError:
            self._undo()
            raise
        self._size += len(batch)

    def close(self) -> None:
        with self._file:
            self.flush()

    def _undo(self) -> None:
        with suppress(OSError):
            self._file.seek(self._size)
            self._file.truncate()
            if not self._size:
                self._path.unlink()
