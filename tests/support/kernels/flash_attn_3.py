"""flash_attn 3, which is imported as `flash_attn_interface`."""

import math

import torch

from support.kernels import Extension, cut, product
from support.kernels.flash_attn_2 import flash


def _run(queries, keys, values, scale, causal, window, chunk, softcap, q_descale, k_descale, qv=None):
    def change(item, logits):
        heads, rows, columns = logits.shape
        if qv is not None:
            logits = logits + product(qv[item], values[item])
        if q_descale is not None:
            factors = q_descale[item] * k_descale[item]
            logits = logits * factors.repeat_interleave(heads // len(factors))[:, None, None]
        for row in range(rows if chunk else 0):
            first = (row + columns - rows) // chunk * chunk
            logits[:, row, : max(first, 0)] = logits[:, row, max(first + chunk, 0) :] = -math.inf
        return logits

    if scale is None and qv is not None:
        scale = (queries[0].shape[-1] + qv.shape[-1]) ** -0.5
    return flash(queries, keys, values, scale, causal, window, softcap, change=change)


# fmt: off
def flash_attn_func(q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
                    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None,
                    deterministic=False, sm_margin=0, return_attn_probs=False):
    options = softmax_scale, causal, window_size, attention_chunk, softcap, q_descale, k_descale, qv
    return Extension.apply(lambda *tensors: torch.stack(_run(*tensors, *options)), q, k, v)


def flash_attn_qkvpacked_func(qkv, softmax_scale=None, causal=False, q_descale=None, k_descale=None, v_descale=None,
                              window_size=(-1, -1), attention_chunk=0, softcap=0.0, deterministic=False,
                              num_heads_q=None, sm_margin=0, return_attn_probs=False):
    options = softmax_scale, causal, window_size, attention_chunk, softcap, q_descale, k_descale
    parts = qkv.unbind(2) if qkv.dim() == 5 else (qkv[:, :, :num_heads_q], *qkv[:, :, num_heads_q:].chunk(2, 2))
    return Extension.apply(lambda *tensors: torch.stack(_run(*tensors, *options)), *parts)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None,
                           seqused_k=None, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None,
                           v_descale=None, window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1,
                           pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False):
    def kernel(q, k, v):
        pieces = cut(q, cu_seqlens_q, seqused_q), cut(k, cu_seqlens_k, seqused_k), cut(v, cu_seqlens_k, seqused_k)
        options = softmax_scale, causal, window_size, attention_chunk, softcap, q_descale, k_descale
        return torch.cat(_run(*pieces, *options))

    return Extension.apply(kernel, q, k, v)
# fmt: on
