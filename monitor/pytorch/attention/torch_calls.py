"""Reads attention from the torch calls that compute it. Each function returns the logits."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monitor.pytorch.attention.operands import Unreadable, own_part, query_and_key, sharded_alike
from monitor.pytorch.measure import widened
from monitor.pytorch.measure.attention import as_four_axes
from monitor.pytorch.measure.scores import Sample, batched

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def written_out(heads: int | None, scores: Tensor) -> Tensor:
    """From the input of a softmax."""
    scores = as_four_axes(own_part(scores, (0, 1) if scores.dim() == 4 else ()), heads)
    return widened(Sample.of_batch(scores.shape, scores.device).pick(scores))


def scaled_dot_product(
    heads: int | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **_others: Any,
) -> Tensor:
    mask_axes = (-4, -3) if sharded_alike(query, attn_mask) else ()
    query, key = query_and_key(query, key, (0, 1) if query.dim() == 4 else ())
    shift = 0 if is_causal else None
    if hasattr(attn_mask, "variant"):  # torch.nn.attention.bias.CausalBias
        shift = key.shape[-2] - query.shape[-2] if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask = None
    tensors = [query, key] if attn_mask is None else [query, key, own_part(attn_mask, mask_axes)]
    axes = max(query.dim(), key.dim())
    tensors = [tensor[(None,) * (axes - tensor.dim())] for tensor in tensors]
    if axes != 4:
        kept = 3 if axes > 4 else 2
        leading = torch.broadcast_shapes(*(tensor.shape[:-kept] for tensor in tensors))
        tensors = [as_four_axes(tensor.expand(*leading, *tensor.shape[-kept:]), heads) for tensor in tensors]
    elif any(tensors[-1].shape[at] > max(tensors[0].shape[at], tensors[1].shape[at]) for at in (0, 1)):
        raise Unreadable("Its mask is not sharded as q and k are")
    return _masked(tensors[0], tensors[1], scale, tensors[2:], shift)


def multi_head(_heads: int | None, *args: Any, **kwargs: Any) -> Tensor:
    """Projects q and k again, since a mode does not see inside the call that it is handling."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    given = {name: own_part(value) if isinstance(value, Tensor) else value for name, value in bound.arguments.items()}
    heads = given["num_heads"]
    query, key = _projections(given)
    if given["bias_k"] is not None:
        key = torch.cat([key, given["bias_k"].to(key.dtype).expand(1, key.shape[1], -1)])
    query, key = (tensor.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for tensor in (query, key))
    if given["static_k"] is not None:
        key = given["static_k"].unflatten(0, (-1, heads))
    if given["add_zero_attn"]:
        key = F.pad(key, (0, 0, 0, 1))
    masks = []
    if (mask := given["attn_mask"]) is not None:
        masks.append(mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (-1, heads)))
    if (padding := given["key_padding_mask"]) is not None:
        masks.append(padding.reshape(-1, 1, 1, padding.shape[-1]))
    # Here, unlike in scaled_dot_product_attention, true means dropped.
    masks = [F.pad(mask, (0, key.shape[2] - mask.shape[-1])) for mask in masks]
    return _masked(query, key, None, [~mask if mask.dtype is torch.bool else mask for mask in masks])


def _projections(given: dict[str, Any]) -> list[Tensor]:
    """q and k as (position, batch, width)."""
    separate = given["use_separate_proj_weight"]
    weights = (given["q_proj_weight"], given["k_proj_weight"]) if separate else given["in_proj_weight"].chunk(3)
    biases = (None, None) if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    inputs = (tensor if tensor.dim() == 3 else tensor[:, None] for tensor in (given["query"], given["key"]))
    return [F.linear(*arguments) for arguments in zip(inputs, weights, biases, strict=False)]


def module_inputs(query: Tensor, key: Tensor, order: str) -> Tensor:
    """msprobe's way: q and k as a module was given them, under a causal mask."""
    axes = (1, 2, 0, 3) if order == "s,b,h,d" else (0, 2, 1, 3)
    query, key = (tensor.permute(axes) for tensor in query_and_key(query, key, axes[:2]))
    return _masked(query, key, None, [], key.shape[2] - query.shape[2])


def _masked(query: Tensor, key: Tensor, scale: float | None, masks: list[Tensor], shift: int | None = None) -> Tensor:
    """A boolean mask is true where a score is kept, and any other is added. With `shift`, the call is causal."""
    scores = batched(query, key, scale)
    for mask in masks:
        (scores.keep if mask.dtype is torch.bool else scores.add)(mask)
    if shift is not None:
        scores.keep_band(shift)
    return scores.values
