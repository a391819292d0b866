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

from monitor.records.append_file import AppendFile
from monitor.records.event_histograms import FLOAT32_MAX, histogram_protos
from monitor.records.incidents import Incident
from monitor.records.kinds import HISTOGRAM_PREFIX, kind_of
from monitor.records.table import Ints, Table

EVENT_FILE_PREFIX = "events.out.tfevents."
DRAFT_PREFIX = ".draft-events."
_HISTOGRAM_OPS = ("min", "max", "nans", "infs")
_SUMMARY_FIELD = bytes([event_pb2.Event.SUMMARY_FIELD_NUMBER << 3 | 2])
"""Framing a summary by hand spares parsing and serialising it again."""


def masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


class EventFile:
    def __init__(self, directory: Path, *, draft: bool = False) -> None:
        """A new file, whose name sorts after older ones. TensorBoard does not see a draft until it is renamed."""
        directory.mkdir(parents=True, exist_ok=True)
        name = f"{time.time():.6f}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        self.path = directory / ((DRAFT_PREFIX if draft else EVENT_FILE_PREFIX) + name)
        self._file = AppendFile(self.path)
        self._append(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, step: int, wall_time: float, summary: bytes) -> int:
        """`summary` is any concatenation of this module's encodings. Returns the number of bytes written."""
        head = event_pb2.Event(wall_time=wall_time, step=step).SerializeToString()
        return self._append(head + _SUMMARY_FIELD + _varint(len(summary)) + summary)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _append(self, data: bytes) -> int:
        length = struct.pack("<Q", len(data))
        return self._file.write(length + masked_crc(length) + data + masked_crc(data))


def encode_table(table: Table) -> bytes:
    """A table of one step: histograms for a histogram kind, else a scalar for each value."""
    return _encode_histograms(table) if table.kind.startswith(HISTOGRAM_PREFIX) else _encode_scalars(table)


def encode_incidents(incidents: Iterable[Incident]) -> bytes:
    return b"".join(encode_text("incidents", _wrapped(str(incident))) for incident in incidents)


def encode_text(tag: str, text: str) -> bytes:
    summary = summary_pb2.Summary()
    value = summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = types_pb2.DT_STRING
    # The Text tab renders Markdown, except inside <pre>.
    value.tensor.string_val.append(_utf8(f"<pre>{html.escape(text)}</pre>"))
    return summary.SerializeToString()


def _wrapped(text: str) -> str:
    return re.sub(r"([.:]) (?=[A-Z])", "\\1\n", text)


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _row_keys(table: Table) -> Ints:
    absent = np.full(len(table), -1)
    return np.array([table.keys.get(key, absent) for key in ("vpp_stage", "micro_step", "call", "head")], np.int64)


def _row_tags(kind: str, names: Iterable[str], keys: Ints) -> list[str]:
    if kind == "scalars":
        return list(names)
    suffix = kind_of(kind).suffix
    return list(map(_row_tag, (name + suffix for name in names), *keys.tolist()))


@lru_cache(maxsize=2**18)
def _row_tag(name: str, stage: int, micro_step: int, call: int, head: int) -> str:
    return (
        f"vp{stage}:{name}"
        + (f":micro{micro_step}" if micro_step >= 0 else "")
        + (f":call{call}" if call > 0 else "")
        + (f":head{head}" if head >= 0 else "")
    )


@lru_cache(maxsize=2**18)
def _zero_scalar(tag: str) -> bytes:
    """A summary of one scalar, whose value is its last four bytes."""
    return summary_pb2.Summary(value=[summary_pb2.Summary.Value(tag=_utf8(tag), simple_value=0.0)]).SerializeToString()


@lru_cache(maxsize=128)
def _scalar_layout(kind: str, names: tuple[str, ...], keys: bytes, ops: tuple[str, ...]) -> tuple[bytes, Ints]:
    """A summary of zeros, and where each of its scalars ends. Most steps have the same rows as the last."""
    tags = _row_tags(kind, names, np.frombuffer(keys, np.int64).reshape(4, -1))
    endings = ["" if kind == "scalars" else f"/{op}" for op in ops]
    scalars = [_zero_scalar(tag + ending) for ending in endings for tag in tags]
    return b"".join(scalars), np.cumsum([len(scalar) for scalar in scalars])


def _encode_scalars(table: Table) -> bytes:
    if not (len(table) and table.values):
        return b""
    zeros, ends = _scalar_layout(table.kind, tuple(table.name), _row_keys(table).tobytes(), tuple(table.values))
    values = np.concatenate(list(table.values.values()))
    # TensorBoard holds float32; a larger finite value must not turn into an Inf that never happened.
    values = np.where(np.isinf(values), values, np.clip(values, -FLOAT32_MAX, FLOAT32_MAX))
    encoded = np.frombuffer(bytearray(zeros), np.uint8)
    at_every_byte = np.ndarray(len(encoded) - 3, "<f4", encoded, strides=(1,))
    at_every_byte[ends - 4] = values
    if table.missing:
        gone = np.concatenate([table.missing.get(op, np.zeros(len(table), bool)) for op in table.values])
        encoded = encoded[np.repeat(~gone, np.diff(ends, prepend=0))]
    return encoded.tobytes()


def _encode_histograms(table: Table) -> bytes:
    lows, highs, nans, infs = (table.values.get(op, np.full(len(table), np.nan)) for op in _HISTOGRAM_OPS)
    histograms = table.objects["bins"]
    # One tensor may have several names.
    rows = {id(pairs): row for row, pairs in enumerate(histograms) if len(pairs)}
    distinct = list(rows.values())
    protos = dict(zip(rows, histogram_protos(list(histograms[distinct]), lows[distinct], highs[distinct]), strict=True))
    summary, kind = summary_pb2.Summary(), table.kind.removeprefix(HISTOGRAM_PREFIX)
    tags = _row_tags(table.kind, table.name, _row_keys(table))
    for tag, pairs, *counts in zip(tags, histograms, nans.tolist(), infs.tolist(), strict=True):
        if len(pairs):
            summary.value.add(tag=_utf8(f"{kind}/{tag}"), histo=protos[id(pairs)])
        for op, count in zip(("nans", "infs"), counts, strict=True):
            if count > 0:
                summary.value.add(tag=_utf8(f"histogram_{op}/{kind}/{tag}"), simple_value=count)
    return summary.SerializeToString()
