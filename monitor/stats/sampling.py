"""Fixed samples of tensors that are too large to read whole. None draws from a global generator."""

from __future__ import annotations

import numpy as np

from monitor.records.table import Ints

UPDATE_EXACT_UP_TO = 2**16
UPDATE_RUN = 8
_UPDATE_SAMPLE = 2**14
ATTENTION_EXACT_UP_TO = 2**22


def spread(size: int, count: int) -> Ints:
    """`count` rising indices below `size`, one from each equal stretch; jittered so that no stride aliases."""
    edges = np.arange(count + 1, dtype=np.int64) * size // count
    return edges[:-1] + (np.random.default_rng(0).random(count) * np.diff(edges)).astype(np.int64)


def update_sample(rows: int, size: int) -> tuple[int, Ints]:
    """A run length, and which runs of that length to read from a flattened tensor.

    Runs spare cache misses, but a tall matrix, of which a step may touch few rows, needs all the places it can get.
    """
    run = UPDATE_RUN if rows <= 1024 and size % UPDATE_RUN == 0 else 1
    return run, spread(size // run, _UPDATE_SAMPLE // run)


def attention_sample(batch: int, heads: int, queries: int, keys: int) -> tuple[Ints, Ints] | None:
    """The batch items and query rows to read, or None where all the scores fit."""
    if batch * heads * queries * keys <= ATTENTION_EXACT_UP_TO:
        return None
    rows = max(1, ATTENTION_EXACT_UP_TO // (heads * keys))
    # Under a causal mask positions differ more than batch items do, so positions get the larger share.
    items = max(1, min(batch, rows // min(queries, 64)))
    return spread(batch, items), spread(queries, min(queries, rows // items))
