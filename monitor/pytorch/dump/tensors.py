"""Describes and saves torch's values for a dump."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from monitor.dumping.values import Value
from monitor.pytorch.dump.checksums import checksum
from monitor.pytorch.dump.memo import Memo
from monitor.pytorch.measure import Meter, readable
from monitor.recording.readings import Reading

_dtype_text = cache(str)


class Unread(NamedTuple):
    """A tensor whose elements mean nothing yet."""

    tensor: Tensor


class TorchTensors:
    framework = "pytorch"
    file_suffix = ".pt"
    types: tuple[type, ...] = (Tensor, Unread, np.ndarray)

    def __init__(self, summary_mode: str) -> None:
        self._summary_mode = summary_mode
        self._meter = Meter(0.0, lambda _tensor: None)
        self.memo = Memo(self._meter)
        self.parameter_names: dict[int, str] = {}

    def describe(self, tensor: Any) -> tuple[Value, Reading | None]:
        kind = type(tensor)
        if kind is not Tensor and kind is not Parameter:
            return self._describe_rarer(tensor)
        return self._describe(tensor, read=True)

    def describe_other(self, value: Any, describe: Callable[[Any], Any]) -> Value | None:
        if isinstance(value, torch.Size):
            return {"type": "torch.Size", "value": [size if type(size) is int else None for size in value]}
        if isinstance(value, torch.dtype | torch.device | torch.layout):
            return {"type": f"torch.{type(value).__name__}", "value": str(value)}
        if isinstance(value, torch.memory_format):
            return {"type": "torch.memory_format", "format": str(value).removeprefix("torch.")}
        return _describe_distributed(value, describe) if dist.is_available() else None

    def hold(self, tensor: Any, *, copy: bool) -> Tensor | None:
        tensor = _from_numpy(tensor) if isinstance(tensor, np.ndarray) else getattr(tensor, "_local_tensor", tensor)
        if not isinstance(tensor, Tensor) or tensor.is_nested or not readable(tensor):
            return None
        return tensor.detach().clone() if copy else tensor.detach()

    def save(self, held: Tensor, path: Path) -> None:
        held = held.cpu()
        if held.layout is torch.strided:
            # torch would save all the memory that a view looks into.
            is_whole = held.is_contiguous() and held.untyped_storage().nbytes() == held.nbytes
            held = held if is_whole else held.clone(memory_format=torch.contiguous_format)
            held = held.resolve_conj().resolve_neg().as_subclass(Tensor)
        with path.open("wb") as file:
            torch.save(held, file)

    def send(self) -> None:
        self._meter.send()

    def _describe(self, tensor: Tensor, *, read: bool) -> tuple[Value, Reading | None]:
        value: Value = {
            "type": "torch.Tensor",
            "dtype": _dtype_text(tensor.dtype),
            "shape": [tensor.numel()] if tensor.is_nested else list(tensor.shape),
            "Max": None,
            "Min": None,
            "Mean": None,
            "Norm": None,
            "requires_grad": tensor.requires_grad,
        }
        owner = tensor if tensor._base is None else tensor._base
        if type(owner) is not Tensor and isinstance(owner, Parameter):
            value["parameter"] = self.parameter_names.get(id(owner), "")
        if not read or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return value, None
        if self._summary_mode != "statistics" and readable(tensor) and not tensor.is_nested:
            value["md5"] = checksum(tensor, self._summary_mode)
        return value, self.memo.measure(tensor) if tensor.numel() and self._summary_mode != "xor" else None

    def _describe_rarer(self, tensor: Any) -> tuple[Value, Reading | None]:
        if isinstance(tensor, Unread):
            return self._describe(getattr(tensor.tensor, "_local_tensor", tensor.tensor), read=False)
        if isinstance(tensor, np.ndarray):
            elements = _from_numpy(tensor)
            value, reading = self._describe(torch.empty(0) if elements is None else elements, read=True)
            del value["requires_grad"]
            value.update(type="numpy.ndarray", dtype=str(tensor.dtype), shape=list(tensor.shape))
            return value, reading
        if torch.nn.parameter.is_lazy(tensor):
            return self._describe(torch.empty(0, dtype=tensor.dtype), read=False)
        if not hasattr(tensor, "_local_tensor"):
            return self._describe(tensor, read=True)
        value, reading = self._describe(tensor._local_tensor, read=True)
        value.update(type="torch.distributed.tensor.DTensor", requires_grad=tensor.requires_grad)
        value.update(device_mesh=tensor.device_mesh.mesh.tolist(), placements=list(map(_placement, tensor.placements)))
        if isinstance(tensor, Parameter):
            value["parameter"] = self.parameter_names.get(id(tensor), "")
        return value, reading


def _from_numpy(array: Any) -> Tensor | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.from_numpy(np.array(array, order="C"))
    except (TypeError, ValueError):  # such as text
        return None


def _placement(placement: Any) -> Value:
    details = {key: getattr(placement, key) for key in ("dim", "reduce_op") if hasattr(placement, key)}
    return {type(placement).__name__: details}


def _describe_distributed(value: Any, describe: Callable[[Any], Any]) -> Value | None:
    if isinstance(value, dist.ProcessGroup):
        return {"type": "torch.ProcessGroup", **_group(value)}
    if type(value) in (dist.ReduceOp, dist.ReduceOp.RedOpType):
        return {"type": "torch.distributed.ReduceOp", "value": f"RedOpType.{getattr(value, 'op', value).name}"}
    if isinstance(value, dist.P2POp):
        return {
            "class_type": "torch.distributed.P2POp",
            "tensor": describe(value.tensor),
            "op": value.op.__name__,
            "peer": value.peer,
            "tag": value.tag,
            "group_id": _group(value.group)["group_id"],
        }
    return None


def _group(group: Any) -> Value:
    """The id is the same on every member, and in every run."""
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # one that was made without `new_group`
        return {"group_ranks": None, "group_id": None}
    return {"group_ranks": ranks, "group_id": hashlib.sha256(str(ranks).encode()).hexdigest()[:8]}
