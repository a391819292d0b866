"""A weight matrix that grows exponentially. A normalisation after it hides that from the loss until it overflows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.memory import Trail, onset, padded
from monitor.diagnosis.rule import SHOCKS, Factor, Options, Rule
from monitor.diagnosis.step import Step, module_of
from monitor.diagnosis.tensor_rows import dimensions

_KIND = "param_updated"
_EVERY = 4
_LONGEST_LOOK_BACK = 2000
_LARGE_RMS = 0.3
_ADVICE = "Check the sign of the weight decay, the learning rate, and any code that writes to this weight."


class WeightGrowthOptions(Options):
    factor: Factor = 10
    """Growth of the norm in the later half of the run so far. Learning alone gives about 2."""


class WeightGrowth(Rule[WeightGrowthOptions]):
    name = "weight_growth"
    Settings = WeightGrowthOptions
    needs = ((f"{_KIND}.norm",),)
    follows = SHOCKS
    yields_to = frozenset({"attention_collapse", "rank_collapse", "router_collapse", "overflow_risk"})
    date_error = _EVERY
    worsens = True
    remembers = ("_trail",)

    def __init__(self, options: WeightGrowthOptions) -> None:
        super().__init__(options)
        self._trail = Trail()
        self._found: Anomaly | None = None

    def check(self, step: Step) -> Iterator[Anomaly]:
        steps = self._trail.steps
        if step.rows(_KIND) and not len(steps):
            self._trail.add(step.number - 1, np.log(step.dense("param_origin", "rms")))
        if step.rows(_KIND) and (len(steps) < 2 * _EVERY or step.number - steps[-1] >= _EVERY):
            self._found = self._look(step)
        if self._found:
            yield self._found

    def _look(self, step: Step) -> Anomaly | None:
        trail, sizes = self._trail, step.dense(_KIND, "rms")
        trail.add(step.number, np.log(sizes))
        since = max((trail.steps[0] + step.number) / 2, step.number - _LONGEST_LOOK_BACK)
        then = int(np.abs(trail.steps[:-1] - since).argmin())
        # One that starts at zero, or is unfrozen late, grows by any factor.
        earlier = np.exp(padded(trail.values[then], len(sizes)))
        growth = np.where((sizes > _LARGE_RMS) & (sizes < np.inf) & (earlier > 1e-3), sizes / earlier, 0)
        for slot in np.argsort(-growth)[: np.count_nonzero(growth > self.options.factor)].tolist():
            rows, row = step.row_of(_KIND, slot)
            if len(dimensions(rows.shape(row))) >= 2:
                name = rows.table.name[row]
                message = (
                    f"{name} has grown {growth[slot]:.3g}-fold since step {trail.steps[then] + 1:.0f}, "
                    f"to an RMS of {sizes[slot]:.3g}."
                )
                found = rows.anomaly(row, "norm", module_of(name), message, "update")
                return replace(found, step=max(onset(*trail.of(slot))[0], int(trail.steps[1])), advice=_ADVICE)
        return None
