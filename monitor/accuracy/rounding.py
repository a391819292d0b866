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
from monitor.accuracy.formats import DOUBLE, FORMATS, SINGLE, Format
from monitor.accuracy.kernels import Kind, is_inexact
from monitor.accuracy.limits import KernelMode

_FUNCTION_ROUNDOFFS = 3
"""A math library's functions are within a few units in the last place."""
_LOGSUMEXP = 5
"""Its position in an attention kernel's backward. It is kept in float32 whatever the dtype."""


class Arithmetic(NamedTuple):
    storage: Format
    """Of the call's tensors."""
    operands: Format | None = None
    """What a product of matrices may round its operands to."""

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
        self._working = arithmetic.working.roundoff
        self._random = torch.Generator().manual_seed(seed)
        self._last = last
        self._count = -1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = kernels.kind_of_call(func, args, kwargs)
        self._count += 1
        if kind is Kind.EXACT:
            return func(*args, **kwargs)
        result = self._run(func, args, kwargs, self._size_inside(func, kind, args, kwargs))
        if kernels.name_of(func) == "native_layer_norm_backward":  # only its weights' gradients are scattered
            return self._run(func, args, kwargs, self._size_inside(func, Kind.OTHER, args, kwargs))[0], *result[1:]
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], size: float) -> Any:
        moved = [mapped(arg, partial(self._operand, self._size_of(func, at, size))) for at, arg in enumerate(args)]
        if func._schema.is_mutable and func.overloadpacket.__name__.endswith("_"):
            for target, source in zip(kernels.tensors_in(args[0]), kernels.tensors_in(moved[0]), strict=True):
                target.copy_(source)
            moved[0] = args[0]
        try:
            result = func(*moved, **{key: self._constant(value) for key, value in kwargs.items()})
        except RuntimeError:  # an operand left the function's domain
            result = func(*args, **kwargs)
        for at, tensor in enumerate(kernels.tensors_in(result)):
            if is_inexact(tensor) and not (at and _is_attention(func, backward=False)):
                self._round(func, args, tensor, size)
        return result

    def _size_inside(self, func: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> float:
        """A kernel's own errors count as errors of that size in its operands and its results."""
        is_plain = torch.Tag.pointwise in func.tags or kind is Kind.PRODUCT or "convolution" in kernels.name_of(func)
        result = () if is_plain else args[0] if func._schema.is_mutable else func(*args, **kwargs)
        sizes = [self._working * (_FUNCTION_ROUNDOFFS + math.sqrt(kernels.terms(func, args, result)) / 2)]
        if self._arithmetic.operands and kernels.multiplies_matrices(func):
            sizes.append(self._arithmetic.operands.roundoff)
        if kind in (Kind.OTHER, Kind.SCATTER):
            sizes.append(self._stored)
        if kind is Kind.SCATTER:
            sizes.append(self._stored * math.sqrt(kernels.additions(func, args, result) / 2))
        return max(sizes)

    def _size_of(self, func: Any, position: int, size: float) -> float:
        if position == _LOGSUMEXP and _is_attention(func, backward=True):
            return self._working * _FUNCTION_ROUNDOFFS
        return size

    def _operand(self, size: float, value: Any) -> Any:
        if not is_inexact(value):
            return self._constant(value)
        return self._moved(value, size if value.dim() else max(size, self._stored))

    def _constant(self, value: Any) -> Any:
        """It may be rounded to the tensors' dtype."""
        if type(value) is not float or not math.isfinite(value):
            return value
        fits = math.ldexp(math.frexp(value)[0], self._arithmetic.storage.digits).is_integer()
        return value if fits else value * (1 + float(self._noise(torch.empty(()), self._stored)))

    def _round(self, func: Any, args: Any, tensor: Tensor, size: float) -> None:
        name, working = kernels.name_of(func), self._working * _FUNCTION_ROUNDOFFS
        # A softmax may store its exponentials before it divides them.
        stored = 0 if self._count == self._last and name != "_softmax" else self._stored
        floor: Any = 2.0**self._arithmetic.storage.least_exponent * stored
        # Inside these, terms cancel that are larger than the result.
        if name in ("gelu", "gelu_backward"):
            floor = floor + working * args[0].abs().nan_to_num(posinf=0)
        elif name == "glu_backward":
            gated = (args[0] * args[1].chunk(2, args[2])[0]).abs()
            floor = floor + size * torch.cat((0 * gated, gated), args[2])
        elif (at := kernels.addend_of(func)) is not None and args[at] is not None:
            # The product may be rounded before its bias is added. That is one rounding, not a sum of many.
            bias = args[at].view(-1, *[1] * (tensor.dim() - 2)) if at else args[at]
            floor = floor + (tensor - bias).abs().nan_to_num(posinf=0) * self._stored / 2
        elif name == "_log_softmax":
            floor = floor + size
        elif kernels.kind_of(func) is Kind.OTHER and tensor.numel():
            floor = floor + working * tensor.abs().nan_to_num(posinf=0).median()
        tensor.copy_(self._moved(tensor, max(size, stored)) + self._noise(tensor, 1) * floor)
        if stored and self._arithmetic.storage is FORMATS["float16"]:
            tensor.copy_(torch.where(tensor.abs() > self._arithmetic.storage.largest, tensor * math.inf, tensor))

    def _moved(self, tensor: Tensor, size: float) -> Tensor:
        moved = tensor * self._noise(tensor, size).add_(1)
        return torch.where(moved.isinf(), tensor, moved)

    def _noise(self, like: Tensor, size: float) -> Tensor:
        reach = size * math.sqrt(3)
        return torch.empty_like(like.real).uniform_(-reach, reach, generator=self._random)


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
