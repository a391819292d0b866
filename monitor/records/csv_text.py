"""Cuts a CSV file into blocks of whole lines, whether a job is writing it or a spreadsheet saved it again."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from monitor.messages import InputError

MAX_LINE_BYTES = 2**17
"""Also the csv module's limit on a cell. The longest real line, a histogram with every bin in use, has 30 KiB."""
MAX_RECODED_BYTES = 2**30
"""A UTF-16 file is converted in memory. A spreadsheet's million rows stay well below this."""
BLOCK_BYTES = 2**22

RESTORE = "Repair or delete that line, or move the file away to read the run without it."
MAX_TITLE_LINES = 20
WRITTEN_START = b"vpp_stage,name,step"


def line_error(path: Path, line: int, problem: str, fix: str = RESTORE) -> InputError:
    return InputError(f"{path}, line {line}: {problem}. {fix}")


@dataclass(frozen=True)
class Header:
    columns: tuple[str, ...]
    """In lower case; empty for a column with no title."""
    delimiter: str
    padded: bool
    """Whether spaces surround the cells."""
    saved_again: bool
    """Whether another program wrote the file, so that no job is in the middle of its last line."""

    def split(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row that has any, after the number of lines that came before it."""
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self.delimiter, skipinitialspace=self.padded)
        before = 0
        for cells in reader:
            if any(map(str.strip, cells)):
                yield before, [cell.strip() for cell in cells] if self.padded else cells
            before = reader.line_num


class Block(NamedTuple):
    text: str
    line: int
    """The number of its first line."""
    size: int
    """In bytes."""


def open_utf8(path: Path) -> BinaryIO:
    """The file itself, or a copy in memory where it is UTF-16 or ends its lines with CR alone."""
    file = path.open("rb")
    start = file.read(4096)
    file.seek(0)
    encoding = None
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif len(start) >= 16 and all(start[0:16:2]) and not any(start[1:16:2]):
        encoding = "utf-16-le"
    elif len(start) >= 16 and all(start[1:16:2]) and not any(start[0:16:2]):
        encoding = "utf-16-be"
    elif b"\r" in start[:-1] and b"\n" not in start:
        encoding = "utf-8"
    if encoding is None:
        return file
    with file:
        if path.stat().st_size > MAX_RECODED_BYTES:
            raise InputError(f"{path} is too large to convert ({MAX_RECODED_BYTES >> 30} GiB). Save it as CSV UTF-8.")
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(file.read())
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {encoding} text. Save it as CSV UTF-8.") from error
    return io.BytesIO(codecs.BOM_UTF8 + (text if "\n" in text else text.replace("\r", "\n")).encode())


def read_header(file: BinaryIO, path: Path) -> tuple[Header, int] | None:
    """The header and its line number, leaving the file after it. None while the header is not all written."""
    lines: list[str] = []
    for number in range(1, MAX_TITLE_LINES + 2):
        raw = file.readline(MAX_LINE_BYTES)
        if not raw.endswith(b"\n"):
            started = raw.removeprefix(codecs.BOM_UTF8).partition(b"\0")[0][: len(WRITTEN_START)]
            if not any(lines) and WRITTEN_START.startswith(started):
                return None
        text = raw.removeprefix(codecs.BOM_UTF8).decode(errors="replace").strip("\r\n")
        lines.append(text.strip())
        for delimiter in ",;\t|":
            cells = next(csv.reader([text.replace("\r", " ").replace("\0", " ")], delimiter=delimiter), [])
            columns = tuple(re.sub(r"[\s-]+", "_", cell.strip().strip('"').casefold()) for cell in cells)
            if {"name", "step"} <= set(columns):
                if twice := [column for column in columns if column and columns.count(column) > 1]:
                    raise line_error(path, number, f"the column {twice[0]!r} appears twice", "Delete one of them.")
                padded = any(cell != cell.strip() for cell in cells[1:]) and all(
                    cell != cell.strip() for cell in cells[1:-1]
                )
                return Header(columns, delimiter, padded, number > 1 or not raw.startswith(WRITTEN_START)), number
    problem = f"expected a header such as 'vpp_stage,name,step,norm', found {lines[0][:60]!r}"
    raise line_error(path, 1, problem, "Restore the header, or move the file away to read the run without it.")


def read_blocks(file: BinaryIO, path: Path, line: int) -> Iterator[Block]:
    """Whole lines, from the file's position. Leaves the file at the start of what remains: an unended line."""
    while True:
        start = file.tell()
        data = file.read(BLOCK_BYTES).partition(b"\0")[0]
        data = data[: _end_of_last_row(data)]
        file.seek(start + len(data))
        if not data:
            return
        _check_line_lengths(data, path, line)
        yield Block(_decode(data, path, line), line, len(data))
        line += data.count(b"\n")


def read_tail(file: BinaryIO, path: Path, line: int, header: Header) -> tuple[str, bool]:
    """What follows the last whole line, and whether it is surely cut: within quotes or a character, or by NULs."""
    data, nul, rest = file.read(BLOCK_BYTES).partition(b"\0")
    if data.count(b'"') % 2 and any(
        later.count(header.delimiter.encode()) >= len(header.columns) - 1 for later in data.split(b"\n")[1:-1]
    ):
        raise line_error(path, line, f"a quote is never closed in {_excerpt(data)}")
    _check_line_lengths(data, path, line)
    while rest:
        if rest.strip(b"\0\r\n"):
            raise line_error(path, line, "there are NUL bytes in the middle of the file, so part of it was lost")
        rest = file.read(BLOCK_BYTES)
    try:
        return data.decode().rstrip("\x1a"), bool(nul) or data.count(b'"') % 2 == 1
    except UnicodeDecodeError:
        return "", True


def _end_of_last_row(data: bytes) -> int:
    """A line break inside quotes ends no row."""
    end = data.rfind(b"\n") + 1
    quotes = data.count(b'"', 0, end)
    while quotes % 2:
        earlier = data.rfind(b"\n", 0, end - 1) + 1
        quotes -= data.count(b'"', earlier, end)
        end = earlier
    return end


def _check_line_lengths(data: bytes, path: Path, line: int) -> None:
    start = 0
    while len(data) - start > MAX_LINE_BYTES:
        end = data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            problem = f"{_excerpt(data[start:])} is longer than the limit of {MAX_LINE_BYTES >> 10} KiB"
            raise line_error(path, line + data.count(b"\n", 0, start), problem)
        start = end + 1


def _decode(data: bytes, path: Path, line: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        problem = f"{data[error.start : error.start + 8]!r} is not UTF-8 text"
        line += data.count(b"\n", 0, error.start)
        raise line_error(path, line, problem, "Save the file as CSV UTF-8.") from error


def _excerpt(data: bytes) -> str:
    return repr(data[:40].decode(errors="replace"))
