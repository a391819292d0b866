"""A mixture of experts whose router has settled on a few of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Streaks, padded
from monitor.diagnosis.rule import SHOCKS, Fraction, Options, Rule, Steps
from monitor.diagnosis.step import Step, module_of

_KIND = "expert_load"
_ALIKE = 0.95
_ADVICE = "Add or strengthen a load-balancing loss or bias, and check the router's initialisation and learning rate."


class RouterOptions(Options):
    load: Fraction = 0.97
    """Of all assignments, those that go to the same quarter of the experts (or the same `top_k`, if that is more)."""
    patience: Steps = 20
    """Steps in a row."""


class RouterCollapse(Rule[RouterOptions]):
    name = "router_collapse"
    Settings = RouterOptions
    needs = ((_KIND, "moe_router_weight_hook"),)
    follows = SHOCKS
    remembers = ("_streaks", "_leaning", "_favoured")

    def __init__(self, options: RouterOptions) -> None:
        super().__init__(options)
        self._streaks, self._leaning = Streaks(), Streaks()
        self._favoured = np.zeros(0)

    def check(self, step: Step) -> Iterator[Anomaly]:
        if step.rows(_KIND):
            yield from self._loads(step)
        elif (rows := step.rows("moe_router_weight_hook")) and (
            alike := rows["router_weight_similarity"]
        ).max() > _ALIKE:
            row = int(alike.argmax())
            message = f"Its experts' vectors are all alike (mean cosine {alike[row]:.3g}): it cannot tell them apart."
            found = rows.anomaly(row, "router_weight_similarity", rows.table.name[row], message, "forward")
            yield replace(found, advice=_ADVICE)

    def _loads(self, step: Step) -> Iterator[Anomaly]:
        labels, load = step.labels(_KIND), np.nan_to_num(step.dense(_KIND, "load"))
        # A router's experts were given their slots together, so each router is one stretch.
        starts = np.array([slot for slot, (_, name, _) in enumerate(labels) if not slot or name.endswith(".expert_0")])
        experts = np.diff([*starts, len(labels)])
        router = np.repeat(np.arange(len(starts)), experts)

        def of_router(values: Any) -> Any:
            return np.add.reduceat(values.astype(float), starts)

        top_k = of_router(load)
        few = np.maximum(np.rint(top_k), experts // 4)
        rank = np.empty(len(labels))
        rank[np.lexsort((-load, router))] = np.arange(len(labels)) - starts[router]
        earlier = padded(self._favoured, len(labels), 0) == 1
        # Batches that each belong to one expert are no collapse, so it has to be the same experts throughout.
        held = of_router(load * earlier) / top_k
        tested = (top_k > 0) & (few < experts)
        favoured = np.where((tested & ~(held >= self.options.load))[router], rank < few[router], earlier)
        self._favoured = favoured.astype(float)
        failed, leaning = tested & (held >= self.options.load), tested & (held >= (1 + few / experts) / 2)
        self._streaks.add(step.number, failed, tested & ~failed)
        self._leaning.add(step.number, leaning, tested & ~leaning)
        for began, (first, *_) in self._streaks.groups(failed, self.options.patience):
            used = np.flatnonzero((favoured & (load > 0.01))[router == first]).tolist()
            rows, row = step.row_of(_KIND, int(np.where(router == first, load, -1).argmax()))
            message = (
                f"The router has collapsed: {held[first]:.0%} of its assignments go to {len(used)} of "
                f"{experts[first]} experts ({', '.join(map(str, used[:16]))})."
            )
            found = rows.anomaly(row, "load", module_of(rows.table.name[row]), message, "forward")
            # The step that first favoured these experts is not in the streak.
            yield replace(found, step=max(min(began, int(self._leaning.since[first])) - 1, 0), advice=_ADVICE)
        self.wants_rows = self._streaks.is_undecided
