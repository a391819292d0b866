"""Runs a reference with the rounding errors that a correct device could make, drawn at random.

The spread of a few such runs is each element's error bound. It grows with the length of a sum and with cancellation,
and it follows any function that is made of torch's operators, backward too.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitor.accuracy import kernels
from monitor.accuracy.calls import mapped
from monitor.accuracy.formats import DOUBLE, SINGLE, TF32, Format
from monitor.accuracy.kernels import Kind, is_inexact
from monitor.accuracy.limits import KernelMode

_FUNCTION_ROUNDOFFS = 3
"""A math library's functions are within a few units in the last place."""


class Arithmetic(NamedTuple):
    storage: Format
    """Of the call's tensors."""
    tf32: bool = False

    @property
    def working(self) -> Format:
        return DOUBLE if self.storage is DOUBLE else SINGLE


class Rounding(KernelMode):
    """Sizes here are standard deviations, relative to the value. That of one rounding is half the roundoff."""

    def __init__(self, arithmetic: Arithmetic, seed: int, last: int | None = None) -> None:
        """The result of kernel number `last` is not rounded to the dtype: the judge allows for that by itself."""
        super().__init__()
        self._arithmetic = arithmetic
        self._stored = arithmetic.storage.roundoff / 2
        self._random = torch.Generator().manual_seed(seed)
        self._last = last
        self._count = -1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, kernels.kind_of(func)
        self._count += 1
        if kind is Kind.EXACT:
            return func(*args, **kwargs)
        writes = func._schema.is_mutable
        shapes = args[0] if writes else func(*args, **kwargs) if _is_sized_by_result(func) else ()
        inner = self._arithmetic.working.roundoff * (_FUNCTION_ROUNDOFFS + kernels.terms(func, args, shapes) ** 0.5 / 2)
        if self._arithmetic.tf32 and kernels.multiplies_matrices(func):
            inner = max(inner, TF32.roundoff)
        loose = max(inner, self._stored) if kind in (Kind.OTHER, Kind.SCATTER) else inner
        if kind is Kind.SCATTER:
            loose = max(loose, self._stored * math.sqrt(kernels.additions(func, args, shapes) / 2))
        moved = [mapped(arg, partial(self._operand, self._size(func, at, inner, loose))) for at, arg in enumerate(args)]
        if writes and func.overloadpacket.__name__.endswith("_"):
            for target, source in zip(kernels.tensors_in(args[0]), kernels.tensors_in(moved[0]), strict=True):
                target.copy_(source)
            moved[0] = args[0]
        try:
            result = func(*moved, **kwargs)
        except RuntimeError:  # an operand left the function's domain
            result = func(*args, **kwargs)
        for at, tensor in enumerate(kernels.tensors_in(result)):
            if is_inexact(tensor):
                stays_wide = self._count == self._last or (at > 0 and _is_attention(func, backward=False))
                self._round(func, args, tensor, inner if stays_wide and kind in _TIGHT else loose, stays_wide)
        return result

    def _size(self, func: Any, position: int, inner: float, loose: float) -> float:
        if position == kernels.addend_of(func):  # the product may be rounded before its bias is added
            return max(inner, self._stored)
        if kernels.name_of(func) == "convolution" and position == 0:
            return loose
        if position == 5 and _is_attention(func, backward=True):  # each row's logsumexp stays in float32
            return inner
        return loose

    def _operand(self, size: float, value: Any) -> Any:
        if type(value) is float and math.isfinite(value):
            # A constant may be rounded to the tensors' dtype.
            fits = math.ldexp(math.frexp(value)[0], self._arithmetic.storage.digits).is_integer()
            return value if fits else value * (1 + float(self._noise(torch.empty(()), self._stored)))
        if not is_inexact(value):
            return value
        return self._moved(value, size if value.dim() else max(size, self._stored))

    def _round(self, func: Any, args: Any, tensor: Tensor, size: float, stays_wide: bool) -> None:
        storage, working = self._arithmetic.storage, self._arithmetic.working.roundoff * _FUNCTION_ROUNDOFFS
        if stays_wide and _is_attention(func, backward=False) and tensor.dim() < args[0].dim():
            size = working
        moved = self._moved(tensor, size if stays_wide else max(size, self._stored))
        floor = 0.0 if stays_wide else 2.0**storage.least_exponent * self._stored
        name = kernels.name_of(func)
        # Inside these, terms cancel that are larger than the result.
        if name in ("gelu", "gelu_backward"):
            floor = floor + working * args[0].abs().nan_to_num(posinf=0)
        elif name == "_log_softmax":
            floor = floor + size
        elif kernels.kind_of(func) is Kind.OTHER and tensor.numel():
            floor = floor + working * tensor.abs().nan_to_num(posinf=0).flatten().median()
        tensor.copy_(moved + self._noise(tensor, 1) * floor)

    def _moved(self, tensor: Tensor, size: float) -> Tensor:
        moved = tensor * self._noise(tensor, size).add_(1)
        return torch.where(moved.isinf(), tensor, moved)

    def _noise(self, like: Tensor, size: float) -> Tensor:
        reach = size * math.sqrt(3)
        return torch.empty_like(like.real).uniform_(-reach, reach, generator=self._random)


_TIGHT = (Kind.PRODUCT, Kind.SIMPLE)


def _is_sized_by_result(func: Any) -> bool:
    return torch.Tag.pointwise not in func.tags and kernels.kind_of(func) is not Kind.PRODUCT


def _is_attention(func: Any, *, backward: bool) -> bool:
    name = kernels.name_of(func)
    return name.startswith("_scaled_dot_product") and name.endswith("backward") == backward


class ShortOperands(KernelMode):
    """Multiplies matrices as TF32 or HF32 hardware does: the operands lose their last bits, and nothing else."""

    WAYS = ((10, "nearest"), (10, "away"), (10, "cut"), (11, "nearest"), (11, "away"), (11, "cut"))
    """Bits of the fraction that are kept, and how the rest is rounded."""

    def __init__(self, bits: int, way: str) -> None:
        super().__init__()
        self._dropped, self._way = 23 - bits, way

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kernels.kind_of(func) is Kind.PRODUCT or kernels.name_of(func) == "convolution_backward":
            bias = kernels.addend_of(func)
            args = [self._short(arg) if at != bias and is_inexact(arg) else arg for at, arg in enumerate(args)]
        return func(*args, **(kwargs or {}))

    def _short(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return tensor
        bits, half = tensor.float().view(torch.int32), 1 << (self._dropped - 1)
        if self._way != "cut":
            bits = bits + (half if self._way == "away" else half - 1 + ((bits >> self._dropped) & 1))
        return (bits >> self._dropped << self._dropped).view(torch.float32).to(tensor.dtype)
