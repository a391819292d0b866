"""Finds every dump under a directory, again and again. A directory that has not changed costs one `stat`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from dumps_to_tb.discovery import BY_RANK, MAX_DEPTH, is_inside, written_at
from dumps_to_tb.dump_files import ENTRY_FILES, RANK_DIRECTORY, STEP_DIRECTORY, Place
from monitor.records.dump import TENSOR_DIRECTORY
from monitor.records.layout import RankDirectory, launch_file

MONITOR_DUMPS = re.compile(r"dumps(\d{1,9})?")
"""In a rank directory, one for each launch."""
_SETTLED_SECONDS = 3
"""A directory that changed more recently may change again with no change of its time."""
_HOLD_NO_DUMP = (*BY_RANK, TENSOR_DIRECTORY)


class _Listing(NamedTuple):
    directories: tuple[str, ...] = ()
    entry_file: str | None = None


class Found(NamedTuple):
    dumps: list[Path]
    outputs: list[Path]
    """The monitor's output directories."""


class DumpFinder:
    """Safe on several threads. Links that lead out of the root are not followed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, tuple[int, _Listing]] = {}

    @property
    def boundary(self) -> Path:
        return Path(os.path.realpath(self._root))

    def find(self) -> Found:
        found = Found([], [])
        if RankDirectory.at(self._root) or RankDirectory.at(self.boundary):
            found.dumps.extend(self.monitor_dumps(self._root))
        else:
            self._walk(self._root, MAX_DEPTH, found)
        return found

    def monitor_dumps(self, rank_directory: Path) -> Iterator[Path]:
        """Those of replays, and of the steps that followed a fault."""
        for launch in self._remembered(rank_directory, self._probe).directories:
            parent = rank_directory / launch
            yield from (parent / name for name in self._list(parent).directories if self.steps(parent / name))

    def steps(self, dump: Path) -> dict[int, Path]:
        """A dump that has no step directories is its own step."""
        named = ((STEP_DIRECTORY.fullmatch(name), name) for name in self._list(dump).directories)
        steps = {int(found[1]): dump / name for found, name in named if found}
        if not steps and self._is_step(dump):
            own = STEP_DIRECTORY.fullmatch(dump.parent.name if RANK_DIRECTORY.fullmatch(dump.name) else dump.name)
            return {int(own[1]) if own else 0: dump}
        return dict(sorted(steps.items()))

    def ranks(self, step_directory: Path) -> dict[int, list[Path]]:
        """The directories of each. A job with no process group leaves another `proc<pid>` each time that it runs."""
        listing, ranks = self._list(step_directory), dict[int, list[Path]]()
        for path in [step_directory] if listing.entry_file else map(step_directory.joinpath, listing.directories):
            if (found := RANK_DIRECTORY.fullmatch(path.name)) or listing.entry_file:
                ranks.setdefault(int(found[1] or 0) if found else 0, []).append(path)
        return dict(sorted(ranks.items()))

    def places(self, dump: Path, only_step: int | None = None, only_rank: int | None = None) -> list[Place]:
        boundary = self.boundary
        return [
            Place(step, rank, self._entry_file(directories), boundary)
            for step, directory in self.steps(dump).items()
            if only_step in (None, step)
            for rank, directories in self.ranks(directory).items()
            if only_rank in (None, rank)
        ]

    def _entry_file(self, directories: list[Path]) -> Path:
        """Of the newest directory. It may be missing, which reading it will tell."""
        files = [directory / (self._list(directory).entry_file or ENTRY_FILES[0]) for directory in directories]
        return max(files, key=written_at) if len(files) > 1 else files[0]

    def _walk(self, directory: Path, depth: int, found: Found) -> None:
        names = self._list(directory).directories
        steps = (directory / name for name in names if STEP_DIRECTORY.fullmatch(name))
        is_dump = any(map(self._is_step, steps)) or self._is_step(directory)
        if is_dump:
            found.dumps.append(directory)
        is_output = False
        for name in names:
            child = directory / name
            if RankDirectory.at(child):
                is_output = True
                found.dumps.extend(self.monitor_dumps(child))
            elif is_dump and (STEP_DIRECTORY.fullmatch(name) or RANK_DIRECTORY.fullmatch(name)):
                continue
            # A link that stays inside leads to what the walk finds anyway.
            elif depth and name not in _HOLD_NO_DUMP and not os.path.islink(child):
                self._walk(child, depth - 1, found)
        if is_output:
            found.outputs.append(directory)

    def _is_step(self, directory: Path) -> bool:
        listing = self._list(directory)
        ranks = (directory / name for name in listing.directories if RANK_DIRECTORY.fullmatch(name))
        return bool(listing.entry_file) or any(self._list(rank).entry_file for rank in ranks)

    def _list(self, directory: Path) -> _Listing:
        return self._remembered(directory, self._scan)

    def _remembered(self, directory: Path, look: Callable[[Path], _Listing]) -> _Listing:
        try:
            changed = os.stat(directory).st_mtime_ns
            known = self._listings.get(directory)
            if known and known[0] == changed:
                return known[1]
            is_settled = abs(time.time() - changed / 1e9) > _SETTLED_SECONDS
            listing = look(directory)
        except OSError:
            self._listings.pop(directory, None)
            return _Listing()
        if is_settled:
            self._listings[directory] = changed, listing
        return listing

    def _scan(self, directory: Path) -> _Listing:
        directories, files = [], []
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name in ENTRY_FILES:
                    files.append(entry.name)
                elif not entry.name.startswith(".") and self._is_directory(entry):
                    directories.append(entry.name)
        return _Listing(tuple(sorted(directories)), min(files, key=ENTRY_FILES.index, default=None))

    def _is_directory(self, entry: os.DirEntry[str]) -> bool:
        if entry.is_symlink():
            return is_inside(Path(entry.path), self.boundary) and os.path.isdir(entry.path)
        return entry.is_dir()

    def _probe(self, rank_directory: Path) -> _Listing:
        """It may hold 200,000 files, so it is asked for each launch by name."""

        def has(launch: int) -> bool:
            return any(map(os.path.exists, (launch_file(rank_directory, "run", launch), dumps(launch))))

        def dumps(launch: int) -> Path:
            return rank_directory / f"dumps{launch or ''}"

        found = [path for path in map(dumps, (0, *takewhile(has, count(1)))) if os.path.isdir(path)]
        return _Listing(tuple(path.name for path in found if is_inside(path, self.boundary)))
