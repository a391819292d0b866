"""Gets at the elements of tensors of any layout and type."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.private import has_storage


def local(tensor: Tensor) -> Tensor:
    """This rank's elements of a DTensor, unless it is a partial sum; or the result of a collective."""
    if type(tensor) is Tensor:
        return tensor
    wrapper: Any = tensor
    if hasattr(wrapper, "_local_tensor") and not any(placement.is_partial() for placement in wrapper.placements):
        return local(wrapper._local_tensor)
    return wrapper.trigger_wait() if type(wrapper).__name__ == "AsyncCollectiveTensor" else tensor


def readable(tensor: Tensor) -> bool:
    """False for a wrapper (such as a DTensor), a placeholder, and a tensor whose memory was freed."""
    if tensor.is_nested:
        return True
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_meta:
        return False
    if torch.nn.parameter.is_lazy(tensor) or not (tensor.is_quantized or _convertible(tensor.dtype)):
        return False
    if tensor.layout is not torch.strided or not tensor.numel():
        return True
    return has_storage(tensor) and tensor.untyped_storage().nbytes() > 0


@cache
def _convertible(dtype: torch.dtype) -> bool:
    """Packed types, such as two 4-bit floats to a byte, have no conversion."""
    if dtype.is_complex:
        return True
    try:
        torch.empty(1, dtype=dtype, device="cpu").float()
    except (RuntimeError, NotImplementedError):
        return False
    return True


def stored_elements(tensor: Tensor) -> tuple[Tensor, tuple[int, ...], int]:
    """A real, strided tensor of the elements; the shape to report; and how many zeros a sparse tensor leaves out."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    shape, size = tuple(tensor.shape), tensor.numel()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.is_complex():
        tensor = tensor.to(torch.complex64) if tensor.dtype is torch.complex32 else tensor
        tensor = torch.where(tensor.isnan(), torch.nan, tensor.abs())
    return tensor.resolve_neg(), shape, size - tensor.numel()


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def widened(tensor: Tensor) -> Tensor:
    """Detached, and at least float32. Never float64 unless it was, since some devices have none."""
    tensor = tensor.detach()
    return tensor if tensor.dtype is torch.float64 or tensor.is_complex() else tensor.float()
