"""What the cache holds, and how far each file of the run has been read into it."""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import TypeAdapter

from dumps_to_tb.index.segments import Segment

FORMAT_VERSION = 2
_NAME = "manifest.json"
_MARK_BYTES = 256


class Version(NamedTuple):
    size: int
    modified: int


@dataclass
class Bookmark:
    version: Version
    offset: int = 0
    line: int = 0
    """The number of the line at `offset`."""
    mark: int = 0
    """Sums up the first and last bytes of that version: a file that merely grew still has them. 0 until known."""
    unended: bool = False
    """The last row was whole, but its line break had not come."""
    kinds: tuple[str, ...] = ()
    """Those that it gave rows of."""
    problem: str | None = None
    cut: str | None = None
    """Says what was left out of its end. That is a problem only once no job can still be writing it."""


def mark_of(file: BinaryIO, size: int) -> int:
    length = min(size, _MARK_BYTES)
    file.seek(0)
    start = file.read(length)
    file.seek(size - length)
    return zlib.crc32(start + file.read(length))


@dataclass
class Manifest:
    directories: list[str] = field(default_factory=list)
    """The names of the rank directories, by their number."""
    bookmarks: dict[int, dict[str, Bookmark]] = field(default_factory=dict)
    """By the number of the directory, and the path within it."""
    segments: dict[str, list[Segment]] = field(default_factory=dict)
    """By kind, in the order in which they were read."""
    layers: dict[str, list[str]] = field(default_factory=dict)
    """By kind, in the order of their first rows."""

    @classmethod
    def load(cls, cache: Path) -> Manifest:
        """An empty one where it is missing or damaged: the run is then read again."""
        try:
            return _JSON.validate_json((cache / _NAME).read_bytes())
        except (OSError, ValueError):
            return cls()

    def save(self, cache: Path) -> None:
        draft = cache / f"{_NAME}.draft"
        draft.write_bytes(_JSON.dump_json(self))
        os.replace(draft, cache / _NAME)


_JSON = TypeAdapter(Manifest)
