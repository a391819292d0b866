"""Turns tables into what charts show, as plain JSON values of bounded size.

A *layer* is a row's name, with `vp<stage>:` before it from stage 1 and `:head<h>` after it where it has a head.
Wherever rows are merged (micro-steps, calls, neighbouring steps or layers) the most extreme one stands for them all,
so that one spike or one NaN is never averaged away.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from monitor.diagnosis.tensor_rows import TensorRows
from monitor.records.incidents import Incident
from monitor.records.kinds import COUNT_OPS, HISTOGRAM_PREFIX, KINDS, is_feature, kind_of
from monitor.records.table import Bools, Floats, Ints, Table, object_column

MAX_ROWS = 400
MAX_COLUMNS = 200
MAX_POINTS = 500

Scale = Literal["relative", "log", "raw"]
Steps = tuple[int, int]
"""First and last, inclusive."""
Module = tuple[int, str]
"""Stage and path."""

ALL_STEPS: Steps = (0, 2**62)

# A row's state is an index into this; a later state hides an earlier one.
_STATES = (None, "-Inf", "Inf", "NaN")
_FINITE, _MINUS_INF, _INF, _NAN = range(len(_STATES))
_ACTIVATION = re.compile(r"(?P<module>.*)\.(?P<side>input|output)(?:_(?P<index>\d{1,9}))?", re.DOTALL)


def charted_kinds(kinds: Iterable[str]) -> list[str]:
    """The kinds that have numbers to chart, in the order of a training step."""
    present = {kind for kind in kinds if not kind.startswith(HISTOGRAM_PREFIX)}
    return [kind for kind in KINDS if kind in present] + sorted(present - KINDS.keys())


def charted_ops(table: Table) -> list[str]:
    return [op for op in table.values if op != "sampled"]


def empty_table(kind: str) -> Table:
    """For a rank that has none of a kind which others have."""
    keys = dict.fromkeys(("vpp_stage", "step"), np.empty(0, dtype=np.int64))
    return Table(kind, object_column([]), keys, dict.fromkeys(kind_of(kind).values, np.empty(0)))


def companion_kind(kind: str) -> str:
    """What to show beside a layer's rows: a value's gradient, and a gradient's value."""
    return {"actv": "actv_grad", "actv_grad": "actv", "grad_reduced": "param_origin"}.get(kind, "grad_reduced")


def step_span(tables: Iterable[Table]) -> Steps | None:
    steps = [table.keys["step"] for table in tables if len(table)]
    return (int(min(map(np.min, steps))), int(max(map(np.max, steps)))) if steps else None


def incident_place(incident: Incident) -> tuple[str, str] | None:
    """The kind and layer whose numbers show the incident."""
    kind, name = incident.evidence.get("kind"), incident.evidence.get("row", incident.name)
    if not (isinstance(kind, str) and isinstance(name, str)):
        return None
    head = incident.evidence.get("head")
    return kind, _label(incident.vpp_stage, name, head if isinstance(head, int) else -1)


def modules_called(activations: Table) -> list[Module]:
    """The execution order of a run that has no description."""
    matches = ((stage, _ACTIVATION.fullmatch(name)) for stage, name, _ in _layers(activations)[1])
    return list(dict.fromkeys((stage, match["module"]) for stage, match in matches if match))


def heatmap(
    table: Table,
    op: str,
    scale: Scale = "relative",
    *,
    order: Sequence[Module] = (),
    search: str = "",
    steps: Steps = ALL_STEPS,
    incidents: Iterable[Incident] = (),
) -> dict[str, Any]:
    """Layer by step. `search` holds words that a layer must all contain.

    A cell has a `value` (a number, `NaN`, `Inf`, `-Inf`, or None for no record), the `step` that it came from, and a
    `shade` from 0 to 1 between the two `limits`. On a logarithmic scale a zero has no shade.
    """
    codes, layers = _layers(table)
    labels = [_label(*layer) for layer in layers]
    words = search.casefold().split()
    shown = [code for code in _forward(table, layers, order) if all(w in labels[code].casefold() for w in words)]
    fold = max(1, math.ceil(len(shown) / MAX_ROWS))
    groups = [shown[start : start + fold] for start in range(0, len(shown), fold)]
    row_of = np.full(len(layers), -1)
    row_of[shown] = np.arange(len(shown)) // fold

    values, states, present = _column(table, op)
    levels, oddness = _levels(values, present & (states == _FINITE), codes, scale)
    step = table.keys["step"]
    rows = np.flatnonzero(present & (row_of[codes] >= 0) & _within(step, steps))
    bins = _Bins.over(step, rows, MAX_COLUMNS)

    def extremes(chosen: Ints, cells: Ints, count: int) -> Ints:
        worst = _is_largest(states[chosen].astype(np.float64), cells, count)
        chosen, cells = chosen[worst], cells[worst]
        oddest = _is_largest(oddness[chosen], cells, count)
        return _first_of(chosen[oddest], cells[oddest], count)

    source = extremes(rows, row_of[codes[rows]] * bins.count + bins.of(step[rows]), len(groups) * bins.count)
    if is_feature(table.kind):
        source = _held(source.reshape(len(groups), bins.count)).ravel()
    filled = source >= 0
    rows = source[filled]
    leaders = extremes(rows, row_of[codes[rows]], len(groups)).tolist()
    shades, limits = _shades(levels[rows], scale)

    def grid(cells: list[Any]) -> list[list[Any]]:
        full = np.full(len(source), None, dtype=object)
        full[filled] = cells
        return full.reshape(len(groups), bins.count).tolist()

    row_by_label = {labels[code]: int(row_of[code]) for code in shown}
    places = ((incident, incident_place(incident)) for incident in incidents)
    return {
        "total": len(layers),
        "matched": len(shown),
        "rows": [
            {"layer": labels[codes[leader] if leader >= 0 else group[0]], "folded": len(group) - 1}
            for leader, group in zip(leaders, groups, strict=True)
        ],
        "columns": {"start": bins.start, "width": bins.width, "count": bins.count},
        "value": grid([_STATES[state] or v for state, v in zip(states[rows], _rounded(values[rows]), strict=True)]),
        "step": grid(step[rows].tolist()),
        "shade": grid([None if math.isnan(shade) else shade for shade in shades.round(3).tolist()]),
        "limits": limits,
        "marks": [
            {"step": incident.step, "row": row_by_label[place[1]], "layer": place[1]}
            for incident, place in places
            if place and place[0] == table.kind and place[1] in row_by_label
        ],
    }


def series(table: Table, layer: str, steps: Steps = ALL_STEPS) -> dict[str, dict[str, Any]]:
    """For each op of one layer: the `low` and `high` finite value at each `step`, and the steps that are not finite.

    Empty where the table has no such layer.
    """
    codes, layers = _layers(table)
    table = table.take(np.isin(codes, [code for code, key in enumerate(layers) if _label(*key) == layer]))
    return {op: _line(table, op, steps) for op in charted_ops(table)} if len(table) else {}


def _line(table: Table, op: str, steps: Steps) -> dict[str, Any]:
    values, states, present = _column(table, op)
    step = table.keys["step"]
    present = present & _within(step, steps)
    bins = _Bins.over(step, np.flatnonzero(present), MAX_POINTS)
    finite = present & (states == _FINITE)
    oddness = _levels(values, finite, np.zeros_like(step), "raw")[1]
    points = pd.DataFrame({"value": values, "oddness": oddness})[finite].groupby(bins.of(step[finite]))

    def first_steps(rows: Bools) -> list[int]:
        distinct = np.unique(step[rows])
        return distinct[np.unique(bins.of(distinct), return_index=True)[1]].tolist()

    return {
        "step": step[points["oddness"].idxmax().to_numpy(np.int64)].tolist(),
        "low": _rounded(points["value"].min().to_numpy()),
        "high": _rounded(points["value"].max().to_numpy()),
        "non_finite": {name: first_steps(present & (states == state)) for state, name in enumerate(_STATES) if name},
    }


@dataclass(frozen=True)
class _Bins:
    """Equal runs of steps, aligned so that they stay in place while a run grows."""

    start: int
    width: int
    count: int

    @classmethod
    def over(cls, steps: Ints, shown: Ints, limit: int) -> _Bins:
        if not len(shown):
            return cls(0, 1, 0)
        first, last = int(steps[shown].min()), int(steps[shown].max())
        # What is recorded every 50 steps gets bins of 50, not 49 empty ones in between.
        stride = int(np.gcd.reduce(steps - first)) or 1
        width = stride * max(1, math.ceil((last - first) / stride / (limit - 1)))
        return cls(first - first % width, width, last // width - first // width + 1)

    def of(self, steps: Ints) -> Ints:
        return (steps - self.start) // self.width


def _within(step: Ints, steps: Steps) -> Bools:
    return (step >= steps[0]) & (step <= steps[1])


def _label(stage: int, name: str, head: int = -1) -> str:
    return (f"vp{stage}:" if stage else "") + name + (f":head{head}" if head >= 0 else "")


def _layers(table: Table) -> tuple[Ints, list[tuple[int, str, int]]]:
    """Each row's layer as an index, and the layers' stage, name and head in order of first appearance."""
    columns = (table.keys["vpp_stage"], table.name, table.keys.get("head", np.full(len(table), -1)))
    codes = np.zeros(len(table), dtype=np.int64)
    for column in columns:
        own, distinct = pd.factorize(column)
        codes = pd.factorize(codes * len(distinct) + own)[0].astype(np.int64)
    first = _first_of(np.arange(len(table)), codes, int(codes.max(initial=-1)) + 1)
    return codes, list(zip(*(column[first].tolist() for column in columns), strict=True))


def _forward(table: Table, layers: list[tuple[int, str, int]], order: Sequence[Module]) -> list[int]:
    """Indices of the layers as the forward pass meets them: a module's inputs, its parts, then its outputs."""
    spans: dict[Module, tuple[int, int]] = {}
    for position, (stage, module) in enumerate(order):
        parts = module.split(".") if module else []
        for depth in range(len(parts) + 1):
            enclosing = (stage, ".".join(parts[:depth]))
            spans[enclosing] = (spans.get(enclosing, (position,))[0], position)

    def key_of(stage: int, name: str) -> tuple[int, ...] | None:
        match = _ACTIVATION.fullmatch(name) if table.kind in ("actv", "actv_grad") else None
        module = match["module"] if match else name if (stage, name) in spans else name.rpartition(".")[0]
        if (stage, module) not in spans:
            return None
        (enters, leaves), index = spans[stage, module], int(match["index"] or 0) if match else 0
        is_output = match and match["side"] == "output"
        return (leaves, 1, -len(module), index) if is_output else (enters, 0, len(module), index)

    backward = table.kind == "actv_grad" or (table.kind == "grad_unreduced" and "micro_step" in table.keys)
    keys: dict[int, tuple[int, ...]] = {}
    key: tuple[int, ...] = ()
    for code in reversed(range(len(layers))) if backward else range(len(layers)):
        # A layer whose module was never called stays behind its neighbour.
        key = keys[code] = key_of(*layers[code][:2]) or key
    return sorted(keys, key=keys.__getitem__)


def _column(table: Table, op: str) -> tuple[Floats, Ints, Bools]:
    """Each row's value, its state, and whether it has a value at all."""
    values = table.values[op]
    states = np.select([np.isnan(values), values == np.inf, values == -np.inf], [_NAN, _INF, _MINUS_INF], _FINITE)
    if op not in COUNT_OPS and not table.values.keys().isdisjoint(("nans", "max", "mean")):
        # The tensor decides: a mask's norm is +Inf, and the share of zeros in a tensor of NaN is a harmless 0.
        tensors = TensorRows(table)
        masks = tensors.minus_inf & ("max" in table.values or "mean" in table.values)  # else the sign is unknown
        states[masks & (states != _FINITE)] = _MINUS_INF
        states[tensors.bad & ~masks] = _INF
        states[tensors.nan] = _NAN
    return values, states, ~table.missing.get(op, np.zeros(len(table), dtype=bool))


def _levels(values: Floats, finite: Bools, layer: Ints, scale: Scale) -> tuple[Floats, Floats]:
    """Each value on the scale (NaN where it has no place there), and how far it is from its layer's median."""
    if scale == "raw":
        levels = np.where(finite, values, np.nan)
    else:
        levels = np.log10(np.abs(values), out=np.full(len(values), np.nan), where=finite & (values != 0))
    halves = pd.Series(levels / 2)  # so that no sum or difference overflows
    offsets = (halves - halves.groupby(layer).transform("median")).to_numpy()
    # On a logarithmic scale a zero counts as a tenfold drop: it shows, yet cannot hide a larger spike.
    oddness = np.where(finite, np.nan_to_num(np.abs(offsets), nan=0.5), 0.0)
    return 2 * offsets if scale == "relative" else levels, oddness


def _shades(levels: Floats, scale: Scale) -> tuple[Floats, list[float] | None]:
    if np.isnan(levels).all():
        return levels, None
    low, high = float(np.nanmin(levels)), float(np.nanmax(levels))
    if scale == "relative":
        # Tenfold saturates, or one blow-up would bleach its own early signs; a floor keeps ordinary noise pale.
        high = min(max(-low, high, math.log10(1.5)), 1.0)
        low = -high
    shades = np.clip((levels / 2 - low / 2) / (high / 2 - low / 2), 0, 1) if high / 2 > low / 2 else levels * 0 + 0.5
    return shades, _rounded(np.array([low, high]) if scale == "raw" else 10.0 ** np.minimum([low, high], 308))


def _held(source: Ints) -> Ints:
    """Empty columns repeat the one before them, or what is sampled now and then would be a few hairlines."""
    recorded = np.where((source >= 0).any(axis=0), np.arange(source.shape[1]), 0)
    return source[:, np.maximum.accumulate(recorded)]


def _is_largest(scores: Floats, cells: Ints, count: int) -> Bools:
    largest = np.full(count, -np.inf)
    np.maximum.at(largest, cells, scores)
    return scores == largest[cells]


def _first_of(rows: Ints, cells: Ints, count: int) -> Ints:
    """The lowest of each cell's rows; -1 where it has none."""
    none = np.iinfo(np.int64).max
    first = np.full(count, none)
    np.minimum.at(first, cells, rows)
    return np.where(first == none, -1, first)


def _rounded(values: Floats) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
