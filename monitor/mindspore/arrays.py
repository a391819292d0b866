"""A tensor's elements as NumPy sees them, without a copy.

MindSpore runs operators behind the caller's back, even on the CPU: an address is good only after `wait`.
`asnumpy` is no way round, since it copies views and fails for bfloat16 under NumPy 2.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor
from mindspore.graph.api import _pynative_executor as executor

wait = executor.sync
"""Until every operator that was called has run. It raises what one of them raised, which is the user's to see."""


@cache
def _names(dtype: Any) -> tuple[str, Any]:
    name = str(dtype)
    try:
        return name, np.dtype(np.uint16 if name == "BFloat16" else name.lower())
    except TypeError:
        return name, None


def dtype_name(tensor: Tensor) -> str:
    """As MindSpore prints it: `Float32`, `BFloat16`. In lower case it is a key of the kernels' `ELEMENT_TYPES`."""
    return _names(tensor.dtype)[0]


def on_host(tensor: Tensor) -> bool:
    return tensor.device == "CPU"


def device_target() -> str:
    return ms.get_context("device_target")


class _Memory:
    """Lends a tensor's memory to NumPy, and keeps the tensor alive."""

    def __init__(self, tensor: Tensor, element: Any) -> None:
        self._tensor = tensor
        strides = None if tensor.is_contiguous() else tuple(element.itemsize * stride for stride in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor._data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": strides,
            "typestr": element.str,
        }


def host_view(tensor: Tensor) -> Any:
    """A read-only array over a CPU tensor's memory; None where there is none, or NumPy has no such elements.

    bfloat16 comes as its bits, in uint16. Call `wait` first.
    """
    element = _names(tensor.dtype)[1]
    if element is None or element.kind not in "biufc" or tensor.has_init or not on_host(tensor):
        return None
    if not tensor.size:
        return np.empty(tensor.shape, element)
    return np.asarray(_Memory(tensor, element)) if tensor._data_ptr() else None


def widen_bfloat16(bits: Any) -> Any:
    return (np.asarray(bits, np.uint32) << np.uint32(16)).view(np.float32)


def to_numpy(tensor: Tensor) -> Any:
    """From any device, waiting for it; bfloat16 as float32. The array may share the tensor's memory."""
    is_bfloat16 = tensor.dtype == ms.bfloat16
    if on_host(tensor):
        wait()
        if (view := host_view(tensor)) is not None:
            return widen_bfloat16(view) if is_bfloat16 else view
    return (tensor.astype(ms.float32) if is_bfloat16 else tensor).asnumpy()
