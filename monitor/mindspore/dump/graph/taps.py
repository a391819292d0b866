"""Code that MindSpore compiles into the user's graph. It keeps to what the graph compiler can parse.

One operator with a side effect hands tensors to Python, so reports keep the program's order. A gradient is reported
from the backward of an identity, which the compiler drops where nothing needs that gradient.
"""
# ruff: noqa: RUF005, SIM118

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from monitor.mindspore.dump.graph.events import Site, receive, site_number

_NEW_CALL = Tensor(np.zeros(1, np.int64))
_DIFFERENTIABLE = (ms.float16, ms.bfloat16, ms.float32, ms.float64, ms.complex64, ms.complex128)


@ops.constexpr
def _operator(tensor_count: int, in_order: bool) -> Any:
    operator = ops.Custom(receive, lambda *_: (1,), lambda *_: ms.int64, "pyfunc")
    operator.add_prim_attr("side_effect_io", in_order)
    operator.add_prim_attr("inputs_num", 2 + tensor_count)  # it counts `*arrays` as one
    return operator


@ops.constexpr(reuse_result=False)
def _site(kind: Any, subject: int, outline: Any, path: Any) -> Tensor:
    return Tensor(np.array([site_number(Site(kind, subject, outline, path))], np.int64))


@ops.constexpr
def _tensor_outline(dtype: Any, shape: tuple[int, ...]) -> Any:
    return "tensor", str(dtype), shape


def _is_known(value: Any) -> bool:
    """What the compiler leaves to Python has no type until it runs. The operator takes no dynamic shape."""
    if not ops.isconstant(isinstance(value, Tensor)):
        return False
    return not isinstance(value, Tensor) or (ops.isconstant(value.dtype) and ops.isconstant(value.shape))


def _outline(value: Any) -> Any:
    if not _is_known(value):
        return ("unknown",)
    if isinstance(value, Tensor):
        return _tensor_outline(value.dtype, value.shape)
    if isinstance(value, (tuple, list)):
        outline: Any = ("list",)
        for item in value:
            outline += (_outline(item),)
        return outline
    if isinstance(value, dict):
        outline = ("dict", tuple(value.keys()))
        for item in value.values():
            outline += (_outline(item),)
        return outline
    if isinstance(value, (bool, int, float, str)) and ops.isconstant(value):
        return "plain", value
    return "plain", None


def _tensors(value: Any) -> Any:
    """In the outline's order, and in dtypes that NumPy has. The operator takes no empty or 0-d tensor."""
    found: Any = ()
    if not _is_known(value):
        return found
    if isinstance(value, Tensor):
        if 0 not in value.shape:
            value = ops.stop_gradient(value)
            value = ops.cast(value, ms.float32) if value.dtype == ms.bfloat16 else value
            found = (value if value.shape else ops.reshape(value, (1,)),)
    elif isinstance(value, (tuple, list)):
        for item in value:
            found += _tensors(item)
    elif isinstance(value, dict):
        for item in value.values():
            found += _tensors(item)
    return found


def _send(site: Any, call: Any, tensors: Any, in_order: bool = True) -> Any:
    return ops.stop_gradient(_operator(len(tensors), in_order)(site, call, *tensors))


def _report(kind: str, subject: int, call: Any, value: Any, path: Any, in_order: bool = True) -> Any:
    return _send(_site(kind, subject, _outline(value), path), call, _tensors(value), in_order)


def _tap_backward(given: Any, out: Any, gradients: Any) -> Any:
    sent = _send(given[1], given[2], _tensors(gradients[0]), False)
    return ((ops.depend(gradients[0], sent), gradients[1], gradients[2]),)


class InsertGradientOf(ops.InsertGradientOf):
    """An identity on a tensor, a site and a call, whose backward sees all three. The compiler knows it by this name.

    Not a cell with `bprop`: where PyNative differentiates a graph that calls one twice, the gradients come out wrong.
    """

    def get_bprop(self) -> Callable[..., Any]:
        return _tap_backward


_tap = InsertGradientOf(_tap_backward)


def _tapped(kind: str, subject: int, call: Any, value: Any, path: Any) -> Any:
    """The same value, whose gradients are reported. A list, dict or Parameter that a cell is given stays itself."""
    if not _is_known(value):
        return value
    if isinstance(value, Tensor):
        if isinstance(value, Parameter) or ops.isconstant(value) or value.dtype not in _DIFFERENTIABLE:
            return value
        return _tap((value, _site(kind, subject, _outline(value), path), call))[0]
    if isinstance(value, dict) and (kind != "input" or len(path) == 1):
        return {key: _tapped(kind, subject, call, value[key], path + (key,)) for key in value.keys()}
    if (isinstance(value, tuple) and not hasattr(value, "_fields")) or (isinstance(value, list) and kind != "input"):
        items: Any = ()
        for index in range(len(value)):
            items += (_tapped(kind, subject, call, value[index], path + (index,)),)
        return items if isinstance(value, tuple) else list(items)
    return value


def reporting_construct(
    original: Callable[..., Any], subject: int, parameters: tuple[Any, ...], with_gradients: bool
) -> Callable[..., Any]:
    """Not hooks: a forward pre-hook that has a side effect makes the compiler fail."""

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _report("enter", subject, _NEW_CALL, (args, kwargs, parameters), ())
        given = _tapped("input", subject, call, (args, kwargs), ())
        output = original(*given[0], **given[1])
        return _tapped("output", subject, _report("leave", subject, call, output, ()), output, ())

    def forward_only(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _report("enter", subject, _NEW_CALL, (args, kwargs, parameters), ())
        output = original(*args, **kwargs)
        return ops.depend(output, _report("leave", subject, call, output, ()))

    return construct if with_gradients else forward_only


def parameter_hook(subject: int, name: str) -> Callable[[Any], Any]:
    def hook(gradient: Any) -> Any:
        return ops.depend(gradient, _report("parameter", subject, _NEW_CALL, gradient, (name,), False))

    return hook


def savers(subject: int, is_on: bool) -> dict[str, Callable[..., Any]]:
    """What the debugger's methods of these names are inside a graph."""

    def save(variable: Any, name: str, save_backward: bool = True) -> Any:
        # The compiler drops a call whose result is a constant, side effects and all.
        return _report("save", subject, _NEW_CALL, variable, (name,)) if is_on else None

    def save_grad(variable: Any, name: str) -> Any:
        if not is_on:
            return variable
        call = _send(_site("save_grad", subject, _outline(variable), (name,)), _NEW_CALL, ())
        return _tapped("saved", subject, call, variable, (name,))

    return {"save": save, "save_grad": save_grad}
