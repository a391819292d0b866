"""What one rank of a run has on disk, over all its launches, and the incidents of all its ranks."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from monitor.messages import InputError
from monitor.records.csv_thinning import DRAFT
from monitor.records.description import Description, description_paths, read_description
from monitor.records.incidents import Incident, read_verdict
from monitor.records.layout import CsvName, rank_directories

_QUIET_SECONDS = 3600
"""After this long without a write a launch has ended, whatever the file server's clock says of its last files."""


@dataclass
class Span:
    """The CSV files of one directory that end with the same step."""

    directory: Path
    last: int
    scalars: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    first: int = 2**63

    @property
    def size(self) -> int:
        return sum(map(_size, (*self.scalars, *self.others)))


@dataclass
class Stock:
    size: int = 0
    spans: list[Span] = field(default_factory=list)
    """Oldest first. Those of a directory that another job writes to, or that another run shares, are left out."""


class Stocktaker:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._launches: dict[Path, tuple[str, float]] = {}
        """By the path of a `run.json`, its run and its start."""

    def take(self, own: Description) -> Stock:
        stock = Stock()
        directories = [d.path for d in rank_directories(self._directory.parent) if d.rank == own.process.rank]
        launches = {directory: self._launches_in(directory, own) for directory in directories}
        ours = [directory for directory in directories if own.run_id in (run for run, _ in launches[directory])]
        for directory in sorted(ours, key=lambda one: (one == self._directory, max(t for _, t in launches[one]))):
            files = dict(_files(directory))
            stock.size += sum(status.st_size for status in files.values())
            rows = {path: name for path in files if path.parent == directory and (name := CsvName.parse(path.name))}
            since = max(own.started_at, time.time() - _QUIET_SECONDS)
            is_in_use = directory != self._directory and any(files[path].st_mtime > since for path in rows)
            if not is_in_use and all(run == own.run_id for run, _ in launches[directory]):
                (directory / DRAFT).unlink(missing_ok=True)  # from a job that was killed
                stock.spans += _spans(directory, rows)
        return stock

    def incidents(self, own: Description) -> Iterator[Incident]:
        """As stored, of every rank and launch of the run."""
        for directory in rank_directories(self._directory.parent):
            for path in directory.path.glob("incidents*.json"):
                with suppress(InputError, OSError, ValueError):
                    verdict = read_verdict(directory.path, int(path.stem.partition(".")[2] or 0))
                    incidents = verdict.incidents if verdict else []
                    if incidents and own.run_id in (run for run, _ in self._launches_in(directory.path, own)):
                        yield from incidents

    def _launches_in(self, directory: Path, own: Description) -> list[tuple[str, float]]:
        found = [(own.run_id, own.started_at)] if directory == self._directory else []
        for path in description_paths(directory):
            if path not in self._launches:
                with suppress(InputError):  # a damaged neighbour must not stop a job; readers report it
                    other = read_description(path)
                    self._launches[path] = other.run_id, other.started_at
            # A launch that loads a checkpoint changes its run after it has first written it.
            if path in self._launches and self._launches[path][1] != own.started_at:
                found.append(self._launches[path])
        return found


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:
        return 0


def _files(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """No link is followed."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):  # a draft may have just gone
                if entry.is_dir(follow_symlinks=False):
                    yield from _files(Path(entry.path))
                elif entry.is_file(follow_symlinks=False):
                    yield Path(entry.path), entry.stat()


def _spans(directory: Path, files: dict[Path, CsvName]) -> list[Span]:
    by_last: dict[int, list[Path]] = defaultdict(list)
    for path, name in files.items():
        by_last[name.last].append(path)
    return [
        Span(
            directory,
            last,
            [path for path in paths if files[path].kind == "scalars"],
            [path for path in paths if files[path].kind != "scalars"],
            min(files[path].first for path in paths),
        )
        for last, paths in sorted(by_last.items())
    ]
