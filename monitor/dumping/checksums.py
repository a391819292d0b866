"""Checksums of a tensor's bytes."""

from __future__ import annotations

import zlib

import numpy as np


def checksum_of(raw: memoryview, mode: str) -> str:
    """`mode` is `md5`, which msprobe computes as a CRC-32, or `xor`."""
    if mode == "md5":
        return f"{zlib.crc32(raw):08x}"
    whole = len(raw) // 8 * 8
    words = np.frombuffer(raw[:whole], "<u8")
    return f"0x{int(np.bitwise_xor.reduce(words)) ^ int.from_bytes(raw[whole:], 'little'):016x}"
