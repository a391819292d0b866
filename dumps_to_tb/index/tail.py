"""The part of a file that the cache does not have yet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import BinaryIO

from dumps_to_tb.index.manifest import Bookmark, mark_of
from dumps_to_tb.sources import Source


@dataclass
class Tail:
    source: Source
    name: str
    """Its path within the rank's directory."""
    directory: int
    rank: int
    bookmark: Bookmark
    """Has the file's present version. Whoever reads on moves it."""
    launch: int = 0
    """For rows that do not say."""
    may_repeat: bool = True
    """Only our own CSV files are known to hold each row once, but for scalars: the user may log one again."""

    @property
    def size(self) -> int:
        return max(self.bookmark.version.size - self.bookmark.offset, 0)

    def is_in(self, file: BinaryIO) -> bool:
        """False where the file was replaced since it was looked at, as by thinning. The next look sees that."""
        mark = mark_of(file, self.bookmark.version.size)
        self.bookmark.mark = self.bookmark.mark or mark
        return mark == self.bookmark.mark

    def gave(self, kind: str) -> None:
        self.bookmark.kinds = tuple({*self.bookmark.kinds, kind})
