"""First layers whose gradients are a negligible part of the later ones'."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.rule import SHOCKS, Fraction, Options, Rule, Steps
from monitor.diagnosis.step import Step, module_of
from monitor.diagnosis.tensor_rows import TensorRows

_ADVICE = "Look for saturating activations and too small an initialisation; add residual connections or normalisation."


class VanishingOptions(Options):
    ratio: Fraction = 1e-4
    """The first layer's gradient norm over the largest; the next layers' may be ten times that."""
    patience: Steps = 10
    """Steps in a row without recovery."""


class VanishingGradient(Rule[VanishingOptions]):
    name = "vanishing_gradient"
    Settings = VanishingOptions
    needs = (("grad_reduced.norm",),)
    follows = SHOCKS | {"dead_layer", "attention_collapse", "rank_collapse", "stale_optimizer", "no_gradient"}
    remembers = ("_since", "_ratios")

    def __init__(self, options: VanishingOptions) -> None:
        super().__init__(options)
        self._since: int | None = None
        self._ratios: list[float] = []
        """Of the first steps of the streak, and then of the latest."""

    def check(self, step: Step) -> Iterator[Anomaly]:
        rows = step.rows("grad_reduced")
        if rows is None or not rows.sound or step.skipped or step.scalar("lr") == 0:
            return
        norms = np.where(step.dense("update", "optimizer")[rows.slots] == 0, np.nan, rows["norm"])
        largest, patience = np.fmax.reduce(norms), self.options.patience
        layers = _layers(step, rows, norms) if (norms < self.options.ratio * largest).any() else []
        ratios = [norms[row] / largest for row in layers]
        if len(ratios) < 3 or not (
            ratios[0] < self.options.ratio and max(ratios[: _front(step, rows, layers)]) < 10 * self.options.ratio
        ):
            self._since, self._ratios = None, []
            return
        self._since = step.number if self._since is None else self._since
        self._ratios = [*self._ratios[1 - patience :], float(ratios[0])] if patience > 1 else [float(ratios[0])]
        half, self.wants_rows = len(self._ratios) // 2, len(self._ratios) < patience
        # Behind a layer that starts at zero the gradient is tiny too, but it grows from step to step.
        if len(self._ratios) >= patience and sum(self._ratios[-half:]) <= 1.25 * sum(self._ratios[:half] or [np.inf]):
            row, starved = layers[0], int(np.argmax(np.array(ratios) >= 10 * self.options.ratio))
            message = (
                f"Its gradient has vanished: it is {ratios[0]:.1e} of that of {rows.table.name[np.nanargmax(norms)]}. "
                f"The first {starved} layers with weights barely learn."
            )
            found = rows.anomaly(row, "norm", module_of(rows.table.name[row]), message, "backward")
            yield replace(found, step=self._since, advice=_ADVICE)


def _front(step: Step, rows: TensorRows, layers: list[int]) -> int:
    """How many layers must be starved: a quarter, and all beside the first, since q and k begin with little."""
    beside, activations = 1, step.rows("actv")
    places = [step.call_order.get((rows.stages[row], module_of(rows.table.name[row]))) for row in layers]
    if activations and places[0] is not None:
        inputs = activations["norm"]
        beside = max(
            (n for n, place in enumerate(places, 1) if place is not None and inputs[place] == inputs[places[0]]),
            default=1,
        )
    return max(beside + 1, len(layers) // 4)


def _layers(step: Step, rows: TensorRows, norms: np.ndarray) -> list[int]:
    """Each module's largest gradient, in the order of the forward, or else of the model's definition."""
    best: dict[tuple[int, str], int] = {}
    for row in np.flatnonzero(norms >= 0).tolist():
        module = rows.stages[row], module_of(rows.table.name[row])
        if norms[row] >= norms[best.setdefault(module, row)]:
            best[module] = row
    order = step.call_order
    ran = sorted(filter(order.__contains__, best), key=order.__getitem__)
    return [best[module] for module in (ran if len(ran) >= 3 else best)]
