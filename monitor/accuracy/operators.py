"""Finds the function behind a call's name."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from monitor.accuracy import known
from monitor.accuracy.calls import Array, Call, CannotCheck, Symbol, arrays_in, leaves_in
from monitor.accuracy.fused import NPU_REFERENCES, grouped_mm
from monitor.accuracy.mindspore_references import mindspore_reference
from monitor.accuracy.registry import REGISTERED, Function
from monitor.dumping.risks import works_in_place

NAMESPACES = {
    "Torch": "torch",
    "Tensor": "torch.Tensor",
    "Functional": "torch.nn.functional",
    "Aten": "torch.ops.aten",
    "Torch.nn.init": "torch.nn.init",
    "VF": "torch._VF",
    **{f"Torch.{name}": f"torch.{name}" for name in ("linalg", "fft", "special")},
}


@dataclass(frozen=True)
class Operator:
    family: str
    reference: Function
    kernel: Function | None
    """The operator itself, where torch can run it here."""
    is_in_place: bool = False
    keeps_dtype: bool = False
    is_native: bool = False
    """The reference is the very function that was recorded."""


def operator_of(call: Call) -> Operator:
    prefix, _, name = call.label.rpartition(".")
    if prefix.startswith("Aten."):  # msprobe may add the overload
        prefix, name = "Aten", prefix.removeprefix("Aten.")
    family, is_in_place = known.family(name), works_in_place(name)
    if own := REGISTERED.get(call.label):
        return Operator(name, own.reference, own.kernel or _custom_kernel(prefix, name), is_in_place)
    if call.framework != "pytorch":
        reference = mindspore_reference(prefix, name, call.kwargs)
        family = family.lower()
        return Operator(family, _adapted(reference, family, call), None, is_in_place, _keeps_dtype(family, call))
    if prefix in ("NPU", "MindSpeed") and name in NPU_REFERENCES:
        return Operator(name, NPU_REFERENCES[name], _custom_kernel(prefix, name))
    if prefix == "Aten" and name.startswith("mul") and any(isinstance(one, list | str) for one in call.args):
        raise known.unknown(prefix, name)  # TorchScript's, which repeats a list without limit
    if name in ("grouped_mm", "_grouped_mm"):
        return Operator(name, grouped_mm, _torch_function(prefix, name))
    function = _adapted(_torch_function(prefix, name), family, call)
    return Operator(family, function, function, is_in_place, _keeps_dtype(family, call), is_native=True)


def torch_path(prefix: str, name: str) -> str:
    """Where a known operator is, as Python spells it."""
    space, _, rest = name.partition("_")
    if prefix == "Torch" and f"Torch.{space}" in NAMESPACES and rest:  # msprobe's `linalg_norm`
        prefix, name = f"Torch.{space}", rest
    if prefix not in NAMESPACES or not known.is_known(name):
        raise known.unknown(prefix, name)
    return f"{NAMESPACES[prefix]}.{name}"


def _torch_function(prefix: str, name: str) -> Function:
    path = torch_path(prefix, name)
    if name in known.MOVES_DEVICE:
        return lambda tensor, *_, **__: tensor.clone()
    found: Any = torch
    for part in path.split(".")[1:]:
        found = getattr(found, part, None)
    if not callable(found) or isinstance(found, type):
        raise CannotCheck(f"torch {torch.__version__} has no function {path}.")
    return found


def _custom_kernel(prefix: str, name: str) -> Function | None:
    return getattr(getattr(torch.ops, "npu" if prefix == "NPU" else prefix, None), name, None)


def _keeps_dtype(family: str, call: Call) -> bool:
    """Comparisons too: a scalar is rounded to the dtype of what it is compared with."""
    names_dtype = any(isinstance(one, Symbol) and one.kind == "dtype" for one in leaves_in((call.args, call.kwargs)))
    return (
        family in known.DTYPE_BOUND
        or (family == "view" and names_dtype)
        or not any(output.is_inexact for output in arrays_in(call.outputs))
    )


def _adapted(function: Function, family: str, call: Call) -> Function:
    """Puts back what a dump, or a change of precision, loses."""
    if family in ("getitem", "setitem"):
        return partial(_indexing, function, indexes_by_list(call))
    has_eps = any(one is not None for one in (*call.args[3:], call.kwargs.get("eps")))
    if family == "rms_norm" and call.framework == "pytorch" and not has_eps:
        eps = torch.finfo(torch.float64 if call.inputs[0].dtype == "float64" else torch.float32).eps
        return lambda *args, **kwargs: function(*args[:3], **kwargs | {"eps": eps})
    return function


def _indexing(function: Function, is_list: bool, tensor: Any, index: Any, *value: Any) -> Any:
    return function(tensor, index if is_list or not isinstance(index, list) else tuple(index), *value)


def indexes_by_list(call: Call) -> bool:
    """A dump writes `x[0, 1]` and `x[[0, 1]]` alike."""
    family = known.family(call.label.rpartition(".")[2])
    if family not in ("getitem", "setitem") or len(call.args) < 2:
        return False
    tensor, index = call.args[:2]
    if not (isinstance(tensor, Array) and isinstance(index, list) and all(isinstance(item, int) for item in index)):
        return False
    result = next((output.shape for output in arrays_in(call.outputs)), None)
    return len(index) > len(tensor.shape) or (family == "getitem" and tensor.shape[len(index) :] != result)
