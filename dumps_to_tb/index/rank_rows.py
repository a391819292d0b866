"""What the comparison of ranks needs, from the cache."""

from __future__ import annotations

import numpy as np
import pandas as pd

from dumps_to_tb.database import columns
from dumps_to_tb.index.snapshot import ALL, Snapshot
from dumps_to_tb.layers import split_label
from dumps_to_tb.ranks.vitals import OPS
from monitor.records.kinds import VITALS

_MAX_RANK_STEPS = 2_000_000
"""Of a larger run, only the latest steps are compared."""


class SnapshotRows:
    def __init__(self, rows: Snapshot) -> None:
        self._rows = rows

    def vitals(self) -> pd.DataFrame:
        rows = self._rows
        if set(VITALS).isdisjoint(rows.layers.get("scalars", ())):
            return pd.DataFrame(columns=["name", "rank", "step", "value"])
        first = max(last for _, last in rows.steps.values()) - _MAX_RANK_STEPS // len(rows.steps)
        source = rows.rows("scalars", ["value"], ALL, (max(first, 0), ALL[1]))
        wanted = ", ".join("?" * len(VITALS))
        query = f"SELECT layer AS name, rank, step, value0 AS value FROM {source} WHERE layer IN ({wanted})"
        return pd.DataFrame(columns(query, list(VITALS)))

    def at(self, kind: str, rank: int, step: int) -> pd.DataFrame:
        values = ", ".join(f"value{number}" for number in range(len(OPS)))
        found = columns(f"SELECT layer, {values} FROM {self._rows.rows(kind, OPS, (rank, rank), (step, step))}")
        frame = pd.DataFrame(map(split_label, found["layer"].tolist()), columns=["vpp_stage", "name"])
        return frame.assign(**{op: np.ma.filled(found[f"value{n}"], np.nan) for n, op in enumerate(OPS)})
