"""A weight matrix that has come to act along a single direction.

Training lowers the stable rank of healthy layers too, as their first direction grows: to below 1.1 in an output layer,
which learns how frequent tokens are, and in q and k under Adam. But their other directions do not shrink.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Trail, onset, padded
from monitor.diagnosis.rule import SHOCKS, Factor, Options, Rule
from monitor.diagnosis.step import Step, module_of
from monitor.diagnosis.tensor_rows import dimensions
from monitor.records.table import Bools, Floats

_KIND = "linear_hook"
_FULL_RANK = 2
_WIDE = 16
_RARE = 50
"""Where samples are further apart than this, a weight that shrinks brings the next one forward."""
_ADVICE = "Check its initialisation and any regulariser on it; lower the learning rate or warm it up."


class RankOptions(Options):
    sr: Factor = 1.025
    """Frobenius norm over spectral norm. The first and the last matrix may come twice as near to 1."""
    shrunk_sr: Factor = 1.4
    """The same for a matrix whose other directions have shrunk to half, and faster than the other layers'."""


class RankCollapse(Rule[RankOptions]):
    name = "rank_collapse"
    Settings = RankOptions
    needs = ((_KIND,),)
    follows = SHOCKS | {"attention_collapse", "router_collapse", "dead_layer"}
    relapse = 1000
    date_error = 25
    remembers = ("_ranks", "_rests", "_first", "_widest", "_sr_when_widest")

    def __init__(self, options: RankOptions) -> None:
        super().__init__(options)
        self._ranks, self._rests = Trail(), Trail()
        self._widest, self._sr_when_widest = np.zeros(0), np.zeros(0)
        self._first = np.zeros(0)
        """0 for a matrix that began as zeros, and so begins with few directions."""
        self._last_look, self._norms = 0, np.zeros(0)

    def check(self, step: Step) -> Iterator[Anomaly]:
        is_sample = bool(step.rows(_KIND))
        self.wants_detail = not is_sample and self._has_lost_norm(step)
        if is_sample or self.wants_detail:
            is_large = step.dense("param_origin", "elements") > _WIDE**2
            self._last_look, self._norms = step.number, np.where(is_large, step.dense("param_origin", "norm"), np.nan)
        if not is_sample:
            return
        sr, largest = step.dense(_KIND, "sr"), step.dense(_KIND, "kernel_norm")
        first = padded(self._first, len(sr))
        self._first = np.where(np.isnan(first), np.where(largest == 0, 0, sr), first)
        self._ranks.add(step.number, -np.log(sr))
        shrunk = self._has_shrunk(step, sr, largest * np.sqrt(np.maximum(sr * sr - 1, 1e-8)))
        order = step.record.tables[_KIND].values["kernel_norm"]
        outer = (largest == order[0]) | (largest == order[-1])  # by value, to take in tied weights
        low = sr - 1 < (self.options.sr - 1) / np.where(outer, 2, 1)
        fell = (low | shrunk) & (self._first >= _FULL_RANK)
        born_low = [s for s in np.flatnonzero(low & (self._first > 0) & (self._first < 1.01)) if _is_wide(step, int(s))]
        if not (fell.any() or born_low):
            return
        slot = int(np.where(fell, sr, np.inf).argmin() if fell.any() else born_low[0])
        rows, row = step.row_of(_KIND, slot)
        steps, falls = (self._rests if shrunk[slot] else self._ranks).of(slot)
        began = onset(steps, falls)[0] if fell.any() else int(steps[0])
        past = f"down from {self._first[slot]:.3g}" if fell.any() else "from the start"
        message = (
            f"Its weight has collapsed: one direction holds {min(sr[slot] ** -2, 1):.0%} of its energy "
            f"(sr {sr[slot]:.3g}, {past})."
        )
        yield replace(rows.anomaly(row, "sr", rows.table.name[row], message, "update"), step=began, advice=_ADVICE)

    def _has_lost_norm(self, step: Step) -> bool:
        if not len(self._norms) or step.number - self._last_look < _RARE:
            return False
        norms = step.dense("param_origin", "norm")
        return bool((norms < 0.8 * padded(self._norms, len(norms))).any())

    def _has_shrunk(self, step: Step, sr: Floats, rest: Floats) -> Bools:
        """`rest` is the norm of all directions but the first."""
        self._rests.add(step.number, -np.log(rest))
        widest = padded(self._widest, len(sr))
        self._sr_when_widest = np.where(rest <= widest, padded(self._sr_when_widest, len(sr)), sr)
        self._widest = np.fmax(widest, rest)
        kept = rest / self._widest
        others = kept[np.isfinite(kept) & (self._first >= _FULL_RANK)]
        by_weight_decay = np.sort(others)[len(others) // 2] if len(others) > 1 else 1
        return (kept < 0.55 * by_weight_decay) & (sr < np.minimum(self.options.shrunk_sr, 0.75 * self._sr_when_widest))


def _is_wide(step: Step, slot: int) -> bool:
    """And trainable, since only then has it a row."""
    rows, module = step.rows("param_origin"), step.labels(_KIND)[slot][1]
    if rows is None:
        return False
    shapes = [dimensions(rows.shape(row)) for row, name in enumerate(rows.table.name) if module_of(name) == module]
    return any(len(shape) >= 2 and min(shape[0], int(np.prod(shape[1:]))) > _WIDE for shape in shapes)
