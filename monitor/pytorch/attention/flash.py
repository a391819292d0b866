"""The public functions of flash_attn 2 and 3, by the names of their arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from monitor.pytorch.attention.operands import Unreadable, own_part, query_and_key
from monitor.pytorch.measure.scores import Scores, Sequences, batched, packed

MODULES = ("flash_attn", "flash_attn_interface")
FUNCTIONS = [f"flash_attn{kind}{form}_func" for kind in ("", "_varlen") for form in ("", "_qkvpacked", "_kvpacked")]


def logits(given: Mapping[str, Any]) -> Tensor:
    if any(given.get(name) is not None for name in ("block_table", "page_table")):
        raise Unreadable("Its keys are in a paged cache")
    query, key = _unpacked(given)
    scale, second_query = given.get("softmax_scale"), given.get("qv")
    if scale is None:
        scale = (query.shape[-1] + (0 if second_query is None else second_query.shape[-1])) ** -0.5
    scores, lengths = _product(query, key, scale, given)
    if second_query is not None:
        scores.values += _product(own_part(second_query), own_part(given["v"]), scale, given)[0].values
    for factors in (given.get("q_descale"), given.get("k_descale")):
        if factors is not None:  # for each sequence and group of heads
            factors = scores.sample.of_items(factors)
            scores.values.unflatten(1, (factors.shape[1], -1)).mul_(factors[:, :, None])
    if (given.get("softcap") or 0) > 0:
        scores.cap(given["softcap"])
    if lengths:
        scores.keep_lengths(*lengths)
    if given.get("alibi_slopes") is not None:
        scores.add_alibi(given["alibi_slopes"], scores.shift)
    before, after = (None if size is None or size < 0 else size for size in given.get("window_size") or (-1, -1))
    scores.keep_band(scores.shift, before, 0 if given.get("causal") else after)
    if chunk := given.get("attention_chunk"):
        scores.hide(scores.columns // chunk != (scores.rows + scores.shift) // chunk)
    return scores.values


def _unpacked(given: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    if "kv" in given:
        return own_part(given["q"]), own_part(given["kv"]).select(-3, 0)
    if "qkv" not in given:
        return query_and_key(given["q"], given["k"], (-4, -2))
    qkv, heads = own_part(given["qkv"]), given.get("num_heads_q")
    if heads is None or qkv.dim() == 5:
        return qkv.select(-3, 0), qkv.select(-3, 1)
    return qkv[:, :, :heads], qkv[:, :, heads : (qkv.shape[2] + heads) // 2]


def _product(query: Tensor, key: Tensor, scale: float, given: Mapping[str, Any]) -> tuple[Scores, list[Tensor]]:
    """And the lengths of the queries and keys, where they vary."""
    used = given.get("seqused_q"), given.get("seqused_k")
    if query.dim() == key.dim() == 4 and used[0] is None and used[1] is None:
        return batched(query.transpose(1, 2), key.transpose(1, 2), scale), []
    if not query.dim() == key.dim() == 3:
        raise Unreadable("Its sequences vary in length, and are not packed")
    bounds = (given.get(name, given.get("cu_seqlens")) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    queries, keys = map(Sequences.between, bounds, used)
    longest = given.get("max_seqlen_k", given.get("max_seqlen"))
    return packed(query, key, scale, queries, keys, longest), [queries.lengths, keys.lengths]
