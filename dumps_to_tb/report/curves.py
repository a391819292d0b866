"""The numbers behind a page's charts. Each kind of each rank is read once, and only the charted rows are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dumps_to_tb.history import History
from dumps_to_tb.index.snapshot import ALL, Range
from dumps_to_tb.layers import incident_place, label, layer_title
from dumps_to_tb.tables import concatenate
from dumps_to_tb.views.lines import series
from monitor.config.selection import squash
from monitor.records.incidents import Incident
from monitor.records.table import Table, object_column

_HEADLINES = {"loss": "Loss", "grad_norm": "Gradient norm"}
_LEAST_MARGIN = 20


class Curve(NamedTuple):
    title: str
    line: dict[str, Any]
    """As from `views.lines.line`."""


class Curves:
    """Of one rank."""

    def __init__(self, history: History, incidents: Sequence[Incident]) -> None:
        wanted: dict[str, list[tuple[str, Range]]] = {"scalars": [(name, ALL) for name in _HEADLINES]}
        for incident in incidents:
            kind, name = incident.evidence.get("kind"), incident.evidence.get("row", incident.name)
            if isinstance(kind, str) and isinstance(name, str):
                wanted.setdefault(kind, []).extend((one, _window(incident)) for one in (name, _squashed(kind, name)))
        self._tables = {
            kind: history.rows(kind, {name for name, _ in rows}, [range(a, b + 1) for _, (a, b) in rows])
            for kind, rows in wanted.items()
        }
        scalars = self._tables["scalars"]
        if scalars is None and (norms := _gradient_norms(history)):  # msprobe logs no scalars
            self._tables["scalars"] = norms

    def headlines(self, steps: Range = ALL) -> list[Curve]:
        scalars = self._tables["scalars"]
        lines = {title: _series(scalars, name, steps) for name, title in _HEADLINES.items()} if scalars else {}
        return [Curve(title, ops["value"]) for title, ops in lines.items() if "value" in ops]

    def around(self, incident: Incident) -> list[Curve]:
        """Its evidence first, where that was stored and is no headline."""
        steps, place = _window(incident), incident_place(incident)
        table = self._tables.get(place[0]) if place else None
        if place is None or table is None or (place[0] == "scalars" and place[1] in _HEADLINES):
            return self.headlines(steps)
        kind, name = place[0], incident.evidence.get("row", incident.name)
        if name not in table.name.tolist():  # the files have short names, and the rules saw the full ones
            table = table.take(table.name == _squashed(kind, name))
            table = replace(table, name=object_column([name] * len(table)))
        ops = _series(table, place[1], steps)
        op = incident.op if incident.op in ops else next(iter(ops), None)
        return ([Curve(f"{kind} {op} of {layer_title(place[1])}", ops[op])] if op else []) + self.headlines(steps)


def _series(table: Table, layer: str, steps: Range) -> dict[str, dict[str, Any]]:
    heads = table.keys.get("head", np.full(len(table), -1))
    labels = map(label, table.keys["vpp_stage"].tolist(), table.name, heads.tolist())
    return series(table.take(np.array([text == layer for text in labels], bool)), steps)


def _window(incident: Incident) -> Range:
    """Enough before it to show what was normal, and its course until it was found."""
    found = max(incident.found_step or 0, incident.step)
    margin = max(found - incident.step, _LEAST_MARGIN)
    return max(incident.step - 3 * margin, 0), found + margin


def _squashed(kind: str, name: str) -> str:
    module, dot, last = name.rpartition(".") if kind in ("actv", "actv_grad", "buffer") else (name, "", "")
    return squash(module) + dot + last


def _gradient_norms(history: History) -> Table | None:
    totals = [
        Table(
            "scalars",
            object_column(["grad_norm"]),
            {"vpp_stage": np.zeros(1, np.int64), "step": np.array([step])},
            {"value": np.hypot.reduce(table.values["norm"], keepdims=True, initial=0)},
        )
        for step, table in history.steps("grad_reduced")
        if "norm" in table.values
    ]
    return concatenate(totals) if totals else None
