"""Reads the event files of `event_writer` back as tables, and goes on where it stopped as a file grows.

Event files hold float32 values, and no shapes or dtypes.
"""

from __future__ import annotations

import re
import struct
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

MAX_EVENT_BYTES = 2**28
_ROWS_PER_TABLE = 2**15
_KEYS = ("vpp_stage", "micro_step", "call", "head")
_ROW_TAG = re.compile(r"vp(\d{1,9}):(.*?)(?::micro(\d{1,9}))?(?::call(\d{1,9}))?(?::head(\d{1,9}))?", re.DOTALL)

Row = tuple[str, int, int, int, int]
"""The name, then `_KEYS`."""


class EventReader:
    """Has the interface of `CsvReader`, but its tables have no `launch`: see `started_at`."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self.offset = 0
        self.unended: list[Table] = []
        self.cut: str | None = None
        self._kind = kind

    def read(self) -> Iterator[Table]:
        self.cut = None
        rows: dict[tuple[int, Row], dict[str, Any]] = {}
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while True:
                try:
                    event = self._next(file)
                except InputError:
                    if rows:
                        yield _table(self._kind, rows)
                    raise
                for value in event.summary.value if event else ():
                    if cells := _cells(self._kind, value):
                        rows.setdefault((event.step, cells[0]), {}).update(cells[1])
                if rows and (event is None or len(rows) >= _ROWS_PER_TABLE):
                    yield _table(self._kind, rows)
                    rows = {}
                if event is None:
                    return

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


def _cells(kind: str, value: summary_pb2.Summary.Value) -> tuple[Row, dict[str, Any]] | None:
    """The row that a value belongs to, and what it adds. None for a tag that is not ours."""
    holds = value.WhichOneof("value")
    place = _place(kind, value.tag, holds == "histo") if holds in ("simple_value", "histo") else None
    if place is None:
        return None
    if holds == "histo":
        bins = _bins(value.histo)
        high = value.histo.max if bins[-1:, 0].any() else 0.0
        return place[0], {"min": value.histo.min, "max": high, "bins": bins}
    return place[0], {place[1]: value.simple_value}


@lru_cache(maxsize=2**18)
def _place(kind: str, tag: str, is_histogram: bool) -> tuple[Row, str] | None:
    if is_histogram and not kind.startswith(HISTOGRAM_PREFIX):
        return None
    if kind == "scalars":
        return (tag, 0, -1, 0, -1), "value"
    if kind.startswith(HISTOGRAM_PREFIX):
        op, _, tag = ("", "", tag) if is_histogram else tag.removeprefix(HISTOGRAM_PREFIX).partition("/")
        tag = tag.partition("/")[2]
    else:
        tag, _, op = tag.rpartition("/")
    match = _ROW_TAG.fullmatch(tag)
    if match is None:
        return None
    stage, name, micro_step, call, head = match.groups()
    name = name.removesuffix(kind_of(kind).suffix)
    return (name, int(stage), int(micro_step or -1), int(call or 0), int(head or -1)), op


def _bins(proto: summary_pb2.HistogramProto) -> Ints:
    """Each bucket lies within one of our bins, and its middle tells which."""
    edges, counts = np.array([proto.min, *proto.bucket_limit]), np.array(proto.bucket, dtype=np.int64)
    middles = (edges[:-1] + edges[1:]) / 2
    bits = np.abs(middles).astype(np.float32).view(np.int32).astype(np.int64)
    bins = np.sign(middles).astype(np.int64) * np.minimum((bits >> MANTISSA_SHIFT) + 1, LAST_BIN)
    bins[np.flatnonzero((edges[:-1] == 0) & (counts > 0))[:1]] = 0  # The writer gives the zeros some width.
    return np.column_stack([bins, counts])[counts > 0]


def _table(kind: str, rows: dict[tuple[int, Row], dict[str, Any]]) -> Table:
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
