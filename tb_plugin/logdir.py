"""The runs under the log directory, by id. A request names a run only by its id, never by a path."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, NamedTuple

from dumps_to_tb.discovery import RunFiles, find_runs
from dumps_to_tb.index.followed import FollowedRun, RunState
from dumps_to_tb.task import Task
from monitor.messages import InputError, did_you_mean
from tb_plugin.dump_shelf import DumpShelf
from tb_plugin.refreshed import Refreshed
from tb_plugin.run_pairs import RunPairs

MAX_OPEN_RUNS = 6
"""Each keeps its cache's manifest in memory, and a lock on its cache."""


class Listing(NamedTuple):
    runs: dict[str, RunFiles]
    """Newest first."""
    dumps: list[dict[str, Any]]


class Logdir:
    """Safe on several threads. Where `wait` is None, a method waits for as long as it takes."""

    def __init__(self, root: Path | None) -> None:
        """`root` is None where TensorBoard was given no local directory."""
        self.root = root
        self.dumps = DumpShelf(root)
        self.pairs = RunPairs()
        self.listing = Refreshed("Looking for runs", self._list)
        self._lock = threading.Lock()
        self._open: dict[str, tuple[FollowedRun, Refreshed[RunState]]] = {}

    def run(self, run_id: str, wait: float | None, *, fresh: bool = False) -> RunState:
        """With `fresh`, it looks for what the job has written since."""
        runs = (self.listing.fresh if fresh and wait is None else self.listing.latest)(wait).runs
        # Only a look that has ended can say that there is no such run.
        runs = runs if run_id in runs else self.listing.fresh(None).runs
        with self._lock:
            opened = self._open.pop(run_id) if run_id in self._open else self._follow(run_id, _among(runs, run_id))
            _, state = self._open[run_id] = opened
            if len(self._open) > MAX_OPEN_RUNS:
                Task("Closing a run", self._open.pop(next(iter(self._open)))[0].close)
        _among(runs, run_id)
        return (state.fresh if fresh else state.latest)(wait)

    def _follow(self, run_id: str, files: RunFiles) -> tuple[FollowedRun, Refreshed[RunState]]:
        followed = FollowedRun(files)
        return followed, Refreshed(
            "Reading the run",
            lambda: followed.look(_among(self.listing.latest(None).runs, run_id)),
            holds=lambda state: state.rows.is_intact,
        )

    def _list(self) -> Listing:
        runs = {}
        for files in find_runs(self.root) if self.root else ():
            assert self.root
            place = files.root.relative_to(self.root).parts if files.root.is_relative_to(self.root) else ()
            runs["/".join((*place, files.run_id))] = files
        return Listing(runs, self.dumps.entries())


def _among(runs: dict[str, RunFiles], run_id: str) -> RunFiles:
    if run_id not in runs:
        raise InputError(f"There is no run {run_id!r} in the log directory.{did_you_mean(run_id, runs)}")
    return runs[run_id]
