"""Remembers readings, since one call's output is the next one's input, and a view has its base's statistics.

A reading is reused only while the same tensor owns the memory, its version has not moved, and no call that may write
without moving a version has been given any tensor on that memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage

from monitor.pytorch.backward import in_backward, inside_custom_function
from monitor.pytorch.measure import Meter, readable
from monitor.recording.readings import Reading

_PLAIN = (Tensor, torch.nn.Parameter)


def _memory(tensor: Tensor) -> int:
    """The address of its storage; 0 for a tensor that is never remembered."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return 0
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize if _has_storage(tensor) else 0


def _extent(tensor: Tensor) -> tuple[int, ...]:
    """Strides and sizes in turn, in a form that is the same for all views of the same elements."""
    if tensor.is_contiguous():
        return 1, tensor.numel()
    axes: list[int] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if axes and stride == axes[-2] * axes[-1]:
            axes[-1] *= size
        elif size > 1:
            axes += (stride, size)
    return tuple(axes)


class Memo:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._known: dict[int, tuple[weakref.ref[Tensor], int, dict[Any, Reading]]] = {}
        self._exposed: set[int] = set()

    def measure(self, tensor: Tensor) -> Reading | None:
        memory = _memory(tensor)
        if memory <= 0:
            return self._meter.measure(tensor) if readable(tensor) else None
        if tensor.is_inference() or tensor.is_neg() or memory in self._exposed:
            return self._meter.measure(tensor)
        if inside_custom_function():  # where extensions write to memory directly
            self._known.pop(memory, None)
            return self._meter.measure(tensor)
        owner, version = tensor._base, tensor._version
        owner = tensor if owner is None else owner
        known = self._known.get(memory)
        if known is None or known[0]() is not owner or known[1] != version:
            # Memory that NumPy or another process shares cannot be resized. To ask would cost a gradient its
            # accumulation in place.
            if not (in_backward() or tensor.untyped_storage().resizable()):
                return self._meter.measure(tensor)
            known = self._known[memory] = (weakref.ref(owner), version, {})
        key = (tensor.storage_offset(), _extent(tensor), tensor.dtype)
        if (reading := known[2].get(key)) is None and (reading := self._meter.measure(tensor)) is not None:
            known[2][key] = reading
        return reading

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._known.pop(_memory(tensor), None)

    def expose(self, tensors: Iterable[Tensor]) -> None:
        """Their memory may change at any time from now on."""
        self._exposed.update(map(_memory, tensors))

    def clear(self) -> None:
        self._known.clear()
