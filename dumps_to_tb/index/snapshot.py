"""A run's rows at one moment, for queries. Steps that a later launch ran again are left out."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dumps_to_tb.database import columns, parquet
from dumps_to_tb.discovery import Launch
from dumps_to_tb.index.manifest import Manifest
from dumps_to_tb.index.segments import KEYS, Segment, Span, op_column
from monitor.records.kinds import HISTOGRAM_PREFIX, kind_of
from monitor.records.table import Ints, Table, object_column

T = TypeVar("T")
Range = tuple[int, int]
"""First and last, inclusive."""
ALL: Range = (0, 2**62)

_REMEMBERED = 64
_LAUNCHES = 2**32
"""More than a directory has."""


class Snapshot:
    def __init__(self, cache: Path, manifest: Manifest, launches: dict[int, list[Launch]], problems: list[str]) -> None:
        """`launches` are by the number of their directory."""
        self.problems = problems
        self.layers = dict(manifest.layers)
        """By kind, in the order of their first rows."""
        self.steps: dict[int, Range] = {}
        """Of each rank that has rows."""
        self.row_counts: dict[int, int] = defaultdict(int)
        self.last_steps: dict[tuple[Path, int], int] = {}
        """Of each launch that has rows, by its directory and number."""
        self._cache = cache
        self._segments = dict(manifest.segments)
        self._foreign: set[tuple[int, int]] = set()
        """The launches of other runs that were appended to the same directories."""
        self._remembered: dict[Hashable, Any] = {}
        self._lock = threading.Lock()
        self._standing = self._survey(launches)

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in self._segments if any(self._spans(kind))]

    @property
    def is_intact(self) -> bool:
        return all(segment.is_in(self._cache) for segments in self._segments.values() for segment in segments)

    def has_micro_steps(self, kind: str) -> bool:
        return any(segment.has_micro_steps for segment in self._segments.get(kind, ()))

    def ops(self, kind: str) -> list[str]:
        found = dict.fromkeys(op for segment in self._segments.get(kind, ()) for op in segment.ops)
        return list(found or kind_of(kind).values)

    def count(self, kind: str, ranks: Range) -> int:
        return sum(span.rows for span in self._spans(kind) if ranks[0] <= span.rank <= ranks[1])

    def rows(self, kind: str, ops: Sequence[str], ranks: Range = ALL, steps: Range = ALL) -> str:
        """SQL for a table of `segments.KEYS`, the ops as `value0`, `value1` and so on, and a histogram's `bins`."""
        alike: dict[tuple[str, ...], list[Segment]] = defaultdict(list)
        for segment in self._segments.get(kind, ()):
            if any(_overlaps(span, ranks, steps) for span in segment.spans):
                alike[segment.ops].append(segment)
        keys = [*KEYS, "bins"] if kind.startswith(HISTOGRAM_PREFIX) else list(KEYS)

        def select(cells: list[str], own: Sequence[str]) -> str:
            values = [f"{op_column(op) if op in own else 'NULL::DOUBLE'} AS value{n}" for n, op in enumerate(ops)]
            return "SELECT " + ", ".join(cells + values)

        if not alike:
            blanks = [f"{'0' if key not in ('layer', 'bins') else repr('')} AS {key}" for key in keys]
            return f"({select(blanks, ())} WHERE false)"
        tests = [f"{key} BETWEEN {r[0]} AND {r[1]}" for key, r in (("rank", ranks), ("step", steps)) if r != ALL]
        where = " AND ".join([*tests, *self._standing]) or "true"
        parts = [
            f"{select(keys, own)} FROM {parquet(self._cache / one.name for one in segments)} WHERE {where}"
            for own, segments in alike.items()
        ]
        return f"({' UNION ALL '.join(parts)})"

    def recorded_steps(self, kind: str, ranks: Range) -> Ints:
        """Rising."""
        query = f"SELECT DISTINCT step FROM {self.rows(kind, [], ranks)} ORDER BY step"
        return self.remembered(query, lambda: columns(query)["step"].astype(np.int64))

    def table(self, kind: str, layer: str, rank: int, steps: Range = ALL) -> Table:
        """One layer's rows in step order. A histogram's `bins` are still text."""
        ops, is_histogram = self.ops(kind), kind.startswith(HISTOGRAM_PREFIX)
        wanted = ", ".join(["step", *(f"value{number}" for number in range(len(ops))), *["bins"] * is_histogram])
        rows = self.rows(kind, ops, (rank, rank), steps)
        found = columns(f"SELECT {wanted} FROM {rows} WHERE layer = ? ORDER BY step, micro_step, call", [layer])
        step = found["step"].astype(np.int64)
        values = {op: found[f"value{number}"] for number, op in enumerate(ops)}
        # Another rank or launch may have had more ops.
        values = {op: column for op, column in values.items() if np.ma.count(column)}
        return Table(
            kind,
            object_column([layer] * len(step)),
            {"vpp_stage": np.zeros_like(step), "step": step},
            {op: np.ma.filled(column, np.nan) for op, column in values.items()},
            {op: np.ma.getmaskarray(column) for op, column in values.items() if np.ma.is_masked(column)},
            {"bins": found["bins"]} if is_histogram else {},
        )

    def remembered(self, key: Hashable, derive: Callable[[], T]) -> T:
        """`derive()`, unless it was lately done for this snapshot."""
        with self._lock:
            if key in self._remembered:
                return self._remembered[key]
        derived = derive()
        with self._lock:
            self._remembered[key] = derived
            if len(self._remembered) > _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
        return derived

    def _spans(self, kind: str) -> Iterator[Span]:
        return (span for one in self._segments.get(kind, ()) for span in one.spans if span[:2] not in self._foreign)

    def _survey(self, launches: dict[int, list[Launch]]) -> list[str]:
        """Fills in the totals, and returns the tests that a row passes unless it is superseded or another run's."""
        extents: dict[tuple[int, int], Range] = {}
        counts: dict[tuple[int, int], int] = defaultdict(int)
        for kind in self._segments:
            for directory, number, _, first, last, rows in self._spans(kind):
                extents[directory, number] = _joined(extents.get((directory, number)), (first, last))
                counts[directory, number] += rows
        owners = {}
        superseded: dict[Range, list[int]] = defaultdict(list)
        for (directory, number), extent in extents.items():
            owner = next((one for one in launches[directory] if one.owns_rows_of(number)), None)
            if owner is None:
                self._foreign.add((directory, number))
                superseded[ALL].append(directory * _LAUNCHES + number)
                continue
            owners[directory, number] = owner
            rank, key = owner.directory.rank, (owner.directory.path, owner.number)
            self.row_counts[rank] += counts[directory, number]
            self.steps[rank] = _joined(self.steps.get(rank), extent)
            self.last_steps[key] = max(self.last_steps.get(key, 0), extent[1])
        by_rank: dict[int, list[Launch]] = defaultdict(list)
        for launch in sorted((launch for own in launches.values() for launch in own), key=Launch.order):
            by_rank[launch.directory.rank].append(launch)
        for (directory, number), owner in owners.items():
            siblings, (first, last) = by_rank[owner.directory.rank], extents[directory, number]
            for later in siblings[siblings.index(owner) + 1 :]:
                end = self.last_steps.get((later.directory.path, later.number), -1)
                if later.first_step <= last and first <= end:
                    superseded[later.first_step, min(end, last)].append(directory * _LAUNCHES + number)
        origin = f"directory::BIGINT * {_LAUNCHES} + launch"
        return [
            f"NOT (step BETWEEN {first} AND {last} AND {origin} IN ({', '.join(map(str, origins))}))"
            for (first, last), origins in superseded.items()
        ]


def _joined(known: Range | None, more: Range) -> Range:
    return (min(known[0], more[0]), max(known[1], more[1])) if known else more


def _overlaps(span: Span, ranks: Range, steps: Range) -> bool:
    return ranks[0] <= span.rank <= ranks[1] and span.first <= steps[1] and steps[0] <= span.last
