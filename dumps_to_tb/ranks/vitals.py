"""The scalars by which ranks are compared, and a way to look closer at one rank and step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd

from dumps_to_tb.history import History
from monitor.records.description import Description
from monitor.records.incidents import Incident
from monitor.records.kinds import VITALS

OPS = ("norm", "min", "max")


class RankRows(Protocol):
    def vitals(self) -> pd.DataFrame:
        """The columns `name`, `rank`, `step` and `value`."""

    def at(self, kind: str, rank: int, step: int) -> pd.DataFrame:
        """The columns `vpp_stage`, `name` and `OPS`."""


class FileRows:
    def __init__(self, histories: Sequence[History]) -> None:
        self._histories = {history.rank: history for history in histories}

    def vitals(self) -> pd.DataFrame:
        frames = [pd.DataFrame(columns=["name", "rank", "step", "value"])]
        for rank, history in self._histories.items():
            if table := history.rows("scalars", set(VITALS), [range(2**62)]):
                frames.append(
                    pd.DataFrame({"name": table.name, "rank": rank, "step": table.keys["step"], **table.values})
                )
        return pd.concat(frames[1:] or frames)

    def at(self, kind: str, rank: int, step: int) -> pd.DataFrame:
        table = self._histories[rank].rows(kind, None, [range(step, step + 1)])
        if not table:
            return pd.DataFrame(columns=["vpp_stage", "name", *OPS])
        table = table.take(table.keys["step"] == step)
        values = {op: table.values.get(op, np.nan) for op in OPS}
        return pd.DataFrame({"vpp_stage": table.keys["vpp_stage"], "name": table.name, **values})


class Ranks:
    def __init__(self, descriptions: Sequence[Description], rows: RankRows) -> None:
        self.latest = {description.process.rank: description for description in descriptions}
        self.rows = rows

    def has(self, vital: str) -> bool:
        return vital in self._vitals and self._vitals[vital].shape[1] > 1

    def peers(self, vital: str, likeness: Callable[[Description], Hashable]) -> Iterator[pd.DataFrame]:
        """Steps by ranks, for each group of at least two alike."""
        groups: dict[Hashable, list[int]] = {}
        for rank in sorted(self.latest.keys() & set(map(int, self._vitals[vital].columns))):
            groups.setdefault(likeness(self.latest[rank]), []).append(rank)
        return (self._vitals[vital][ranks] for ranks in groups.values() if len(ranks) > 1)

    def incident(self, rule: str, rank: int, **fields: Any) -> Incident:
        host = self.latest[rank].process.host if rank in self.latest else None
        return Incident(rule=rule, rank=int(rank), host=host or None, number=-1, **fields)

    def title(self, rank: int) -> str:
        host = self.latest[rank].process.host if rank in self.latest else ""
        return f"rank {rank} on {host}" if host else f"rank {rank}"

    @cached_property
    def _vitals(self) -> dict[Any, pd.DataFrame]:
        rows = self.rows.vitals().drop_duplicates(["name", "rank", "step"], keep="last")
        return {name: own.pivot(index="step", columns="rank", values="value") for name, own in rows.groupby("name")}


def same_layers(description: Description) -> Hashable:
    return tuple(description.process.parallel.get(axis) for axis in ("pipeline", "tensor", "expert"))
