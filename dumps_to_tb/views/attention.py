"""Attention by layer and head, at one step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dumps_to_tb.database import columns
from dumps_to_tb.index.followed import RunState
from dumps_to_tb.index.snapshot import ALL
from dumps_to_tb.layers import label, matching, parse
from dumps_to_tb.views.folding import MAX_ROWS
from dumps_to_tb.views.numbers import latest, readings, rounded, state_sql
from dumps_to_tb.views.order import layers_of

MAX_STEPS = 1000
MAX_HEADS = 256
_KINDS = ("attention_head", "attention_hook")
_WORST = {"entropy": "min", "max_logit": "max", "softmax_max": "max"}
"""Of a step's micro-steps and calls, the one that is nearest to a collapse is shown."""


def attention(run: RunState, rank: int, step: int | None, search: str) -> dict[str, Any]:
    """At the last sample up to `step`. Each map's `limits` are those of the whole run, so that steps compare."""
    rows, ranks = run.rows, (rank, rank)
    kind = next((kind for kind in _KINDS if len(rows.recorded_steps(kind, ranks))), None)
    if kind is None:
        return {"kind": None}
    recorded = rows.recorded_steps(kind, ranks)
    shown = latest(recorded, ALL[1] if step is None else step) or 0
    ops = [op for op in _WORST if op in rows.ops(kind)][:2]
    worst = [
        f"{_WORST[op]}(value{n}) AS value{n}, max({state_sql(op, f'value{n}')}) AS state{n}" for n, op in enumerate(ops)
    ]
    source = rows.rows(kind, ops, ranks, (shown, shown))
    found = columns(f"SELECT {', '.join(['layer', *worst])} FROM {source} GROUP BY layer")
    numbers = {text: number for number, text in enumerate(found["layer"].tolist())}
    layers = {text: parse(kind, text) for text in layers_of(run, kind) if text in numbers}
    matched = matching(dict.fromkeys(label(*layer[:2]) for layer in layers.values()), search)
    heads = sorted({layer.head for layer in layers.values()})[:MAX_HEADS]
    source_of = [[numbers.get(label(0, module, head), -1) for head in heads] for module in matched[:MAX_ROWS]]

    def grid(number: int) -> list[list[Any]]:
        values = found[f"value{number}"]
        cells = readings(np.ma.filled(values, 0.0), np.ma.filled(found[f"state{number}"], 0).astype(np.int64))
        cells[np.ma.getmaskarray(values)] = None
        return np.append(cells, np.array([None]))[np.array(source_of, np.int64)].tolist()

    return {
        "kind": kind,
        "step": shown,
        "steps": np.union1d(recorded[:: math.ceil(len(recorded) / MAX_STEPS)], [shown, recorded[-1]]).tolist(),
        "modules": matched[:MAX_ROWS],
        "matched": len(matched),
        "heads": heads,
        "maps": [{"op": op, "value": grid(n), "limits": _limits(run, kind, op, rank)} for n, op in enumerate(ops)],
    }


def _limits(run: RunState, kind: str, op: str, rank: int) -> list[float] | None:
    source = run.rows.rows(kind, [op], (rank, rank))
    query = f"SELECT min(value0) AS low, max(value0) AS high FROM {source} WHERE isfinite(value0)"
    limits = np.ma.concatenate(list(run.rows.remembered(query, lambda: columns(query)).values())).compressed()
    return rounded(limits).tolist() or None
