"""Looks at a rank's directory: has anything changed, and which files hold its rows?"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dumps_to_tb.discovery import Launch
from dumps_to_tb.history import preferred_sources
from dumps_to_tb.index.manifest import Bookmark, Version, mark_of
from dumps_to_tb.sources import Source, list_sources
from monitor.messages import InputError
from monitor.records.event_reader import EventReader


def fingerprint(directory: Path) -> int:
    """Changes when a file does, in the directory or in one of its own. No link is followed."""
    return zlib.crc32(ascii(sorted(_stamps(str(directory), depth=1))).encode())


def _stamps(directory: str, depth: int) -> Iterator[tuple[str, int, int]]:
    # A job replaces its JSON files while we list them.
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                yield entry.name, status.st_size, status.st_mtime_ns
                if depth and entry.is_dir(follow_symlinks=False):
                    yield from _stamps(entry.path, depth - 1)


def row_files(launches: list[Launch], boundary: Path | None) -> dict[str, tuple[Source, Version, int]]:
    """For the launches of one directory, by path within it. The number is the launch that wrote an event file."""
    directory = launches[0].directory.path
    listing, found, prefix = list_sources(directory, boundary), {}, len(str(directory)) + 1
    for launch in launches:
        for source in preferred_sources(launch, listing):
            with suppress(OSError):  # it has just gone
                if source.steps or _wrote(launch, source):
                    status = os.stat(source.path)
                    version = Version(status.st_size, status.st_mtime_ns)
                    found[str(source.path)[prefix:]] = (source, version, launch.number)
    return found


def _wrote(launch: Launch, events: Source) -> bool:
    opened = 0.0
    if launch.shares_directory:
        with suppress(InputError):  # reading it will tell
            opened = EventReader(events.path, events.kind).started_at()
    return launch.was_running(opened)


def moved_on(bookmark: Bookmark, path: Path, version: Version) -> Bookmark | None:
    """The bookmark for this version of the file; None unless what has been read is still its start."""
    if version == bookmark.version:  # NULs at its end may have turned into data, so its mark is taken again
        return replace(bookmark, mark=0, problem=None, cut=None)
    with suppress(OSError), path.open("rb") as file:
        if version.size > bookmark.version.size and mark_of(file, bookmark.version.size) == bookmark.mark:
            file.seek(bookmark.offset)
            if not bookmark.unended or file.read(1) in (b"\r", b"\n"):
                mark = mark_of(file, version.size)
                return replace(bookmark, version=version, mark=mark, problem=None, cut=None, unended=False)
    return None
