"""A file that is whole at every moment, although it grows: each write puts the closing text back behind it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from monitor.records.json_file import drafted


class GrowingFile:
    def __init__(self, path: Path, opening: bytes, closing: bytes, room: int = 0) -> None:
        """Replaces the path, and never shares a file with another process.

        Until `close`, `room` spaces follow the closing text, so that a longer one fits on a full disk.
        """
        self._path = path
        self._closing = closing + b" " * room
        self._opening_size = self.size = len(opening)
        with drafted(path) as draft:
            draft.write_bytes(opening + self._closing)
            self._file = draft.open("r+b", buffering=0)

    @property
    def has_grown(self) -> bool:
        return self.size > self._opening_size

    def append(self, text: bytes) -> None:
        self._write(text, self._closing)

    def end_with(self, closing: bytes) -> None:
        # Never shorter than the text that it replaces, so that no truncation has to follow the write.
        self._write(b"", closing.ljust(len(self._closing)))
        self._path.stat()  # a deleted file takes writes without complaint

    def close(self) -> None:
        with self._file:
            self._file.truncate(self.size + len(self._closing.rstrip(b" ")))

    def _write(self, text: bytes, closing: bytes) -> None:
        try:
            self._write_at_end(text + closing)
            self.size, self._closing = self.size + len(text), closing
        except BaseException:  # a full disk, or Ctrl-C, may have left part of it
            with suppress(OSError):
                self._file.truncate(self.size + len(self._closing))
                self._write_at_end(self._closing)
            raise

    def _write_at_end(self, text: bytes) -> None:
        done = 0
        while done < len(text):
            done += os.pwrite(self._file.fileno(), text[done:], self.size + done)
