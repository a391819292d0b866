"""A run as a viewer holds it: its cache, its rows and its verdict."""

from __future__ import annotations

import os
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace

import duckdb

from dumps_to_tb.cache import VARIABLE, CacheDirectory
from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.gaps import RunGaps, run_gaps
from dumps_to_tb.index.ingest import RunIndex
from dumps_to_tb.index.judge import Judge
from dumps_to_tb.index.manifest import FORMAT_VERSION
from dumps_to_tb.index.snapshot import Snapshot
from monitor.messages import InputError


@dataclass(frozen=True)
class RunState:
    files: RunFiles
    rows: Snapshot
    revision: str
    """Changes when any file of the run does."""
    judge: Judge
    gaps: RunGaps


class FollowedRun:
    def __init__(self, files: RunFiles) -> None:
        self._subject = ("run", FORMAT_VERSION, os.path.realpath(files.root), files.run_id)
        self._lock = threading.Lock()
        self._open: tuple[CacheDirectory, RunIndex, Judge] | None = None
        self._state: RunState | None = None

    def look(self, files: RunFiles) -> RunState:
        """Reads what is new."""
        with self._lock:
            if self._open is None:
                cache = CacheDirectory(*self._subject)
                self._open = cache, RunIndex(cache.path), Judge(cache.path)
            cache, index, judge = self._open
            try:
                rows = index.update(files)
            except (OSError, duckdb.IOException) as error:
                raise InputError(
                    f"Cannot write the index of this run in {cache.path}: {error}. "
                    f"Make room there and in the temporary directory, or set {VARIABLE} to another place."
                ) from error
            if self._state is None or rows is not self._state.rows:
                judge.update(files, rows, index.fingerprints, index.rewrites)
                seen = (list(index.fingerprints.values()), sum(rows.row_counts.values()))
                revision = f"{zlib.crc32(ascii(seen).encode()):08x}"
                self._state = RunState(files, rows, revision, judge, run_gaps(files, rows.last_steps))
            return replace(self._state, files=files)

    def close(self) -> None:
        with self._lock:
            if self._open:
                (cache, index, judge), self._open = self._open, None
                judge.close()
                with suppress(OSError):
                    index.save()
                cache.close()
