"""A new file that grows by whole batches."""

from __future__ import annotations

from pathlib import Path


class AppendFile:
    """Unlike a buffered file it writes only when told to, so a forked child cannot write its parent's rows again."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._batch: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._batch.append(data)
        return len(data)

    def flush(self) -> None:
        rest, self._batch = memoryview(b"".join(self._batch)), []
        while rest:
            rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        with self._file:
            self.flush()
