"""The sure way into the cache, through the readers that `load_run` uses: for event files and unusual CSV."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dumps_to_tb.index.manifest import mark_of
from dumps_to_tb.index.segments import Segment, stored_columns, write_segment
from dumps_to_tb.index.tail import Tail
from dumps_to_tb.sources import reading
from dumps_to_tb.tables import concatenate
from monitor.messages import InputError
from monitor.records.histogram import format_bins
from monitor.records.table import Table

_ROWS_IN_MEMORY = 2**17


def read_carefully(cache: Path, tails: list[Tail]) -> Iterator[Segment]:
    """Moves the bookmarks past what the segments hold, and notes the damage that it meets there."""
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
                yield from (_write(cache, concatenate(waiting.pop(key))) for key in list(waiting))
                rows = 0
    yield from (_write(cache, concatenate(tables)) for tables in waiting.values())


def _tables(tail: Tail) -> Iterator[Table]:
    bookmark, reader = tail.bookmark, tail.source.reader()
    reader.offset, reader.line = bookmark.offset, bookmark.line
    try:
        with reading(reader.path), reader.path.open("rb") as file:
            bookmark.mark = mark_of(file, bookmark.version.size)
            yield from reader.read()
            yield from reader.unended
    except InputError as error:
        bookmark.problem = str(error)
    bookmark.unended = bool(reader.unended)
    bookmark.offset, bookmark.line = reader.offset + reader.unended_bytes, reader.line


def _write(cache: Path, table: Table) -> Segment:
    frame: dict[str, Any] = {"name": pd.Series(table.name, dtype=object), **table.keys}
    if "bins" in table.objects:
        frame["bins"] = pd.Series(list(map(format_bins, table.objects["bins"])), dtype=object)
    cells = {title: f'"{title}"' for title in frame}
    values = {}
    for number, (op, column) in enumerate(table.values.items()):
        frame[f"value{number}"], frame[f"missing{number}"] = column, table.missing.get(op, False)
        # DuckDB takes a frame's NaN for NULL.
        values[op] = f"CASE WHEN NOT missing{number} THEN coalesce(value{number}, 'nan'::DOUBLE) END"
    query = f"SELECT {stored_columns(table.kind, cells, values)} FROM parsed"
    return write_segment(cache, table.kind, list(values), query, parsed=pd.DataFrame(frame))
