"""Two ways to get at files: once and in bounded memory, or again and again as they grow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from dumps_to_tb.sources import Reader, Source, read_on, reading
from monitor.messages import InputError
from monitor.records.table import Table

T = TypeVar("T")

_MARK_BYTES = 256


class FileAccess(Protocol):
    def tables(self, source: Source) -> Iterable[Table]: ...

    def attempt(self, path: Path, read: Callable[[], T]) -> T | None:
        """The result of `read`; None where the file is damaged and damage is tolerated."""


class Streaming:
    def tables(self, source: Source) -> Iterator[Table]:
        reader = source.reader()
        yield from read_on(reader, patient=True)
        yield from reader.unended

    def attempt(self, path: Path, read: Callable[[], T]) -> T:
        with reading(path):
            return read()


@dataclass
class _File:
    reader: Reader
    tables: list[Table] = field(default_factory=list)
    signature: tuple[int, int, int] = (0, 0, 0)
    """Inode, size and modification time."""
    mark: bytes = b""
    """The first and last bytes that were read: a file that merely grew still has them."""
    checked: bool = False


class Cache:
    """Keeps what it has read. A file is looked at once, until `expire`."""

    def __init__(self, strict: bool) -> None:
        self.problems: dict[Path, str] = {}
        self._strict = strict
        self._files: dict[Path, _File] = {}

    def expire(self) -> None:
        for file in self._files.values():
            file.checked = False
        self._files = {path: file for path, file in self._files.items() if path.exists()}
        self.problems = {path: problem for path, problem in self.problems.items() if path.exists()}

    def tables(self, source: Source) -> list[Table]:
        if source.path not in self._files:
            self._files[source.path] = _File(source.reader())
        file = self._files[source.path]
        if not file.checked:
            self._guarded(source.path, lambda: self._update(source, file))
            file.checked = True
        return file.tables + file.reader.unended

    def attempt(self, path: Path, read: Callable[[], T]) -> T | None:
        if path not in self._files:
            self.problems.pop(path, None)
        return self._guarded(path, read)

    def _guarded(self, path: Path, read: Callable[[], T]) -> T | None:
        try:
            with reading(path):
                return read()
        except InputError as error:
            if self._strict:
                raise
            self.problems[path] = str(error)
            return None

    def _update(self, source: Source, file: _File) -> None:
        status = source.path.stat()
        signature = (status.st_ino, status.st_size, status.st_mtime_ns)
        # NULs on NFS turn into data with no change of size or time.
        if signature == file.signature and not file.reader.cut and not (self._strict and source.path in self.problems):
            return
        grew = signature[0] == file.signature[0] and signature[1] > file.signature[1]
        if signature != file.signature and not (grew and _mark(file.reader) == file.mark):
            file.reader, file.tables = source.reader(), []
        self.problems.pop(source.path, None)
        file.signature = signature
        try:
            for table in read_on(file.reader, patient=self._strict):
                file.tables.append(table)
        except (InputError, Warning) as error:
            self.problems[source.path] = str(error)
            raise
        finally:
            file.mark = _mark(file.reader)


def _mark(reader: Reader) -> bytes:
    size = min(reader.offset, _MARK_BYTES)
    with reader.path.open("rb") as file:
        start = file.read(size)
        file.seek(reader.offset - size)
        return start + file.read(size)
