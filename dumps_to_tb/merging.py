"""Makes one row of the rows that several ranks have for one name and step."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from dumps_to_tb.tables import row_groups
from monitor.records.kinds import HISTOGRAM_PREFIX
from monitor.records.msprobe_rows import COMMUNICATION
from monitor.records.table import Floats, Ints, Table, object_column

_FROM_OWN_BATCH = {
    *("actv", "actv_grad", "grad_unreduced", COMMUNICATION),
    *("attention_hook", "attention_head", "moe_router_logit_hook", "expert_load", "scalars"),
}
"""Kinds that differ between ranks by design. The others describe what every rank has a replica of."""

_REDUCTIONS: dict[str, tuple[np.ufunc, float]] = {
    "norm": (np.hypot, 0.0),
    "min": (np.minimum, np.inf),
    "max": (np.maximum, -np.inf),
    "max_logit": (np.maximum, -np.inf),
    "nans": (np.add, 0.0),
    "infs": (np.add, 0.0),
    "tokens": (np.add, 0.0),
}
"""How parts combine, and what a missing part counts as. Any other op is a mean, weighted by size."""


def merged(table: Table) -> Table:
    """`table` holds the rows of all ranks, the lowest rank first within each step."""
    if not len(table):
        return table
    groups = row_groups(table)
    starts = np.flatnonzero(np.diff(np.sort(groups), prepend=-1))
    if table.kind.removeprefix(HISTOGRAM_PREFIX) in _FROM_OWN_BATCH:
        return _combined(table.take(np.argsort(groups, kind="stable")), starts)
    return table.take(np.lexsort((-_badness(table), groups))[starts])


def _badness(table: Table) -> Ints:
    """2 for a row that shows a NaN, 1 for an Inf, else 0."""
    badness = np.zeros(len(table), np.int64)
    for op, values in table.values.items():
        nan = values > 0 if op == "nans" else np.isnan(values) & ~table.missing.get(op, np.False_)
        infinite = values > 0 if op == "infs" else np.isinf(values)
        badness = np.maximum(badness, np.where(nan, 2, infinite))
    return badness


def _combined(table: Table, starts: Ints) -> Table:
    sizes = _sizes(table)
    values, missing = {}, {}
    for op, column in table.values.items():
        gone = table.missing.get(op, np.zeros(len(table), bool))
        with np.errstate(all="ignore"):
            if op in _REDUCTIONS:
                reduction, neutral = _REDUCTIONS[op]
                values[op] = reduction.reduceat(np.where(gone, neutral, column), starts)
                if op == "norm":  # hypot(inf, nan) is inf, but the norm of the whole is NaN.
                    values[op][np.logical_or.reduceat(np.isnan(column) & ~gone, starts)] = np.nan
            else:
                values[op] = _weighted_mean(column, np.where(gone, 0.0, sizes), starts)
        if (none := np.logical_and.reduceat(gone, starts)).any():
            values[op][none], missing[op] = np.nan, none
    first = table.take(starts)
    objects = dict(first.objects)
    if "bins" in objects:
        objects["bins"] = object_column([_added_bins(part) for part in np.split(table.objects["bins"], starts[1:])])
    return replace(first, values=values, missing=missing, objects=objects)


def _weighted_mean(column: Floats, weights: Floats, starts: Ints) -> Floats:
    total = np.add.reduceat(np.where(weights > 0, column * weights, 0.0), starts)
    low, high = np.minimum.reduceat(column, starts), np.maximum.reduceat(column, starts)
    # Equal values, such as a learning rate, stay exact.
    return np.where(low == high, low, total / np.add.reduceat(weights, starts))


def _sizes(table: Table) -> Floats:
    if "shape" not in table.objects:
        return np.ones(len(table))
    codes, shapes = pd.factorize(table.objects["shape"])
    return np.array([math.prod(map(float, re.findall(r"\d+", shape))) for shape in shapes], dtype=np.float64)[codes]


def _added_bins(parts: np.ndarray) -> Ints:
    bins, counts = np.concatenate(list(parts)).T
    distinct, where = np.unique(bins, return_inverse=True)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, where, counts)
    return np.column_stack([distinct, totals])
