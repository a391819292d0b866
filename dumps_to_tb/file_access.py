"""Ways to get at files: in bounded memory, keeping what was read, or in spite of damage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from dumps_to_tb.sources import Source, read_on, reading
from monitor.messages import InputError
from monitor.records.table import Table

T = TypeVar("T")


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


class Keeping(Streaming):
    """Reads each file once."""

    def __init__(self) -> None:
        self._tables: dict[Path, list[Table]] = {}

    def tables(self, source: Source) -> Iterator[Table]:
        if source.path not in self._tables:
            self._tables[source.path] = list(super().tables(source))
        return iter(self._tables[source.path])


class Tolerant:
    """Streams what can be read of a damaged file, and notes the damage. A cut last line is passed over."""

    def __init__(self) -> None:
        self.problems: dict[Path, str] = {}

    def tables(self, source: Source) -> Iterator[Table]:
        reader = source.reader()
        try:
            yield from read_on(reader, patient=False)
        except InputError as error:
            self.problems[source.path] = str(error)
        yield from reader.unended

    def attempt(self, path: Path, read: Callable[[], T]) -> T | None:
        try:
            with reading(path):
                return read()
        except InputError as error:
            self.problems[path] = str(error)
            return None
