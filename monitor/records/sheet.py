"""Reads a finished CSV file whole, also one that a spreadsheet has saved again."""

from __future__ import annotations

import csv
from collections.abc import Callable, Sequence
from pathlib import Path

from monitor.messages import InputError
from monitor.records.csv_cells import Rows
from monitor.records.csv_text import MAX_TITLE_LINES, Header, open_utf8


def read_sheet(
    path: Path, needed: Sequence[str], title: Callable[[str], str], max_bytes: int
) -> tuple[Rows | None, str]:
    """Its rows and its text. `title` gives a heading's one spelling. None where no line has the `needed` headings."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
        with open_utf8(path) as file:
            text = file.read().decode().lstrip("\ufeff").rstrip("\0\x1a")
        if not (found := _header(text, set(map(title, needed)), title)):
            return None, text
        (header, start), rows = found, Rows(path, found[0])
        for before, cells in header.split(text):
            if before > start and needed[0] not in cells:  # files joined with `cat` repeat the header
                rows.add(before + 1, cells)
        return rows, text
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {error}. Save it as CSV UTF-8.") from error


def _header(text: str, needed: set[str], title: Callable[[str], str]) -> tuple[Header, int] | None:
    for number, line in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            columns = tuple(
                map(title, next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True), []))
            )
            if needed <= set(columns):
                return Header(columns, delimiter, padded=True, saved_again=True), number
    return None
