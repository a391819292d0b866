"""The optimizer's state after the step, and what can be derived from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.events import Update
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import readable, widened
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.probe import Context, Probe
from monitor.recording.probes import add_row
from monitor.recording.readings import Block, Reading, Row
from monitor.records.kinds import optimizer_state_kind

_kind = cache(optimizer_state_kind)


def _state(update: Update, weight: Weight) -> Mapping[Any, Any]:
    state = update.states.get(weight.parameter if weight.home is None else weight.home.held)
    if not (type(state) is dict or isinstance(state, Mapping)):
        return {}
    if weight.home is None or (weight.home.span is None and weight.home.is_whole and weight.held is weight.values):
        return state
    # Only what has a number for each element can be told apart by parameter and rank.
    parts = {key: weight.home.cut(value) for key, value in state.items() if isinstance(value, Tensor)}
    return {key: part for key, part in (parts | {"step": state.get("step")}).items() if part is not None}


def _momentum(update: Update, weight: Weight) -> Tensor | None:
    state = _state(update, weight)
    momentum = state.get("exp_avg", state.get("momentum_buffer"))
    return momentum if isinstance(momentum, Tensor) else None


class OptimizerState(Probe):
    part = "optimizer state"

    def wanted(self) -> bool:
        return self.features.optimizer_state

    def after_update(self, update: Update) -> None:
        if self.recorder.is_thinned:
            return
        frame = self.recorder.frame
        by_key: defaultdict[Any, dict[Weight, Tensor]] = defaultdict(dict)
        for weight in update.weights:
            for key, value in _state(update, weight).items():
                if isinstance(value, Tensor):
                    by_key[key][weight] = value
                else:
                    for index, tensor in enumerate(tensors_in(value)):
                        add_row(frame, _kind(key), self.context.read(weight.origin, f"{weight.name}_{index}", tensor))
        by_key.pop("step", None)
        for key, tensors in by_key.items():
            self.context.record(_kind(key), list(tensors), list(tensors.values()))


class MomentumAgreement(Probe):
    """Compares the gradient with the momentum of the steps before it. A first step counts as agreement."""

    part = "mg_direction"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._readings: dict[Weight, Reading | None] = {}
        self._blocks: dict[int, Block] = {}
        """By the optimizer's number, in place of readings."""

    def wanted(self) -> bool:
        return self.features.momentum_agreement

    def gradients_ready(self, update: Update) -> None:
        self._blocks.pop(update.number, None)
        if self.recorder.is_thinned:
            return
        weights, gradients, momenta = [], [], []
        for weight in update.weights:
            gradient, momentum = self.context.gradient_of(weight), _momentum(update, weight)
            if gradient is not None and momentum is not None:
                weights.append(weight)
                gradients.append(gradient)
                momenta.append(momentum)
            elif gradient is not None:
                self._readings[weight] = self.meter.constant(1)
        left = None if self._readings else self.meter.batch(gradients)
        right = left and self.meter.batch(momenta)
        if left and right and (values := self.meter.agreement_of_batches(left, right)) is not None:
            block, count = self.context.block_of(weights, left, values), len(weights)
            self._blocks[update.number] = block._replace(shapes=[()] * count, dtypes=["torch.float32"] * count)
        else:
            readings = self.meter.sign_agreement_each(list(zip(gradients, momenta, strict=True)))
            self._readings.update(zip(weights, readings, strict=True))

    def after_update(self, update: Update) -> None:
        if block := self._blocks.pop(update.number, None):
            self.recorder.frame.blocks["other"].append(block)
        for weight in update.weights if self._readings else ():
            reading = self._readings.pop(weight, None)
            if reading and _momentum(update, weight) is not None:
                self.recorder.frame.rows["other"].append(Row(weight.origin, weight.name, reading))


class AdamRatio(Probe):
    """With bias-corrected moments: the update m / (sqrt(v) + eps), and the ratio m / sqrt(v)."""

    part = "ur_distribution"

    def wanted(self) -> bool:
        return self.features.adam_ratio

    def after_update(self, update: Update) -> None:
        if update.optimizer is None or not (self.recorder.features_due or self.features.adam_ratio_every_step):
            return
        if self.recorder.is_thinned:
            return
        groups = update.groups
        histogram = self.recorder.features_due and self.recorder.settings.histograms is not False
        for weight in update.weights:
            for kind, values in _adam_terms(_state(update, weight), groups.get(id(weight.held), {})).items():
                row = self.context.read(weight.origin, weight.name, values, histogram=histogram)
                add_row(self.recorder.frame, kind, row)


def _adam_terms(state: Mapping[Any, Any], group: Mapping[str, Any]) -> dict[str, Tensor]:
    first, second = state.get("exp_avg"), state.get("max_exp_avg_sq", state.get("exp_avg_sq"))
    step, betas, eps = state.get("step", group.get("step")), group.get("betas"), group.get("eps")
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and readable(first) and readable(second)):
        return {}
    if step is None or betas is None or not isinstance(eps, int | float) or first.shape != second.shape:
        return {}
    first, second = (widened(torch.view_as_real(m) if m.is_complex() else m) for m in (first, second))
    if isinstance(step, Tensor):
        step = float(step) if step.is_cpu else step.clamp_min(1)  # at 0 both moments are 0
    if isinstance(step, int | float) and step == 0:  # a fused optimizer makes its state even for a skipped step
        return {}
    first = first / (1 - betas[0] ** step)
    root = (second / (1 - betas[1] ** step)).sqrt_()
    unused = root == 0  # 0 / 0 would set an NPU's overflow register
    ratio = (first / root.masked_fill(unused, 1)).masked_fill_(unused, 0)
    return {"adam_update": first.div_(root.add_(eps)), "adam_ratio": ratio}
