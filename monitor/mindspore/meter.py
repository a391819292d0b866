"""Reads a value once: with the fused kernels in the host's memory, and with plain operators on a device.

A value is a tensor, a float32 array of our own, or what a graph has `Sent`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor
from mindspore._c_expression import MixedPrecisionType

from monitor.mindspore import arrays, portable
from monitor.mindspore.arrays import dtype_name, executor, host_view, widen_bfloat16
from monitor.mindspore.outbox import Outbox
from monitor.recording.frame import Scalar
from monitor.recording.host_meter import HostMeter, worker_for
from monitor.recording.readings import EMPTY_TENSOR, Derived, Pending, Reading, Ready
from monitor.records.histogram import LAST_BIN
from monitor.records.kinds import TENSOR_OPS
from monitor.stats import cpu
from monitor.stats.device_summaries import finish
from monitor.stats.sampling import UPDATE_EXACT_UP_TO, update_sample

REAL_TYPES = frozenset(
    {"Bool", "BFloat16", "Float16", "Float32", "Float64"}
    | {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
)
_KERNEL_TYPES = {name: name.lower() for name in REAL_TYPES if name.lower() in cpu.ELEMENT_TYPES}
_ZEROS = TENSOR_OPS.index("zeros")


@dataclass(slots=True, eq=False)
class Sent:
    """A tensor of a compiled graph: its elements in float32, or the summary that the graph made, or neither."""

    shape: tuple[int, ...]
    dtype: str
    elements: Any = None
    summary: Any = None
    on_gradient: Callable[[Sent], None] | None = None


@contextmanager
def unnoticed(is_mindspores: bool = True) -> Iterator[None]:
    """Our operators join no autograd graph, and escape the casts of a cell's `to_float`. NumPy's just keep quiet."""
    if not is_mindspores:
        with np.errstate(all="ignore"):
            yield
        return
    was_enabled = executor.enable_grad()
    executor.set_enable_grad(False)
    executor.set_mixed_precision_type(MixedPrecisionType.FP32)
    try:
        yield
    finally:
        executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, False)
        executor.set_enable_grad(was_enabled)


@lru_cache(maxsize=1024)
def sample_of(shape: tuple[int, ...]) -> tuple[int, Any]:
    """A run length and the runs that stand for a tensor when its change is measured; None for all."""
    size = math.prod(shape)
    return update_sample(shape[0], size) if size > UPDATE_EXACT_UP_TO else (1, None)


@lru_cache(maxsize=1024)
def device_sample_of(shape: tuple[int, ...]) -> tuple[int, Tensor | None]:
    run, runs = sample_of(shape)
    return run, None if runs is None else Tensor(runs)


def _table(scale: float, knew_scale: bool, summary: Any) -> Any:
    table = finish(summary[None])
    table[:, :4] /= scale
    return table if knew_scale or scale == 1 else np.ma.array(table, mask=[np.arange(len(TENSOR_OPS)) == _ZEROS])


def _floats(view: Any, dtype: str) -> Any:
    return widen_bfloat16(view) if dtype == "BFloat16" else view.astype(np.float32, copy=False)


class Meter(HostMeter):
    """Tensors on the CPU must have been waited for."""

    def __init__(self, eps: float, on_unreadable: Callable[[Any], None] = lambda _: None) -> None:
        super().__init__(eps, 0, lambda: 1, "Float32")  # MindSpore's threads are not OpenMP's
        self._on_unreadable = on_unreadable
        self._outbox = Outbox()

    def measure(self, value: Any, scale: float = 1.0) -> Reading | None:
        """The `TENSOR_OPS` of `value / scale`; None for a value whose elements cannot be read."""
        if isinstance(value, Tensor) and arrays.on_host(value) and value.is_contiguous() and not value.has_init:
            dtype, size = dtype_name(value), value._size
            if size and dtype in _KERNEL_TYPES and (address := value._data_ptr()):
                page, row = self._summarise(worker_for(_KERNEL_TYPES[dtype]), address, size, scale)
                return Reading(page, row, value._shape, dtype)
        shape, dtype = tuple(value.shape), _name(value)
        if 0 in shape:
            return Reading(EMPTY_TENSOR, 0, shape, dtype)
        if dense := _dense(value):
            page, row = self._summarise(worker_for(dense[0]), dense[1].ctypes.data, dense[1].size, scale)
            return Reading(page, row, shape, dtype)
        if isinstance(value, Sent) and value.summary is not None:
            return Reading(Ready(_table(scale, False, value.summary)), 0, shape, dtype)
        if _is_on_device(value):
            with unnoticed():
                summary = self._outbox.add(portable.summarise(value, self._eps * scale))
            return Reading(Derived(partial(_table, scale, True), summary), 0, shape, dtype)
        self._on_unreadable(value)
        return None

    def count_bins(self, value: Any, scale: float = 1.0) -> Pending | None:
        if 0 in value.shape:
            return Ready(np.zeros(2 * LAST_BIN + 1, np.int64))
        if dense := _dense(value):
            return Ready(cpu.count_bins(dense[0], 0, 1, dense[1].ctypes.data, dense[1].size, scale))
        if not _is_on_device(value):
            return None
        with unnoticed():
            return self._outbox.add(portable.count_bins(value, scale))

    def sign_agreement(self, left: Any, right: Any) -> Reading | None:
        if tuple(left.shape) != tuple(right.shape) or 0 in left.shape:
            return None
        if _is_on_device(left) and _is_on_device(right):
            with unnoticed():
                return self.measure(portable.sign_agreement(left, right))
        one, other = self.floats(left), self.floats(right)
        if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
            return None
        one, other = one.ravel(), other.ravel()
        return self.constant(cpu.sign_agreement("float32", 0, 1, one.ctypes.data, other.ctypes.data, one.size))

    def floats(self, value: Any) -> Any:
        """In float32, to compute with: an array, which may share the value's memory; a tensor on a device; or None."""
        if (view := _view(value)) is not None:
            return view if isinstance(value, Sent) else _floats(view, _name(value))
        return value.astype(ms.float32) if _is_on_device(value) else None

    def sample(self, value: Any) -> Any:
        """As `floats`: a flat copy of the elements by which the value's change is measured."""
        if (view := _view(value)) is not None:
            run, runs = sample_of(view.shape)
            chosen = view.flatten() if runs is None else view.reshape(-1, run).take(runs, 0).ravel()
            return chosen if isinstance(value, Sent) else _floats(chosen, _name(value))
        return portable.sample(value, *device_sample_of(tuple(value.shape))) if _is_on_device(value) else None

    def fetch(self, floats: Any) -> Pending:
        """For a result of computing with `floats`."""
        return self._outbox.add(floats) if isinstance(floats, Tensor) else Ready(floats)

    def scalar(self, value: Any) -> Scalar:
        """Of a number, or the mean of a value."""
        if isinstance(value, Sent) and value.elements is None:
            return float(value.summary[TENSOR_OPS.index("mean")])
        if not isinstance(value, Tensor | Sent):
            return float(value)
        if (view := _view(value)) is not None:
            return float(np.mean(widen_bfloat16(view) if view.dtype == np.uint16 else view, dtype=np.float64))
        with unnoticed():
            return self._outbox.add(self.floats(value).mean())

    def send(self) -> None:
        """Brings home all that was measured on a device."""
        self._outbox.send()


def _name(value: Any) -> str:
    return dtype_name(value) if isinstance(value, Tensor) else value.dtype if isinstance(value, Sent) else "Float32"


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.has_init or arrays.on_host(value)) and _name(value) in REAL_TYPES


def _view(value: Any) -> Any:
    if isinstance(value, Tensor):
        view = host_view(value)
        return np.abs(view) if view is not None and view.dtype.kind == "c" else view
    return value.elements if isinstance(value, Sent) else np.asarray(value)


def _dense(value: Any) -> tuple[str, Any] | None:
    """The kernels' name for the elements, and the elements in any order without gaps."""
    if (view := _view(value)) is None:
        return None
    element_type = _KERNEL_TYPES.get(dtype_name(value)) if isinstance(value, Tensor) else view.dtype.name
    flat = view.ravel("K")
    return (element_type, flat) if element_type in cpu.ELEMENT_TYPES else ("float64", flat.astype(np.float64))
