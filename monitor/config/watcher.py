"""Notices edits to the config file of a running job."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

Loaded = TypeVar("Loaded")


def waits_for_switch() -> bool:
    """Whether the job records nothing until the file says `dynamic_on`."""
    return os.environ.get("DYNAMIC_MONITOR", "").lower() == "true"


class ConfigWatcher(Generic[Loaded]):
    def __init__(self, path: Path, load: Callable[[Path], Loaded], *, unseen: bool = False) -> None:
        """With `unseen`, the file as it is now counts as an edit."""
        self._path = path.absolute()
        self._load = load
        self._seen = None if unseen else self._signature()

    def poll(self) -> Loaded | None:
        """The file's settings if it changed since the last call. Raises InputError once for a bad edit."""
        signature = self._signature()
        if signature is None or signature == self._seen:
            return None
        self._seen = signature
        return self._load(self._path)

    def _signature(self) -> tuple[int, ...] | None:
        """None while an editor has the file removed or emptied."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return (status.st_mtime_ns, status.st_size, status.st_ino) if status.st_size else None
