"""What a function that reaches the mode is called in a dump, and what it does to its arguments."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from monitor.dumping.risks import leaves_unwritten, risk_of, works_in_place
from monitor.pytorch.private import OpOverload, OpOverloadPacket


class Role(Enum):
    CALL = auto()
    COLLECTIVE = auto()
    BACKWARD = auto()
    """Runs the autograd engine."""
    EXPOSES = auto()
    """Hands out a tensor's memory, to be written where we cannot see."""


class Writes(Enum):
    NOTHING = auto()
    FIRST = auto()
    ANY = auto()


@dataclass(frozen=True, slots=True)
class Api:
    label: str
    role: Role = Role.CALL
    writes: Writes = Writes.NOTHING
    unread_output: bool = False
    """Its result is memory that nothing has written yet."""
    operator: str | None = None
    """Its label where it was spelt as an operator."""
    risk: int = 2
    parameters: tuple[str, ...] = ()
    """Of a function written in Python, those that may be given by position."""
    defaults: dict[str, Any] = field(default_factory=dict)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IGNORED = _words(
    """__get__ __set__ __delete__ size dim ndimension numel nelement stride storage_offset element_size item tolist
    __len__ __bool__ __int__ __float__ __index__ __complex__ __hash__ __repr__ __format__ __dir__ __iter__
    __contains__ __deepcopy__ __reduce_ex__ __setstate__ __dlpack_device__ has_names dim_order requires_grad_
    retain_grad register_hook register_post_accumulate_grad_hook record_stream share_memory_ storage_type
    result_type promote_types can_cast sparse_dim dense_dim _nnz get_device _has_compatible_shallow_copy_type
    _assert _check device broadcast_shapes sym_size sym_stride sym_numel sym_storage_offset"""
)
_IGNORED_NAMESPACES = ("profiler", "prim")
_EXPOSING = _words("data_ptr numpy untyped_storage storage _typed_storage __array__ __dlpack__")
_NPU_IGNORED = _words("get_npu_format get_storage_size npu_change_data_ptr")
_NPU_UNWRITTEN = _words("empty_with_format unsafe_empty_with_format empty_with_swapped_memory npu_alloc_float_status")
_WRITE_UNANNOUNCED = ("batch_norm", "instance_norm", "rrelu", "fake_quant", "embedding")
"""They update statistics or weights, and their names do not say so."""
_OPERATORS = {name: f"__{name}__" for name in _words("add sub mul matmul neg lt le gt ge ne eq")}
_OPERATORS |= {"div": "__truediv__", "remainder": "__mod__", "div_": "__itruediv__", "remainder_": "__imod__"}
_OPERATORS |= {"add_": "__iadd__", "sub_": "__isub__", "mul_": "__imul__"}
_PREFIXES = {"aten": "Aten", "npu": "NPU"}
_ROUTINES = (FunctionType, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_ENGINE = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def api_of(func: Any) -> Api | None:
    """None for what computes nothing, such as a question about a shape."""
    if func in _ENGINE:
        return Api("", Role.BACKWARD)
    if isinstance(func, OpOverload | OpOverloadPacket):
        return _operator(func.overloadpacket if isinstance(func, OpOverload) else func)
    own_name, module = getattr(func, "__name__", type(func).__name__), getattr(func, "__module__", None) or "torch"
    if own_name in _EXPOSING:
        return Api("", Role.EXPOSES)
    if own_name in _IGNORED or own_name.startswith(("is_", "_is_")) or module == "torch._C":
        return None
    prefix, name = _public_names().get(id(func)) or (
        f"Torch{module[5:]}" if module[:5] == "torch" else module,
        own_name,
    )
    parameters, defaults = _signature(func)
    if prefix == "Distributed":
        return Api(f"{prefix}.{name}", Role.COLLECTIVE, Writes.ANY, parameters=parameters, defaults=defaults)
    operator = f"Tensor.{_OPERATORS[name]}" if prefix == "Tensor" and name in _OPERATORS else None
    return Api(
        f"{prefix}.{name}",
        Role.CALL,
        _writes(name),
        leaves_unwritten(name),
        operator,
        risk_of(name),
        parameters,
        defaults,
    )


def _operator(packet: OpOverloadPacket) -> Api | None:
    namespace, name = packet._qualified_op_name.split("::")
    if namespace in _IGNORED_NAMESPACES or (namespace == "aten" and (name in _IGNORED or name.startswith("is_"))):
        return None
    label = f"{_PREFIXES.get(namespace, namespace)}.{name}"
    if namespace == "aten":
        return Api(label, writes=_writes(name), unread_output=leaves_unwritten(name), risk=risk_of(name))
    if namespace == "npu":
        return None if name in _NPU_IGNORED else Api(label, writes=Writes.ANY, unread_output=name in _NPU_UNWRITTEN)
    # A functional collective's result is on its way until `wait_tensor`.
    return Api(label, writes=Writes.ANY, unread_output="c10d" in namespace and name != "wait_tensor")


def _writes(name: str) -> Writes:
    if works_in_place(name):
        return Writes.ANY if name.startswith("_") and not name.startswith(("__", "_foreach")) else Writes.FIRST
    return Writes.ANY if any(part in name for part in _WRITE_UNANNOUNCED) else Writes.NOTHING


def _signature(func: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    try:
        found = inspect.signature(func).parameters.values() if type(func) is FunctionType else ()
    except ValueError:  # a wrapper of a built-in
        found = ()
    by_position = tuple(parameter.name for parameter in found if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD)
    return by_position, {parameter.name: parameter.default for parameter in found}


@cache
def _public_names() -> dict[int, tuple[str, str]]:
    """By the function's id. Of several namespaces the first counts, and of several names the function's own."""
    spaces = {
        "Functional": vars(torch.nn.functional),
        "Tensor": {**vars(torch._C.TensorBase), **vars(Tensor)},
        "Torch": vars(torch),
        "Distributed": vars(torch.distributed),
        **{f"Torch.{name}": vars(getattr(torch, name)) for name in ("linalg", "fft", "special", "sparse")},
    }
    names: dict[int, tuple[str, str]] = {}
    for prefix, members in spaces.items():
        for name, member in list(members.items()):
            if type(member) in _ROUTINES:
                earlier = names.get(id(member))
                if earlier is None or (earlier[0] == prefix and name == getattr(member, "__name__", None)):
                    names[id(member)] = (prefix, name)
                    _named.append(member)
    return names


_named: list[Any] = []
"""Keeps the ids in use, should something replace a function of torch's."""
