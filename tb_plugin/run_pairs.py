"""The comparison of the two runs that were last asked for. It reads both whole, so it is kept while it holds."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from functools import partial

from dumps_to_tb.diff import DEFAULT_RTOL, Comparison, Tolerance, compare_runs
from dumps_to_tb.index.followed import RunState
from dumps_to_tb.task import FEW_ROWS, Task
from monitor.messages import InputError

_KEPT = 4
_REST_SECONDS = 30
"""Between comparisons of runs that still grow and still agree."""


@dataclass
class _Pair:
    revisions: tuple[str, str]
    task: Task[Comparison]
    earlier: Comparison | None = None
    started_at: float = field(default_factory=time.monotonic)


class RunPairs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pairs: dict[tuple[object, ...], _Pair] = {}

    def compare(self, a: RunState, b: RunState, rtol: float | None, wait: float | None) -> Comparison:
        tolerance = Tolerance(DEFAULT_RTOL if rtol is None else rtol)
        key, revisions = (*((run.files.root, run.files.run_id) for run in (a, b)), rtol), (a.revision, b.revision)
        is_large = sum(count for run in (a, b) for count in run.rows.row_counts.values()) > FEW_ROWS
        with self._lock:
            pair = self._pairs.pop(key, None)
            is_rested = pair and (not is_large or wait is None or time.monotonic() - pair.started_at > _REST_SECONDS)
            if pair is None or (pair.task.ended and pair.revisions != revisions and is_rested):
                earlier = pair.task.result() if pair and not pair.task.failed else None
                task = Task("Comparing the runs", partial(compare_runs, a.files, b.files, tolerance), apart=is_large)
                pair = _Pair(revisions, task, earlier)
            # One that nobody waits for any more would keep a core busy.
            for other in [other for other, one in self._pairs.items() if not one.task.ended]:
                self._pairs.pop(other).task.cancel()
            self._pairs = dict(list(self._pairs.items())[1 - _KEPT :]) | {key: pair}
        try:
            return pair.earlier if pair.earlier and not pair.task.join(wait) else pair.task.result(wait)
        except ChildProcessError as error:
            with self._lock:
                self._pairs = {other: one for other, one in self._pairs.items() if one is not pair}
            raise InputError(f"The comparison was stopped: {error} Try again, or use `trainermon diff`.") from error
