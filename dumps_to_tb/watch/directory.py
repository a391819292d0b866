"""One rank's directory, looked at again and again. A look costs a few `stat` calls unless something changed."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from dumps_to_tb.sources import Source, list_sources
from monitor.messages import InputError, warn
from monitor.records.csv_text import MAX_LINE_BYTES, read_header
from monitor.records.description import Description, description_paths, read_description
from monitor.records.event_reader import HEADLINE
from monitor.records.incidents import Incident, read_verdict
from monitor.records.kinds import is_feature
from monitor.records.layout import RankDirectory, launch_file

T = TypeVar("T")

_SETTLE_SECONDS = 2.0
"""File times are coarse: a second change this soon after the first may leave them as they were."""


class FollowedDirectory:
    def __init__(self, directory: RankDirectory) -> None:
        self.directory = directory
        self.descriptions: dict[int, Description] = {}
        """By launch, and without the modules. Empty for msprobe's output."""
        self.written_at: float | None = None
        """When rows last arrived, by the file system's clock."""
        self.quiet_since: float | None = None
        """The same by our monotonic clock, which differs from that of a file server."""
        self.pause = 0.0
        """The time between the rows that the last look found and those before them."""
        self._newest: list[Source] = []
        self._sizes: dict[Path, int] = {}
        self._launches: set[int] = set()
        self._versions: dict[Path, tuple[int, int, int]] = {}
        self._unreadable: Counter[Path] = Counter()
        self._reported: set[tuple[int, int, int]] = set()
        self._listed: tuple[int, float] = (-1, 0.0)
        """The directory's modification time, and when we first saw it."""
        self._settled = False

    @property
    def latest(self) -> Description | None:
        return self.descriptions[max(self.descriptions)] if self.descriptions else None

    @property
    def is_msprobe(self) -> bool:
        return self.written_at is not None and not self._launches

    def look(self) -> list[tuple[int, Incident]]:
        """The incidents that are new, each after its launch."""
        self.pause = 0.0
        try:
            changed = self._list()
        except (OSError, InputError):
            return []  # It is being moved or deleted.
        if not (changed or self._unreadable) and self.latest and self.latest.closed:
            return []
        self._note_growth()
        return [(launch, incident) for launch in sorted(self._launches) for incident in self._read_launch(launch)]

    def last_step(self) -> int | None:
        """From the ends of the newest files, so that a long run need not be read."""
        tails = [_last_csv_step(source.path) for source in self._newest if source.steps]
        steps = [step for step in tails if step is not None]
        for source in self._newest if not steps else ():
            with suppress(OSError, InputError):
                if source.kind == HEADLINE:
                    steps += [int(table.keys["step"].max()) for table in source.reader().read()]
        return max(steps, default=None)

    def _list(self) -> bool:
        path, now = self.directory.path, time.monotonic()
        modified = path.stat().st_mtime_ns
        if modified != self._listed[0]:
            self._listed, self._settled = (modified, now), False
        elif self._settled:
            return False
        elif now - self._listed[1] > _SETTLE_SECONDS:
            self._settled = True
        sources = list_sources(path, None)
        # Features come every few dozen steps, so their files tell nothing that the others do not.
        newest = {(source.kind, bool(source.steps)): source for source in sources}
        self._newest = [source for source in newest.values() if not is_feature(source.kind)] or list(newest.values())
        numbers = (found.name.split(".")[1] for found in description_paths(path))
        self._launches = {int(number) if number.isdecimal() else 0 for number in numbers}
        if launch_file(path, "incidents", 0).exists():
            self._launches.add(0)
        return True

    def _note_growth(self) -> None:
        found: dict[Path, os.stat_result] = {}
        for source in self._newest:
            with suppress(OSError):
                found[source.path] = source.path.stat()
        sizes = {path: status.st_size for path, status in found.items()}
        if sizes.items() - self._sizes.items():
            written_at = max(status.st_mtime for status in found.values())
            age = max(0.0, time.time() - written_at) if self.written_at is None else 0.0
            self.pause = written_at - (self.written_at or written_at)
            self.written_at, self.quiet_since = written_at, time.monotonic() - age
        self._sizes = sizes or self._sizes

    def _read_launch(self, launch: int) -> list[Incident]:
        directory = self.directory.path
        path = launch_file(directory, "run", launch)
        if description := self._if_changed(path, partial(read_description, path)):
            self.descriptions[launch] = replace(description, modules=[], execution_order=[])
        path = launch_file(directory, "incidents", launch)
        verdict = self._if_changed(path, partial(read_verdict, directory, launch))
        new, occurrences = [], Counter[int]()
        for incident in verdict.incidents if verdict else ():
            # Files from before incidents were numbered give 0 for all of them.
            occurrences[incident.number] += 1
            if (identity := (launch, incident.number, occurrences[incident.number])) not in self._reported:
                self._reported.add(identity)
                new.append(incident)
        return new

    def _if_changed(self, path: Path, read: Callable[[], T]) -> T | None:
        try:
            status = path.stat()
        except OSError:
            self._unreadable.pop(path, None)
            return None
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._versions.get(path) == version or not path.is_file():
            return None
        try:
            content = read()
        except InputError as error:
            # It may be in the middle of being copied, so it is tried again, and named only if it stays damaged.
            self._unreadable[path] += 1
            if self._unreadable[path] == 2 or time.time() - status.st_mtime > _SETTLE_SECONDS:
                warn(str(error))
            return None
        self._versions[path] = version
        self._unreadable.pop(path, None)
        return content


def _last_csv_step(path: Path) -> int | None:
    with suppress(OSError, InputError, ValueError, IndexError), path.open("rb") as file:
        if found := read_header(file, path):
            header, start = found[0], file.tell()
            file.seek(max(start, path.stat().st_size - MAX_LINE_BYTES))
            line = file.read(MAX_LINE_BYTES).split(b"\n")[-2].decode(errors="replace")
            return next((int(cells[header.columns.index("step")]) for _, cells in header.split(line)), None)
    return None
