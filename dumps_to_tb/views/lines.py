"""One layer over the steps: on one rank, and across all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from dumps_to_tb.database import columns
from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.index.segments import FINITE, INF, MINUS_INF, NAN, STATES, tensor_states
from dumps_to_tb.index.snapshot import ALL, Range, Snapshot
from dumps_to_tb.views.numbers import Bins, rounded, state_sql, within
from monitor.records.kinds import COUNT_OPS
from monitor.records.table import Bools, Floats, Ints, Table, object_column

MAX_POINTS = 500
_HEADLINES = ("loss", "grad_norm", "lr", "loss_scale")

Line = dict[str, Any]
"""The `low` and `high` finite value at each `step`, and by state the steps that are `non_finite`."""


def charted_ops(ops: Iterable[str]) -> list[str]:
    return [op for op in ops if op != "sampled"]


def series(table: Table, steps: Range = ALL) -> dict[str, Line]:
    """For each op of a table that holds one layer."""
    return {op: line(table, op, steps) for op in charted_ops(table.values)} if len(table) else {}


def line(table: Table, op: str, steps: Range = ALL) -> Line:
    values, states, present = _column(table, op)
    step = table.keys["step"]
    bins = Bins.over(step, steps, MAX_POINTS)
    present = present & within(step, steps)
    finite = present & (states == FINITE)
    values, at = values[finite], step[finite]
    # Halves, so that no difference overflows.
    oddness = np.abs(values / 2 - np.median(values / 2)) if len(values) else values
    order = np.lexsort((-oddness, bins.of(at)))
    starts = np.flatnonzero(np.diff(bins.of(at)[order], prepend=-1))

    def first_steps(rows: Bools) -> list[int]:
        distinct = np.unique(step[rows])
        return distinct[np.unique(bins.of(distinct), return_index=True)[1]].tolist()

    return {
        "step": at[order[starts]].tolist(),
        "low": rounded(np.minimum.reduceat(values[order], starts)).tolist(),
        "high": rounded(np.maximum.reduceat(values[order], starts)).tolist(),
        "non_finite": {name: first_steps(present & (states == state)) for state, name in enumerate(STATES) if name},
    }


def norm_holders(files: RunFiles, rank: int) -> Range | None:
    """The ranks whose gradients make up the whole model's. None where some of them did not record."""
    split = [one for one in files.descriptions if one.shards or "pipeline" in one.process.parallel]
    return (rank, rank) if not split else ALL if len(files.ranks) >= split[-1].process.world_size else None


def headlines(rows: Snapshot, rank: int, steps: Range, *, norm_from: Range | None) -> dict[str, Line]:
    """Where no gradient norm was logged, as by msprobe, the recorded gradients of `norm_from` give one."""
    logged = [name for name in _HEADLINES if name in rows.layers.get("scalars", ())]
    tables = {name: rows.table("scalars", name, rank, steps) for name in logged}
    if norm_from and "grad_norm" not in logged and "grad_reduced" in rows.kinds:
        gradients = rows.rows("grad_reduced", ["norm"], norm_from, steps)
        if norm_from == ALL:  # replicas have the same norm, and shards do not
            gradients = f"(SELECT DISTINCT step, layer, value0 FROM {gradients})"
        total = f"SELECT step, sqrt(sum(value0 * value0)) AS norm FROM {gradients} WHERE value0 IS NOT NULL"
        found = columns(f"{total} GROUP BY step ORDER BY step")
        names = object_column(["grad_norm"] * len(found["step"]))
        tables["grad_norm"] = Table("scalars", names, {"step": found["step"]}, {"value": found["norm"]})
    return {name: line(table, "value", steps) for name, table in tables.items() if "value" in table.values and table}


def spread(rows: Snapshot, kind: str, layer: str, op: str, steps: Range) -> dict[str, list[Any]]:
    """Over all ranks: the `low`, `median` and `high` finite value at each `step`, and the ranks of the extremes.

    `non_finite` has, for each point where there is one, the earliest `step` and `rank` that is not finite.
    """
    bins = Bins.over(rows.recorded_steps(kind, ALL), steps, MAX_POINTS)
    own = f"SELECT step, rank, value0 AS value, {state_sql(op)} AS state FROM {rows.rows(kind, [op], ALL, steps)}"
    finite, bad = f"FILTER (state = {FINITE})", f"FILTER (state >= {INF})"
    found = columns(
        f"SELECT min(step) AS first, min(value) {finite} AS low, max(value) {finite} AS high, "
        f"quantile_disc(value, 0.5) {finite} AS median, arg_min(rank, value) {finite} AS low_rank, "
        f"arg_max(rank, value) {finite} AS high_rank, arg_max(step, abs(value)) {finite} AS step, "
        f"min(step) {bad} AS bad_step, arg_min(rank, (step, rank)) {bad} AS bad_rank "
        f"FROM ({own} WHERE layer = ? AND value0 IS NOT NULL) GROUP BY {bins.sql('step')} ORDER BY first",
        [layer],
    )
    kept = {name: np.ma.compressed(column) for name, column in found.items()}
    places = zip(kept["bad_step"].tolist(), kept["bad_rank"].tolist(), strict=True)
    return {
        **{name: kept[name].tolist() for name in ("step", "low_rank", "high_rank")},
        **{name: rounded(kept[name]).tolist() for name in ("low", "median", "high")},
        "non_finite": [{"step": step, "rank": rank} for step, rank in places],
    }


def _column(table: Table, op: str) -> tuple[Floats, Ints, Bools]:
    """Each row's value, its state as `state_sql` gives it, and whether it has a value at all."""
    values = table.values[op]
    states = np.select([np.isnan(values), values == np.inf, values == -np.inf], [NAN, INF, MINUS_INF], FINITE)
    if op not in COUNT_OPS:
        whole = tensor_states(table)
        states = np.where((whole >= INF) | ((whole == MINUS_INF) & (states != FINITE)), whole, states)
    return values, states, ~table.missing.get(op, np.zeros(len(table), dtype=bool))
