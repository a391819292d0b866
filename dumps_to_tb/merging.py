"""Makes one row of the rows that several ranks have for one name and step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dumps_to_tb.placement import Placement, place
from dumps_to_tb.tables import row_groups
from monitor.messages import warn
from monitor.records.description import Description
from monitor.records.grad_probe_reader import element_count
from monitor.records.kinds import HISTOGRAM_PREFIX
from monitor.records.msprobe_rows import COMMUNICATION
from monitor.records.table import Bools, Floats, Ints, Objects, Table, object_column

_FROM_OWN_BATCH = {
    *("actv", "actv_grad", "grad_unreduced", COMMUNICATION),
    *("attention_hook", "attention_head", "moe_router_logit_hook", "expert_load", "scalars"),
}
"""Kinds that differ between ranks by design. The others describe replicas, or shards."""

_REDUCTIONS: dict[str, tuple[np.ufunc, float]] = {
    "norm": (np.hypot, 0.0),
    "min": (np.minimum, np.inf),
    "max": (np.maximum, -np.inf),
    "max_logit": (np.maximum, -np.inf),
    "nans": (np.add, 0.0),
    "infs": (np.add, 0.0),
    "tokens": (np.add, 0.0),
    "sampled": (np.maximum, 0.0),
}
"""How parts combine, and what a missing part counts as. Any other op is a mean, weighted by size."""


def merged(table: Table, descriptions: Sequence[Description], weights: Table | None = None) -> Table:
    """`table` has the key `rank`, the lowest first within each step. The result has `pipeline` where there is one.

    `weights` is the merged `param_origin`, for an update's ratio.
    """
    where = place(table, descriptions)
    keys = {key: column for key, column in table.keys.items() if key != "rank"}
    keys |= {"pipeline": where.pipeline} if any("pipeline" in one.process.parallel for one in descriptions) else {}
    table = replace(table, keys=keys)
    if not len(table):
        return table
    if table.kind.removeprefix(HISTOGRAM_PREFIX) in _FROM_OWN_BATCH:
        table = _once_a_batch(_with_global_heads(table, where), where)
        return _combined(*_grouped(table, _sizes(table)))
    replicas = row_groups(replace(table, keys=keys | {"part": pd.factorize(where.part)[0]}))
    worst = np.lexsort((-_badness(table), replicas))[_starts(replicas)]
    table, where = table.take(worst), where.take(worst)
    return _from_shards(table, where, weights) if where.elements.any() else table


def _starts(groups: Ints) -> Ints:
    return np.flatnonzero(np.diff(np.sort(groups), prepend=-1))


def _grouped(table: Table, sizes: Floats) -> tuple[Table, Ints, Floats]:
    groups = row_groups(table)
    order = np.argsort(groups, kind="stable")
    return table.take(order), _starts(groups), sizes[order]


def _with_global_heads(table: Table, where: Placement) -> Table:
    """Each tensor-parallel rank counts its own heads from 0."""
    if "head" not in table.keys or not where.tensor.any():
        return table
    counts = pd.Series(table.keys["head"]).groupby(pd.factorize(table.name)[0]).transform("max").to_numpy() + 1
    return replace(table, keys={**table.keys, "head": table.keys["head"] + where.tensor * counts})


def _once_a_batch(table: Table, where: Placement) -> Table:
    """Ranks that share a batch hold either shards of a tensor, or each the same."""
    if not where.tensor.any():
        return table
    rows = pd.DataFrame({"group": row_groups(table), "batch": where.batch, **table.values})
    return table.take(~rows.duplicated().to_numpy())


def _from_shards(table: Table, where: Placement, weights: Table | None) -> Table:
    groups = row_groups(table)
    order, starts = np.argsort(groups, kind="stable"), _starts(groups)
    table, where = table.take(order), where.take(order)
    whole = _combined(table, starts, np.maximum(where.elements, 1))
    shapes, is_sharded = where.whole[starts], where.elements[starts] > 0
    if "shape" in whole.objects and table.kind != "other":
        whole = replace(whole, objects={**whole.objects, "shape": np.where(is_sharded, shapes, whole.objects["shape"])})
    if "ratio" in whole.values:
        whole = _with_ratio(whole, is_sharded, weights)
    is_short = is_sharded & (np.add.reduceat(where.elements, starts) < _elements(np.where(is_sharded, shapes, "")))
    if is_short.any():
        warn(
            f"{whole.name[is_short][0]} is sharded, and some of its ranks have no {table.kind} here, so it is left out "
            f"with {is_short.sum() - 1} more rows. Record and read all ranks, or read them apart without merge_ranks."
        )
    return whole.take(~is_short)


def _with_ratio(updates: Table, is_sharded: Bools, weights: Table | None) -> Table:
    norms = np.full(len(updates), np.nan)
    if weights and "norm" in weights.values:
        own, theirs = (
            pd.MultiIndex.from_arrays([t.name, *(t.keys[key] for key in updates.keys)]) for t in (updates, weights)
        )
        norms = np.append(weights.values["norm"], np.nan)[theirs.get_indexer(own)]
    unknown = np.where(is_sharded, ~(norms > 0), updates.missing.get("ratio", False))
    with np.errstate(all="ignore"):
        ratio = np.where(is_sharded, updates.values.get("norm", np.nan) / norms, updates.values["ratio"])
    values = {**updates.values, "ratio": np.where(unknown, np.nan, ratio)}
    return replace(updates, values=values, missing={**updates.missing, "ratio": unknown})


def _badness(table: Table) -> Ints:
    """2 for a row that shows a NaN, 1 for an Inf, else 0."""
    badness = np.zeros(len(table), np.int64)
    for op, values in table.values.items():
        nan = values > 0 if op == "nans" else np.isnan(values) & ~table.missing.get(op, np.False_)
        infinite = values > 0 if op == "infs" else np.isinf(values)
        badness = np.maximum(badness, np.where(nan, 2, infinite))
    return badness


def _combined(table: Table, starts: Ints, sizes: Floats) -> Table:
    reductions = {} if table.kind == "other" else _REDUCTIONS  # each of its ops is the one share of agreeing signs
    values, missing = {}, {}
    for op, column in table.values.items():
        gone = table.missing.get(op, np.zeros(len(table), bool))
        with np.errstate(all="ignore"):
            if op in reductions:
                reduction, neutral = reductions[op]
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
    return _elements(table.objects["shape"]) if "shape" in table.objects else np.ones(len(table))


def _elements(texts: Objects) -> Floats:
    codes, shapes = pd.factorize(texts)
    return np.array(list(map(element_count, shapes)), dtype=np.float64)[codes]


def _added_bins(parts: np.ndarray) -> Ints:
    bins, counts = np.concatenate(list(parts)).T
    distinct, where = np.unique(bins, return_inverse=True)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, where, counts)
    return np.column_stack([distinct, totals])
