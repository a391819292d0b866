"""Replicas of a parameter that part for good. A digest says where to look, and the rows say whether it is so."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from dumps_to_tb.ranks.vitals import OPS, Ranks, same_layers
from monitor.records.description import Description
from monitor.records.incidents import Incident
from monitor.records.kinds import WEIGHTS_DIGEST

_ADVICE = (
    "Call the wrapped model and not its .module, so that gradients are reduced; and make no update, clipping or "
    "learning rate depend on the rank. Ignore this if the ranks are meant to train apart."
)


def replica_drift(ranks: Ranks) -> Iterator[Incident]:
    for digests in ranks.peers(WEIGHTS_DIGEST, _same_parts):
        digests = digests[digests.count(axis=1) > 1]
        agree = (digests.min(axis=1) == digests.max(axis=1)).to_numpy()
        # Ranks that average their weights now and then, as in local SGD, meet again.
        if agree.all() or agree[agree.argmin() :].any():
            continue
        steps = digests.index[agree.argmin() :].tolist()
        parting = digests.loc[steps[0]].dropna()
        usual = parting.value_counts().idxmax()
        pair = int(parting.index[parting == usual][0]), int(parting.index[parting != usual][0])
        if len(shared := digests[list(pair)].dropna().index) and (steps := [step for step in steps if step in shared]):
            yield from _compare(ranks, pair, int(shared[0]), steps, is_a_tie=(parting == usual).sum() == 1)


def _same_parts(description: Description) -> Hashable:
    return same_layers(description), tuple(description.shards)


def _compare(ranks: Ranks, pair: tuple[int, int], start: int, steps: list[int], is_a_tie: bool) -> Iterator[Incident]:
    @cache
    def both(kind: str, step: int) -> tuple[Any, Any]:
        a, b = (ranks.rows.at(kind, rank, step).drop_duplicates(["vpp_stage", "name"]) for rank in pair)
        return a.set_index(["vpp_stage", "name"]).align(b.set_index(["vpp_stage", "name"]), join="inner", axis=0)

    def equal(kind: str, step: int) -> pd.Series:
        a, b = (side[list(OPS)] for side in both(kind, step))
        return ((a == b) | a.isna() | b.isna() | np.isinf(a) | np.isinf(b)).all(axis=1)

    # What differs from the start, in its gradient too, is sharded in a way that we do not know.
    gradients = both("grad_reduced", start)[0]["norm"]
    alike = [equal("param_origin", start), equal("grad_reduced", start) & (gradients > 0) & np.isfinite(gradients)]
    replicas = {name for same in alike for name in same.index[same]}

    def parted(step: int) -> list[tuple[int, str]]:
        same = equal("param_updated", step)
        return [name for name in same.index[~same] if name in replicas]

    if not parted(steps[-1]):
        return
    step = steps[0] if parted(steps[0]) else steps[bisect_left(steps, True, key=lambda one: bool(parted(one)))]
    names = parted(step)
    a, b = (side.loc[names, "norm"] for side in both("param_updated", step))
    stage, name = worst = ((a - b).abs() / np.maximum(a, b)).fillna(0).idxmax()
    usual, odd = pair
    if is_a_tie and worst in (changes := both("update", step))[0].index:  # blame the one that moved more
        usual, odd = pair if changes[1].loc[worst, "norm"] >= changes[0].loc[worst, "norm"] else pair[::-1]
    if not equal("param_origin", step).get(worst, True):
        reason = "They differed before this step's update."
    elif not equal("grad_reduced", step).get(worst, True):
        reason = "Their gradients differed, so these were not reduced."
    else:
        reason = "Their gradients were equal, so the update depends on the rank."
    others = f" So do {len(names) - 1} more parameters." if len(names) > 1 else ""
    yield ranks.incident(
        "replica_drift",
        odd,
        severity="error",
        step=step,
        last_step=steps[-1],
        phase="reduce",
        name=name,
        vpp_stage=int(stage),
        advice=_ADVICE,
        message=f"It differs between {ranks.title(odd)} and {ranks.title(usual)}.{others} {reason}",
        evidence={"kind": "param_updated", "row": name, "compared_with_rank": usual, "parameters": len(names)},
    )
