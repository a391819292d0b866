"""What rounding a correct kernel may do, by the kind of kernel. The names are those of torch's `aten` operators."""

from __future__ import annotations

import math
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor

from monitor.accuracy.calls import leaves_in
from monitor.accuracy.known import family, words


class Kind(Enum):
    EXACT = auto()
    """Moves or selects."""
    PRODUCT = auto()
    """Takes its operands as they are, and sums in float32 or better."""
    SIMPLE = auto()
    """Takes its operands as they are, computes in float32 or better, and rounds once."""
    SCATTER = auto()
    """May add its terms one by one to a result in the tensors' dtype."""
    OTHER = auto()
    """May keep intermediate values in the tensors' dtype."""


_EXACT = words(
    """_unsafe_view clone copy _to_copy cat stack repeat repeat_interleave flip roll rot90 tril triu diag_embed
    block_diag where fill zero zeros ones full eye empty empty_like empty_strided new_empty new_empty_strided zeros_like
    ones_like full_like new_zeros new_ones new_full scalar_tensor lift_fresh resize set masked_fill masked_select
    masked_scatter index index_select index_copy index_fill gather take embedding constant_pad_nd reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle
    pixel_unshuffle channel_shuffle im2col unsafe_split unsafe_split_with_sizes select_backward slice_backward
    diagonal_backward select_scatter slice_scatter diagonal_scatter as_strided squeeze unsqueeze transpose t complex
    neg abs sign sgn copysign floor ceil trunc relu threshold threshold_backward hardtanh hardtanh_backward clamp
    clamp_min clamp_max maximum minimum fmax fmin max min amax amin aminmax sort topk median nanmedian mode kthvalue
    cummax cummin argmax argmin _unique2 unique_dim unique_consecutive max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d nan_to_num
    nextafter frexp eq ne lt le gt ge equal isnan isinf isneginf isposinf signbit isin all any nonzero searchsorted
    bucketize logical_and logical_or logical_xor logical_not _local_scalar_dense"""
)
_PRODUCT = words("mm bmm mv dot vdot addmm addmv baddbmm convolution _convolution")
_SIMPLE = words("add sub rsub mul div reciprocal sqrt exp log sin cos tanh sigmoid erf gelu silu _softmax")
_SCATTER = words(
    """index_put _index_put_impl index_add index_reduce put scatter scatter_add scatter_reduce embedding_dense_backward
    _embedding_bag _embedding_bag_backward _embedding_bag_dense_backward col2im unfold_backward addbmm
    convolution_backward native_layer_norm_backward"""
)
_APPROXIMATED = words("exp log sin cos tanh sigmoid erf pow silu _softmax _log_softmax")
_ADDEND = {"addmm": 0, "addmv": 0, "baddbmm": 0, "convolution": 2, "_convolution": 2}
_SPREADS_GRADIENT = ("pool", "upsample", "pad", "grid_sampler")


@cache
def name_of(kernel: Any) -> str:
    return family(kernel.overloadpacket.__name__)


@cache
def kind_of(kernel: Any) -> Kind:
    name = name_of(kernel)
    if kernel.is_view or name in _EXACT or (name == "round" and "decimals" not in str(kernel)):
        return Kind.EXACT
    if name in _SCATTER or (name.endswith("_backward") and any(word in name for word in _SPREADS_GRADIENT)):
        return Kind.SCATTER
    return Kind.PRODUCT if name in _PRODUCT else Kind.SIMPLE if name in _SIMPLE else Kind.OTHER


def kind_of_call(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Kind:
    kind = kind_of(kernel)
    if kind is Kind.PRODUCT and "convolution" in name_of(kernel) and args[6]:  # a transposed one
        return Kind.SCATTER
    return Kind.OTHER if kind is Kind.SIMPLE and kwargs.get("alpha", 1) != 1 else kind


def multiplies_matrices(kernel: Any) -> bool:
    """Such kernels are those that TF32 and HF32 apply to."""
    name = name_of(kernel)
    return kind_of(kernel) is Kind.PRODUCT or any(word in name for word in ("convolution", "attention", "rnn"))


def is_approximated(kernel: Any) -> bool:
    return name_of(kernel) in _APPROXIMATED


def addend_of(kernel: Any) -> int | None:
    """The position of a product's bias."""
    return _ADDEND.get(name_of(kernel))


def tensors_in(value: Any) -> list[Tensor]:
    return [one for one in leaves_in(value) if isinstance(one, Tensor)]


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def terms(kernel: Any, args: Any, result: Any) -> float:
    """About how many terms its longest sum has."""
    if torch.Tag.pointwise in kernel.tags:
        return 1
    name, given = name_of(kernel), tensors_in(args)
    if name in ("convolution", "_convolution"):
        return args[1].numel() / max(args[1].shape[0], 1)
    if name == "convolution_backward":
        return max(args[0].numel(), args[2].numel()) / max(min(args[2].shape[:2]), 1)
    if kind_of(kernel) is Kind.PRODUCT:
        return given[addend_of(kernel) == 0].shape[-1]
    if "upsample" in name or "grid_sampler" in name:  # the error of a coordinate grows with the image's side
        return 36 * max(given[0].shape[2:]) ** 2
    smallest = min((one.numel() for one in tensors_in(result) if one.numel()), default=1)
    return max((max(one.numel() / smallest, *one.shape, 1) for one in given), default=1)


def additions(kernel: Any, args: Any, result: Any) -> float:
    """Of a kernel that scatters: about how many times it may round one element of a result."""
    name, given = name_of(kernel), tensors_in(args)
    if name == "convolution_backward":  # once for each item of the batch, or for each place of the filter
        return max(args[0].shape[0], math.prod(args[2].shape[2:]))
    if "convolution" in name:
        return math.prod(args[1].shape[2:])
    if name == "native_layer_norm_backward":  # the weight's gradient, once for each row
        return args[0].numel() / max(math.prod(args[2]), 1)
    if indices := [one for one in given if one.dtype in (torch.int64, torch.int32) and one.numel()]:
        rows = (one.flatten(-2) if "pool" in name else one.flatten() for one in indices)
        return min(_longest_run(one) for one in rows)
    sizes = [one.numel() for one in (given[0], *tensors_in(result)[:1])]
    return 9 * max(sizes[0] / max(sizes[-1], 1), 1)


def _longest_run(rows: Tensor) -> int:
    """How often one value occurs in a row, at most."""
    ordered = rows.sort(-1).values
    return int((torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)).max())
