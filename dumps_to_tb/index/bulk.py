"""The fast way into the cache: Arrow parses CSV that is exactly as a job wrote it, the lines of many files at once.

It gives the rows that `CsvReader` gives. Whatever is in any way unusual is left for that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from dumps_to_tb.index.tail import Tail
from dumps_to_tb.index.writer import SegmentWriter
from monitor.records.csv_cells import INTEGER_COLUMNS, KNOWN_NUMBERS, TEXT_COLUMNS
from monitor.records.csv_reader import text_reader
from monitor.records.csv_text import MAX_LINE_BYTES, WRITTEN_START
from monitor.records.kinds import COUNT_OPS, HISTOGRAM_PREFIX, kind_of
from monitor.records.msprobe_rows import without_placeholders
from monitor.records.table import Ints, Objects, Table, object_column

_CHUNK_BYTES = 2**24
"""Parsed at once, into one row group."""
_CODED = pa.dictionary(pa.int32(), pa.string())


class _Piece(NamedTuple):
    """Whole lines of one file."""

    tail: Tail
    titles: tuple[str, ...]
    text: memoryview
    lines: int
    end: int
    is_last: bool


class _Unusual(Exception):
    pass


def read_in_bulk(writer: SegmentWriter, tails: list[Tail]) -> None:
    """Of CSV files of one kind. Moves the bookmarks past what the writer was given."""
    waiting: dict[tuple[str, ...], list[_Piece]] = defaultdict(list)
    size = 0
    for piece in (piece for tail in tails for piece in _pieces(tail)):
        waiting[piece.titles].append(piece)
        if (size := size + len(piece.text)) >= _CHUNK_BYTES or not piece.is_last:
            for titles in list(waiting):
                _take(writer, waiting.pop(titles))
            size = 0
    for pieces in waiting.values():
        _take(writer, pieces)


def _pieces(tail: Tail) -> Iterator[_Piece]:
    """Another comes only if the bookmark has passed the one before."""
    bookmark, size = tail.bookmark, tail.bookmark.version.size
    with suppress(OSError), open(tail.source.path, "rb") as file:  # the careful reader will report it
        header = file.readline(MAX_LINE_BYTES)
        if not tail.is_in(file):
            return
        titles, start = _titles(tail.source.kind, header), max(bookmark.offset, len(header))
        while titles and start < size:
            file.seek(start)
            data = file.read(min(_CHUNK_BYTES, size - start)).partition(b"\0")[0]
            if not (length := data.rfind(b"\n") + 1):
                return
            lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            yield _Piece(tail, titles, memoryview(data)[:length], lines, start + length, start + len(data) == size)
            if bookmark.offset != (start := start + length):
                return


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


def _take(writer: SegmentWriter, pieces: list[_Piece]) -> None:
    """All but the unusual ones."""
    try:
        table, name_codes = _parse(pieces)
    except (_Unusual, pa.ArrowInvalid):
        if half := len(pieces) // 2:
            _take(writer, pieces[:half])
            _take(writer, pieces[half:])
        return
    writer.add(table, name_codes)
    for tail, titles, _, lines, end, _ in pieces:
        tail.bookmark.offset, tail.bookmark.line = end, max(tail.bookmark.line, 2) + lines
        tail.may_repeat = "launch" not in titles or table.kind == "scalars"
        tail.gave(table.kind)


def _parse(pieces: list[_Piece]) -> tuple[Table, Ints]:
    kind, titles, lines = pieces[0].tail.source.kind, pieces[0].titles, [piece.lines for piece in pieces]
    text = b"".join(piece.text for piece in pieces) if len(pieces) > 1 else pieces[0].text
    pool = pa.system_memory_pool()  # Arrow's own gives its pages back between chunks, which is slow
    parsed = csv.read_csv(pa.BufferReader(pa.py_buffer(text)), *_options(titles), memory_pool=pool)
    columns = {title: parsed[title].combine_chunks(pool) for title in parsed.column_names}
    if len(parsed) != sum(lines) or any(columns[key].null_count for key in INTEGER_COLUMNS if key in columns):
        raise _Unusual
    numbers = {title: one.to_numpy(zero_copy_only=False) for title, one in columns.items() if title not in TEXT_COLUMNS}
    keys = {key: numbers.pop(key) for key in INTEGER_COLUMNS if key in numbers}
    if any(column.min() < 0 or column.max() >= 2**53 for column in keys.values()) or any(
        (numbers[op] > np.floor(numbers[op])).any() for op in COUNT_OPS & numbers.keys()
    ):
        raise _Unusual
    keys["directory"] = np.repeat([piece.tail.directory for piece in pieces], lines)
    keys["rank"] = np.repeat([piece.tail.rank for piece in pieces], lines)
    keys["name_code"] = columns["name"].indices.to_numpy()
    missing = {op: columns[op].is_null().to_numpy(zero_copy_only=False) for op in numbers if columns[op].null_count}
    objects = {"shape": _texts(columns["shape"])} if "shape" in columns else {}
    objects |= {"bins": columns["bins"].to_numpy(zero_copy_only=False)} if "bins" in columns else {}
    table = Table(kind, _texts(columns["name"], kind_of(kind).suffix), keys, numbers, missing, objects)
    keys = dict((table := without_placeholders(table)).keys)
    return replace(table, keys=keys), keys.pop("name_code")


@lru_cache(maxsize=256)
def _options(titles: tuple[str, ...]) -> tuple[csv.ReadOptions, csv.ParseOptions, csv.ConvertOptions]:
    types = {title: pa.int64() if title in INTEGER_COLUMNS else pa.float64() for title in titles}
    types |= {"name": _CODED, "shape": _CODED, "bins": pa.string()}
    needs_shape = "launch" not in titles or "id" in titles  # only msprobe writes placeholders
    wanted = [title for title in titles if title != "dtype" and (title != "shape" or needs_shape)]
    return (
        csv.ReadOptions(column_names=titles, use_threads=False, block_size=2**21),
        csv.ParseOptions(ignore_empty_lines=False),
        csv.ConvertOptions(column_types=types, include_columns=wanted, null_values=[""]),
    )


def _texts(column: pa.DictionaryArray, suffix: str = "") -> Objects:
    return object_column(list(map(text_reader(suffix), column.dictionary.to_pylist())))[column.indices.to_numpy()]
