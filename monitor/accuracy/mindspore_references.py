"""References for MindSpore's calls. `mint` follows torch; of `Tensor` and `ops`, only what means the same is taken."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from monitor.accuracy import fused, known
from monitor.accuracy.calls import CannotCheck
from monitor.accuracy.mindspore_primitives import SAME_AS, primitive_reference
from monitor.accuracy.registry import Function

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


def mindspore_reference(prefix: str, name: str, keywords: Collection[str]) -> Function:
    if prefix.startswith("Primitive"):
        if name not in SAME_AS:
            return primitive_reference(name, keywords)
        prefix, name = SAME_AS[name].split(".")
    if prefix in _SPACES and (own := _OWN.get(f"{prefix}.{name}") or _OWN.get(name)):
        return own
    if prefix not in _SPACES or not known.is_known(name):
        raise known.unknown(prefix, name)
    found = (function for space in _SPACES[prefix] if callable(function := getattr(space, name, None)))
    function, family = next(found, None), known.family(name)
    differs = family in _DIFFERENT or family in known.LAYERS - _SAME_LAYERS
    if function is None or (differs and not prefix.startswith(("Mint", "Torch"))):
        raise CannotCheck("It has no counterpart in torch with the same meaning. --references can give it one.")
    return partial(_translated, _without_old_switches(function))


def _translated(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{_KEYWORDS.get(key, key): value for key, value in kwargs.items()})


def _without_old_switches(function: Function) -> Function:
    """torch's losses take `size_average` and `reduce` where MindSpore's take the arguments that follow them."""
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    if "size_average" not in names:
        return function
    names = [name for name in names if name not in ("size_average", "reduce")]
    return lambda *args, **kwargs: function(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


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
    order = axes[0] if len(axes) == 1 else axes or next(iter(kwargs.values()), ())
    return input.permute(order or list(reversed(range(input.dim()))))


def _flatten(input: Tensor, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Tensor:
    return (_transpose(input) if order == "F" else input).flatten(start_dim, end_dim)


def _softmax(function: Function) -> Function:
    def along(input: Tensor, axis: Any = None, dtype: Any = None, dim: int | None = None) -> Tensor:
        chosen = next((one for one in (dim, axis) if one is not None), -1)
        (chosen,) = chosen if isinstance(chosen, list) else [chosen]
        return function(input, chosen, dtype=dtype)

    return along


def _cast(input: Tensor, dtype: torch.dtype, copy: bool = True) -> Tensor:
    return torch.as_tensor(input).to(dtype)


def _gather(input_params: Tensor, input_indices: Tensor, axis: int, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise CannotCheck("Its reference has no batch_dims.")
    return input_params[(slice(None),) * (axis % input_params.dim()) + (input_indices.long(),)]


def _classes(function: Function) -> Function:
    """MindSpore takes classes as int32."""
    function = _without_old_switches(function)

    def loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        classes = target if target.is_floating_point() else target.long()
        return function(input, classes, *args, **kwargs)

    return loss


def _batch_norm(input: Tensor, running_mean: Tensor, running_var: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    mean, variance = (None if one is None else one.detach() for one in (running_mean, running_var))
    return functional.batch_norm(input, mean, variance, *args, **kwargs)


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
    "Functional.zeros": lambda size, dtype=None: torch.zeros(size, dtype=dtype),
    "Functional.ones": lambda shape, dtype=None: torch.ones(shape, dtype=dtype),
    "Functional.eye": lambda n, m=None, dtype=None: torch.eye(n, n if m is None else m, dtype=dtype),
    "Tensor.new_zeros": lambda input, size, dtype=None: input.new_zeros(size, dtype=dtype),
    "Tensor.new_ones": lambda input, size, dtype=None: input.new_ones(size, dtype=dtype),
    "Functional.dense": functional.linear,
    "Functional.gather": _gather,
    "Functional.flatten": _flatten,
    "Functional.meshgrid": partial(torch.meshgrid, indexing="xy"),
    "expand_dims": lambda input, axis: input.unsqueeze(axis),
    "Functional.leaky_relu": lambda input, alpha=0.2: functional.leaky_relu(input, alpha),
    "cross_entropy": _classes(functional.cross_entropy),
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
