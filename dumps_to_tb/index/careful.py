"""The sure way into the cache, through the readers that `load_run` uses: for event files and unusual CSV."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dumps_to_tb.index.tail import Tail
from dumps_to_tb.index.writer import SegmentWriter
from dumps_to_tb.sources import reading
from dumps_to_tb.tables import concatenate
from monitor.messages import InputError
from monitor.records.histogram import format_bins
from monitor.records.table import Table, object_column

_ROWS_IN_MEMORY = 2**17


def read_carefully(writer: SegmentWriter, tails: list[Tail]) -> None:
    """Moves the bookmarks past what the writer was given, and notes the damage that it meets there."""
    waiting: dict[tuple[str, ...], list[Table]] = defaultdict(list)
    rows = 0
    for tail in tails:
        for table in _tables(tail):
            own = {"directory": tail.directory, "rank": tail.rank, "launch": tail.launch}
            keys = {key: np.full(len(table), value) for key, value in own.items()} | dict(table.keys)
            # A tensor's state is told from the ops that its own file has.
            waiting[(table.kind, *table.values)].append(replace(table, keys=keys))
            tail.gave(table.kind)
            if (rows := rows + len(table)) >= _ROWS_IN_MEMORY:
                for key in list(waiting):
                    _write(writer, waiting.pop(key))
                rows = 0
    for tables in waiting.values():
        _write(writer, tables)


def _tables(tail: Tail) -> Iterator[Table]:
    bookmark, reader = tail.bookmark, tail.source.reader()
    reader.offset, reader.line = bookmark.offset, bookmark.line
    try:
        with reading(reader.path), reader.path.open("rb") as file:
            if not tail.is_in(file):
                return
            yield from reader.read()
            yield from reader.unended
    except InputError as error:
        bookmark.problem = str(error)
    bookmark.unended, bookmark.cut = bool(reader.unended), reader.cut
    bookmark.offset, bookmark.line = reader.offset + reader.unended_bytes, reader.line


def _write(writer: SegmentWriter, tables: list[Table]) -> None:
    table = concatenate(tables)
    texts = {"bins": object_column(list(map(format_bins, table.objects["bins"])))} if "bins" in table.objects else {}
    writer.add(replace(table, objects=texts))
