"""TransformerEngine's `DotProductAttention`, which hands the work to a child module."""

import math

import torch
from torch import nn

from support.kernels import Extension, attend, band, cut, offsets, product


def _slopes(heads):
    if math.log2(heads).is_integer():
        return [2 ** (-8 * (head + 1) / heads) for head in range(heads)]
    fewer = 2 ** math.floor(math.log2(heads))
    return _slopes(fewer) + _slopes(2 * fewer)[::2][: heads - fewer]


class FusedAttention(nn.Module):
    def __init__(self, softmax_scale):
        super().__init__()
        self.softmax_scale = softmax_scale

    def forward(self, kernel, *tensors):
        return Extension.apply(kernel, *tensors)


# fmt: off
class DotProductAttention(nn.Module):
    def __init__(self, num_attention_heads, kv_channels, num_gqa_groups=None, attention_dropout=0.0, qkv_format="sbhd",
                 attn_mask_type="causal", window_size=None, bottom_right_diagonal=None, attention_type="self",
                 cp_group=None, softmax_scale=None, softmax_type="vanilla"):
        super().__init__()
        self.qkv_format, self.attn_mask_type, self.cp_group = qkv_format, attn_mask_type, cp_group
        self.window_size = window_size or (-1, 0 if "causal" in attn_mask_type else -1)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softmax_offset = nn.Parameter(torch.randn(num_attention_heads)) if softmax_type == "learnable" else None
        self.unfused_attention = FusedAttention(softmax_scale or kv_channels**-0.5)

    @torch.compiler.disable
    def forward(self, query_layer, key_layer, value_layer, attention_mask=None, qkv_format=None, cu_seqlens_q=None,
                cu_seqlens_kv=None, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None, max_seqlen_q=None,
                max_seqlen_kv=None, attn_mask_type=None, window_size=None, bottom_right_diagonal=None,
                checkpoint_core_attention=False, core_attention_bias_type="no_bias", core_attention_bias=None,
                alibi_slopes=None, fast_zero_fill=True, inference_params=None):
        layout, mask_type = qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type
        window = window_size or self.window_size
        left, right = (math.inf if size < 0 else size for size in ((-1, -1) if window == (-1, 0) else window))
        corner = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        corner = True if corner is None else corner
        if "causal" in mask_type:
            right, corner = 0, mask_type.endswith("bottom_right")

        def sequences(tensor, bounds, padded, side):
            if layout == "thd":
                return cut(tensor, bounds if padded is None else padded, bounds.diff())
            items = tensor.unbind(layout.index("b"))
            if "padding" not in mask_type:
                return items
            if bounds is not None:
                return [item[:length] for item, length in zip(items, bounds.diff(), strict=True)]
            masks = attention_mask[side] if isinstance(attention_mask, tuple) else attention_mask
            return [item[~mask.flatten()] for item, mask in zip(items, masks, strict=True)]

        def logits(item, query, key):
            one, scale = product(query, key), self.unfused_attention.softmax_scale
            if core_attention_bias_type == "pre_scale_bias":
                one = one + core_attention_bias[0]
            one = one * scale
            if core_attention_bias_type == "post_scale_bias":
                one = one + core_attention_bias[0]
            if core_attention_bias_type == "alibi":
                slopes = torch.tensor(_slopes(len(one))) if alibi_slopes is None else alibi_slopes
                one = one - slopes[:, None, None] * offsets(one, corner).abs()
            if mask_type == "arbitrary":
                one = one.masked_fill(attention_mask[item], -math.inf)
            return band(one, corner, left, right)

        def kernel(q, k, v):
            queries = sequences(q, cu_seqlens_q, cu_seqlens_q_padded, 0)
            keys, values = (sequences(one, cu_seqlens_kv, cu_seqlens_kv_padded, 1) for one in (k, v))
            every = [logits(item, *pair) for item, pair in enumerate(zip(queries, keys, strict=True))]
            return torch.cat(attend(every, values, self.softmax_offset))

        return self.unfused_attention(kernel, query_layer, key_layer, value_layer)
# fmt: on
