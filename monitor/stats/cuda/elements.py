"""Reads elements of each supported type from raw memory. The type is a value, so one launch takes any mix."""

import triton
import triton.language as tl

ELEMENT_TYPES = {name: code for code, name in enumerate(("float32", "bfloat16", "float16", "float64"))}
FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = map(tl.constexpr, ELEMENT_TYPES.values())


@triton.jit
def pointer(address: tl.tensor, element_type: tl.constexpr) -> tl.tensor:
    if element_type == FLOAT32:
        items = address.to(tl.pointer_type(tl.float32))
    elif element_type == BFLOAT16:
        items = address.to(tl.pointer_type(tl.int16))
    elif element_type == FLOAT16:
        items = address.to(tl.pointer_type(tl.float16))
    else:
        items = address.to(tl.pointer_type(tl.float64))
    return items


@triton.jit
def widened(items: tl.tensor) -> tl.tensor:
    """At least float32. bfloat16 is read as integers, since the interpreter has no exact conversion of it."""
    if items.dtype == tl.int16:
        items = (items.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif items.dtype == tl.float16:
        items = items.to(tl.float32)
    return items


@triton.jit
def load_float64(address: tl.tensor, element_type: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """0 where not `inside`."""
    if element_type == FLOAT32:
        values = tl.load(pointer(address, FLOAT32) + index, inside, 0).to(tl.float64)
    elif element_type == BFLOAT16:
        values = widened(tl.load(pointer(address, BFLOAT16) + index, inside, 0)).to(tl.float64)
    elif element_type == FLOAT16:
        values = tl.load(pointer(address, FLOAT16) + index, inside, 0).to(tl.float64)
    else:
        values = tl.load(pointer(address, FLOAT64) + index, inside, 0)
    return values
