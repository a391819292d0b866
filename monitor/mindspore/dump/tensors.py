"""Describes and saves MindSpore's values for a dump. Each is read anew: no version says that a tensor is unchanged."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor

from monitor.dumping.checksums import checksum_of
from monitor.dumping.values import NO_STATISTICS, Unread, statistics_text, tensor_head, tensor_tail, typed
from monitor.mindspore.arrays import dtype_name, host_view, on_host, to_numpy, widen_bfloat16
from monitor.recording.host_meter import worker_for
from monitor.recording.readings import Reading, Ready
from monitor.records.kinds import TENSOR_OPS
from monitor.records.tensor_file import StoredTensor
from monitor.stats import cpu

_TYPE = "mindspore.Tensor"


@dataclass(slots=True)
class HostTensor:
    """A tensor as a compiled graph hands it over."""

    array: np.ndarray
    """bfloat16 is widened to float32."""
    dtype: str
    """As MindSpore prints it."""
    parameter: str | None = None


def measure(array: Any, dtype: str = "") -> Reading:
    """For an array that is not empty."""
    shape = array.shape
    if array.dtype.kind == "c":
        array = np.abs(array)
    if array.dtype.name not in cpu.ELEMENT_TYPES or not array.dtype.isnative:
        array = array.astype(np.float64)
    array, row = np.ascontiguousarray(array), np.empty((1, len(TENSOR_OPS)))
    cpu.summarise(worker_for(array.dtype.name), 0, 1, array.ctypes.data, array.size, 0.0, 1.0, row.ctypes.data)
    return Reading(Ready(row), 0, shape, dtype)


def elements(value: Any) -> Any:
    """As an array, which may share the tensor's memory; None where there are no numbers to be had."""
    if isinstance(value, Tensor):
        if value.has_init or value.dtype == ms.string:  # to fill it now would change the order of random numbers
            return None
        if not on_host(value):
            return to_numpy(value)
        view = host_view(value)
        return widen_bfloat16(view) if view is not None and value.dtype == ms.bfloat16 else view
    array = value.array if isinstance(value, HostTensor) else value
    return array if isinstance(array, np.ndarray) and array.dtype.kind in "biufc" else None


class MindSporeTensors:
    """On the CPU, every operator must have run before a tensor is given to it."""

    framework = "mindspore"
    file_suffix = ".npy"
    types: tuple[type, ...] = (Tensor, Unread, HostTensor, np.ndarray)

    def __init__(self, summary_mode: str) -> None:
        self._summary_mode = summary_mode
        self.parameter_names: dict[int, str] = {}

    def describe(self, value: Any) -> str:
        tensor, members = value.tensor if isinstance(value, Unread) else value, dict[str, Any]()
        if isinstance(tensor, Tensor):
            kind, dtype, shape = _TYPE, dtype_name(tensor), tensor.shape
            if isinstance(tensor, Parameter) or id(tensor) in self.parameter_names:
                members["parameter"] = self.parameter_names.get(id(tensor), "")
            members["requires_grad"] = needs_gradient(tensor)
        elif isinstance(tensor, HostTensor):
            kind, dtype, shape = _TYPE, tensor.dtype, tensor.array.shape
            members = {} if tensor.parameter is None else {"parameter": tensor.parameter}
        else:
            kind, dtype, shape = "numpy.ndarray", str(tensor.dtype), tensor.shape
        array, statistics = elements(value), NO_STATISTICS
        if array is not None and self._summary_mode != "statistics":
            members["md5"] = checksum(_own_bits(array, dtype), self._summary_mode)
        if array is not None and array.size and self._summary_mode != "xor":
            statistics = statistics_text(measure(array, dtype))
        return tensor_head(kind, dtype, shape) + statistics + tensor_tail(members)

    def describe_other(self, value: Any, describe: Callable[[Any], str]) -> str | None:
        if isinstance(value, ms.Type):
            return typed("mindspore.dtype", str(value))
        if type(value).__name__ == "P2POp":
            facts = {"class_type": "mindspore.P2POp", "op": getattr(value.op, "__name__", value.op), "peer": value.peer}
            return f'{json.dumps(facts | {"tag": value.tag})[:-1]}, "tensor": {describe(value.tensor)}}}'
        return None

    def hold(self, tensor: Any, *, copy: bool) -> Any:
        array = elements(tensor)
        return np.array(array) if copy and array is not None else array

    def save(self, held: Any, file: BinaryIO) -> None:
        np.save(file, np.asarray(held, order="C"), allow_pickle=False)

    def to_host(self, held: Any) -> StoredTensor:
        return StoredTensor(np.array(held, order="C"), held.dtype.name, {})

    def send(self) -> None:
        """No reading waits on a device."""


def needs_gradient(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad if isinstance(tensor, Parameter) else tensor._requires_grad)


def checksum(array: Any, mode: str) -> str:
    return checksum_of(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, mode)


def _own_bits(array: Any, dtype: str) -> Any:
    return (array.view(np.uint32) >> 16).astype(np.uint16) if dtype == "BFloat16" else array
