"""Entropy, softmax maximum and largest logit of each attention head."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

# A row is fully masked when its best logit is one of the values that stand in for -inf.
_MASKED_BELOW = -6e4
_OLD_STYLE_MASK = -1e4
DROPPED = -1e30
"""A masked logit. Finite, since arithmetic on -inf would set an NPU's overflow register."""


def as_four_axes(tensor: Tensor, heads: int | None) -> Tensor:
    """(batch, heads, rows, columns). Three axes are batch times heads where `heads` is known, else one head."""
    if tensor.dim() == 3 and heads and tensor.shape[0] % heads == 0:
        return tensor.unflatten(0, (-1, heads))
    return tensor.flatten(0, -4) if tensor.dim() >= 4 else tensor.reshape(-1, 1, *tensor.shape[-2:])


def head_sums(scores: Tensor) -> Tensor:
    """`scores` is the softmax's input, with four axes. The result is for `finish`."""
    best = scores.amax(-1)
    masked = (best < _MASKED_BELOW) | ((best - _OLD_STYLE_MASK).abs() < 200)
    # Past -80 a weight is nothing, and the floor keeps 0 * -inf out of the sum.
    shifted = (scores - best[..., None]).clamp_min_(-80)
    weights = shifted.exp()
    total = weights.sum(-1)
    entropy = total.log() - shifted.mul_(weights).sum(-1) / total
    sums = [values.masked_fill(masked, 0).sum((0, 2)) for values in (entropy, 1 / total, torch.ones_like(total))]
    return torch.stack([*sums, best.masked_fill(masked, DROPPED).amax((0, 2))], 1)


def finish(by_head: Any) -> Any:
    """Entropy, softmax maximum and largest logit: a row for each head, then one for them all."""
    sums = by_head.astype(np.float64)
    entropy, peak, rows, logit = np.vstack([sums, [*sums[:, :3].sum(0), sums[:, 3].max()]]).T
    values = np.column_stack([entropy / rows, peak / rows, logit])
    return values if rows.all() else np.ma.array(values, mask=np.repeat(rows[:, None] == 0, 3, 1))
