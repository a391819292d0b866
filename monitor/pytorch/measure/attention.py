"""Entropy, softmax maximum and largest logit of each attention head."""

from __future__ import annotations

import torch
from torch import Tensor

from monitor.recording.attention import DROPPED, MASKED_BELOW, OLD_STYLE_MASK


def as_four_axes(tensor: Tensor, heads: int | None) -> Tensor:
    """(batch, heads, rows, columns). Three axes are batch times heads where `heads` is known, else one head."""
    if tensor.dim() == 3 and heads and tensor.shape[0] % heads == 0:
        return tensor.unflatten(0, (-1, heads))
    return tensor.flatten(0, -4) if tensor.dim() >= 4 else tensor.reshape(-1, 1, *tensor.shape[-2:])


def head_sums(scores: Tensor) -> Tensor:
    """`scores` is the softmax's input, with four axes. The result is for `add_attention_rows`."""
    best = scores.amax(-1)
    masked = (best < MASKED_BELOW) | ((best - OLD_STYLE_MASK).abs() < 200)
    # Past -80 a weight is nothing, and the floor keeps 0 * -inf out of the sum.
    shifted = (scores - best[..., None]).clamp_min_(-80)
    weights = shifted.exp()
    total = weights.sum(-1)
    entropy = total.log() - shifted.mul_(weights).sum(-1) / total
    sums = [values.masked_fill(masked, 0).sum((0, 2)) for values in (entropy, 1 / total, torch.ones_like(total))]
    return torch.stack([*sums, best.masked_fill(masked, DROPPED).amax((0, 2))], 1)
