"""Describes and saves torch's values for a dump."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from monitor.dumping.values import NO_STATISTICS, Late, Unread, tensor_head, tensor_tail, typed
from monitor.pytorch.dump.checksums import checksum
from monitor.pytorch.dump.memo import Memo, Statistics
from monitor.pytorch.measure import Meter, readable
from monitor.records.tensor_file import StoredTensor

_TYPE = "torch.Tensor"
_TAILS = (', "requires_grad": false}', ', "requires_grad": true}')


class TorchTensors:
    framework = "pytorch"
    file_suffix = ".pt"
    types: tuple[type, ...] = (Tensor, Unread, np.ndarray)

    def __init__(self, summary_mode: str) -> None:
        self._summary_mode = summary_mode
        self._meter = Meter(0.0, lambda _tensor: None)
        self.memo = Memo(self._meter)
        self.parameter_names: dict[int, str] = {}

    def describe(self, tensor: Any) -> str | Late:
        kind = type(tensor)
        if (kind is not Tensor and kind is not Parameter) or tensor.is_nested or not self._is_usual(tensor):
            return self._describe_any(tensor)
        owner = tensor._base
        owner = tensor if owner is None else owner
        tail = _TAILS[tensor.requires_grad]
        if type(owner) is Parameter:
            tail = f', "parameter": {quoted(self.parameter_names.get(id(owner), ""))}{tail}'
        head, statistics = tensor_head(_TYPE, tensor.dtype, tensor.shape), self.memo.statistics(tensor, owner)
        return head + statistics + tail if isinstance(statistics, str) else Late(head, statistics, tail)

    def describe_other(self, value: Any, describe: Callable[[Any], str]) -> str | None:
        if isinstance(value, torch.Size):
            return typed("torch.Size", [size if type(size) is int else None for size in value])
        if isinstance(value, torch.dtype | torch.device | torch.layout):
            return typed(f"torch.{type(value).__name__}", str(value))
        if isinstance(value, torch.memory_format):
            return json.dumps({"type": "torch.memory_format", "format": str(value).removeprefix("torch.")})
        return _describe_distributed(value, describe) if dist.is_available() else None

    def hold(self, tensor: Any, *, copy: bool) -> Tensor | None:
        tensor = _from_numpy(tensor) if isinstance(tensor, np.ndarray) else getattr(tensor, "_local_tensor", tensor)
        if not isinstance(tensor, Tensor) or tensor.is_nested or not readable(tensor):
            return None
        return tensor.detach().clone() if copy else tensor.detach()

    def save(self, held: Tensor, file: BinaryIO) -> None:
        held = _dense(held)
        # torch would save all the memory that a view looks into.
        is_whole = held.is_contiguous() and held.untyped_storage().nbytes() == held.nbytes
        held = held if is_whole else held.clone(memory_format=torch.contiguous_format)
        torch.save(held.resolve_conj().resolve_neg().as_subclass(Tensor), file)

    def to_host(self, held: Tensor) -> StoredTensor:
        copy = _dense(held).resolve_conj().resolve_neg().as_subclass(Tensor)
        copy = copy.clone(memory_format=torch.contiguous_format) if held.is_cpu else copy.contiguous()
        dtype = str(copy.dtype).removeprefix("torch.")
        bits = torch.uint16 if dtype == "bfloat16" else torch.uint8 if "float8" in dtype else copy.dtype
        return StoredTensor(copy.view(bits).numpy(), dtype, {})

    def send(self) -> None:
        self._meter.send()

    def _is_usual(self, tensor: Tensor) -> bool:
        return self._summary_mode == "statistics" and (tensor.is_cpu or not _is_captured(tensor))

    def _describe_any(self, given: Any) -> str | Late:
        is_read = not isinstance(given, Unread)
        tensor = given if is_read else given.tensor
        if isinstance(tensor, np.ndarray):
            return self._with_statistics(
                tensor_head("numpy.ndarray", tensor.dtype, tensor.shape), _from_numpy(tensor), {}
            )
        kind, members = _TYPE, dict[str, Any](requires_grad=tensor.requires_grad)
        if torch.nn.parameter.is_lazy(tensor):
            return self._with_statistics(tensor_head(kind, tensor.dtype, (0,)), None, members)
        if isinstance(owner := tensor if tensor._base is None else tensor._base, Parameter):
            members["parameter"] = self.parameter_names.get(id(owner), "")
        if hasattr(tensor, "_local_tensor"):
            members.update(
                device_mesh=tensor.device_mesh.mesh.tolist(), placements=[*map(_placement, tensor.placements)]
            )
            kind, tensor = "torch.distributed.tensor.DTensor", tensor._local_tensor
        shape = (tensor.numel(),) if tensor.is_nested else tuple(map(int, tensor.shape))
        is_read = is_read and not _is_captured(tensor)
        return self._with_statistics(tensor_head(kind, tensor.dtype, shape), tensor if is_read else None, members)

    def _with_statistics(self, head: str, elements: Tensor | None, members: dict[str, Any]) -> str | Late:
        statistics: Statistics = NO_STATISTICS
        if elements is not None and readable(elements):
            if self._summary_mode != "statistics" and not elements.is_nested:
                members["md5"] = checksum(elements, self._summary_mode)
            if self._summary_mode != "xor":
                statistics = self.memo.measure(elements)
        tail = tensor_tail(members)
        return head + statistics + tail if isinstance(statistics, str) else Late(head, statistics, tail)


def _dense(held: Tensor) -> Tensor:
    held = held.cpu()
    return held.dequantize() if held.is_quantized else held if held.layout is torch.strided else held.to_dense()


def _is_captured(tensor: Tensor) -> bool:
    """Into a graph, of which our operators must not become a part."""
    kind = tensor.device.type
    return kind in ("cuda", "npu") and torch.get_device_module(kind).is_current_stream_capturing()


def _from_numpy(array: Any) -> Tensor | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.from_numpy(np.array(array, order="C"))
    except (TypeError, ValueError):  # such as text
        return None


def _placement(placement: Any) -> dict[str, Any]:
    details = {key: getattr(placement, key) for key in ("dim", "reduce_op") if hasattr(placement, key)}
    return {type(placement).__name__: details}


def _describe_distributed(value: Any, describe: Callable[[Any], str]) -> str | None:
    if isinstance(value, dist.ProcessGroup):
        return json.dumps({"type": "torch.ProcessGroup", **_group(value)})
    if type(value) in (dist.ReduceOp, dist.ReduceOp.RedOpType):
        return typed("torch.distributed.ReduceOp", f"RedOpType.{getattr(value, 'op', value).name}")
    if isinstance(value, dist.P2POp):
        facts = {"class_type": "torch.distributed.P2POp", "op": value.op.__name__, "peer": value.peer, "tag": value.tag}
        facts["group_id"] = _group(value.group)["group_id"]
        return f'{json.dumps(facts)[:-1]}, "tensor": {describe(value.tensor)}}}'
    return None


def _group(group: Any) -> dict[str, Any]:
    """The id is the same on every member, and in every run."""
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # one that was made without `new_group`
        return {"group_ranks": None, "group_id": None}
    return {"group_ranks": ranks, "group_id": hashlib.sha256(str(ranks).encode()).hexdigest()[:8]}
