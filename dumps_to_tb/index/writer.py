"""Writes tables as new segments: one for each kind and set of ops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from dumps_to_tb.index.segments import KEYS, OP_PREFIX, Segment, Span, new_path, tensor_states
from dumps_to_tb.layers import label
from monitor.records.kinds import COUNT_OPS
from monitor.records.table import Ints, Table


class SegmentWriter:
    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._drafts: dict[tuple[str, ...], _Draft] = {}

    def add(self, table: Table, name_codes: Ints | None = None) -> None:
        """Its keys include `rank` and `directory`, and `bins` are text. `name_codes` are equal where the names are."""
        if len(table):
            key = (table.kind, *table.values)
            layers, codes = _layers(table, pd.factorize(table.name)[0] if name_codes is None else name_codes)
            rows = _stored(table, pa.DictionaryArray.from_arrays(codes, pa.array(layers, pa.string()), safe=False))
            if key not in self._drafts:
                self._drafts[key] = _Draft(new_path(self._cache), rows.schema, "micro_step" in table.keys)
            self._drafts[key].add(rows, layers, list(_spans(table)))

    def finish(self) -> list[tuple[Segment, list[str]]]:
        """Each with its layers, in the order of their first rows."""
        for draft in self._drafts.values():
            draft.file.close()
        return [
            (Segment.at(draft.path, kind, ops, draft.spans.values(), draft.has_micro_steps), list(draft.layers))
            for (kind, *ops), draft in self._drafts.items()
        ]

    def discard(self) -> None:
        for draft in self._drafts.values():
            with suppress(OSError):
                draft.file.close()
            draft.path.unlink(missing_ok=True)


@contextmanager
def writing(cache: Path) -> Iterator[SegmentWriter]:
    """Leaves nothing behind if it fails, as on a full disk."""
    writer = SegmentWriter(cache)
    try:
        yield writer
    except BaseException:
        writer.discard()
        raise


class _Draft:
    def __init__(self, path: Path, schema: pa.Schema, has_micro_steps: bool) -> None:
        self.path, self.has_micro_steps = path, has_micro_steps
        self.layers: dict[str, None] = {}
        self.spans: dict[tuple[int, int], Span] = {}
        # Measured numbers neither repeat nor compress.
        self.file = ParquetWriter(
            path,
            schema,
            compression="none",
            use_dictionary=[*KEYS, *(OP_PREFIX + op for op in COUNT_OPS)],
            write_statistics=["rank", "step"],
            store_schema=False,
        )

    def add(self, rows: pa.Table, layers: list[str], spans: list[Span]) -> None:
        self.file.write_table(rows)
        self.layers |= dict.fromkeys(layers)
        for span in spans:
            self.spans[span[:2]] = self.spans[span[:2]].joined(span) if span[:2] in self.spans else span


def _layers(table: Table, codes: Ints) -> tuple[list[str], np.ndarray]:
    """In the order of their first rows, and each row's index into them."""
    stage, head = table.keys["vpp_stage"], table.keys.get("head", np.broadcast_to(-1, len(table)))
    for column in (stage, head):
        if column.min() != column.max():
            own, distinct = pd.factorize(column)
            codes = pd.factorize(codes.astype(np.int64) * len(distinct) + own)[0]
    firsts = np.full(codes.max() + 1, len(table))
    np.minimum.at(firsts, codes, np.arange(len(table)))
    rows = np.sort(firsts[firsts < len(table)])
    numbers: dict[str, int] = {}  # two spellings may give one label
    texts = map(label, stage[rows].tolist(), table.name[rows], head[rows].tolist())
    renumbered = np.zeros(len(firsts), np.int32)
    renumbered[codes[rows]] = [numbers.setdefault(text, len(numbers)) for text in texts]
    return list(numbers), renumbered[codes]


def _stored(table: Table, layer: pa.Array) -> pa.Table:
    zeros = np.zeros(len(table), np.int64)
    columns = {"layer": layer} | {key: pa.array(table.keys[key].astype(np.int32)) for key in ("rank", "directory")}
    columns |= {key: pa.array(table.keys.get(key, zeros)) for key in ("launch", "step", "micro_step", "call")}
    columns["state"] = pa.array(tensor_states(table))
    columns |= {OP_PREFIX + op: pa.array(values, mask=table.missing.get(op)) for op, values in table.values.items()}
    if "bins" in table.objects:
        columns["bins"] = pa.array(table.objects["bins"], pa.string())
    fields = [pa.field(title, column.type, nullable=title not in KEYS) for title, column in columns.items()]
    return pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))


def _spans(table: Table) -> Iterator[Span]:
    """One for each stretch of rows from one launch."""
    directory, rank, step = (table.keys[key] for key in ("directory", "rank", "step"))
    launch = table.keys.get("launch", np.broadcast_to(0, len(table)))
    starts = np.flatnonzero(np.r_[True, (directory[1:] != directory[:-1]) | (launch[1:] != launch[:-1])])
    first, last = np.minimum.reduceat(step, starts), np.maximum.reduceat(step, starts)
    columns = (directory[starts], launch[starts], rank[starts], first, last, np.diff(starts, append=len(table)))
    return map(Span, *(column.tolist() for column in columns))
