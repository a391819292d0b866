"""References for fused operators. Ascend's have torch_npu's signatures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from monitor.accuracy.calls import CannotCheck
from monitor.accuracy.known import RANDOM

NO_LIMIT = 2**31 - 1
_DEFAULT, _WHOLE, _TOP_LEFT, _BOTTOM_RIGHT, _BAND, _PREFIX, _SHORT_PREFIX = range(7)
"""The values of `sparse_mode`."""


def rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    inverse = torch.rsqrt(self.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return self * inverse * gamma, inverse


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *rms_norm(total, gamma, epsilon), total


def rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    if rotary_mode == "half":
        first, second = input.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    elif rotary_mode == "interleave":
        turned = torch.stack((-input[..., 1::2], input[..., ::2]), -1).flatten(-2)
    else:
        raise CannotCheck("Its rotary mode has no reference.")
    return input * r1 + turned * r2


def rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
    return rotary_mul(x, cos, sin, {0: "half", 1: "interleave"}.get(mode, ""))


def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, values = input.chunk(2, dim)
    return functional.silu(gate) * values


def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    if fixed_triu_mask:
        mask = torch.ones(x.shape[-2:], dtype=torch.bool).triu(1)
    return (x * scale).masked_fill(mask.bool(), -10000).softmax(-1)


def grouped_mm(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None = None, **others: Any) -> Tensor:
    """torch's own has no float64, and leaves the rows past the last group unwritten."""
    if offs is None or (mat_a.dim(), mat_b.dim()) != (2, 3) or offs[-1] != len(mat_a) or others.get("bias") is not None:
        raise CannotCheck("Its reference is for groups of rows that cover a matrix.")
    return torch.cat([mat_a[rows] @ weight for rows, weight in zip(_spans(offs.tolist()), mat_b, strict=True)])


# fmt: off
def fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, pse: Tensor | None = None,
    padding_mask: Tensor | None = None, atten_mask: Tensor | None = None, scale: float = 1.0, keep_prob: float = 1.0,
    pre_tockens: int = NO_LIMIT, next_tockens: int = NO_LIMIT, inner_precise: int = 0,
    prefix: Sequence[int] | None = None, actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None, sparse_mode: int = _DEFAULT, gen_mask_parallel: bool = True,
    sync: bool = False, softmax_layout: str = "", sink: Tensor | None = None,
) -> Tensor:
    # fmt: on
    """Only the first result: the others are the kernel's notes for its backward."""
    if keep_prob < 1:
        raise CannotCheck(RANDOM)
    if sink is not None or (pse is not None and input_layout.upper() == "TND"):
        raise CannotCheck("Its reference has no sinks, and no `pse` for packed sequences.")

    def attend(q: Tensor, k: Tensor, v: Tensor, prefixes: Sequence[int] | None) -> Tensor:
        """Of batch, heads, sequence and width."""
        rows, columns = q.shape[2], k.shape[2]
        bias = torch.zeros(rows, columns, dtype=q.dtype)
        if pse is not None:
            if pse.shape[-2] not in (1, rows):
                raise CannotCheck("Its reference has no compressed `pse`.")
            bias = bias + pse * scale  # it is added before the scale
        if atten_mask is not None:  # without one, the sparse mode has no effect
            dropped = _dropped(atten_mask, rows, columns, sparse_mode, (pre_tockens, next_tockens), prefixes)
            bias = torch.where(dropped, -torch.inf, bias)
        k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)

    layout = input_layout.upper()
    if layout == "TND":
        q, k, v = (one.transpose(0, 1)[None] for one in (query, key, value))
        spans = zip(_spans(actual_seq_qlen), _spans(actual_seq_kvlen), strict=True)
        parts = [
            attend(q[:, :, rows], k[:, :, columns], v[:, :, columns], prefix and prefix[at : at + 1])
            for at, (rows, columns) in enumerate(spans)
            if rows.stop > rows.start
        ]
        return torch.cat(parts, 2)[0].transpose(0, 1)
    if layout not in ("BSH", "SBH", "BSND", "BNSD"):
        raise CannotCheck("Its layout has no reference.")
    operands, axes = [query, key, value], layout.replace("H", "ND")
    if "H" in layout:
        key_heads = key.shape[-1] * head_num // query.shape[-1]
        operands = [one.unflatten(-1, (key_heads if at else head_num, -1)) for at, one in enumerate(operands)]
    q, k, v = (one.permute([axes.index(axis) for axis in "BNSD"]) for one in operands)
    result = attend(q, k, v, prefix).permute(["BNSD".index(axis) for axis in axes])
    return result.flatten(-2) if "H" in layout else result


def _spans(ends: Sequence[int] | None) -> list[slice]:
    """Sequences that take no part may follow, as zeros."""
    if ends is None:
        raise CannotCheck("The dump lacks the lengths of its sequences.")
    return [slice(start, max(start, end)) for start, end in pairwise([0, *map(int, ends)])]


def _dropped(
    mask: Tensor, rows: int, columns: int, mode: int, band: tuple[int, int], prefixes: Sequence[int] | None
) -> Tensor:
    """In most modes the mask is a fixed triangle, which says nothing of the call."""
    key_places = torch.arange(columns)
    ahead = key_places - torch.arange(rows)[:, None] - (0 if mode in (_DEFAULT, _TOP_LEFT) else columns - rows)
    off_band = (ahead < -min(band[0], NO_LIMIT)) | (ahead > min(band[1], NO_LIMIT))
    if mode in (_DEFAULT, _WHOLE, _PREFIX):
        given = mask[..., :rows, :columns].bool()
        return given | off_band if mode == _DEFAULT else given
    if mode in (_TOP_LEFT, _BOTTOM_RIGHT):
        return ahead > 0
    if mode == _BAND:
        return off_band
    if mode == _SHORT_PREFIX:
        return (ahead > 0) & (key_places >= torch.tensor(prefixes).view(-1, 1, 1, 1))
    raise CannotCheck(f"The sparse mode {mode} has no reference.")


NPU_REFERENCES: dict[str, Callable[..., Any]] = {
    "npu_fusion_attention": fusion_attention,
    "npu_rms_norm": rms_norm,
    "npu_add_rms_norm": add_rms_norm,
    "npu_rotary_mul": rotary_mul,
    "npu_rotary_position_embedding": rotary_position_embedding,
    "npu_swiglu": swiglu,
    "npu_scaled_masked_softmax": scaled_masked_softmax,
}
