"""A segment is one Parquet file of the cache: rows of one kind, from any number of files and ranks. It never changes.

Beside `KEYS` it has a column for each op, where NULL is a missing value, and `bins` for a histogram.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from dumps_to_tb.database import cursor, literal, parquet, quoted
from monitor.records.kinds import HISTOGRAM_PREFIX

KEYS = ("layer", "rank", "directory", "launch", "step", "micro_step", "call", "state")
"""`directory` numbers the rank directories. `state` is that of the whole tensor: an index into `STATES`."""
STATES = (None, "-Inf", "Inf", "NaN")
"""A later one hides an earlier one. `-Inf` means that there is no other infinity, as in a mask."""
FINITE, MINUS_INF, INF, NAN = range(len(STATES))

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


@dataclass(frozen=True)
class Segment:
    name: str
    kind: str
    ops: tuple[str, ...]
    size: int
    modified: int
    """With `size`, it tells that the file is still as it was written."""
    spans: tuple[Span, ...]

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)


def op_column(op: str) -> str:
    """An op may be named like a key."""
    return quoted(f"op:{op}")


def write_segment(cache: Path, kind: str, ops: Sequence[str], query: str, **frames: pd.DataFrame) -> Segment:
    path = cache / f"{uuid.uuid4().hex}.parquet"
    with cursor(**frames) as database:
        try:
            database.execute(f"COPY ({query}) TO {literal(path)} ({_FORMAT})")
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        totals = f"SELECT directory, launch, rank, min(step), max(step), count(*) FROM {parquet([path])} GROUP BY ALL"
        spans = tuple(map(Span._make, database.execute(totals).fetchall()))
    status = path.stat()
    return Segment(path.name, kind, tuple(ops), status.st_size, status.st_mtime_ns, spans)


def layers_in(cache: Path, segment: Segment) -> list[str]:
    """In the order of their first rows."""
    query = f"SELECT layer FROM {parquet([cache / segment.name])} GROUP BY layer ORDER BY min(file_row_number)"
    with cursor() as database:
        return [layer for (layer,) in database.execute(query).fetchall()]


def stored_columns(kind: str, cells: Mapping[str, str], values: Mapping[str, str]) -> str:
    """A segment's columns, from SQL for a row's `name`, `rank`, `directory`, keys and `bins`, and for each op."""

    def key(name: str, absent: int = 0) -> str:
        return f"{cells.get(name, absent)}::BIGINT"

    layer, stage, head = cells["name"], key("vpp_stage"), key("head", -1)
    layer = f"CASE WHEN {stage} > 0 THEN 'vp' || {stage} || ':' || {layer} ELSE {layer} END"
    if "head" in cells:
        layer = f"{layer} || CASE WHEN {head} >= 0 THEN ':head' || {head} ELSE '' END"
    columns = [f"{layer} AS layer", *(f"{cells[name]}::INTEGER AS {name}" for name in ("rank", "directory"))]
    columns += [f"{key(name)} AS {name}" for name in ("launch", "step", "micro_step", "call")]
    columns += [f"({_tensor_state(values)})::TINYINT AS state"]
    columns += [f"{value} AS {op_column(op)}" for op, value in values.items()]
    return ", ".join([*columns, f"{cells['bins']} AS bins"] if kind.startswith(HISTOGRAM_PREFIX) else columns)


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
    return write_segment(cache, segments[0].kind, ops, query)


def has_repeats(cache: Path, segments: Iterable[Segment], first_step: int) -> bool:
    """Whether a row from that step on was written twice, as when msprobe appends a resumed job to its files."""
    parts = " UNION ALL ".join(
        f"SELECT hash({', '.join(KEYS[:-1])}) AS key FROM {parquet([cache / one.name])} WHERE step >= {first_step}"
        for one in segments
    )
    with cursor() as database:
        return database.execute(f"SELECT count(*) > count(DISTINCT key) FROM ({parts})").fetchall()[0][0]


def _tensor_state(values: Mapping[str, str]) -> str:
    """As `TensorRows` tells it, from whichever ops there are: msprobe's files never count infinities."""

    def any_of(test: str, *ops: str) -> str:
        return " OR ".join(test.format(values[op]) for op in ops if op in values) or "false"

    if values.keys().isdisjoint(("nans", "max", "mean")):
        return str(FINITE)
    counted, extremes = "({0} > 0 AND NOT isnan({0}))", ("norm", "min", "max")
    nan = any_of(counted, "nans") if "nans" in values else any_of("isnan({})", *extremes)
    uncounted = f"{any_of('isinf({})', *extremes)} OR {any_of('NOT isfinite({})', 'mean')}"
    infinite = any_of(counted, "infs") if "infs" in values else uncounted
    # DuckDB sorts NaN above Inf. Without `max` or `mean` the sign is unknown.
    positive = any_of("{} = 'inf'::DOUBLE", "max") + " OR " + any_of("{} >= 'inf'::DOUBLE", "mean")
    sign = f"CASE WHEN {positive} THEN {INF} ELSE {MINUS_INF} END" if {"max", "mean"} & values.keys() else INF
    return f"CASE WHEN {nan} THEN {NAN} WHEN {infinite} THEN {sign} ELSE {FINITE} END"
