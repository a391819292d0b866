"""One run's tables and incidents, read when first asked for and kept in memory while the run grows."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from dumps_to_tb.discovery import Launch, RunFiles
from dumps_to_tb.file_access import Cache
from dumps_to_tb.history import History
from dumps_to_tb.verdicts import Rules, replay, run_verdict
from monitor.messages import InputError
from monitor.records.incidents import Verdict
from monitor.records.msprobe_rows import COMMUNICATION
from monitor.records.table import Table

T = TypeVar("T")


class RunStore:
    """Unless `strict`, a damaged file goes to `problems` once it has been read, and a cut last line is ignored."""

    def __init__(self, files: RunFiles, *, strict: bool = True) -> None:
        self._strict = strict
        self._cache = Cache(strict)
        self._lock = threading.RLock()
        self._derived: dict[Hashable, tuple[Any, list[Table], Any]] = {}
        self.refresh(files)

    @property
    def problems(self) -> list[str]:
        with self._lock:
            return [*self._files.problems, *self._cache.problems.values()]

    def refresh(self, files: RunFiles) -> None:
        """Unchanged files are not parsed again, and grown ones only from where reading stopped."""
        if self._strict and files.problems:
            raise InputError(files.problems[0])
        with self._lock:
            self._files = files
            self._cache.expire()
            self._histories = {rank: History(files, rank, self._cache) for rank in files.ranks}

    def named_kinds(self) -> set[str]:
        """The kinds that the names of the files allow."""
        with self._lock:
            return set().union(*(history.kinds() for history in self._histories.values()))

    def kinds(self) -> list[str]:
        with self._lock:
            kinds = self.named_kinds()
            if COMMUNICATION in kinds:
                # The name of an `other` file does not tell which of its two kinds it holds.
                kinds -= {k for k in ("other", COMMUNICATION) if not any(self.table(k, r) for r in self._histories)}
            return sorted(kinds)

    def table(self, kind: str, rank: int) -> Table | None:
        """All steps in order. The same object for as long as its rows stay the same."""
        with self._lock:
            history = self._histories.get(rank)
            if history is None:
                return None
            parts = [part for launch in history.launches for part in history.parts(launch, kind)]
            return self._remembered((kind, rank), history.reruns(), parts, lambda: history.table(kind))

    def verdict(self) -> Verdict:
        with self._lock:
            return run_verdict(self._histories.values(), replayer=self._replay)

    def _replay(self, history: History, launches: list[Launch], rules: Rules) -> list[Verdict]:
        kinds = sorted(history.kinds())
        parts = [part for launch in launches for kind in kinds for part in history.parts(launch, kind)]
        state = [(launch.directory, launch.number) for launch in launches]
        return self._remembered(history.rank, state, parts, lambda: replay(history, launches, rules))

    def _remembered(self, key: Hashable, state: object, parts: list[Table], derive: Callable[[], T]) -> T:
        """`derive()`, unless it was done for these same parts."""
        before = self._derived.get(key)
        # A launch that shares its directory gets a file's tables whole, so identity holds there too.
        if before is None or before[0] != state or list(map(id, before[1])) != list(map(id, parts)):
            before = self._derived[key] = (state, parts, derive())
        return before[2]
