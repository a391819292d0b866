"""Writes tables and incidents as TensorBoard event files, one event for each step.

A row's tag is msprobe's, `vp<stage>:<name>[:micro<m>]/<op>`, with `:call<n>` (from 1) and `:head<h>` added
before the slash. Logged scalars keep their bare names.
"""

from __future__ import annotations

import html
import os
import re
import socket
import struct
import time
import uuid
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import google_crc32c
import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from monitor.records.histogram import bin_edges
from monitor.records.incidents import Incident
from monitor.records.kinds import HISTOGRAM_PREFIX, kind_of
from monitor.records.table import Floats, Ints, Table

EVENT_FILE_PREFIX = "events.out.tfevents."
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class EventFile:
    def __init__(self, directory: Path, name: str | None = None) -> None:
        """`name` is what follows `events.out.tfevents.`; by default it is new and sorts after older files."""
        directory.mkdir(parents=True, exist_ok=True)
        name = name or f"{time.time():.6f}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self.path = directory / (EVENT_FILE_PREFIX + name)
        self._file = self.path.open("wb")
        self._append(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, step: int, wall_time: float, summary: bytes) -> int:
        """`summary` is any concatenation of this module's encodings. Returns the number of bytes written."""
        event = event_pb2.Event(wall_time=wall_time, step=step)
        event.summary.MergeFromString(summary)
        return self._append(event)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _append(self, event: event_pb2.Event) -> int:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        return self._file.write(length + masked_crc(length) + data + masked_crc(data))


def encode_table(table: Table) -> bytes:
    """A table of one step: histograms for a histogram kind, else a scalar for each value."""
    return _encode_histograms(table) if table.kind.startswith(HISTOGRAM_PREFIX) else _encode_scalars(table)


def encode_incidents(incidents: Iterable[Incident]) -> bytes:
    summary = summary_pb2.Summary()
    for incident in incidents:
        value = summary.value.add(tag="incidents")
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        # The Text tab renders Markdown, except inside <pre>.
        value.tensor.string_val.append(_utf8(f"<pre>{html.escape(_wrapped(str(incident)))}</pre>"))
    return summary.SerializeToString()


def _wrapped(text: str) -> str:
    return re.sub(r"([.:]) (?=[A-Z])", "\\1\n", text)


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _row_tags(table: Table) -> list[str]:
    if table.kind == "scalars":
        return list(table.name)
    absent = np.full(len(table), -1)
    keys = (table.keys.get(key, absent).tolist() for key in ("vpp_stage", "micro_step", "call", "head"))
    return list(map(_row_tag, table.name + kind_of(table.kind).suffix, *keys))


@lru_cache(maxsize=2**18)
def _row_tag(name: str, stage: int, micro_step: int, call: int, head: int) -> str:
    return (
        f"vp{stage}:{name}"
        + (f":micro{micro_step}" if micro_step >= 0 else "")
        + (f":call{call}" if call > 0 else "")
        + (f":head{head}" if head >= 0 else "")
    )


@lru_cache(maxsize=2**18)
def _scalar_prefix(tag: str) -> bytes:
    """A summary of one scalar, less the four bytes of its value."""
    value = summary_pb2.Summary.Value(tag=_utf8(tag), simple_value=1.0)
    return summary_pb2.Summary(value=[value]).SerializeToString()[:-4]


def _as_float32(values: Floats) -> list[bytes]:
    # TensorBoard holds float32; a larger finite value must not turn into an Inf that never happened.
    limited = np.where(np.isinf(values), values, np.clip(values, -_FLOAT32_MAX, _FLOAT32_MAX))
    return limited.astype("<f4").view("V4").tolist()


def _encode_scalars(table: Table) -> bytes:
    tags = _row_tags(table)
    parts: list[bytes] = []
    for op, values in table.values.items():
        ending = "" if table.kind == "scalars" else f"/{op}"
        encoded = [_scalar_prefix(tag + ending) + value for tag, value in zip(tags, _as_float32(values), strict=True)]
        parts += (encoded[row] for row in np.flatnonzero(~table.missing[op])) if op in table.missing else encoded
    return b"".join(parts)


def _encode_histograms(table: Table) -> bytes:
    summary = summary_pb2.Summary()
    kind = table.kind.removeprefix(HISTOGRAM_PREFIX)
    rows = zip(_row_tags(table), table.objects["bins"], *(table.values[op] for op in _HISTOGRAM_OPS), strict=True)
    for tag, pairs, low, high, nans, infs in rows:
        if len(pairs):
            _fill_histogram(summary.value.add(tag=_utf8(f"{kind}/{tag}")).histo, pairs, low, high)
        for op, count in (("nans", nans), ("infs", infs)):
            if count:
                summary.value.add(tag=_utf8(f"histogram_{op}/{kind}/{tag}"), simple_value=count)
    return summary.SerializeToString()


_HISTOGRAM_OPS = ("min", "max", "nans", "infs")


def _fill_histogram(proto: summary_pb2.HistogramProto, pairs: Ints, low: float, high: float) -> None:
    bins, counts = pairs.T
    lower, upper = bin_edges(bins)
    low = low if np.isfinite(low) else lower[0]
    high = high if np.isfinite(high) else upper[-1]
    lower, upper = np.clip(lower, low, high), np.clip(upper, low, high)
    if low < high:
        # TensorBoard spreads a count over its bucket's width, and loses a bucket that has none.
        sliver = (high - low) * 1e-9
        upper = np.where(upper == lower, upper + sliver, upper)
        upper = np.maximum.accumulate(upper)
    # Buckets touch, so an empty one fills each space between two bins.
    spaced = np.flatnonzero(lower[1:] > upper[:-1]) + 1
    middles = (lower + upper) / 2
    proto.min, proto.max, proto.num = low, max(high, upper[-1]), counts.sum()
    proto.sum, proto.sum_squares = counts @ middles, counts @ middles**2
    proto.bucket_limit.extend(np.insert(upper, spaced, lower[spaced]).tolist())
    proto.bucket.extend(np.insert(counts, spaced, 0).tolist())
