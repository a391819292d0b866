"""The data files of a rank directory, and reading one of them to its end."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dumps_to_tb.discovery import is_inside
from monitor.messages import InputError, warn
from monitor.records.csv_reader import CsvReader
from monitor.records.event_reader import HEADLINE, EventReader
from monitor.records.event_writer import EVENT_FILE_PREFIX
from monitor.records.layout import CsvName
from monitor.records.table import Table

Reader = CsvReader | EventReader

_RETRY_PAUSES = (0.05, 0.1, 0.2)
_RECENT_SECONDS = 120


class Source(NamedTuple):
    path: Path
    kind: str
    steps: CsvName | None
    """The steps that the name of a CSV file allows; None for an event file."""

    def reader(self) -> Reader:
        return CsvReader(self.path, self.kind) if self.steps else EventReader(self.path, self.kind)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def list_sources(directory: Path, boundary: Path | None) -> list[Source]:
    """CSV files by kind and step, then event files."""
    csv_files, event_files = [], []
    with reading(directory), os.scandir(directory) as entries:
        for entry in entries:
            path = directory / entry.name
            if entry.is_symlink() and not is_inside(path, boundary):
                continue
            if (name := CsvName.parse(entry.name)) and entry.is_file():
                csv_files.append((name, path))
            elif entry.name.startswith(EVENT_FILE_PREFIX) and entry.is_file():
                event_files.append(path)
            elif entry.is_dir() and entry.name.replace("_", "a").isalnum():
                found = path.glob(f"{EVENT_FILE_PREFIX}*")
                event_files += [file for file in found if is_inside(file, boundary) and file.is_file()]
    return [Source(path, name.kind, name) for name, path in sorted(csv_files)] + [
        Source(path, HEADLINE if path.parent == directory else path.parent.name, None) for path in sorted(event_files)
    ]


def read_on(reader: Reader, patient: bool) -> Iterator[Table]:
    """What the reader has not yet read. When `patient`, waits a moment for a cut tail and then warns of it."""
    with reading(reader.path):
        yield from reader.read()
        for pause in _RETRY_PAUSES if patient else ():
            if not reader.cut or abs(time.time() - reader.path.stat().st_mtime) > _RECENT_SECONDS:
                break
            time.sleep(pause)
            yield from reader.read()
    if patient and reader.cut:
        warn(reader.cut)
