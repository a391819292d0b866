"""Reads the event files of `event_writer` back as tables, and goes on where it stopped as a file grows.

Event files hold float32 values, and no shapes or dtypes.
"""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2

from monitor.messages import InputError
from monitor.records.event_writer import masked_crc
from monitor.records.histogram import LAST_BIN, MANTISSA_SHIFT
from monitor.records.kinds import HISTOGRAM_PREFIX, kind_of
from monitor.records.table import Ints, Table, object_column

HEADLINE = ""
"""Stands for the kind of the file in a rank's own directory, which holds the scalars and all histograms."""
MAX_EVENT_BYTES = 2**28
_ROWS_PER_TABLE = 2**15
_KEYS = ("vpp_stage", "micro_step", "call", "head")
_HISTOGRAM_TAG = re.compile(r"(histogram_(?P<op>nans|infs)/)?(?P<kind>\w+)/(?P<row>vp\d+:.*)", re.DOTALL)
_ROW_TAG = re.compile(r"vp(\d{1,9}):(.*?)(?::micro(\d{1,9}))?(?::call(\d{1,9}))?(?::head(\d{1,9}))?", re.DOTALL)

Row = tuple[str, int, int, int, int]
"""The name, then `_KEYS`."""
Rows = dict[tuple[int, Row], dict[str, Any]]
"""The cells of each step and row."""


class EventReader:
    """Has the interface of `CsvReader`, but its tables have no `launch`: see `started_at`."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self.offset = self.line = self.unended_bytes = 0
        self.unended: list[Table] = []
        self.cut: str | None = None
        self._kind = kind

    def read(self) -> Iterator[Table]:
        self.cut = None
        rows: dict[str, Rows] = defaultdict(dict)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            try:
                while event := self._next(file):
                    for value in event.summary.value:
                        if place := _place(self._kind, value.tag, value.WhichOneof("value")):
                            kind, row, op = place
                            cells = rows[kind].setdefault((event.step, row), {})
                            cells.update({op: value.simple_value} if op else _histogram_cells(value.histo))
                    if sum(map(len, rows.values())) >= _ROWS_PER_TABLE:
                        yield from _drained(rows)
            except InputError:
                yield from _drained(rows)
                raise
        yield from _drained(rows)

    def started_at(self) -> float:
        """When the file was opened, which tells the launch that wrote it; 0 while it is empty."""
        with self.path.open("rb") as file:
            event = self._next(file)
        self.offset = 0
        return event.wall_time if event else 0.0

    def _next(self, file: BinaryIO) -> Any:
        """The next event; None at the end of the file, or of its whole records."""
        head = file.read(12)
        if not head:
            return None
        if head[8:] == masked_crc(head[:8]):
            (length,) = struct.unpack("<Q", head[:8])
            if length > MAX_EVENT_BYTES:
                raise self._error(f"an event is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB")
            data = file.read(length)
            if file.read(4) == masked_crc(data):
                try:
                    event = event_pb2.Event.FromString(data)
                except DecodeError as error:
                    raise self._error("a record is no event") from error
                self.offset = file.tell()
                return event
        while rest := file.read(2**20):
            if rest.strip(b"\0"):
                raise self._error("a checksum is wrong")
        self.cut = f"{self.path}, byte {self.offset}: left out the last event, which is half-written."
        return None

    def _error(self, problem: str) -> InputError:
        fix = "Restore the file from a copy, or move it away to read the run without it."
        return InputError(f"{self.path}, byte {self.offset}: {problem}. {fix}")


@lru_cache(maxsize=2**18)
def _place(kind: str, tag: str, holds: str | None) -> tuple[str, Row, str] | None:
    """The kind, row and op of a value; a histogram has no op. None for what is no row of ours."""
    if holds not in ("simple_value", "histo"):
        return None
    histogram = _HISTOGRAM_TAG.fullmatch(tag)
    if histogram and (holds == "histo") == (histogram["op"] is None):
        kind, tag, op = HISTOGRAM_PREFIX + histogram["kind"], histogram["row"], histogram["op"] or ""
    elif holds == "histo" or kind.startswith(HISTOGRAM_PREFIX):
        return None
    elif kind in (HEADLINE, "scalars"):
        return "scalars", (tag, 0, -1, 0, -1), "value"
    else:
        tag, _, op = tag.rpartition("/")
    match = _ROW_TAG.fullmatch(tag)
    if match is None or not (op or holds == "histo"):
        return None
    stage, name, micro_step, call, head = match.groups()
    name = name.removesuffix(kind_of(kind).suffix)
    return kind, (name, int(stage), int(micro_step or -1), int(call or 0), int(head or -1)), op


def _histogram_cells(proto: summary_pb2.HistogramProto) -> dict[str, Any]:
    bins = _bins(proto)
    return {"min": proto.min, "max": proto.max if bins[-1:, 0].any() else 0.0, "bins": bins}


def _bins(proto: summary_pb2.HistogramProto) -> Ints:
    """Each bucket lies within one of our bins, and its middle tells which."""
    edges, counts = np.array([proto.min, *proto.bucket_limit]), np.array(proto.bucket, dtype=np.int64)
    middles = (edges[:-1] + edges[1:]) / 2
    bits = np.abs(middles).astype(np.float32).view(np.int32).astype(np.int64)
    bins = np.sign(middles).astype(np.int64) * np.minimum((bits >> MANTISSA_SHIFT) + 1, LAST_BIN)
    bins[np.flatnonzero((edges[:-1] == 0) & (counts > 0))[:1]] = 0  # The writer gives the zeros some width.
    return np.column_stack([bins, counts])[counts > 0]


def _drained(rows: dict[str, Rows]) -> list[Table]:
    return [_table(kind, rows.pop(kind)) for kind in list(rows)]


def _table(kind: str, rows: Rows) -> Table:
    spec, cells = kind_of(kind), list(rows.values())
    places = np.array([(step, *row[1:]) for step, row in rows], dtype=np.int64)
    keys = dict(zip(("step", *_KEYS), places.T.copy(), strict=True))
    for key in ("micro_step", "call", "head"):
        if key not in spec.keys and keys[key].max() < (key == "call"):
            del keys[key]
    objects = {}
    ops = list(dict.fromkeys(op for row in cells for op in row))
    if kind.startswith(HISTOGRAM_PREFIX):
        cells = [{"nans": 0, "infs": 0, "bins": np.empty((0, 2), np.int64)} | row for row in cells]
        ops, objects = list(spec.values), {"bins": object_column([row["bins"] for row in cells])}
    values = {op: np.array([row.get(op, np.nan) for row in cells], dtype=np.float64) for op in ops}
    missing = {op: np.array([op not in row for row in cells]) for op in ops}
    names = object_column([row[0] for _, row in rows])
    return Table(kind, names, keys, values, {op: gone for op, gone in missing.items() if gone.any()}, objects)
