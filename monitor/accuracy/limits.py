"""Sees each of torch's kernels before it runs, and refuses what would be too large."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from monitor.accuracy.calls import CannotCheck, leaves_in, mapped
from monitor.accuracy.kernels import tensors_in
from monitor.accuracy.options import too_large

MAX_KERNELS = 200_000


class KernelMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler takes seconds."""
        return False


class Limits(KernelMode):
    def __init__(self, max_elements: int) -> None:
        super().__init__()
        self._max_elements = max_elements
        self.kernels: list[Any] = []
        """Those that ran."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.kernels.append(func)
        if max(len(self.kernels), _pieces(func, args)) > MAX_KERNELS:
            raise CannotCheck(f"It runs more than {MAX_KERNELS:,} kernels, or makes as many tensors.")
        if not func.is_view:
            self._check(self._foreseen(func, args, kwargs))
        result = func(*args, **kwargs)
        self._check(_largest(result))
        return result

    def _check(self, count: float) -> None:
        if count > self._max_elements:
            raise too_large(count, self._max_elements)

    def _foreseen(self, func: Any, args: Any, kwargs: dict[str, Any]) -> float:
        """The size of its largest result, or a bound on that."""
        given = list(leaves_in((args, kwargs)))
        tensors = tensors_in(given)
        name = func.overloadpacket.__name__
        if name in ("repeat_interleave", "bincount") and tensors[0].numel():
            counts = tensors[0].double()
            return max([float(counts.max() if name == "bincount" else counts.sum()), *_integers(given)])
        if tensors and torch.Tag.pointwise in func.tags:
            return math.prod(np.broadcast_shapes(*(one.shape for one in tensors)))
        factors = [math.prod(max(size, 1) for size in one.shape) for one in tensors]
        factors += [2 * number + 1 for number in _integers(given)]
        if tensors and (rough := math.prod(factors)) <= self._max_elements:
            return rough
        try:
            return _largest(func(*mapped(args, _hollow), **mapped(kwargs, _hollow)))
        except (RuntimeError, NotImplementedError):  # the size depends on the values, or the call is wrong
            return max(_integers(given), default=0)


def _pieces(func: Any, args: Any) -> float:
    name = func.overloadpacket.__name__
    if name not in ("unbind", "split", "unsafe_split"):
        return 0
    length, axis = (1, args[1:2]) if name == "unbind" else (args[1], args[2:3])
    return args[0].shape[axis[0] if axis else 0] / max(length, 1)


def _integers(values: list[Any]) -> list[int]:
    return [abs(value) for value in values if type(value) is int]


def _hollow(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _largest(result: Any) -> int:
    return max((one.numel() for one in tensors_in(result)), default=0)
