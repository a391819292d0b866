"""Entropy, softmax maximum and largest logit of each attention head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure.layouts import widened
from monitor.stats.sampling import attention_sample

# A row is fully masked when its best logit is one of the values that stand in for -inf.
_MASKED_BELOW = -6e4
_OLD_STYLE_MASK = -1e4


def as_four_axes(tensor: Tensor, heads: int | None) -> Tensor:
    """(batch, heads, rows, columns). Three axes are batch times heads where `heads` is known, else one head."""
    if tensor.dim() == 3 and heads and tensor.shape[0] % heads == 0:
        return tensor.unflatten(0, (-1, heads))
    return tensor.flatten(0, -4) if tensor.dim() >= 4 else tensor.reshape(-1, 1, *tensor.shape[-2:])


class _Sample:
    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self._shape = shape
        chosen = attention_sample(*shape)
        self.items = None if chosen is None else torch.from_numpy(chosen[0]).to(device, non_blocking=True)
        self.rows = (
            torch.arange(shape[2], device=device)
            if chosen is None
            else torch.from_numpy(chosen[1]).to(device, non_blocking=True)
        )

    def of(self, tensor: Tensor) -> Tensor:
        """The sampled items and query rows of a tensor that broadcasts over them."""
        if self.items is None:
            return tensor
        whole = tensor.expand(self._shape[0], -1, self._shape[2], -1)
        return whole[self.items[:, None], :, self.rows[None, :]].transpose(1, 2)


def from_scores(scores: Tensor) -> Tensor:
    """`scores` is the softmax's input, with four axes. The result is for `finish`."""
    scores = scores.detach()
    return _head_sums(widened(_Sample(scores.shape, scores.device).of(scores)))


def from_query_and_key(
    query: Tensor, key: Tensor, scale: float | None, masks: Sequence[Tensor] = (), causal_shift: int | None = None
) -> Tensor:
    """All tensors have four axes. A boolean mask is true where a score is kept; any other is added.

    With `causal_shift`, query i sees the keys up to i + `causal_shift`.
    """
    query, key = query.detach(), key.detach()
    batch, heads = max(len(query), len(key)), max(query.shape[1], key.shape[1])
    sample = _Sample((batch, heads, query.shape[2], key.shape[2]), query.device)
    query = widened(sample.of(query.expand(batch, heads, -1, -1)))
    key = widened(key if sample.items is None or len(key) == 1 else key[sample.items]).to(query.dtype)
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    with torch.autocast(query.device.type, enabled=False):
        # Heads that share their keys are stacked as rows, so that the keys are not repeated.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1]) @ key.mT
    scores = grouped.view(*query.shape[:3], -1)
    for mask in masks:
        mask = sample.of(mask.detach())
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype is torch.bool else scores.add_(mask)
    if causal_shift is not None:
        columns = torch.arange(scores.shape[-1], device=scores.device)
        scores.masked_fill_(columns > sample.rows[:, None] + causal_shift, -torch.inf)
    return _head_sums(scores)


def _head_sums(scores: Tensor) -> Tensor:
    best = scores.amax(-1)
    masked = (best < _MASKED_BELOW) | ((best - _OLD_STYLE_MASK).abs() < 200)
    # Past -80 a weight is nothing, and the floor keeps 0 * -inf out of the sum.
    shifted = (scores - best[..., None]).clamp_min_(-80)
    weights = shifted.exp()
    total = weights.sum(-1)
    entropy = total.log() - shifted.mul_(weights).sum(-1) / total
    sums = [values.masked_fill(masked, 0).sum((0, 2)) for values in (entropy, 1 / total, torch.ones_like(total))]
    return torch.stack([*sums, best.masked_fill(masked, -torch.inf).amax((0, 2))], 1)


def finish(head_sums: Any) -> Any:
    """Entropy, softmax maximum and largest logit: a row for each head, then one for them all."""
    sums = head_sums.astype(np.float64)
    entropy, peak, rows, logit = np.vstack([sums, [*sums[:, :3].sum(0), sums[:, 3].max()]]).T
    values = np.column_stack([entropy / rows, peak / rows, logit])
    return values if rows.all() else np.ma.array(values, mask=np.repeat(rows[:, None] == 0, 3, 1))
