"""One statistic by layer and step, by rank and step, or by layer and rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from dumps_to_tb.index.followed import RunState
from dumps_to_tb.index.snapshot import ALL, Range
from dumps_to_tb.layers import matching
from dumps_to_tb.views.cells import Cells, Measure, extremes, medians, shades
from dumps_to_tb.views.folding import MAX_ROWS, Folds, fold
from dumps_to_tb.views.marks import marks
from dumps_to_tb.views.numbers import Bins, from_last_sample, latest, readings
from dumps_to_tb.views.order import layers_of
from monitor.records.incidents import Incident
from monitor.records.kinds import is_feature
from monitor.records.table import Ints

MAX_COLUMNS = 200

Axes = Literal["layer-step", "rank-step", "layer-rank"]


@dataclass(frozen=True)
class Question:
    measure: Measure
    axes: Axes = "layer-step"
    steps: Range = ALL
    search: str = ""
    """Words that a layer must all contain."""
    folds: Folds = field(default_factory=Folds)
    layer: str | None = None
    """By rank and step: only this layer, instead of the most extreme of those that match."""
    step: int | None = None
    """By layer and rank: only the last recorded step up to this one, instead of the most extreme of `steps`."""


def heatmap(run: RunState, asked: Question, incidents: Sequence[Incident] = ()) -> dict[str, Any]:
    """`static/api.js` in the plugin describes the answer."""
    rows, measure = run.rows, asked.measure
    by_rank, over_ranks = asked.axes == "rank-step", asked.axes == "layer-rank"
    only = asked.layer if by_rank else None
    centres = medians(rows, measure, only, min((incident.step for incident in incidents), default=None))
    present = [text for text in layers_of(run, measure.kind) if (text in centres if only is None else text == only)]
    matched = matching(present, asked.search if only is None else "")
    folded = fold(measure.kind, () if by_rank else tuple(matched), asked.folds)
    row_of = dict.fromkeys(matched, 0) if by_rank else {t: n for n, row in enumerate(folded.rows) for t in row.layers}
    ranks = [rank for rank in run.files.ranks if measure.ranks[0] <= rank <= measure.ranks[1]]
    rank_fold = max(math.ceil(len(ranks) / (MAX_ROWS if by_rank else MAX_COLUMNS)), 1)
    rank_lines = math.ceil(len(ranks) / rank_fold)

    recorded = rows.recorded_steps(measure.kind, measure.ranks)
    step = latest(recorded, asked.step) if over_ranks and asked.step is not None else None
    is_sampled = is_feature(measure.kind)
    steps = (step, step) if step is not None else from_last_sample(recorded, asked.steps) if is_sampled else asked.steps
    bins = Bins.over(recorded, steps, MAX_COLUMNS)
    height = rank_lines if by_rank else len(folded.rows)
    columns = Bins(0, rank_fold, rank_lines) if over_ranks else bins

    layer_frame = pd.DataFrame({"layer": pd.Series(list(row_of), dtype=object), "layer_line": list(row_of.values())})
    rank_frame = pd.DataFrame({"rank": ranks})
    centred, key = (layer_frame, "layer") if only is None else (rank_frame, "rank")
    centred["centre"] = [centres.get(one, np.nan) for one in centred[key]]
    rank_cell = f"(rank_index // {rank_fold})" if rank_fold > 1 else "rank_index"
    line, column = rank_cell if by_rank else "layer_line", rank_cell if over_ranks else bins.sql("step")
    cells = _NO_CELLS
    if matched and ranks and bins.count:
        span = (max(steps[0], bins.start), min(steps[1], bins.start + bins.width * bins.count - 1))
        cells = extremes(rows, measure, span, f"{line} * {columns.count} + {column}", layer_frame, rank_frame)
    columns = columns if len(cells.cell) else Bins()
    source: Ints = np.full(height * columns.count, -1)
    source[cells.cell] = np.arange(len(cells.cell))
    source = source.reshape(height, columns.count)
    source = _held(source) if is_sampled and not over_ranks else source

    def grid(values: np.ndarray) -> list[list[Any]]:
        return np.append(values.astype(object), np.array([None]))[source].tolist()

    own_centres = centred["centre"].to_numpy(float)[cells.layer if only is None else cells.rank]
    shade, limits = shades(cells, own_centres, measure.scale)
    labels, leaders = list(row_of), _leaders(cells, source)
    if by_rank:
        groups = [ranks[start : start + rank_fold] for start in range(0, len(ranks), rank_fold)]
        described = [
            {"rank": ranks[cells.rank[leader]] if leader >= 0 else group[0], "folded": len(group) - 1}
            for leader, group in zip(leaders, groups, strict=True)
        ]
    else:
        described = [
            {"layer": labels[cells.layer[leader]] if leader >= 0 else row.layers[0], "folded": len(row.layers) - 1}
            | {"module": row.module, "parent": row.parent}
            for leader, row in zip(leaders, folded.rows, strict=True)
        ]
    rank_line = {rank: index // rank_fold for index, rank in enumerate(ranks)}
    answer: dict[str, Any] = {
        "axes": asked.axes,
        "total": len(present),
        "matched": len(matched),
        "rows": described,
        "columns": asdict(columns),
        "is_sampled": is_sampled,
        "depth": folded.depth,
        "deepest": folded.deepest,
        "value": grid(readings(cells.value, cells.state)),
        "step": grid(cells.step),
        "shade": grid(np.where(np.isnan(shade), np.array(None), shade.round(3))),
        "limits": limits,
        **marks(incidents, measure.kind, asked.axes, steps, row_of, rank_line),
    }
    if len(labels) > (1 if by_rank else height):
        answer |= {"layers": labels, "layer": grid(cells.layer)}
    if by_rank or over_ranks:
        answer |= {"ranks": ranks, "rank": grid(np.array(ranks, np.int64)[cells.rank]), "at_step": step}
    return answer | ({} if answer.get("layers") or not by_rank else {"layers": labels})


_NONE = np.empty(0, np.int64)
_NO_CELLS = Cells(_NONE, np.empty(0), _NONE, _NONE, _NONE, _NONE, np.empty(0))


def _held(source: Ints) -> Ints:
    """Empty columns repeat the one before them, or what is sampled now and then would be a few hairlines."""
    recorded = np.where((source >= 0).any(axis=0), np.arange(source.shape[1]), 0)
    return source[:, np.maximum.accumulate(recorded)]


def _leaders(cells: Cells, source: Ints) -> list[int]:
    """Each row's most extreme cell; -1 where it has none."""
    if not source.size:
        return [-1] * len(source)
    return source[np.arange(len(source)), np.append(cells.score, -np.inf)[source].argmax(axis=1)].tolist()
