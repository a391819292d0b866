"""References for MindSpore's calls. `mint` follows torch; of `Tensor` and `ops`, only what means the same is taken."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monitor.accuracy import fused, known
from monitor.accuracy.calls import Call, CannotCheck, arrays_in

Function = Callable[..., Any]

_SPACES: dict[str, tuple[Any, ...]] = {
    "Mint": (torch,),
    "Mint.linalg": (torch.linalg,),
    "Mint.special": (torch.special,),
    "Torch": (torch,),  # of MindTorch
    "MintFunctional": (functional, torch),
    "Functional": (functional, torch),
    "Tensor": (Tensor, torch),
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "keep_dims": "keepdim"}
_DIFFERENT = known.words(
    """var std var_mean std_mean gather scatter scatter_add index_add index_put index_fill put take repeat resize select
    slice norm unique unique_consecutive median nanmedian max min aminmax pad unfold fold diag diagonal trace dot cross
    one_hot fill copy view nonzero argsort searchsorted bucketize bincount inverse lerp embedding
    dropout dropout1d dropout2d dropout3d rrelu max_pool2d max_pool3d tensor"""
)
"""Outside `mint`, their arguments or defaults are not torch's."""
_SAME_LAYERS = known.words(
    """relu relu6 elu selu celu gelu silu mish glu sigmoid logsigmoid hardswish hardtanh hardshrink softshrink
    tanhshrink softplus softsign mse_loss l1_loss huber_loss"""
)
_PRIMITIVES = {
    **{name: f"Mint.{name.lower()}" for name in "Add Sub Mul Div Neg Abs Exp Log Sqrt Rsqrt Square Pow".split()},
    **{name: f"Mint.{name.lower()}" for name in "Sin Cos Tanh Sigmoid Erf Maximum Minimum Reshape Tile".split()},
    **{name: f"Functional.{name.lower()}" for name in "ReLU ReLU6 SiLU Cast Gather Transpose Dense".split()},
    **{"RealDiv": "Mint.div", "ExpandDims": "Functional.expand_dims", "BiasAdd": "Functional.bias_add"},
    "GeLU": "Functional.tanh_gelu",
}
"""By class, those with no attribute that matters: a dump does not hold attributes."""


def mindspore_reference(prefix: str, name: str, call: Call) -> Function:
    if prefix.startswith("Primitive"):
        if name in ("MatMul", "BatchMatMul"):
            return _product(call)
        if name not in _PRIMITIVES:
            raise CannotCheck("It is a primitive, whose attributes a dump does not hold.")
        prefix, name = _PRIMITIVES[name].split(".")
    if prefix in _SPACES and (own := _OWN.get(f"{prefix}.{name}") or _OWN.get(name)):
        return own
    if prefix not in _SPACES or not known.is_known(name):
        raise known.unknown(prefix, name)
    found = (function for space in _SPACES[prefix] if callable(function := getattr(space, name, None)))
    function, family = next(found, None), known.family(name)
    differs = family in _DIFFERENT or family in known.LAYERS - _SAME_LAYERS
    if function is None or (differs and not prefix.startswith(("Mint", "Torch"))):
        raise CannotCheck("It has no counterpart in torch with the same meaning. --references can give it one.")
    return partial(_translated, function)


def _product(call: Call) -> Function:
    """Which operands it transposes is told from its result."""
    (a, b, *_), (result,) = call.inputs, arrays_in(call.outputs)
    if a.values is None or b.values is None or result.values is None:
        raise CannotCheck("It is a primitive, whose attributes a dump does not hold.")
    distances = {}
    for turns in itertools.product((False, True), repeat=2):
        left, right = (
            np.swapaxes(one, -1, -2) if turn else one for one, turn in zip((a.values, b.values), turns, strict=True)
        )
        if left.shape[-1] == right.shape[-2] and (left.shape[-2], right.shape[-1]) == result.shape[-2:]:
            row = left[..., :1, :].astype(float) @ right
            distances[turns] = np.median(np.abs(row - result.values[..., :1, :]))
    first, second = min(distances, key=distances.__getitem__)
    return lambda x, y, *_: (x.mT if first else x) @ (y.mT if second else y)


def _translated(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{_KEYWORDS.get(key, key): value for key, value in kwargs.items()})


def _reduction(function: Function) -> Function:
    def reduce(input: Tensor, axis: Any = None, keepdims: bool = False, **kwargs: Any) -> Tensor:
        options = {_KEYWORDS.get(key, key): value for key, value in kwargs.items() if value is not None}
        if isinstance(keepdims, torch.dtype):  # the old order of `Tensor.sum`
            options["dtype"], keepdims = keepdims, False
        axes = options.pop("dim", axis)
        axes = list(range(input.dim())) if axes in (None, []) else axes
        return function(input, axes, options.pop("keepdim", keepdims), **options)

    return reduce


def _transpose(input: Tensor, *axes: Any, **kwargs: Any) -> Tensor:
    """Two axes to swap, or all in their new order."""
    if len(axes) == 2 or not kwargs.keys().isdisjoint(("dim0", "dim1")):
        return input.transpose(*axes, **kwargs)
    order = axes[0] if len(axes) == 1 else axes or next(iter(kwargs.values()), None)
    return input.permute(order or list(reversed(range(input.dim()))))


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return _classes(functional.cross_entropy)(input, target, weight, **options)


def _softmax(function: Function) -> Function:
    def along(input: Tensor, axis: Any = None, dtype: Any = None, dim: int | None = None) -> Tensor:
        chosen = next((one for one in (dim, axis) if one is not None), -1)
        (chosen,) = chosen if isinstance(chosen, list) else [chosen]
        return function(input, chosen, dtype=dtype)

    return along


def _cast(input: Tensor, dtype: torch.dtype, copy: bool = True) -> Tensor:
    return input.to(dtype)


def _gather(input_params: Tensor, input_indices: Tensor, axis: int, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise CannotCheck("Its reference has no batch_dims.")
    return input_params[(slice(None),) * (axis % input_params.dim()) + (input_indices.long(),)]


def _classes(function: Function) -> Function:
    """MindSpore takes classes as int32."""

    def loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(input, target if target.is_floating_point() else target.long(), *args, **kwargs)

    return loss


def _batch_norm(input: Tensor, running_mean: Tensor, running_var: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    running = (None if one is None else one.detach() for one in (running_mean, running_var))
    return functional.batch_norm(input, *running, *args, **kwargs)


# fmt: off
def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, real_shift: Any = None, drop_mask: Any = None,
    padding_mask: Any = None, attn_mask: Any = None, prefix: Any = None, actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None, keep_prob: float = 1.0, scalar_value: float = 1.0, pre_tokens: int = fused.NO_LIMIT,
    next_tokens: int = fused.NO_LIMIT, inner_precise: int = 0, input_layout: str = "BSH", sparse_mode: int = 0,
) -> Tensor:
    return fused.fusion_attention(
        query, key, value, head_num, input_layout, real_shift, padding_mask, attn_mask, scalar_value, keep_prob,
        pre_tokens, next_tokens, inner_precise, prefix, actual_seq_qlen, actual_seq_kvlen, sparse_mode,
    )
# fmt: on


_OWN: dict[str, Function] = {
    "Tensor.astype": _cast,
    "Functional.cast": _cast,
    "Tensor.transpose": _transpose,
    "Functional.transpose": _transpose,
    "Tensor.view": lambda input, *shape: input.reshape(*shape),
    "Tensor.copy": torch.clone,
    "Functional.dense": functional.linear,
    "Functional.gather": _gather,
    "Functional.flatten": lambda input, order="C", *, start_dim=1, end_dim=-1: input.flatten(start_dim, end_dim),
    "expand_dims": lambda input, axis: input.unsqueeze(axis),
    "Functional.leaky_relu": lambda input, alpha=0.2: functional.leaky_relu(input, alpha),
    "Functional.bias_add": lambda input_x, bias: input_x + bias.view(-1, *[1] * (input_x.dim() - 2)),
    "Functional.tanh_gelu": partial(functional.gelu, approximate="tanh"),
    "cross_entropy": _cross_entropy,
    "MintFunctional.nll_loss": _classes(functional.nll_loss),
    "MintFunctional.batch_norm": _batch_norm,
    **{
        f"{prefix}.{name}": _softmax(getattr(torch, name))
        for prefix in ("Tensor", "Functional")
        for name in ("softmax", "log_softmax")
    },
    **{
        f"{prefix}.{name}": _reduction(getattr(torch, name))
        for prefix in ("Tensor", "Functional")
        for name in ("sum", "mean", "amax", "amin")
    },
    "flash_attention_score": _flash_attention,
    "rms_norm": lambda x, gamma, epsilon=1e-6: fused.rms_norm(x, gamma, epsilon),
    "rotary_position_embedding": fused.rotary_position_embedding,
    "swiglu": fused.swiglu,
}
