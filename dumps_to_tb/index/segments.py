"""A segment is one Parquet file of the cache: rows of one kind, from any number of files and ranks. It never changes.

Beside `KEYS` it has a column for each op, where NULL is a missing value, and `bins` for a histogram.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dumps_to_tb.database import cursor, literal, parquet, quoted
from monitor.diagnosis.tensor_rows import TensorRows
from monitor.records.table import Table

KEYS = ("layer", "rank", "directory", "launch", "step", "micro_step", "call", "state")
"""`directory` numbers the rank directories. `state` is that of the whole tensor: an index into `STATES`."""
STATES = (None, "-Inf", "Inf", "NaN")
"""A later one hides an earlier one. `-Inf` means that there is no other infinity, as in a mask."""
FINITE, MINUS_INF, INF, NAN = range(len(STATES))
OP_PREFIX = "op:"
"""An op may be named like a key."""

# Measured numbers do not compress. The dictionary holds a large model's layers, and gives up early on numbers.
_FORMAT = "FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 16384, WRITE_BLOOM_FILTER false"


class Span(NamedTuple):
    """A segment's rows from one launch of one rank."""

    directory: int
    launch: int
    rank: int
    first: int
    last: int
    rows: int

    def joined(self, other: Span) -> Span:
        return Span(*self[:3], min(self.first, other.first), max(self.last, other.last), self.rows + other.rows)


@dataclass(frozen=True)
class Segment:
    name: str
    kind: str
    ops: tuple[str, ...]
    size: int
    modified: int
    spans: tuple[Span, ...]
    has_micro_steps: bool
    """Whether its files had that column."""

    @classmethod
    def at(cls, path: Path, kind: str, ops: Iterable[str], spans: Iterable[Span], has_micro_steps: bool) -> Segment:
        status = path.stat()
        return cls(path.name, kind, tuple(ops), status.st_size, status.st_mtime_ns, tuple(spans), has_micro_steps)

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def is_in(self, cache: Path) -> bool:
        """As it was written. The user may clear the cache at any time."""
        try:
            status = os.stat(cache / self.name)
        except OSError:
            return False
        return (status.st_size, status.st_mtime_ns) == (self.size, self.modified)


def op_column(op: str) -> str:
    return quoted(OP_PREFIX + op)


def new_path(cache: Path) -> Path:
    return cache / f"{uuid.uuid4().hex}.parquet"


def tensor_states(table: Table) -> np.ndarray:
    """As the rules take them. With only a norm or a minimum, each value speaks for itself."""
    states = np.full(len(table), FINITE, np.int8)
    if not table.values.keys().isdisjoint(("nans", "max", "mean")) and (tensors := TensorRows(table)).bad.any():
        states[tensors.bad] = INF
        if "max" in table.values or "mean" in table.values:  # else the sign is unknown
            states[tensors.minus_inf] = MINUS_INF
        states[tensors.nan] = NAN
    return states


def merge(cache: Path, segments: Sequence[Segment], *, settle: bool = False) -> Segment:
    """With `settle`, of a row that was written twice only the last is kept."""
    ops = list(dict.fromkeys(op for segment in segments for op in segment.ops))
    parts = [
        f"SELECT *, {number} AS part, file_row_number AS place FROM {parquet([cache / segment.name])}"
        for number, segment in enumerate(segments)
    ]
    same_row = ", ".join(KEYS[:-1])
    last = f"QUALIFY row_number() OVER (PARTITION BY {same_row} ORDER BY part DESC, place DESC) = 1" if settle else ""
    query = f"SELECT * EXCLUDE (part, place) FROM ({' UNION ALL BY NAME '.join(parts)}) {last} ORDER BY rank, step"
    path = new_path(cache)
    with cursor() as database:
        try:
            database.execute(f"COPY ({query}) TO {literal(path)} ({_FORMAT})")
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        totals = f"SELECT directory, launch, rank, min(step), max(step), count(*) FROM {parquet([path])} GROUP BY ALL"
        spans = map(Span._make, database.execute(totals).fetchall())
    return Segment.at(path, segments[0].kind, ops, spans, any(segment.has_micro_steps for segment in segments))


def has_repeats(cache: Path, segments: Iterable[Segment], first_step: int) -> bool:
    """Whether a row from that step on was written twice, as when msprobe appends a resumed job to its files."""
    parts = " UNION ALL ".join(
        f"SELECT hash({', '.join(KEYS[:-1])}) AS key FROM {parquet([cache / one.name])} WHERE step >= {first_step}"
        for one in segments
    )
    with cursor() as database:
        return database.execute(f"SELECT count(*) > count(DISTINCT key) FROM ({parts})").fetchall()[0][0]
