"""Checksums of a tensor's elements, in their logical order."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from monitor.dumping.checksums import checksum_of


def checksum(tensor: Tensor, mode: str) -> str:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    # Not `numpy()`, after which the user's storage could never be resized.
    raw = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else b""
    return checksum_of(memoryview(raw), mode)
