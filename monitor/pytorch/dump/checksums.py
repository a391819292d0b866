"""Checksums of a tensor's elements, in their logical order."""

from __future__ import annotations

import ctypes
import zlib

import numpy as np
import torch
from torch import Tensor


def checksum(tensor: Tensor, mode: str) -> str:
    """`mode` is `md5`, which msprobe computes as a CRC-32, or `xor`."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    # Not `numpy()`, after which the user's storage could never be resized.
    raw = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else b""
    return f"{zlib.crc32(raw):08x}" if mode == "md5" else _xor(memoryview(raw))


def _xor(raw: memoryview) -> str:
    whole = len(raw) // 8 * 8
    words = np.frombuffer(raw[:whole], "<u8")
    return f"0x{int(np.bitwise_xor.reduce(words)) ^ int.from_bytes(raw[whole:], 'little'):016x}"
