"""The statistics in plain torch operators, for devices with no fused kernel. None of them synchronises."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from monitor.pytorch.measure.layouts import widened
from monitor.records.histogram import LAST_BIN, MANTISSA_SHIFT

PIECE = 2**24
"""Elements that are converted at a time; it bounds the memory of temporaries."""


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= PIECE:
        yield tensor
        return
    longest = max(range(tensor.dim()), key=tensor.size)
    for half in tensor.chunk(2, longest):
        yield from _pieces(half)


def summarise(tensor: Tensor, eps: float, scale: float | Tensor) -> Tensor:
    """The `TENSOR_OPS` of a real tensor with at least one element, each divided by `scale`."""
    parts = torch.stack([_summarise_piece(widened(piece), eps * scale) for piece in _pieces(tensor)])
    norms, lows, highs, means, sizes, zeros, nans, infs = parts.unbind(1)
    unit = _unit(norms.amax())
    norm = (norms / unit).square().sum().sqrt() * unit
    mean = (means * (sizes / tensor.numel())).sum()
    scaled = torch.stack([norm, lows.amin(), highs.amax(), mean]) / scale
    return torch.cat([scaled, torch.stack([zeros.sum() / tensor.numel(), nans.sum(), infs.sum()])])


def _unit(magnitude: Tensor) -> Tensor:
    """What to divide by so that squares neither overflow nor vanish."""
    return magnitude.nan_to_num(1.0, 1.0).clamp_min(torch.finfo(magnitude.dtype).tiny)


def _summarise_piece(values: Tensor, eps: float | Tensor) -> Tensor:
    low, high = values.amin(), values.amax()
    unit = _unit(torch.maximum(low.abs(), high.abs()))
    counts = [mask.sum(dtype=values.dtype) for mask in (values.abs() < eps, values.isnan(), values.isinf())]
    values = values / unit
    mean = values.mean() * unit
    return torch.stack(
        [values.square_().sum().sqrt() * unit, low, high, mean, low.new_full((), values.numel()), *counts]
    )


def count_bins(tensor: Tensor, scale: float | Tensor) -> Tensor:
    """The count of each bin from `-LAST_BIN` to `LAST_BIN`."""
    not_finite = 2 * LAST_BIN + 1
    counts = torch.zeros(not_finite + 1, dtype=torch.int64, device=tensor.device)
    for piece in _pieces(tensor):
        values = widened(piece).reshape(-1) / scale
        magnitude = values.abs().clamp_max(torch.finfo(torch.float32).max).float()
        distance = (magnitude.view(torch.int32) >> MANTISSA_SHIFT) + (values != 0)
        place = torch.where(values.isfinite(), LAST_BIN + torch.where(values < 0, -distance, distance), not_finite)
        counts.index_add_(0, place, counts.new_ones(()).expand(len(place)))
    return counts[:not_finite]


def sign_agreement(left: Tensor, right: Tensor) -> Tensor:
    pairs = zip(_pieces(left), _pieces(right), strict=True)
    balance = torch.stack([(widened(a).sign() * widened(b).sign()).nan_to_num(0.0).sum() for a, b in pairs]).sum()
    return (balance / left.numel() + 1) / 2
