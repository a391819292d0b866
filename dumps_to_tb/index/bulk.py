"""The fast way into the cache: DuckDB parses CSV that is exactly as a job wrote it, many files at once.

DuckDB cannot start at an offset, and takes a millisecond to open a file. So the new whole lines of all files go into
one temporary file, each with its directory and rank. Whatever is in any way unusual is left for `CsvReader`.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import duckdb

from dumps_to_tb.database import files, literal
from dumps_to_tb.index.manifest import mark_of
from dumps_to_tb.index.segments import Segment, stored_columns, write_segment
from dumps_to_tb.index.tail import Tail
from monitor.records.csv_cells import INTEGER_COLUMNS, KNOWN_NUMBERS, TEXT_COLUMNS
from monitor.records.csv_text import MAX_LINE_BYTES, WRITTEN_START
from monitor.records.csv_writer import TEXT_GUARD
from monitor.records.kinds import COUNT_OPS, HISTOGRAM_PREFIX, kind_of

_CHUNK_BYTES = 2**18
"""Stays in the processor's cache."""
_DIALECT = (
    "auto_detect = false, header = false, delim = ',', quote = '\"', escape = '\"', new_line = '\\n', "
    f"hive_partitioning = false, max_line_size = {MAX_LINE_BYTES}, buffer_size = {2**22}"
)


class _End(NamedTuple):
    tail: Tail
    offset: int
    line: int


def read_in_bulk(cache: Path, tails: list[Tail]) -> Iterator[Segment]:
    """Of CSV files of one kind. Moves the bookmarks past what the segments hold."""
    kind, groups = tails[0].source.kind, [tails]
    with tempfile.TemporaryDirectory(prefix="trainermon-") as scratch:
        spool = Path(scratch, "lines.csv")
        while groups:
            with spool.open("wb") as output:
                titles, ends, others = _gather(groups.pop(), output)
            groups += [others] if others else []
            if not ends:
                continue
            try:
                segment = write_segment(cache, kind, _ops(titles), _query(kind, titles, spool))
            except (duckdb.InvalidInputException, duckdb.ConversionException):
                suspects, half = [end.tail for end in ends], len(ends) // 2
                groups += [suspects[half:], suspects[:half]] if half else []
                continue
            for tail, offset, line in ends:
                tail.bookmark.offset, tail.bookmark.line = offset, line
                tail.may_repeat = "launch" not in titles or kind == "scalars"
                tail.gave(kind)
            yield segment


def _gather(tails: list[Tail], output: BinaryIO) -> tuple[tuple[str, ...], list[_End], list[Tail]]:
    """Copies the files that have the columns of the first. Returns those columns, the ends, and the other files."""
    shared: tuple[str, ...] = ()
    ends, others = [], []
    for tail in tails:
        try:
            file = open(tail.source.path, "rb")  # noqa: SIM115 (only a failure to open it is the file's problem)
        except OSError:
            continue
        with file:
            tail.bookmark.mark = mark_of(file, tail.bookmark.version.size)
            file.seek(0)
            header = file.readline(MAX_LINE_BYTES)
            titles = _titles(tail.source.kind, header)
            shared = shared or titles
            if titles and titles != shared:
                others.append(tail)
            elif titles and (end := _copy_lines(tail, file, header, output)):
                ends.append(end)
    return shared, ends, others


def _copy_lines(tail: Tail, file: BinaryIO, header: bytes, output: BinaryIO) -> _End | None:
    start = offset = max(tail.bookmark.offset, len(header))
    line, size = max(tail.bookmark.line, 2), tail.bookmark.version.size
    ending, tagged = b"\r\n" if header.endswith(b"\r\n") else b"\n", b",%d,%d\n" % (tail.directory, tail.rank)
    while offset < size:
        file.seek(offset)
        data = file.read(min(_CHUNK_BYTES, size - offset)).partition(b"\0")[0]
        length = data.rfind(b"\n") + 1
        if not length:
            break
        lines = data.replace(ending, tagged)
        line += (len(lines) - len(data)) // (len(tagged) - len(ending))
        offset += length
        output.write(memoryview(lines)[: len(lines) - (len(data) - length)])
    return _End(tail, offset, line) if offset > start else None


@lru_cache(maxsize=256)
def _titles(kind: str, header: bytes) -> tuple[str, ...]:
    """Empty unless a job wrote the header, and it is that of all rows: msprobe's `other` files have two sorts."""
    titles = tuple(header.decode(errors="replace").rstrip("\r\n").split(","))
    is_plain = (
        header.startswith(WRITTEN_START)
        and header.endswith(b"\n")
        and len(KNOWN_NUMBERS.union(TEXT_COLUMNS).intersection(titles)) == len(titles)
        and ("bins" in titles) == kind.startswith(HISTOGRAM_PREFIX)
        and (kind != "other" or "launch" in titles)
    )
    return titles if is_plain else ()


def _ops(titles: tuple[str, ...]) -> list[str]:
    return [title for title in titles if title not in (*TEXT_COLUMNS, *INTEGER_COLUMNS)]


def _query(kind: str, titles: tuple[str, ...], spool: Path) -> str:
    """Gives the rows that `CsvReader` gives, or fails."""
    cells = {title: f'"{title}"' for title in (*titles, "directory", "rank")}
    types = ", ".join(f"'{title}': '{'VARCHAR' if title in TEXT_COLUMNS else 'DOUBLE'}'" for title in cells)
    texts = [title for title in titles if title in TEXT_COLUMNS]
    values = {op: cells[op] for op in _ops(titles)}
    # A name with a line break has got a tag in its middle.
    checks = ["NOT contains(name, chr(10))"]
    checks += [
        f"{cells[k]} >= 0 AND {cells[k]} < 2^53 AND {cells[k]} = floor({cells[k]})"
        for k in INTEGER_COLUMNS
        if k in cells
    ]
    checks += [f"({cells[op]} > floor({cells[op]})) IS NOT TRUE" for op in COUNT_OPS & values.keys()]
    kept = "true"
    if "shape" in titles and "launch" not in titles:  # see `without_placeholders`
        all_nan = "".join(f" AND isnan({value}) IS NOT FALSE" for value in values.values())
        kept = f"NOT (lower(shape) IN ('', 'nan'){all_nan})"
    if "shape" in titles and "id" in values:
        values["id"] = "CASE WHEN isnan(id) AND shape <> '[]' THEN NULL ELSE id END"
    name, suffix = (
        f"CASE WHEN starts_with(name, {literal(TEXT_GUARD)}) THEN name[2:] ELSE name END",
        kind_of(kind).suffix,
    )
    if suffix:
        name = f"CASE WHEN ends_with({name}, {literal(suffix)}) THEN left({name}, -{len(suffix)}) ELSE {name} END"
    return (
        f"SELECT {stored_columns(kind, cells | {'name': name}, values)} "
        f"FROM read_csv({files([spool])}, columns = {{{types}}}, force_not_null = {texts}, {_DIALECT}) "
        f"WHERE CASE WHEN {' AND '.join(checks)} THEN {kept} ELSE error('unusual') END"
    )
