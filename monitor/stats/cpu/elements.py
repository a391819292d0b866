"""Reads one element of each supported type from raw memory, in a form that LLVM vectorises."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

ELEMENT_TYPES = {
    "float32": types.int32,
    "bfloat16": types.uint16,
    "float16": types.int16,
    "bool": types.uint8,
    "uint8": types.uint8,
    "float64": types.float64,
    "int64": types.int64,
}
"""The machine type through which each is read. numba has no 16-bit floats, so the type also tells them apart."""


@intrinsic
def pointer(_context: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), generate


def float32_bits(item: Any) -> Any:
    """The bits, as int32, of the float32 that equals an element of at most 32 bits."""


def as_float64(item: Any) -> Any:
    """The value of any element."""


def as_float(item: Any) -> Any:
    """The value of any element, as float32 where that is exact, since twice as many fit in a vector."""


def _half_bits_by_hand(item: Any) -> Any:
    magnitude = np.int32(item & 0x7FFF)
    normal = np.int32((magnitude << 13) + (224 << 23 if magnitude >= 0x7C00 else 112 << 23))
    subnormal = np.float32(np.float32(magnitude) * np.float32(2.0**-24)).view(np.int32)
    return np.int32((subnormal if magnitude < 0x0400 else normal) | (np.int32(item) & -0x80000000))


@intrinsic
def _half_bits(_context: Any, item: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        # On other processors LLVM's conversion calls a runtime library that numba does not link.
        if "+f16c" not in features and not triple.startswith(("aarch64", "arm64")):
            return context.compile_internal(builder, _half_bits_by_hand, signature, args)
        return builder.bitcast(builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType()), ir.IntType(32))

    return types.int32(item), generate


@overload(float32_bits)
def _float32_bits(item: Any) -> Any:
    def byte_bits(item: Any) -> Any:
        return np.float32(item).view(np.int32)

    def brain_float_bits(item: Any) -> Any:
        return np.int32(np.int32(item) << 16)

    def half_bits(item: Any) -> Any:
        return _half_bits(item)

    def own_bits(item: Any) -> Any:
        return item

    by_type = {types.int32: own_bits, types.uint16: brain_float_bits, types.int16: half_bits, types.uint8: byte_bits}
    return by_type.get(item)


@overload(as_float)
def _as_float(item: Any) -> Any:
    def wide(item: Any) -> Any:
        return np.float64(item)

    def narrow(item: Any) -> Any:
        return np.int32(float32_bits(item)).view(np.float32)

    return wide if item.bitwidth == 64 else narrow


@overload(as_float64)
def _as_float64(item: Any) -> Any:
    def widened(item: Any) -> Any:
        return np.float64(as_float(item))

    return widened
