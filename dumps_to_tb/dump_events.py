"""Converts a dump, or grad_probe's output, to event files: `<output>/rank<r>/<kind>/events.out.tfevents.*`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from tensorboard.compat.proto import summary_pb2

from dumps_to_tb.dump_files import DumpFiles, Place, read_or_note
from dumps_to_tb.event_directory import replace_events
from dumps_to_tb.report.dump import incidents_in
from dumps_to_tb.text import printable
from monitor.messages import InputError, warn
from monitor.records.dump import STATISTICS, Entry, Leaf
from monitor.records.dump_reader import DumpPart
from monitor.records.event_writer import encode_incidents, encode_table, encode_text
from monitor.records.grad_probe_reader import KIND, SUMMARY_FILE, element_count, interval, read_summary
from monitor.records.histogram import LAST_BIN, MANTISSA_SHIFT
from monitor.records.kinds import HISTOGRAM_PREFIX
from monitor.records.table import Table, object_column

MAX_LISTED_CALLS = 2000
"""In the text of one step. TensorBoard renders all of it at once."""
_ENTRIES_PER_EVENT = 1000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def dump_kind(files: DumpFiles) -> str:
    return KIND if SUMMARY_FILE.fullmatch(files.places[0].path.name) else "dump"


def convert_dump(files: DumpFiles, target: Path) -> None:
    kind = dump_kind(files)
    encode = _probe_summaries if kind == KIND else _dump_summaries
    real = Path(os.path.realpath(target))
    for place in files.places:
        directory = Path(os.path.realpath(place.path.parent))
        if real.is_relative_to(directory) or real / f"rank{place.rank}" == directory:
            raise InputError(f"The output would go into {directory}, which is part of the dump. Choose another.")
    problems: list[str] = []
    converted: set[Place] = set()
    for rank in files.ranks:
        places = [place for place in files.places if place.rank == rank]
        summaries = _summaries(places, encode, problems, converted)
        # A time that never changes lets a second conversion add to the first.
        replace_events(target / f"rank{rank}" / kind, summaries, _started_at(places))
    if not converted:
        raise InputError(problems[0] if problems else f"{files.root} holds no entries, so there is nothing to convert.")
    for problem in problems:
        warn(problem)


def _started_at(places: list[Place]) -> float:
    return next((place.path.stat().st_mtime for place in places if place.path.exists()), 0.0)


def _summaries(
    places: list[Place], encode: Callable[[Place, list[str]], Iterator[bytes]], problems: list[str], done: set[Place]
) -> Iterator[tuple[int, bytes]]:
    for place in places:
        for summary in filter(None, encode(place, problems)):
            done.add(place)
            yield place.step, summary


def _dump_summaries(place: Place, problems: list[str]) -> Iterator[bytes]:
    part = read_or_note(place, problems)
    if part is None or not part.entries:
        return
    for start in range(0, len(part.entries), _ENTRIES_PER_EVENT):
        entries = part.entries[start : start + _ENTRIES_PER_EVENT]
        leaves = {f"{e.name}.{leaf.slot}": leaf for e in entries for leaf in e.leaves() if leaf.is_tensor}
        yield encode_table(_statistics(leaves))
        yield b"".join(_histogram(part, name, leaf, problems) for name, leaf in leaves.items())
    yield _text("calls", _listing(part.entries)) + encode_incidents(incidents_in(place, part))


def _statistics(leaves: dict[str, Leaf]) -> Table:
    columns = {key.lower(): [leaf.number(key) for leaf in leaves.values()] for key in STATISTICS}
    values = {op: np.array(column, np.float64) for op, column in columns.items()}
    missing = {op: np.array([value is None for value in column], bool) for op, column in columns.items()}
    return Table("dump", object_column(list(leaves)), {"vpp_stage": np.zeros(len(leaves), np.int64)}, values, missing)


def _histogram(part: DumpPart, name: str, leaf: Leaf, problems: list[str]) -> bytes:
    try:
        values = part.tensor(leaf)
    except InputError as error:
        problems.append(str(error))
        return b""
    if values is None:
        return b""
    values = np.abs(values) if np.iscomplexobj(values) else values
    finite = values[np.isfinite(values)]
    if not finite.size:
        return b""
    finite = (np.clip(finite, -_FLOAT32_MAX, _FLOAT32_MAX) if finite.itemsize > 4 else finite).astype(np.float32)
    bins = ((np.abs(finite).view(np.int32) >> MANTISSA_SHIFT) + 1) * np.sign(finite).astype(np.int32)
    counts = np.bincount(bins + LAST_BIN)
    pairs = np.column_stack((np.flatnonzero(counts) - LAST_BIN, counts[counts > 0]))
    extremes = {"min": np.array([finite.min()], np.float64), "max": np.array([finite.max()], np.float64)}
    keys, objects = {"vpp_stage": np.zeros(1, np.int64)}, {"bins": object_column([pairs])}
    return encode_table(Table(f"{HISTOGRAM_PREFIX}dump", object_column([name]), keys, extremes, {}, objects))


def _listing(entries: list[Entry]) -> Iterator[str]:
    for entry in entries[:MAX_LISTED_CALLS]:
        yield f"{entry.name}  {entry.source or ''}".rstrip()
        for leaf in entry.leaves():
            if leaf.is_tensor:
                yield f"    {leaf.slot}  {leaf.dtype}{list(leaf.shape)}  {leaf.get('md5') or ''}".rstrip()
    if len(entries) > MAX_LISTED_CALLS:
        yield f"... and {len(entries) - MAX_LISTED_CALLS} more entries"


def _text(tag: str, lines: Iterable[str]) -> bytes:
    return encode_text(tag, "\n".join(map(printable, lines)))


def _probe_summaries(place: Place, problems: list[str]) -> Iterator[bytes]:
    try:
        table = read_summary(place.path, place.step)
    except InputError as error:
        problems.append(str(error))
        return
    rows = table.to_dicts()
    lines = (f"{row['name']}  {row['shape']}  {row.get('md5', '')}".rstrip() for row in rows)
    yield encode_table(table) + b"".join(map(_shares_as_histogram, rows)) + _text("parameters", lines)


def _shares_as_histogram(row: dict) -> bytes:
    """The outer intervals, which have no end, stop at the gradient's extremes."""
    low, high = row["min"], row["max"]
    shares = sorted((bounds[1], share) for title, share in row.items() if (bounds := interval(title)) and share)
    count = element_count(row["shape"])
    if not shares or None in (low, high) or not math.isfinite(low + high + count + sum(s for _, s in shares)):
        return b""
    starts = sorted(bounds[0] for title in row if (bounds := interval(title)))
    buckets = {min(start, high): 0.0 for start in starts if low < start < high}  # those that hold nothing
    buckets |= {max(min(end, high), low): float(round(share * count)) for end, share in shares}
    summary = summary_pb2.Summary()
    proto = summary.value.add(tag=f"{KIND}/vp0:{printable(row['name'])}").histo
    proto.min, proto.max, proto.num = low, high, sum(buckets.values())
    proto.bucket_limit.extend(sorted(buckets))
    proto.bucket.extend(buckets[limit] for limit in sorted(buckets))
    return summary.SerializeToString()
