"""A growing run's verdict. Stored incidents are read again when their directory changes.

Where a launch stored none, as in msprobe's runs, the rules go over its rows. That is slow, so it happens in the
background, goes on from where it stopped, and is kept in the cache.
"""

from __future__ import annotations

import copy
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from pydantic import TypeAdapter

import monitor.diagnosis
from dumps_to_tb.discovery import Launch, RunFiles
from dumps_to_tb.file_access import Tolerant
from dumps_to_tb.history import History
from dumps_to_tb.index.rank_rows import SnapshotRows
from dumps_to_tb.index.snapshot import Snapshot
from dumps_to_tb.progress import Progress, report_progress
from dumps_to_tb.ranks import across_ranks
from dumps_to_tb.task import FEW_ROWS, Task
from dumps_to_tb.verdicts import Rules, combined, diagnosis_for, launch_verdicts, replay
from monitor.diagnosis import Diagnosis
from monitor.messages import InputError
from monitor.records.description import Description
from monitor.records.incidents import Verdict

_WHAT = "Checking the stored rows"
_NAME = "replayed.json"
_LIVE_SECONDS = 1800
"""The rules' state is kept for a directory that changed this recently."""


@dataclass
class _Judged:
    """Of one rank."""

    stamp: int
    """Of its files and of the rules."""
    verdicts: list[Verdict]
    """Of its launches."""
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Paused:
    """The rules before a launch's last step, whose rows may not all have been written."""

    diagnosis: Diagnosis
    step: int


@dataclass(frozen=True)
class _Case:
    files: RunFiles
    """With the launches of one rank."""
    world_size: int
    last_steps: dict[tuple[Path, int], int]
    stamp: int
    rows: int
    paused: _Paused | None = None

    def history(self, access: Tolerant) -> History:
        history = History(self.files, self.files.ranks[0], access, self.last_steps)
        history.world_size = self.world_size
        return history


class _NeedsReplay(Exception):
    pass


_STORED = TypeAdapter(dict[int, _Judged])


class Judge:
    def __init__(self, cache_directory: Path) -> None:
        self._path = cache_directory / _NAME
        self._judged: dict[int, _Judged] = {}
        with suppress(OSError, ValueError):
            self._judged = _STORED.validate_json(self._path.read_bytes())
        self._paused: dict[int, _Paused | None] = {}
        self._rows: dict[int, int] = {}
        self._rewrites = 0
        self._failed: set[int] = set()
        self._due: dict[int, _Case] = {}
        self._task: Task[dict[int, tuple[_Judged, _Paused | None]]] | None = None
        self._whole: tuple[Verdict, list[str]] | None = None
        self._ranks: tuple[list[Description], SnapshotRows] | None = None
        self._lock = threading.Lock()

    def update(self, files: RunFiles, snapshot: Snapshot, fingerprints: dict[Path, int], rewrites: int) -> None:
        due, read, by_rank, world_size = {}, {}, files.by_rank, files.last_rank + 1
        for rank, launches in by_rank.items():
            seen = [(one.number, fingerprints[one.directory.path]) for one in launches]
            stamp = zlib.crc32(ascii((seen, _rules_version())).encode())
            if rank not in self._judged or self._judged[rank].stamp != stamp:
                own = replace(files, launches=launches)
                case = _Case(own, world_size, snapshot.last_steps, stamp, snapshot.row_counts.get(rank, 0))
                try:
                    read[rank] = _read_stored(case)
                except _NeedsReplay:
                    due[rank] = case
        with self._lock:
            if rewrites != self._rewrites:
                self._rewrites, self._paused, self._rows = rewrites, {}, {}
            self._judged = {rank: one for rank, one in (self._judged | read).items() if rank in by_rank}
            self._due, self._whole = due, None
            self._ranks = (files.descriptions, SnapshotRows(snapshot)) if len(by_rank) > 1 else None

    def verdict(self, wait: float | None) -> tuple[Verdict, list[str], Progress | None]:
        """With the files that could not be read, and the progress while some rank has not been checked at all."""
        deadline = None if wait is None else time.monotonic() + wait
        while task := self._advance():
            if not task.join(None if deadline is None else max(deadline - time.monotonic(), 0)):
                break
        with self._lock:
            if self._whole is None:
                judged = [one for _, one in sorted(self._judged.items())]
                problems = [problem for one in judged for problem in one.problems]
                verdict = combined([verdict for one in judged for verdict in one.verdicts])
                self._whole = across_ranks(verdict, *self._ranks) if self._ranks else verdict, problems
            return *self._whole, task.progress if task and self._due.keys() - self._judged.keys() else None

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _advance(self) -> Task | None:
        """Takes in what the replay has found, and starts the next one."""
        with self._lock:
            if self._task and self._task.ended:
                task, self._task = self._task, None
                try:
                    found = task.result()
                except ChildProcessError as error:
                    # Not kept in the cache, so that a restart tries again.
                    problem = f"The stored rows could not be checked. {error}"
                    self._judged |= {rank: _Judged(case.stamp, [], [problem]) for rank, case in self._due.items()}
                    self._failed, self._whole, found = self._failed | self._due.keys(), None, {}
                self._failed -= found.keys()
                for rank, (judged, paused) in found.items():
                    self._judged[rank], self._whole = judged, None
                    self._paused[rank] = paused if rank in self._rows else None
                self._due = {
                    r: case
                    for r, case in self._due.items()
                    if getattr(self._judged.get(r), "stamp", None) != case.stamp
                }
                with suppress(OSError, ValueError):
                    self._path.write_bytes(
                        _STORED.dump_json({r: one for r, one in self._judged.items() if r not in self._failed})
                    )
            if self._due and not self._task:
                cases = {rank: replace(case, paused=self._paused.pop(rank, None)) for rank, case in self._due.items()}
                rows = sum(case.rows - (self._rows[rank] if case.paused else 0) for rank, case in cases.items())
                self._rows |= {rank: case.rows for rank, case in cases.items()}
                self._task = Task(_WHAT, partial(_replay_all, cases), apart=rows > FEW_ROWS)
            return self._task


def _read_stored(case: _Case) -> _Judged:
    def refuse(*_: object) -> list[Verdict]:
        raise _NeedsReplay

    access = Tolerant()
    return _Judged(case.stamp, launch_verdicts(case.history(access), replayer=refuse), list(access.problems.values()))


def _replay_all(cases: dict[int, _Case]) -> dict[int, tuple[_Judged, _Paused | None]]:
    found = {}
    for done, (rank, case) in enumerate(cases.items()):
        found[rank] = _replay(case, lambda share, done=done: report_progress(_WHAT, done + share, len(cases)))  # type: ignore[misc]
    return found


def _replay(case: _Case, tell: Callable[[float], None]) -> tuple[_Judged, _Paused | None]:
    access, paused = Tolerant(), None

    def resumed(history: History, launches: list[Launch], rules: Rules) -> list[Verdict]:
        nonlocal paused
        if len(history.launches) > 1:
            return replay(history, launches, rules)
        (launch,), last = launches, None
        diagnosis = case.paused.diagnosis if case.paused else diagnosis_for(history, launch, rules)
        end = case.last_steps.get((launch.directory.path, launch.number), 0)
        for count, record in enumerate(history.records(launch, case.paused.step if case.paused else 0)):
            if last:
                diagnosis.observe(last)
            if count % 50 == 0:
                tell(min(record.step / (end + 1), 1))
            last = record
        if last is None:
            return [Verdict([], None)]
        if _is_live(launch):
            paused = _Paused(copy.deepcopy(diagnosis), last.step)
        diagnosis.observe(last)
        return [Verdict(diagnosis.incidents, diagnosis.unchecked)]

    try:
        verdicts = launch_verdicts(case.history(access), replayer=resumed)
    except InputError as error:
        return _Judged(case.stamp, [], [str(error)]), None
    return _Judged(case.stamp, verdicts, list(access.problems.values())), paused


def _is_live(launch: Launch) -> bool:
    try:
        return time.time() - max(path.lstat().st_mtime for path in launch.directory.path.iterdir()) < _LIVE_SECONDS
    except (OSError, ValueError):
        return False


@cache
def _rules_version() -> int:
    """What older rules made of a run must not outlive an upgrade."""
    sources = sorted(Path(monitor.diagnosis.__file__).parent.rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))
