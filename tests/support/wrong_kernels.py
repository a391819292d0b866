"""Kernels that compute wrongly beneath the dump, as a device's would."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Planted(TorchDispatchMode):
    """Replaces one kernel, or only its call number `nth`."""

    def __init__(self, kernel, replacement, nth=None):
        super().__init__()
        self.kernel, self.replacement, self.nth, self.count = kernel, replacement, nth, -1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is self.kernel:
            self.count += 1
            if self.nth in (None, self.count):
                return self.replacement(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def half_sums(func, *operands):
    """Each partial sum of a matrix product is rounded to half precision."""
    *bias, a, b = operands
    half = torch.float16 if a.dtype is torch.float32 else a.dtype
    total = torch.zeros((*a.shape[:-1], b.shape[-1]), dtype=half)
    for k in range(a.shape[-1]):
        total = (total.float() + a[..., k, None].float() * b[..., None, k, :].float()).to(half)
    return sum(bias, total.to(a.dtype))


def short_operands(bits, cut=False):
    """TF32 keeps 10 bits of the fraction."""

    def shortened(tensor):
        fraction, exponent = torch.frexp(tensor)
        return torch.ldexp((torch.trunc if cut else torch.round)(fraction * 2 ** (bits + 1)), exponent - bits - 1)

    return lambda func, *operands: func(*operands[:-2], *map(shortened, operands[-2:]))


def other_gelu(func, *args, approximate="none"):
    return func(*args, approximate="tanh" if approximate == "none" else "none")


def other_axis(func, x, dim, half_to_float):
    return func(x, (dim - 1) % x.dim(), half_to_float)


def scaled(factor):
    def kernel(func, *args, **kwargs):
        result = func(*args, **kwargs)
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    return kernel


def corrupt(change):
    def kernel(func, *args, **kwargs):
        result = func(*args, **kwargs)
        flat = (result[0] if isinstance(result, tuple) else result).detach()
        at = torch.unravel_index(flat.abs().flatten().argsort()[flat.numel() // 2], flat.shape)
        flat[at] = change(flat[at])
        return result

    return kernel
