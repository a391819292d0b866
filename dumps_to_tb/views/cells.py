"""The one row of a run that each cell of a heatmap shows: NaN before Inf before the value farthest from its median."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from dumps_to_tb.database import columns
from dumps_to_tb.index.segments import FINITE, STATES
from dumps_to_tb.index.snapshot import Range, Snapshot
from dumps_to_tb.views.numbers import rounded, state_sql
from monitor.records.table import Floats, Ints

Scale = Literal["relative", "log", "raw"]

_MEDIAN_ROWS = 250_000
"""From more rows than this, about so many are drawn for the medians."""
_LEAST_CALM_STEPS = 5
_ABOVE_ANY_NUMBER = 10_000
"""A finite value's score is a logarithm."""


@dataclass(frozen=True)
class Measure:
    kind: str
    op: str
    scale: Scale
    ranks: Range

    def level(self, value: str) -> str:
        """A finite value's place on the scale; halved where raw, so that no difference overflows."""
        return f"{value} / 2" if self.scale == "raw" else f"log10(abs(nullif({value}, 0)))"


@dataclass(frozen=True)
class Cells:
    """Those that have a record, in order."""

    cell: Ints
    value: Floats
    state: Ints
    step: Ints
    layer: Ints
    rank: Ints
    """As is `layer`, an index into the frame that `extremes` was given."""
    score: Floats


def medians(rows: Snapshot, measure: Measure, layer: str | None, trouble: int | None) -> dict[str | int, float]:
    """The median level of each layer, or of each rank in one `layer`. NaN where there is none.

    It is that of the steps before `trouble`, if there are enough: a long fault would pass for the usual.
    """
    recorded = rows.recorded_steps(measure.kind, measure.ranks)
    calm = 0 if trouble is None else int((recorded < trouble).sum())
    share = calm / len(recorded) if calm >= _LEAST_CALM_STEPS else 1
    stride = 1 if layer is not None else math.ceil(share * rows.count(measure.kind, measure.ranks) / _MEDIAN_ROWS)
    finite = f"{state_sql(measure.op)} = {FINITE}"
    drawn = f"hash(step, rank) % {stride} = 0 AND " if stride > 1 else ""
    drawn += f"step < {trouble} AND " if share < 1 else ""
    median = f"median(CASE WHEN {drawn}{finite} THEN {measure.level('value0')} END)"
    if drawn:  # a layer that is seldom recorded may not be drawn
        median = f"coalesce({median}, {measure.level('max(abs(value0)) FILTER (isfinite(value0))')})"
    key, where = ("layer", "") if layer is None else ("rank", "WHERE layer = ?")
    source = rows.rows(measure.kind, [measure.op], measure.ranks)
    query = f"SELECT {key} AS key, {median} AS median FROM {source} {where} GROUP BY key"

    def ask() -> dict[str | int, float]:
        found = columns(query, [] if layer is None else [layer])
        return dict(zip(found["key"].tolist(), np.ma.filled(found["median"], np.nan).tolist(), strict=True))

    return rows.remembered((query, layer), ask)


def extremes(
    rows: Snapshot, measure: Measure, steps: Range, cell: str, layers: pd.DataFrame, ranks: pd.DataFrame
) -> Cells:
    """`layers` and `ranks` have a column `layer` or `rank`, and one of them has `centre`.

    `cell` is SQL over the step, the columns of `layers`, and `rank_index`.
    """
    level, span = measure.level("value0"), steps[1] - steps[0] + 1
    # On a logarithmic scale a zero counts as a tenfold drop: it shows, yet cannot hide a larger spike.
    oddness = f"ln(abs({level} - centre) + 1e-320)" if measure.scale == "raw" else f"abs({level} - centre)"
    # Of several that are not finite, the first is nearest to the cause.
    lateness = f"(step - {steps[0]} + layer_index / {len(layers)}) / {span}"
    source = rows.rows(measure.kind, [measure.op], measure.ranks, steps)
    first, last = ranks["rank"].iloc[[0, -1]]
    if "centre" in ranks or last - first >= len(ranks):
        source += " JOIN ranks USING (rank)"
    else:  # a third faster
        source = f"(SELECT *, rank::BIGINT - {first} AS rank_index FROM {source})"
    only = "AND layer = ?" if len(layers) == 1 else ""
    found = columns(
        "SELECT cell, max(score) AS score, arg_max(value0, score) AS value, arg_max(step, score) AS step, "
        "arg_max(origin, score) AS origin FROM ("
        f"  SELECT {state_sql(measure.op)} AS shown, {cell} AS cell, value0, step, "
        f"    (rank_index * {len(layers)} + layer_index) * {len(STATES)} + shown AS origin, "
        f"    CASE WHEN shown = {FINITE} THEN coalesce({oddness}, 1) "
        f"    ELSE shown::DOUBLE * {_ABOVE_ANY_NUMBER} - {lateness} END AS score "
        f"  FROM {source} JOIN layers USING (layer) WHERE value0 IS NOT NULL {only}"
        ") GROUP BY cell ORDER BY cell",
        layers["layer"].tolist() if only else [],
        layers=layers.assign(layer_index=np.arange(len(layers))),
        ranks=ranks.assign(rank_index=np.arange(len(ranks))),
    )
    place, state = np.divmod(found["origin"].astype(np.int64), len(STATES))
    rank, layer = np.divmod(place, len(layers))
    return Cells(found["cell"].astype(np.int64), found["value"], state, found["step"], layer, rank, found["score"])


def shades(cells: Cells, centres: Floats, scale: Scale) -> tuple[Floats, list[float] | None]:
    """From 0 to 1 between two limits; NaN for what has no place on the scale. `centres` has one for each cell."""
    finite = cells.state == FINITE
    if scale == "raw":
        levels = np.where(finite, cells.value, np.nan)
    else:
        levels = np.log10(np.abs(cells.value), out=np.full(len(finite), np.nan), where=finite & (cells.value != 0))
    if scale == "relative":
        levels -= np.where(np.isnan(centres), levels, centres)
    if np.isnan(levels).all():
        return levels, None
    low, high = float(np.nanmin(levels)), float(np.nanmax(levels))
    if scale == "relative":
        # Tenfold saturates, or one blow-up would bleach its own early signs; a floor keeps ordinary noise pale.
        high = min(max(-low, high, math.log10(3)), 1.0)
        low = -high
    shade = np.clip((levels / 2 - low / 2) / (high / 2 - low / 2), 0, 1) if high / 2 > low / 2 else levels * 0 + 0.5
    return shade, rounded(np.array([low, high]) if scale == "raw" else 10.0 ** np.minimum([low, high], 308)).tolist()
