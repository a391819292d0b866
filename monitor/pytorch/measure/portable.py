"""The statistics in plain torch operators, for devices with no fused kernel.

None of them synchronises or makes a float64. Finite elements give no NaN or Inf on the way, since that would set an
NPU's overflow register, and its GradScaler would skip the step.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from monitor.pytorch.measure.layouts import widened
from monitor.records.histogram import LAST_BIN, MANTISSA_SHIFT
from monitor.stats.device_summaries import FOLD, HUGE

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
    """The `TENSOR_OPS` of a real tensor with at least one element, each divided by `scale`. It is for `finish`."""
    size = tensor.numel()
    parts = [_summarise_piece(widened(piece), eps * scale, size) for piece in _pieces(tensor)]
    root, unit, low, high, mean, zeros, nans, infs = parts[0] if len(parts) == 1 else _merged(parts)
    norm = root * torch.where(unit > HUGE, unit * FOLD, unit)
    summary = torch.stack([norm, low, high, mean, zeros / size, nans, infs])
    if isinstance(scale, Tensor) or scale != 1:
        summary[:4].div_(scale)
    return summary


def _summarise_piece(values: Tensor, eps: float | Tensor, size: int) -> list[Tensor]:
    """The norm comes as a root and a unit, so that squares neither overflow nor vanish."""
    limits, magnitudes = torch.finfo(values.dtype), values.abs()
    counts = [mask.sum(dtype=values.dtype) for mask in (magnitudes < eps, values.isnan(), magnitudes > limits.max)]
    unit = magnitudes.amax().nan_to_num(1.0, 1.0).clamp_min(limits.tiny)
    del magnitudes
    low, high, values = values.amin(), values.amax(), values / unit
    share_of_mean = values.sum() / size * unit
    return [values.square_().sum().sqrt(), unit, low, high, share_of_mean, *counts]


def _merged(parts: list[list[Tensor]]) -> list[Tensor]:
    roots, units, lows, highs, *added = (torch.stack(column) for column in zip(*parts, strict=True))
    unit = units.amax()
    shares = (units / unit).clamp_min(1e-30)  # an infinite root must not meet a zero
    root = (roots * shares).square().sum().sqrt()
    return [root, unit, lows.amin(), highs.amax(), *(column.sum() for column in added)]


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
