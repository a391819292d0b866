"""The runs under the log directory, by id. A request names a run only by its id, never by a path."""

from __future__ import annotations

import os
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dumps_to_tb.discovery import RunFiles, find_runs
from dumps_to_tb.store import RunStore
from monitor.messages import InputError, did_you_mean

MAX_OPEN_RUNS = 3
"""Each keeps its tables in memory."""


@dataclass
class OpenRun:
    files: RunFiles
    store: RunStore

    def revision(self, rank: int) -> str:
        """Changes when any file of the rank does."""
        stamps = []
        for directory in sorted({one.directory.path for one in self.files.launches if one.directory.rank == rank}):
            # A job replaces its JSON files while we list them.
            with suppress(OSError):
                for name in sorted(os.listdir(directory)):
                    with suppress(OSError):
                        status = os.lstat(directory / name)
                        stamps.append((name, status.st_size, status.st_mtime_ns))
        return f"{zlib.crc32(ascii(stamps).encode()):08x}"


class Logdir:
    def __init__(self, root: Path | None) -> None:
        """`root` is None where TensorBoard was given no local directory."""
        self.root = root
        self.lock = threading.Lock()
        """TensorBoard answers each request on a thread of its own."""
        self._open: dict[str, OpenRun] = {}

    def runs(self) -> dict[str, RunFiles]:
        """Newest first."""
        if self.root is None:
            return {}
        runs = {}
        for files in find_runs(self.root):
            place = files.root.relative_to(self.root).parts if files.root.is_relative_to(self.root) else ()
            runs["/".join((*place, files.run_id))] = files
        return runs

    def open(self, run_id: str, *, rescan: bool = False) -> OpenRun:
        """With `rescan`, it also finds the launches and ranks that have appeared since it was opened."""
        run = self._open.pop(run_id, None)
        if run is None or rescan:
            runs = self.runs()
            if run_id not in runs:
                raise InputError(f"There is no run {run_id!r} in the log directory.{did_you_mean(run_id, runs)}")
            run = OpenRun(runs[run_id], run.store if run else RunStore(runs[run_id], strict=False))
        self._open[run_id] = run
        if len(self._open) > MAX_OPEN_RUNS:
            del self._open[next(iter(self._open))]
        return run
