"""Attention logits that grow until each query sees a single key.

Pretrained models have such heads from the start, and work well, so a head is judged against its own past.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diagnosis.anomaly import Anomaly
from monitor.diagnosis.lookout import Lookout
from monitor.diagnosis.memory import Trail, onset, padded
from monitor.diagnosis.rule import SHOCKS, Factor, Fraction, Options, Rule
from monitor.diagnosis.step import Step
from monitor.records.table import Bools, Floats

_KIND = "attention_head"
_ORDINARY_LOGIT = 3
_ONE_HOT = 0.05
_ADVICE = "Normalise q and k, or cap the logits; check the 1/sqrt(d) scale; lower the learning rate."


class AttentionOptions(Options):
    max_logit: Factor = 100
    """What the head's largest logit must pass."""
    growth: Factor = 5
    """How many times its first value that logit must be."""
    entropy: Fraction = 0.4
    """The part of its first value that the entropy must be below."""


class AttentionCollapse(Rule[AttentionOptions]):
    name = "attention_collapse"
    Settings = AttentionOptions
    needs = ((_KIND, "attention_hook"),)
    follows = SHOCKS
    relapse = 1000
    date_error = 25
    worsens = True
    remembers = ("_trail", "_first_logit", "_first_entropy", "_lookout")

    def __init__(self, options: AttentionOptions) -> None:
        super().__init__(options)
        self._trail = Trail()
        self._first_logit, self._first_entropy = np.zeros(0), np.zeros(0)
        self._lookout = Lookout()

    def check(self, step: Step) -> Iterator[Anomaly]:
        self.wants_detail = False
        if step.rows(_KIND):
            yield from self._heads(step)
        elif step.rows("attention_hook") and not len(self._trail.steps):
            yield from self._layers(step)
        else:
            self.wants_detail = self._lookout.sees_danger(step)

    def _heads(self, step: Step) -> Iterator[Anomaly]:
        options, logit, entropy = self.options, step.dense(_KIND, "max_logit"), step.dense(_KIND, "entropy")
        self._trail.add(step.number, np.log(np.maximum(logit, _ORDINARY_LOGIT)))
        new = np.isnan(first_logit := padded(self._first_logit, len(logit)))
        self._first_logit = np.where(new, logit, first_logit)
        self._first_entropy = np.where(new, entropy, padded(self._first_entropy, len(logit)))
        limit = np.maximum(options.max_logit, options.growth * np.maximum(self._first_logit, 1))
        collapsed = (logit > limit) & (entropy < options.entropy * self._first_entropy)
        collapsed |= self._in_saturated_layer(step, logit, entropy)
        self._lookout.reset(step, _KIND, logit / limit)
        if not collapsed.any():
            return
        slot = int(np.where(collapsed, logit / limit, -1).argmax())
        (rows, row), (_, name, head) = step.row_of(_KIND, slot), step.labels(_KIND)[slot]
        steps, logits = self._trail.of(slot)
        if logit[slot] > limit[slot]:
            began = onset(steps, logits)[0] if len(steps) else step.number
            past = f" At first they were {self._first_logit[slot]:.3g} and {self._first_entropy[slot]:.3g}."
        else:
            began, past = int(steps[0]), " All heads of the layer have been so from the start."
        message = (
            f"Head {head} has collapsed: its largest logit is {logit[slot]:.3g} and its entropy {entropy[slot]:.3g}."
        )
        found = rows.anomaly(row, "max_logit", name, message + past, "forward", collapsed_heads=int(collapsed.sum()))
        yield replace(found, step=began, advice=_ADVICE, micro_step=None)

    def _in_saturated_layer(self, step: Step, logit: Floats, entropy: Floats) -> Bools:
        saturated = (logit > self.options.max_logit) & (np.fmax(entropy, self._first_entropy) < 4 * _ONE_HOT)
        if saturated.any():
            layers = np.unique([f"{stage}:{name}" for stage, name, _ in step.labels(_KIND)], return_inverse=True)[1]
            saturated &= (np.bincount(layers, ~saturated) == 0)[layers]
        return saturated

    def _layers(self, step: Step) -> Iterator[Anomaly]:
        """msprobe records the entropy of one head, and no logits."""
        entropy = step.dense("attention_hook", "entropy")
        first = padded(self._first_entropy, len(entropy))
        self._first_entropy = np.where(np.isnan(first), entropy, first)
        if (collapsed := (entropy < _ONE_HOT) & (first > 10 * _ONE_HOT)).any():
            slot = int(collapsed.argmax())
            rows, row = step.row_of("attention_hook", slot)
            message = f"Its attention has collapsed: the entropy fell from {first[slot]:.3g} to {entropy[slot]:.3g}."
            yield replace(rows.anomaly(row, "entropy", rows.table.name[row], message, "forward"), advice=_ADVICE)
