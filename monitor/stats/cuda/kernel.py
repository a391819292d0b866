"""Launches a kernel so that it is compiled once, whatever its arguments."""

import inspect
import struct
from collections.abc import Callable

import triton


class Kernel:
    def __init__(self, function: Callable[..., None], warps: int) -> None:
        # Left alone, Triton compiles again for an integer that is 1 or a multiple of 16.
        self.function = triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))
        self.options = {"num_warps": warps, "enable_fp_fusion": True}

    def __call__(self, programs: int, *arguments: int) -> None:
        self.function[(programs,)](*arguments, **self.options)


def kernel(warps: int) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates a function whose parameters are all `tl.int64`."""
    return lambda function: Kernel(function, warps)


def float_bits(number: float) -> int:
    """Triton would pass a float in 32 bits."""
    return struct.unpack("q", struct.pack("d", number))[0]


INTERPRETED = not isinstance(triton.jit(float_bits), triton.JITFunction)
"""With `TRITON_INTERPRET=1` the kernels run on the host, and can read only its memory."""
