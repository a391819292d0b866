"""Where the viewer keeps what it has derived. All of it can be deleted, and none of it is in a run."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

VARIABLE = "TRAINERMON_CACHE_DIR"
KEEP_SECONDS = 14 * 24 * 3600
_SUFFIX = ".index"
"""Only such directories are ever deleted, since the user may have named a directory that holds other things."""


class CacheDirectory:
    """This process's alone until `close`. It is a temporary one where the usual one is unwritable or in use."""

    def __init__(self, *subject: object) -> None:
        """`subject` says what is cached, and in which format version: the same subject gives the same directory."""
        root = Path(os.environ.get(VARIABLE) or user_cache_path("trainermon")).expanduser().absolute()
        self.path = root / (hashlib.sha256(ascii(subject).encode()).hexdigest()[:24] + _SUFFIX)
        self._lock = _lock(self.path)
        self._temporary = None
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
            os.utime(self.path)
        except (OSError, NotImplementedError):
            self._temporary = tempfile.TemporaryDirectory(prefix="trainermon-", ignore_cleanup_errors=True)
            self.path = Path(self._temporary.name)
        else:
            _drop_unused(root)

    def close(self) -> None:
        self._lock.release()
        if self._temporary:
            self._temporary.cleanup()


def _lock(directory: Path) -> FileLock:
    return FileLock(directory / "lock", timeout=0, thread_local=False)


def _drop_unused(root: Path) -> None:
    for directory in root.glob(f"{'[0-9a-f]' * 24}{_SUFFIX}"):
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > KEEP_SECONDS:
                with _lock(directory):
                    shutil.rmtree(directory)
