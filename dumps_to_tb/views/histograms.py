"""One layer's histograms over the steps, on an axis of signed magnitudes that fits them all."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from dumps_to_tb.index.snapshot import Range, Snapshot
from dumps_to_tb.views.numbers import Bins, from_last_sample, rounded
from monitor.records.histogram import LAST_BIN, bin_edges, parse_bins
from monitor.records.kinds import HISTOGRAM_PREFIX
from monitor.records.table import Ints

MAX_COLUMNS = 100
_BANDS_A_SIDE = 24
_SMALLEST_SHARE = 0.01
"""So many of a histogram's values may lie below the axis's least magnitude, in the band around zero."""


def histograms(rows: Snapshot, kind: str, layer: str, rank: int, steps: Range) -> dict[str, Any] | None:
    """`counts` has a row for each band between two of the rising `edges`. A column adds up those of its steps."""
    if layer not in rows.layers.get(HISTOGRAM_PREFIX + kind, ()):
        return None
    steps = from_last_sample(rows.recorded_steps(HISTOGRAM_PREFIX + kind, (rank, rank)), steps)
    table = rows.table(HISTOGRAM_PREFIX + kind, layer, rank, steps)
    parsed: list[tuple[int, Ints]] = []
    damaged = []
    for step, text in zip(table.keys["step"].tolist(), table.objects["bins"], strict=True):
        try:
            parsed.append((step, parse_bins(text.strip())))
        except ValueError:
            damaged.append(step)
    if not parsed and not damaged:
        return None
    at = np.array([step for step, _ in parsed], np.int64)
    columns = Bins.over(at, steps, MAX_COLUMNS)
    bins, counts = np.concatenate([pairs for _, pairs in parsed] or [np.empty((0, 2), np.int64)]).T
    column = np.repeat(columns.of(at), [len(pairs) for _, pairs in parsed])
    least = max(_least_magnitude(np.abs(bins), counts, column, columns.count), 2)  # bin 1 begins at zero
    width = max(math.ceil((int(np.abs(bins).max(initial=least)) - least + 1) / _BANDS_A_SIDE), 1)
    bands = np.sign(bins) * np.maximum((np.abs(bins) - least) // width + 1, 0)
    low, high = int(bands.min(initial=0)), int(bands.max(initial=0))
    grid = np.zeros((high - low + 1, columns.count), np.int64)
    np.add.at(grid, (bands - low, column), counts)
    inner = bin_edges(np.minimum(least - 1 + width * np.arange(max(-low, high) + 1), LAST_BIN))[1]
    below = -inner[: 1 - low][::-1] if (bins < 0).any() else [0.0]
    recorded = np.full(columns.count, -1)
    np.maximum.at(recorded, columns.of(at), at)
    return {
        "columns": asdict(columns),
        "step": [None if step < 0 else step for step in recorded.tolist()],
        "edges": rounded(np.concatenate([below, inner[: high + 1]])).tolist(),
        "counts": grid.tolist(),
        "damaged": damaged[:10],
    }


def _least_magnitude(magnitudes: Ints, counts: Ints, column: Ints, columns: int) -> int:
    totals = np.zeros((columns, LAST_BIN + 1))
    np.add.at(totals, (column, magnitudes), counts)
    below = totals[:, 1:].cumsum(axis=1)
    below = below[below[:, -1] > 0]
    return int((below > _SMALLEST_SHARE * below[:, -1:]).argmax(axis=1).min()) + 1 if len(below) else 1
