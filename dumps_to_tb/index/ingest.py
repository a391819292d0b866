"""Keeps a run's cache up to date. What has been read is not read again, unless its file was rewritten or removed."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from dumps_to_tb.discovery import Launch, RunFiles
from dumps_to_tb.index.bulk import read_in_bulk
from dumps_to_tb.index.careful import read_carefully
from dumps_to_tb.index.manifest import Bookmark, Manifest
from dumps_to_tb.index.scan import fingerprint, moved_on, row_files
from dumps_to_tb.index.segments import Segment, has_repeats, merge
from dumps_to_tb.index.snapshot import Snapshot
from dumps_to_tb.index.tail import Tail
from dumps_to_tb.index.writer import writing
from dumps_to_tb.progress import report_progress
from dumps_to_tb.workers import usable_cores
from monitor.messages import InputError

_BATCH_BYTES = 2**26
_MAX_READERS = 4
"""Each takes 100 MB."""
_PROGRESS_SECONDS = 0.25
_MERGED_AT_ONCE = 8
_LARGE_ROWS = 2**18
"""A segment of this size is not merged any more."""
_SAVE_SECONDS = 30
"""The manifest of a large run is slow to write, and losing its last changes only means reading them again."""
_GRACE_SECONDS = 60
"""For how long a query may still use a segment that has been replaced."""
_RETRY_SECONDS = 600
"""For how long a cut tail is tried again: on NFS, NULs turn into data with no change of size or time."""


class RunIndex:
    """For one thread at a time. Its snapshots are for any."""

    def __init__(self, cache: Path) -> None:
        self.fingerprints: dict[Path, int] = {}
        """Of each rank directory, from just before it was last read."""
        self.rewrites = 0
        """Rises when rows that were read have changed."""
        self._cache = cache
        self._manifest = Manifest.load(cache)
        self._numbers = {name: number for number, name in enumerate(self._manifest.directories)}
        self._unlisted: dict[int, str] = {}
        self._cut: set[int] = set()
        self._snapshot: Snapshot | None = None
        self._launches: list[Launch] = []
        self._saved_at = -float("inf")
        self._is_saved = True
        # No query can be using what an earlier process left.
        self._unused_since = dict.fromkeys(self._unused(), -float("inf"))

    def update(self, files: RunFiles) -> Snapshot:
        """The same snapshot for as long as nothing changes."""
        launches: dict[int, list[Launch]] = defaultdict(list)
        for launch in files.launches:
            launches[self._number(launch.directory.path.name)].append(launch)
        paths = {number: own[0].directory.path for number, own in launches.items()}
        fingerprints = {path: fingerprint(path) for path in paths.values()}
        due = {n for n, path in paths.items() if n in self._cut or fingerprints[path] != self.fingerprints.get(path)}
        stale = self._lost_kinds()
        for number in self._manifest.bookmarks.keys() - launches.keys():
            stale.update(kind for bookmark in self._manifest.bookmarks.pop(number).values() for kind in bookmark.kinds)
        if self._snapshot and not (due or stale) and files.launches == self._launches:
            self._save_if_due()
            return self._snapshot
        self._snapshot, self._is_saved = None, False
        tails = [tail for number in sorted(due) for tail in self._tails(number, launches[number], files, stale)]
        while stale:
            self._forget(stale)
            self.fingerprints, stale = {}, set()
            tails = [tail for number, own in launches.items() for tail in self._tails(number, own, files, stale)]
        self._read(tails)
        self.fingerprints, self._launches = fingerprints, files.launches
        self._save_if_due()
        self._snapshot = Snapshot(self._cache, self._manifest, launches, self._problems(launches))
        return self._snapshot

    def save(self) -> None:
        self._manifest.save(self._cache)
        self._saved_at = now = time.monotonic()
        self._is_saved = True
        self._unused_since = {name: self._unused_since.get(name, now) for name in self._unused()}
        for name, since in list(self._unused_since.items()):
            if now - since > _GRACE_SECONDS:
                (self._cache / name).unlink(missing_ok=True)
                del self._unused_since[name]

    def _save_if_due(self) -> None:
        if (self._unused_since or not self._is_saved) and time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def _unused(self) -> set[str]:
        used = {segment.name for segments in self._manifest.segments.values() for segment in segments}
        return {path.name for path in self._cache.glob("*.parquet")} - used

    def _number(self, directory: str) -> int:
        if directory not in self._numbers:
            self._numbers[directory] = len(self._numbers)
            self._manifest.directories.append(directory)
        return self._numbers[directory]

    def _lost_kinds(self) -> set[str]:
        self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        return {one.kind for own in self._manifest.segments.values() for one in own if not one.is_in(self._cache)}

    def _tails(self, number: int, launches: list[Launch], files: RunFiles, stale: set[str]) -> Iterator[Tail]:
        """Adds to `stale` the kinds whose rows no longer hold."""
        self._unlisted.pop(number, None)
        self._cut.discard(number)
        try:
            found = row_files(launches, files.boundary)
        except InputError as error:
            self._unlisted[number] = str(error)
            return
        bookmarks = self._manifest.bookmarks.setdefault(number, {})
        for name in bookmarks.keys() - found.keys():
            stale.update(bookmarks.pop(name).kinds)
        for name, (source, version, launch) in found.items():
            before = bookmarks.get(name)
            if before and before.version == version and not (before.problem or _may_fill_in(before)):
                continue
            bookmark = moved_on(before, source.path, version) if before else None
            if before and not bookmark:
                stale.update(bookmarks.pop(name).kinds)
            yield Tail(source, name, number, launches[0].directory.rank, bookmark or Bookmark(version), launch)

    def _forget(self, kinds: set[str]) -> None:
        """Segments do not say which file a row is from, so a whole kind is read again."""
        self.rewrites += 1
        while kinds:
            kind = kinds.pop()
            self._manifest.segments.pop(kind, None)
            self._manifest.layers.pop(kind, None)
            for bookmarks in self._manifest.bookmarks.values():
                for name in [name for name, bookmark in bookmarks.items() if kind in bookmark.kinds]:
                    kinds.update(bookmarks.pop(name).kinds)

    def _read(self, tails: list[Tail]) -> None:
        batches = list(_batches(tails))
        total = sum(tail.size for tail in tails)
        readers = ThreadPoolExecutor(min(usable_cores(), _MAX_READERS), "trainermon-index")
        try:
            for batch, read in [(batch, readers.submit(_read_batch, self._cache, batch)) for batch in batches]:
                while not read.done():
                    report_progress("Reading the run", total - sum(tail.size for tail in tails), total)
                    wait([read], _PROGRESS_SECONDS)
                self._add(batch, read.result())
        finally:
            readers.shutdown(cancel_futures=True)

    def _add(self, tails: list[Tail], read: list[tuple[Segment, list[str]]]) -> None:
        """Changes the manifest last and all at once, so that a full disk leaves it true."""
        segments, layers = dict(self._manifest.segments), dict(self._manifest.layers)
        for segment, own in read:
            kind = segment.kind
            layers[kind] = list(dict.fromkeys([*layers.get(kind, ()), *own]))
            grown = [*segments.get(kind, ()), segment]
            segments[kind] = self._compacted(self._settled(grown) if any(t.may_repeat for t in tails) else grown)
        self._manifest.segments, self._manifest.layers = segments, layers
        for tail in tails:
            self._manifest.bookmarks[tail.directory][tail.name] = tail.bookmark
            if _may_fill_in(tail.bookmark):
                self._cut.add(tail.directory)

    def _settled(self, segments: list[Segment]) -> list[Segment]:
        """Without the rows that the last segment has again."""
        starts = {span[:2]: span.first for span in segments[-1].spans}
        near = [one for one in segments if any(span.last >= starts.get(span[:2], span.last + 1) for span in one.spans)]
        if not has_repeats(self._cache, near, min(starts.values())):
            return segments
        self.rewrites += 1
        return [*(one for one in segments if one not in near), merge(self._cache, near, settle=True)]

    def _compacted(self, segments: list[Segment]) -> list[Segment]:
        """Each look at a running job adds a small segment. Like sizes are merged, so that a row moves seldom."""
        while len(last := segments[-_MERGED_AT_ONCE:]) == _MERGED_AT_ONCE:
            rows = [segment.rows for segment in last]
            if max(rows) >= _LARGE_ROWS or rows[0] > sum(rows[1:]) / 2:
                break
            segments = [*segments[:-_MERGED_AT_ONCE], merge(self._cache, last)]
        return segments

    def _problems(self, launches: dict[int, list[Launch]]) -> list[str]:
        ended = {n for n, own in launches.items() if all(one.description and one.description.closed for one in own)}
        numbered = [(n, bookmark) for n, own in self._manifest.bookmarks.items() for bookmark in own.values()]
        bookmarks = [bookmark for _, bookmark in numbered]
        cut = [one.cut for number, one in numbered if one.cut and (number in ended or not _may_fill_in(one))]
        unlisted = [problem for number, problem in self._unlisted.items() if number in launches]
        return unlisted + [bookmark.problem for bookmark in bookmarks if bookmark.problem] + cut


def _may_fill_in(bookmark: Bookmark) -> bool:
    is_recent = abs(time.time() - bookmark.version.modified / 1e9) < _RETRY_SECONDS
    return bookmark.offset < bookmark.version.size and is_recent and not bookmark.problem


def _batches(tails: list[Tail]) -> Iterator[list[Tail]]:
    """Each of one format and kind."""
    groups: dict[tuple[str, bool], list[Tail]] = defaultdict(list)
    for tail in tails:
        groups[tail.source.kind, not tail.source.steps].append(tail)
    for group in groups.values():
        start = size = 0
        for end, tail in enumerate(group, 1):
            size += tail.size
            if size >= _BATCH_BYTES or end == len(group):
                yield group[start:end]
                start, size = end, 0


def _read_batch(cache: Path, tails: list[Tail]) -> list[tuple[Segment, list[str]]]:
    with writing(cache) as writer:
        if tails[0].source.steps:
            read_in_bulk(writer, tails)
        read_carefully(writer, [tail for tail in tails if tail.size])
        return writer.finish()
