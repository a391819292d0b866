"""Runs a MindSpore call, whose inputs were made up, with MindSpore."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from monitor.accuracy.calls import NO_KERNEL, Array, Backward, Call, CannotCheck, Symbol, first_line, leaves_in, mapped
from monitor.accuracy.formats import FORMATS, INTEGERS
from monitor.accuracy.matching import given_by_output
from monitor.accuracy.registry import REGISTERED

NAMESPACES = {
    "Mint": "mindspore.mint",
    "Mint.linalg": "mindspore.mint.linalg",
    "Mint.special": "mindspore.mint.special",
    "MintFunctional": "mindspore.mint.nn.functional",
    "Functional": "mindspore.ops",
    "Tensor": "mindspore.Tensor",
}


@cache
def _mindspore(device: str) -> Any:
    try:
        mindspore = importlib.import_module("mindspore")
    except ImportError:
        raise CannotCheck("The dump holds only its statistics, and MindSpore is not installed to run it.") from None
    kind, _, number = device.partition(":")
    target = {"cpu": "CPU", "gpu": "GPU", "cuda": "GPU"}.get(kind.lower(), "Ascend")
    mindspore.set_device(target, int(number) if number else None)
    return mindspore


def run_with_mindspore(call: Call, device: str) -> Call:
    """For a call that has a reference, and so a known name."""
    mindspore = _mindspore(device)
    function, inputs = _kernel(mindspore, call), call.inputs

    def run(*tensors: Any) -> tuple[Any, ...]:
        supply = iter(tensors)
        args, kwargs = _tuples(mapped((call.args, call.kwargs), lambda one: _argument(mindspore, one, supply)))
        result = function(*args, **kwargs)
        return tuple(leaves_in(args[0] if result is None else result))

    def fresh() -> list[Any]:
        return [_tensor(mindspore, one) for one in inputs]

    def backward(recorded: Backward) -> Backward:
        given = [(at, one) for at, one in enumerate(given_by_output(call, recorded)) if one]
        asked = tuple(at for at, one in enumerate(inputs) if one.requires_grad and one.is_inexact)

        def weighted(*tensors: Any) -> Any:
            outputs = run(*(one * 1 if at in asked else one for at, one in enumerate(tensors)))
            return sum((outputs[at] * _tensor(mindspore, one)).sum().float() for at, one in given)

        found = dict(zip(asked, leaves_in(mindspore.grad(weighted, asked)(*fresh())), strict=True))
        return replace(recorded, results=[_array(mindspore, found.get(at)) for at in range(len(inputs))])

    try:
        outputs = [_array(mindspore, one) for one in run(*fresh())]
        return replace(call, outputs=outputs, backwards=[backward(one) for one in call.backwards])
    except RuntimeError as error:
        raise CannotCheck(f"It does not run on {device}: {first_line(error)}.") from error


def _kernel(mindspore: Any, call: Call) -> Callable[..., Any]:
    if (own := REGISTERED.get(call.label)) and own.kernel:
        return own.kernel
    prefix, _, name = call.label.rpartition(".")
    found = mindspore if prefix in NAMESPACES else None
    for part in (*NAMESPACES.get(prefix, "").split(".")[1:], name):
        found = getattr(found, part, None)
    if not callable(found):
        raise CannotCheck(NO_KERNEL)
    return found


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _argument(mindspore: Any, value: Any, tensors: Any) -> Any:
    if isinstance(value, Symbol):
        return _dtype(mindspore, value.name)
    return next(tensors) if isinstance(value, Array) else value


def _dtype(mindspore: Any, name: str) -> Any:
    if name not in (*FORMATS, *INTEGERS):
        raise CannotCheck(f"The dtype {name[:60]} is not supported.")
    return getattr(mindspore, "bool_" if name == "bool" else name)


def _tensor(mindspore: Any, array: Array) -> Any:
    return mindspore.Tensor(np.array(array.values), _dtype(mindspore, array.dtype))


def _array(mindspore: Any, value: Any) -> Any:
    if not isinstance(value, mindspore.Tensor):
        return value
    dtype = str(value.dtype).lower()
    values = (value.float() if dtype == "bfloat16" else value).asnumpy()
    return Array(dtype, tuple(value.shape), np.array(values))
