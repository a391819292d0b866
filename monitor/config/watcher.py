"""Notices edits to the config file of a running job."""

from __future__ import annotations

import os
from pathlib import Path

from monitor.config.loading import load_settings
from monitor.config.settings import Settings


def waits_for_switch() -> bool:
    """Whether the job records nothing until the file says `dynamic_on`."""
    return os.environ.get("DYNAMIC_MONITOR", "").lower() == "true"


class ConfigWatcher:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        # A job that waits must also see a `dynamic_on` that was true from the start.
        self._seen = None if waits_for_switch() else self._signature()

    def poll(self) -> Settings | None:
        """The file's settings if it changed since the last call. Raises InputError once for a bad edit."""
        signature = self._signature()
        if signature is None or signature == self._seen:
            return None
        self._seen = signature
        return load_settings(self._path)

    def _signature(self) -> tuple[int, ...] | None:
        """None while an editor has the file removed or emptied."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return (status.st_mtime_ns, status.st_size, status.st_ino) if status.st_size else None
