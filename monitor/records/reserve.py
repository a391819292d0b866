"""Disk space that is held back for one JSON file, so that a run can still say that its disk is full."""

from __future__ import annotations

import errno
from contextlib import suppress
from pathlib import Path

from monitor.records.json_file import replace_text

_GROWTH_BYTES = 2**13


class Reserve:
    """A hidden file beside the one that it serves. While it exists, that name is taken too."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._path = target.with_name(f".{target.stem}.reserve")

    def claim(self) -> bool:
        """False if another process has the target, or is about to write it."""
        try:
            self._path.touch(exist_ok=False)
        except FileExistsError:
            return False
        if is_taken := self._target.exists():
            self.release()
        return not is_taken

    def replace_text(self, text: str) -> None:
        try:
            replace_text(self._target, text)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._path.exists():
                raise
            with self._path.open("r+b") as file:  # over blocks that it has already
                file.write(text.encode())
                file.truncate()
            self._path.replace(self._target)
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(b" " * (len(text) + _GROWTH_BYTES - file.tell()))

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
