"""The optimizer's state after the step, and what can be derived from it."""

from __future__ import annotations

import numpy as np

from monitor.mindspore.inventory import Weight
from monitor.mindspore.optimizers import Update
from monitor.mindspore.probe import Probe
from monitor.recording.probes import add_row
from monitor.recording.readings import Row


class _OfState(Probe):
    def chosen(self, update: Update) -> list[Weight]:
        return [] if self.recorder.is_thinned else self.context.chosen(update)


class OptimizerState(_OfState):
    part = "optimizer state"

    def wanted(self) -> bool:
        return self.features.optimizer_state

    def after_update(self, update: Update) -> None:
        weights = self.chosen(update)
        for kind, values in update.states.items():
            self.recorder.frame.rows[kind] += self.context.read_each(weights, values).values()


class MomentumAgreement(_OfState):
    """Compares the gradient with the momentum of the steps before it."""

    part = "mg_direction"

    def wanted(self) -> bool:
        return self.features.momentum_agreement

    def gradients_ready(self, update: Update) -> None:
        for weight in self.chosen(update):
            if weight in update.gradients and weight in update.momenta:
                reading = self.meter.sign_agreement(update.gradients[weight], update.momenta[weight])
                add_row(self.recorder.frame, "other", reading and Row(weight.origin, weight.name, reading))


class AdamRatio(_OfState):
    """With bias-corrected moments: the update m / (sqrt(v) + eps), and the ratio m / sqrt(v)."""

    part = "ur_distribution"

    def wanted(self) -> bool:
        return self.features.adam_ratio

    def after_update(self, update: Update) -> None:
        firsts, seconds = update.states.get("exp_avg"), update.states.get("exp_avg_sq")
        is_due = self.recorder.features_due or self.features.adam_ratio_every_step
        if not (is_due and update.optimizer and firsts and seconds) or update.steps_taken is None:
            return
        if (taken := self.meter.floats(update.steps_taken)) is None:
            return
        taken = taken.reshape(()) + (taken.reshape(()) == 0)  # at 0 both moments are 0
        histogram = self.recorder.features_due and self.recorder.settings.histograms is not False
        for weight in self.chosen(update):
            place = update.place_of(weight)
            settings = None if place is None else update.optimizer.adam_settings(place)
            if settings is None or tuple(firsts[weight].shape) != tuple(seconds[weight].shape):
                continue
            first, second = self.meter.floats(firsts[weight]), self.meter.floats(seconds[weight])
            if first is None or second is None:
                continue
            with np.errstate(all="ignore"):
                first, root = first / _filled(settings[0], taken), (second / _filled(settings[1], taken)) ** 0.5
                terms = {
                    "adam_update": first / (root + settings[2]),
                    "adam_ratio": first * (root != 0) / (root + (root == 0)),
                }
            for kind, values in terms.items():
                add_row(
                    self.recorder.frame, kind, self.context.read(weight.origin, weight.name, values, 1.0, histogram)
                )


def _filled(beta: float, taken: object) -> object:
    """The share of an average that its steps have filled."""
    return 1 - beta ** float(taken) if isinstance(taken, np.generic | np.ndarray) else 1 - beta**taken  # type: ignore[operator]
