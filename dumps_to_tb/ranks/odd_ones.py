"""A rank whose own gradient, or own time, stands out from those of its peers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from dumps_to_tb.ranks.vitals import Ranks, same_layers
from monitor.records.incidents import Incident
from monitor.records.kinds import OWN_GRAD_NORM, OWN_TIME
from monitor.records.table import Bools, Floats

_SUDDEN = 10.0
"""Times its peers' gradients, and times the largest of any rank in the `_HISTORY` steps before."""
_HISTORY, _LEAST_HISTORY = 50, 3
_LASTING = (4.0, 10)
"""A ratio to its peers, and for how many steps in a row."""
_SLOW = ((1.5, 10), (1.2, 50))
_LEAST_DELAY_SECONDS = 0.025
_MAX_RANKS = 5


def outlier_rank(ranks: Ranks) -> Iterator[Incident]:
    for norms in ranks.peers(OWN_GRAD_NORM, same_layers):
        # NaN and Inf have a rule of their own, which knows when a scaler means them.
        norms = norms.where(np.isfinite(norms))
        own, usual = norms.to_numpy(), _others(norms)
        before = norms.max(axis=1).rolling(_HISTORY, min_periods=_LEAST_HISTORY).max().shift().to_numpy()[:, None]
        sudden = (own > _SUDDEN * usual) & (own > _SUDDEN * before)
        odd = (usual > 0) & (sudden | _in_a_row(own > _LASTING[0] * usual, _LASTING[1]))
        for column, first, last in _spans(odd):
            rank, step = int(norms.columns[column]), int(norms.index[first])
            peer = (norms.iloc[first].drop(rank) - usual[first, column]).abs().idxmin()
            stage, name = _oddest(ranks, rank, int(peer), step)
            yield ranks.incident(
                "outlier_rank",
                rank,
                severity="warning",
                step=step,
                last_step=int(norms.index[last]),
                phase="backward",
                name=name,
                vpp_stage=stage,
                message=(
                    f"The own gradient of {ranks.title(rank)} has the norm {own[first, column]:.3g}, where the other "
                    f"ranks' have {usual[first, column]:.3g}. The reduction spreads it to them all."
                ),
                evidence={"own_grad_norm": own[first, column], "of_the_others": usual[first, column]}
                | ({"kind": "grad_unreduced", "row": name} if name else {}),
                advice="Check that rank's batch and loss. If it comes back with other data, replace the host.",
            )


def straggler(ranks: Ranks) -> Iterator[Incident]:
    for times in ranks.peers(OWN_TIME, same_layers):
        own, usual = times.to_numpy(), _others(times)
        late = own - usual > _LEAST_DELAY_SECONDS
        slow = np.logical_or.reduce([_in_a_row(late & (own > ratio * usual), steps) for ratio, steps in _SLOW])
        for column, first, last in _spans(slow):
            rank, steps = int(times.columns[column]), slow[:, column]
            taken, others = (float(np.median(values[steps, column])) for values in (own, usual))
            yield ranks.incident(
                "straggler",
                rank,
                severity="warning",
                step=int(times.index[first]),
                last_step=int(times.index[last]),
                phase="reduce",
                name="",
                message=(
                    f"The others wait for {ranks.title(rank)}: its own work takes {taken:.3g} s a step, "
                    f"and theirs {others:.3g} s."
                ),
                evidence={"own_time": taken, "of_the_others": others, "steps": int(steps.sum())},
                advice="Look at that host's load, clock speed and data loading, and at what only that rank does.",
            )


def _others(values: pd.DataFrame) -> Floats:
    """For each rank, the median of the others; of many ranks, simply that of all."""
    if values.shape[1] > 8:
        return np.broadcast_to(values.median(axis=1).to_numpy()[:, None], values.shape)
    return np.column_stack([values.drop(columns=rank).median(axis=1) for rank in values.columns])


def _in_a_row(flags: Bools, steps: int) -> Bools:
    """Those that lie in a stretch of at least so many."""
    if not flags.any():
        return flags
    ends = pd.DataFrame(flags).rolling(steps).sum() == steps
    return ends[::-1].rolling(steps, min_periods=1).max()[::-1].to_numpy() > 0


def _spans(flags: Bools) -> list[tuple[int, int, int]]:
    """Column, first row and last row, for the columns that are flagged earliest."""
    rows = {int(column): np.flatnonzero(flags[:, column]) for column in np.flatnonzero(flags.any(axis=0))}
    return sorted(((at, int(own[0]), int(own[-1])) for at, own in rows.items()), key=lambda span: span[1])[:_MAX_RANKS]


def _oddest(ranks: Ranks, rank: int, peer: int, step: int) -> tuple[int, str]:
    """The parameter that adds most to the excess."""
    own, theirs = (
        ranks.rows.at("grad_unreduced", one, step).groupby(["vpp_stage", "name"])["norm"].max() for one in (rank, peer)
    )
    excess = (own - theirs).dropna()
    if excess.empty:
        return 0, ""
    stage, name = excess.index[int(excess.argmax())]
    return int(stage), name
