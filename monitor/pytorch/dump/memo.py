"""Remembers statistics, since one call's output is the next one's input, and a view has those of its base.

They are reused only while the same tensor owns the memory, its version has not moved, and no call that may write
without moving a version has been given any tensor on that memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from monitor.dumping.values import NO_STATISTICS, statistics_text
from monitor.pytorch import npu
from monitor.pytorch.backward import in_backward, inside_custom_function
from monitor.pytorch.measure import Meter, readable
from monitor.recording.readings import Reading

Statistics = str | Reading
"""As text, or still on a device."""


def _memory(tensor: Tensor) -> int:
    """The address of its storage; 0 for a tensor that has none."""
    try:
        address = tensor.data_ptr() if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ else 0
    except RuntimeError:
        return 0
    return address and address - tensor.storage_offset() * tensor.itemsize  # type: ignore[return-value]


def _extent(tensor: Tensor) -> Any:
    """The same for all views of the same elements: their count if they are adjacent, else strides and sizes."""
    axes: list[int] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if axes and stride == axes[-2] * axes[-1]:
            axes[-1] *= size
        elif size > 1:
            axes += (stride, size)
    return axes[1] if len(axes) == 2 and axes[0] == 1 else tuple(axes)


class Memo:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._known: dict[int, tuple[weakref.ref[Tensor], int, dict[Any, Statistics]]] = {}
        self._exposed: set[int] = set()
        self._has_npu = npu.backend() is not None

    def statistics(self, tensor: Tensor, owner: Tensor) -> Statistics:
        """For a tensor of no subclass, and not nested. `owner` is its base, or itself."""
        try:
            address, version, offset = tensor.data_ptr(), tensor._version, tensor.storage_offset()
        except RuntimeError:  # it is sparse or batched, or made for inference
            return self.measure(tensor)
        memory: Any = address - offset * tensor.itemsize if offset else address
        if not address or memory in self._exposed or tensor.is_neg():
            return self.measure(tensor)
        if inside_custom_function():  # where extensions write to memory directly
            self._known.pop(memory, None)
            return self.measure(tensor)
        known = self._known.get(memory)
        if known is None or known[1] != version or known[0]() is not owner:
            # Memory that NumPy or another process shares cannot be resized. To ask would cost a gradient its
            # accumulation in place.
            if not (in_backward() or tensor.untyped_storage().resizable()):
                return self.measure(tensor)
            known = self._known[memory] = (weakref.ref(owner), version, {})
        key = (offset, tensor.numel() if tensor.is_contiguous() else _extent(tensor), tensor.dtype, not tensor.ndim)
        if (found := known[2].get(key)) is None:
            found = known[2][key] = self._text(tensor)
        return found

    def measure(self, tensor: Tensor) -> Statistics:
        return self._text(tensor) if readable(tensor) else NO_STATISTICS

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            # The combined buffer of an NPU's fused optimizer holds other tensors, though they are no views of it.
            if self._has_npu and not tensor.is_cpu:
                self._known.clear()
            self._known.pop(_memory(tensor), None)

    def expose(self, tensors: Iterable[Tensor]) -> None:
        """Their memory may change at any time from now on."""
        self._exposed.update(map(_memory, tensors))

    def clear(self) -> None:
        self._known.clear()

    def _text(self, tensor: Tensor) -> Statistics:
        reading = self._meter.measure(tensor) if tensor.numel() else None
        if reading is None:
            return NO_STATISTICS
        return statistics_text(reading) if reading.source.ready() else reading
