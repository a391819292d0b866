"""flash_attn 2. The dense forward goes through a custom op, as from 2.7; the packed one straight to the extension."""

import math

import torch
from torch import Tensor

from support.kernels import Extension, attend, band, cut, offsets, product


def flash(queries, keys, values, scale, causal, window, softcap, slopes=None, change=None):
    logits = []
    for item, (query, key) in enumerate(zip(queries, keys, strict=True)):
        one = product(query, key)
        one = (change(item, one) if change else one) * (query.shape[-1] ** -0.5 if scale is None else scale)
        if softcap:
            one = softcap * (one / softcap).tanh()
        if slopes is not None:
            one = one - (slopes if slopes.dim() == 1 else slopes[item])[:, None, None] * offsets(one, True).abs()
        left, right = (math.inf if size < 0 else size for size in window)
        logits.append(band(one, True, left, 0 if causal else right))
    return attend(logits, values)


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Tensor:
    window = window_size_left, window_size_right
    return torch.stack(flash(q, k, v, softmax_scale, causal, window, softcap, alibi_slopes))


class FlashAttnFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, causal, window, softcap, slopes):
        ctx.save_for_backward(q, k, v)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        ctx.options = scale, causal, window, softcap, slopes
        return torch.ops.flash_attn._flash_attn_forward(q, k, v, 0.0, scale, causal, *window, softcap, slopes, False)

    @staticmethod
    def backward(ctx, gradient):
        inputs = [one.detach().requires_grad_() for one in ctx.saved_tensors]
        with torch.enable_grad():
            output = torch.stack(flash(*inputs, *ctx.options))
        return *torch.autograd.grad(output, inputs, gradient), *[None] * 5


def _varlen(q, k, v, bounds_q, bounds_k, *options):
    def kernel(q, k, v):
        return torch.cat(flash(cut(q, bounds_q), cut(k, bounds_k), cut(v, bounds_k), *options))

    return Extension.apply(kernel, q, k, v)


# fmt: off
def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                    alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return FlashAttnFunc.apply(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                              alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return FlashAttnFunc.apply(*qkv.unbind(2), softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_kvpacked_func(q, kv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                             alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return FlashAttnFunc.apply(q, *kv.unbind(2), softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
                           softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
                           deterministic=False, return_attn_probs=False, block_table=None):
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, dropout_p=0.0, softmax_scale=None, causal=False,
                                     window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
                                     return_attn_probs=False):
    return _varlen(*qkv.unbind(1), cu_seqlens, cu_seqlens, softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
                                    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                                    alibi_slopes=None, deterministic=False, return_attn_probs=False):
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    return _varlen(q, *kv.unbind(1), cu_seqlens_q, cu_seqlens_k, *options)
# fmt: on
