"""TransformerEngine's `DotProductAttention`, by the names of the arguments of its `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from monitor.pytorch.attention.operands import Unreadable, own_part
from monitor.pytorch.measure.scores import Scores, Sequences, batched, packed
from monitor.pytorch.measure.transfer import upload

_OTHER_COMPUTATIONS = {
    "inference_params": "Its keys are in a cache",
    "score_mod": "It has a score_mod for cuDNN",
    "g": "It is linear attention, which has no softmax",
}


def forward_code(module: nn.Module) -> CodeType | None:
    """The library's own `forward`, which a subclass such as Megatron's calls with other arguments than it was given."""
    if "qkv_format" not in vars(module):
        return None
    bases = (base for base in reversed(type(module).__mro__) if base.__name__ == "DotProductAttention")
    codes = (getattr(inspect.unwrap(vars(base).get("forward", base)), "__code__", None) for base in bases)
    return next((code for code in codes if code and "query_layer" in code.co_varnames), None)


def logits(given: Mapping[str, Any]) -> Tensor:
    module = given["self"]

    def setting(name: str) -> Any:
        return getattr(module, name, None) if given.get(name) is None else given[name]

    _check(module, given)
    (query, key), scale = _unpacked(given), _scale(module)
    mask_type, layout = setting("attn_mask_type"), setting("qkv_format")
    if layout == "thd":
        scores = _packed(query, key, scale, given)
    else:
        order = [layout.index(axis) for axis in "bhsd"]
        scores = batched(query.permute(order), key.permute(order), scale)
        if "padding" in mask_type:
            _mask_padding(scores, given)
    if mask_type == "arbitrary" and given.get("attention_mask") is not None:
        scores.drop(given["attention_mask"])

    is_causal = "causal" in mask_type
    at_bottom_right = "bottom_right" in mask_type if is_causal else setting("bottom_right_diagonal") is not False
    shift = scores.shift if at_bottom_right else 0
    _add_bias(scores, given, query.shape[-1] ** -0.5 if scale is None else scale, shift)
    before, after = setting("window_size") or (-1, -1)
    # (-1, 0) is what a causal module keeps as its window, also when one call asks for another mask.
    has_end = after > 0 or (after == 0 and before >= 0)
    scores.keep_band(shift, None if before < 0 else before, 0 if is_causal else after if has_end else None)
    if (sinks := getattr(module, "softmax_offset", None)) is not None:
        scores.add_sinks(own_part(sinks))
    return scores.values


def _check(module: nn.Module, given: Mapping[str, Any]) -> None:
    groups = getattr(module, "cp_group", None)
    if any(group is not None and group.size() > 1 for group in (groups if isinstance(groups, list) else [groups])):
        raise Unreadable("Under context parallelism a rank has only some of the keys")
    for name, reason in _OTHER_COMPUTATIONS.items():
        if given.get(name) is not None:
            raise Unreadable(reason)


def _unpacked(given: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    axis = given.get("qkv_interleave_dim", -3)
    if given.get("qkv_layer") is not None:
        qkv = own_part(given["qkv_layer"])
        return qkv.select(axis, 0), qkv.select(axis, 1)
    if given.get("kv_layer") is not None:
        return own_part(given["query_layer"]), own_part(given["kv_layer"]).select(axis, 0)
    return own_part(given["query_layer"]), own_part(given["key_layer"])


def _scale(module: nn.Module) -> float | None:
    """The module hands it to its backends, which are its children."""
    return next((own["softmax_scale"] for own in map(vars, module.modules()) if "softmax_scale" in own), None)


def _packed(query: Tensor, key: Tensor, scale: float | None, given: Mapping[str, Any]) -> Scores:
    def sequences(name: str) -> Sequences:
        tight, padded = Sequences.between(given[name]), given.get(f"{name}_padded")
        return tight if padded is None else Sequences.between(padded, tight.lengths)

    queries, keys = sequences("cu_seqlens_q"), sequences("cu_seqlens_kv")
    scores = packed(query, key, scale, queries, keys, given.get("max_seqlen_kv"))
    scores.keep_lengths(queries.lengths, keys.lengths)
    return scores


def _mask_padding(scores: Scores, given: Mapping[str, Any]) -> None:
    bounds = given.get("cu_seqlens_q"), given.get("cu_seqlens_kv")
    if bounds[0] is not None and bounds[1] is not None:
        scores.keep_lengths(Sequences.between(bounds[0]).lengths, Sequences.between(bounds[1]).lengths)
        return
    masks = given["attention_mask"]
    queries, keys = masks if isinstance(masks, tuple | list) else (masks, masks)
    scores.drop(keys)
    if queries.shape[-2] == 1:
        scores.drop(queries.mT)
        scores.shift = scores.sample.of_items(keys.logical_not().sum(-1) - queries.logical_not().sum(-1))


def _add_bias(scores: Scores, given: Mapping[str, Any], scale: float, shift: Tensor | int) -> None:
    kind, slopes = given.get("core_attention_bias_type"), given.get("alibi_slopes")
    if kind == "alibi":
        standard = upload(_standard_slopes(scores.values.shape[1]), scores.values.device)
        scores.add_alibi(standard if slopes is None else slopes, shift)
    elif kind in ("pre_scale_bias", "post_scale_bias"):
        scores.add(own_part(given["core_attention_bias"]), scale if kind == "pre_scale_bias" else 1.0)


def _standard_slopes(heads: int) -> Any:
    """ALiBi's: a geometric series for the largest power of two, and its midpoints for the other heads."""
    whole = 1 << (heads.bit_length() - 1)
    places = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.exp2(-8 * places / whole).astype(np.float32)
