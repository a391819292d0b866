"""Joins and splits tables."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
import pandas as pd

from monitor.records.table import StepRecord, Table

_ABSENT_KEY = {"micro_step": -1, "head": -1}


def concatenate(tables: Sequence[Table]) -> Table:
    """The columns may differ: a value that a table lacks is missing, and a `micro_step` that it lacks is -1."""
    if len(tables) == 1:
        return tables[0]

    def joined(part: str, column: str, fill: object, dtype: type) -> np.ndarray:
        found = (getattr(table, part).get(column) for table in tables)
        return np.concatenate(
            [np.full(len(t), fill, dtype) if c is None else c for t, c in zip(tables, found, strict=True)]
        )

    def columns(part: str) -> list[str]:
        return list(dict.fromkeys(column for table in tables for column in getattr(table, part)))

    missing = {
        op: np.concatenate([t.missing[op] if op in t.missing else np.full(len(t), op not in t.values) for t in tables])
        for op in columns("values")
        if any(op in table.missing or op not in table.values for table in tables)
    }
    return Table(
        tables[0].kind,
        np.concatenate([table.name for table in tables]),
        {key: joined("keys", key, _ABSENT_KEY.get(key, 0), np.int64) for key in columns("keys")},
        {op: joined("values", op, np.nan, np.float64) for op in columns("values")},
        missing,
        {title: joined("objects", title, "", object) for title in columns("objects")},
    )


def by_step(table: Table) -> Table:
    """Keeps the order within each step."""
    steps = table.keys["step"]
    return table if (steps[1:] >= steps[:-1]).all() else table.take(np.argsort(steps, kind="stable"))


def settled(tables: Sequence[Table]) -> Table:
    """One launch's rows in step order, without `launch`. Of a row that was written twice, the last counts."""
    table = concatenate(tables)
    keys = dict(table.keys)
    launches = keys.pop("launch", None)
    table = replace(table, keys=keys)
    if launches is not None and (launches[1:] < launches[:-1]).any():
        table = table.take(np.argsort(launches, kind="stable"))
    table = by_step(table)
    repeated = pd.Index(row_groups(table)).duplicated(keep="last")
    return table.take(~repeated) if repeated.any() else table


def row_groups(table: Table) -> np.ndarray:
    """A number for each row, rising by first appearance, that is equal where the name and all keys are."""
    groups = pd.factorize(table.name)[0]
    for column in table.keys.values():
        if len(column) and column.min() != column.max():
            codes, distinct = pd.factorize(column)
            groups = pd.factorize(groups * len(distinct) + codes)[0]
    return groups


def split_steps(table: Table) -> Iterator[tuple[int, Table]]:
    """Of a table in step order. A step has only the columns that it has values for."""
    steps = table.keys["step"]
    bounds = [0, *(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(steps)] if len(steps) else []
    for start, end in pairwise(bounds):
        part = table.take(slice(start, end))
        if part.missing:
            values = {op: v for op, v in part.values.items() if op not in part.missing or not part.missing[op].all()}
            missing = {op: gone for op, gone in part.missing.items() if op in values and gone.any()}
            part = replace(part, values=values, missing=missing)
        yield int(steps[start]), part


def join_kinds(kinds: Iterable[str], steps_of: Callable[[str], Iterator[tuple[int, Table]]]) -> Iterator[StepRecord]:
    """The scalars of a step are read last: a job that thins its files marks the step there before any row goes."""
    streams = map(steps_of, sorted(kinds, key=lambda kind: (kind == "scalars", kind)))
    for step, found in groupby(heapq.merge(*streams, key=itemgetter(0)), key=itemgetter(0)):
        yield StepRecord(step, {table.kind: table for _, table in found})
