"""References for MindSpore's primitives, by class. Our dumps give a primitive's attributes as keywords."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from monitor.accuracy import fused
from monitor.accuracy.calls import CannotCheck
from monitor.accuracy.known import words
from monitor.accuracy.registry import Function

SAME_AS = {
    **{name: f"Mint.{name.lower()}" for name in words("Add Sub Mul Div Neg Abs Exp Log Sqrt Rsqrt Square Pow Sin Cos")},
    **{name: f"Mint.{name.lower()}" for name in words("Tanh Sigmoid Erf Maximum Minimum Reshape Tile")},
    **{name: f"Functional.{name.lower()}" for name in words("ReLU ReLU6 SiLU Cast Gather Transpose Dense")},
    "RealDiv": "Mint.div",
    "ExpandDims": "Functional.expand_dims",
}
"""Those that mean what a function does."""


def primitive_reference(name: str, keywords: Collection[str]) -> Function:
    if name not in _REFERENCES:
        raise CannotCheck("It is a primitive that has no reference. --references can give it one.")
    parameters = inspect.signature(_REFERENCES[name]).parameters.values()
    if any(one.kind is one.KEYWORD_ONLY and one.name not in keywords for one in parameters):
        raise CannotCheck("It is a primitive, and the dump lacks its attributes.")
    return _REFERENCES[name]


def _product(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _bias_add(x: Tensor, bias: Tensor, data_format: str = "NCHW") -> Tensor:
    return x + (bias if data_format == "NHWC" else bias.view(-1, *[1] * (x.dim() - 2)))


def _along(function: Function, x: Any, *, axis: Any) -> Tensor:
    (axis,) = axis if isinstance(axis, list) else [axis]
    return function(x, axis)


def _reduced(function: Function, x: Tensor, axis: Any = (), skip_mode: bool = False, *, keep_dims: bool) -> Tensor:
    axes = [axis] if isinstance(axis, int) else list(axis or ())
    return x * 1 if skip_mode and not axes else function(x, axes or None, keep_dims)


def _layer_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, begin_params_axis: int = 1, *, begin_norm_axis: int, epsilon: float
) -> Tensor:
    return functional.layer_norm(x, x.shape[begin_norm_axis:], eps=epsilon) * gamma + beta


def _convolution(
    x: Tensor, weight: Tensor, *, pad_mode: str, pad: Any, stride: Any, dilation: Any, group: int, **others: Any
) -> Tensor:
    _require_channels_first(others)
    stride, dilation = _pair(stride), _pair(dilation)
    pads = ([pad] * 4 if isinstance(pad, int) else pad) if pad_mode.lower() == "pad" else [0] * 4
    if pad_mode.lower() == "same":
        pads = _same_pads(x, weight.shape[2:], stride, dilation)
    return functional.conv2d(functional.pad(x, [*pads[2:], *pads[:2]]), weight, None, stride, 0, dilation, group)


def _max_pool(x: Tensor, *, kernel_size: Any, strides: Any, pad_mode: str, **others: Any) -> Tensor:
    _require_channels_first(others)
    kernel_size, strides = _pair(kernel_size), _pair(strides)
    if pad_mode.lower() == "same":
        pads = _same_pads(x, kernel_size, strides, [1, 1])
        x = functional.pad(x, [*pads[2:], *pads[:2]], value=-torch.inf)
    return functional.max_pool2d(x, kernel_size, strides)


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, is_training: bool, epsilon: float, **rest: Any
) -> Tensor:
    """Its first result. What the others hold depends on the device."""
    _require_channels_first(rest)
    running = (None, None) if is_training else (mean.detach(), var.detach())
    return functional.batch_norm(x, running[0], running[1], scale, bias, is_training, eps=epsilon)


def _require_channels_first(attributes: dict[str, Any]) -> None:
    if attributes.get("data_format", "NCHW") != "NCHW":
        raise CannotCheck("Its reference is for the format NCHW.")


def _pair(value: Any) -> list[int]:
    return [value] * 2 if isinstance(value, int) else list(value[-2:])


def _same_pads(x: Tensor, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Top, bottom, left and right."""
    pads = []
    for size, kernel, step, gap in zip(x.shape[2:], window, stride, dilation, strict=True):
        missing = max((-(-size // step) - 1) * step + (kernel - 1) * gap + 1 - size, 0)
        pads += [missing // 2, missing - missing // 2]
    return pads


_REFERENCES: dict[str, Function] = {
    "MatMul": _product,
    "BatchMatMul": _product,
    "BiasAdd": _bias_add,
    "Concat": partial(_along, torch.cat),
    "Softmax": partial(_along, torch.softmax),
    "LogSoftmax": partial(_along, torch.log_softmax),
    "ReduceSum": partial(_reduced, torch.sum),
    "ReduceMean": partial(_reduced, torch.mean),
    "LayerNorm": _layer_norm,
    "RmsNorm": lambda x, gamma, *, epsilon: fused.rms_norm(x, gamma, epsilon),
    "Conv2D": _convolution,
    "MaxPool": _max_pool,
    "BatchNorm": _batch_norm,
    "GeLU": lambda x: functional.gelu(x, approximate="tanh"),
}
