"""A step that is far outside all that the run has shown, in its loss, gradient, activations or update.

Healthy runs have heavy tails, so being many sigmas out is not enough: a spike must also dwarf the run's earlier
bumps, and matter beside the untrained model's loss.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from monitor.diagnosis.anomaly import Anomaly, Cause, recast
from monitor.diagnosis.baselines import Series
from monitor.diagnosis.gradient_norm import GradientNorm
from monitor.diagnosis.jumps import ADVICE, Jumps
from monitor.diagnosis.memory import padded
from monitor.diagnosis.rule import SHOCKS, Factor, Options, Rule
from monitor.diagnosis.step import Step, total
from monitor.diagnosis.values import plain
from monitor.records.thinning import THINNED

_LEAD_STEPS = 10
"""How long after an oversized update a spike is put down to it."""
_UPDATE_JUMP = 4
_STALE = 8
"""After more thinned steps in a row, a layer that has grown cannot be told from one that jumps."""


class SpikeOptions(Options):
    sigmas: Factor = 8
    """How far the loss is above its median of 32 steps, in robust standard deviations."""
    factor: Factor = 10
    """How many times the gradient norm is its highest in a healthy step."""


class Spike(Rule[SpikeOptions]):
    name = "spike"
    Settings = SpikeOptions
    needs = (("scalars.loss", "grad_reduced.norm", "grad_unreduced.norm", "actv.norm"),)
    follows = SHOCKS | {"attention_collapse", "rank_collapse", "router_collapse", "dead_layer", "overflow_risk"}
    yields_to = frozenset({"attention_collapse"})
    sudden = True
    sees_thinned_steps = True
    relapse = 15
    remembers = (
        "_loss",
        "_gradient",
        "_jumps",
        "_lead",
        "_trained",
        "_signed",
        "_turns",
        "_rate",
        "_batch_size",
        "_echo",
        "_lead_is_faint",
        "_norm",
        "_highest_rate",
        "_thinned_in_a_row",
    )

    def __init__(self, options: SpikeOptions) -> None:
        super().__init__(options)
        self._loss, self._gradient, self._jumps = Series(), Series(), Jumps()
        self._lead: dict[str, Any] | None = None
        """The first sign of what may become a spike."""
        self._trained = np.zeros(0)
        self._signed = self._turns = False
        self._rate = self._highest_rate = self._batch_size = self._echo = 0.0
        self._lead_is_faint = False
        self._norm = GradientNorm()
        self._thinned_in_a_row = 0

    def check(self, step: Step) -> Iterator[Anomaly]:
        sign = self._loss_sign(step) or self._gradient_sign(step) or self._activation_sign(step)
        if sign is None:
            if self._update_wrecks(step) and (found := self._jumps.in_update(step)):
                yield found
            return
        found = self._jumps.first(step, self._loss_rose(step))
        lead = None if self._lead is None or self._lead_is_faint or found.phase == "data" else Anomaly(**self._lead)
        if lead:
            later = f"At step {step.number} {sign[0].lower()}{sign[1:]}"
            start = f"The rise began here. {lead.message}" if lead.phase == "loss" else lead.message
            found = replace(lead, message=f"{start} {later}")
            yield recast(Cause, found) if found.phase == "data" or "lr_before" in found.evidence else found
        else:
            found = replace(found, message=f"{sign} {found.message}")
            yield recast(Cause, found) if found.phase == "data" or self._is_bad_labels(step, found) else found

    def learn(self, step: Step) -> None:
        self._norm.learn(step)
        self._follow_lead(step)
        self._rate = step.scalar("lr") or 0.0
        self._highest_rate = max(self._highest_rate, self._rate)
        self._echo = 0.85 * self._extra_noise(step)
        if step.batch_size > 0:
            self._batch_size += (step.batch_size - self._batch_size) * (0.1 if self._batch_size else 1)
        loss = step.scalar("loss")
        self._signed |= loss is not None and loss < 0
        self._turns = self._turns or step.takes_turns
        if self._newly_trained(step):
            self._gradient = Series()
        norms = step.dense(step.gradient_kind, "norm")
        self._trained = np.maximum(padded(self._trained, len(norms), 0), norms >= 0)
        self._loss.learn(loss, step.calm)
        self._gradient.learn(self._norm.of(step) or None, step.calm)
        self._jumps.learn(step)
        self._thinned_in_a_row = self._thinned_in_a_row + 1 if step.is_thinned else 0

    def _ends_long_gap(self, step: Step) -> bool:
        return self._thinned_in_a_row > _STALE and not step.is_thinned

    def _loss_sign(self, step: Step) -> str | None:
        loss, usual = step.scalar("loss"), self._loss
        if loss is None or not math.isfinite(loss) or not usual.count or self._turns:
            return None
        message = f"The loss jumped to {loss:.4g} from about {usual.median:.4g}."
        loss /= self._extra_size(step)
        if not usual.mature:
            steeper = (self._norm.of(step) or 0) > 5 * max(self._gradient.window, default=math.inf)
            return message if steeper and not self._signed and loss > 20 * max(usual.window) > 0 else None
        # Near zero, one hard example can multiply the loss, and a loss that can be negative has no scale.
        converged = self._signed or usual.median < 0.1 * usual.peak
        least = 2 * usual.peak if converged else 0.25 * usual.median
        if self._after_large_update(step):
            least = min(least, 0.5 * usual.peak)
        caution = 1 + usual.WINDOW / usual.count  # a short past has shown little of the tail
        least, noise = max(least, 3 * caution * usual.excess), self._extra_noise(step)
        stands_out = usual.sigmas(loss) > self.options.sigmas * noise * caution**0.5 and loss - usual.median > least
        return message if stands_out else None

    def _gradient_sign(self, step: Step) -> str | None:
        norm, usual = self._norm.of(step), self._gradient
        if norm is None or not math.isfinite(norm) or not usual.count or self._newly_trained(step):
            return None
        factor = self.options.factor * self._extra_noise(step) * self._extra_size(step)
        if usual.count < 3 or (self._loss.mature and not self._loss_rose(step)):
            factor *= 5
        elif not usual.mature:
            factor *= 2
        elif self._after_large_update(step):
            factor = factor**0.5
        if norm > factor * max(usual.highest, usual.median):
            return f"The gradient norm jumped to {norm:.4g} from about {usual.median:.4g}."
        return None

    def _activation_sign(self, step: Step) -> str | None:
        jump = self._jumps.of(step, "actv", least_count=4)
        if not len(jump) or jump.max() < 3 or self._ends_long_gap(step):
            return None
        widespread = self._after_large_update(step) and (jump > 3).sum() >= max(2, 0.1 * len(jump))
        if widespread or np.count_nonzero(jump > 3 * self.options.factor) >= 2:
            return f"Activations jumped up to {jump.max():.3g}-fold."
        return None

    def _update_wrecks(self, step: Step) -> bool:
        """An update larger than the weights may leave nothing finite to see in the next step."""
        change = total(step.dense("update", "norm"))
        return change > total(step.dense("param_origin", "norm")) > 0 and self._jumps.of_update(step) > 100

    def _loss_rose(self, step: Step) -> bool:
        loss = step.scalar("loss")
        if loss is None or not self._loss.count:
            return False
        return self._loss.sigmas(loss) > 4 and loss - self._loss.median > 0.05 * abs(self._loss.median)

    def _is_bad_labels(self, step: Step, found: Anomaly) -> bool:
        """No fault of the model makes it far worse than an untrained one, out of nowhere and with its usual outputs."""
        loss, usual = step.scalar("loss"), self._loss
        is_far_worse = loss is None or (loss > 20 * usual.peak and usual.median <= 3 * abs(usual.lowest))
        return found.phase == "loss" and step.rows("actv") is not None and not step.is_thinned and is_far_worse

    def _extra_size(self, step: Step) -> float:
        """A sum over a larger batch than usual is larger."""
        return step.batch_size / self._batch_size if step.batch_size > 1.5 * self._batch_size > 0 else 1.0

    def _extra_noise(self, step: Step) -> float:
        """A mean over a smaller batch than usual scatters more, and momentum carries that into the next steps."""
        own = math.sqrt(self._batch_size / step.batch_size) if self._batch_size > step.batch_size > 0 else 1.0
        return max(own, self._echo)

    def _after_large_update(self, step: Step) -> bool:
        return self._lead is not None and self._lead["phase"] == "update" and self._lead["step"] < step.number

    def _newly_trained(self, step: Step) -> bool:
        """Unfreezing a layer raises the gradient norm."""
        norms = step.dense(step.gradient_kind, "norm")
        new = (padded(self._trained, len(norms), 0) == 0) & (norms > 0)
        return bool(new.any() and total(norms[new]) > 0.5 * total(norms))

    def _follow_lead(self, step: Step) -> None:
        norm, usual = self._norm.of(step), self._gradient
        loss_rose = self._loss.mature and self._loss_rose(step)
        raised = loss_rose or (norm is not None and usual.count > 0 and norm > 3 * usual.median)
        lead = self._lead
        if lead and not (raised or (lead["phase"] == "update" and step.number - lead["step"] < _LEAD_STEPS)):
            self._lead = None
        self._lead_is_faint = False
        if self._lead:
            return
        found, is_stale = None, self._ends_long_gap(step)
        if raised and usual.mature:
            found = self._jumps.first(step, loss_rose)
            # One ordinary bump that happens to come just before a spike is not its beginning.
            self._lead_is_faint = (norm or 0) < 2 * usual.highest and not self._loss_sign(step)
        elif not (step.skipped or is_stale) and (
            self._jumps.of_update(step) > _UPDATE_JUMP or self._starts_too_fast(step)
        ):
            found = self._jumps.in_update(step)
            if found and (step.scalar("lr") or 0) > 3 * self._rate > 0:
                found.evidence["lr_before"] = self._rate
        elif (step.is_thinned or is_stale) and (rate := step.scalar("lr") or 0) > _UPDATE_JUMP * self._highest_rate > 0:
            evidence = {"kind": "scalars", "row": "lr", "value": rate, "lr_before": self._rate, THINNED: True}
            message = f"The learning rate rose from {self._rate:.3g} to {rate:.3g}."
            found = Anomaly("", message, "update", advice=ADVICE["update"], evidence=evidence, step=step.number)
        self._lead = plain(vars(found)) if found else None

    def _starts_too_fast(self, step: Step) -> bool:
        """With no earlier update to go by, one that moves the weights by a good part is suspect."""
        change, weights = total(step.dense("update", "norm")), total(step.dense("param_origin", "norm"))
        return not self._gradient.mature and change > 0.05 * weights > 0
