"""The inner loop of a summary for float32 and bfloat16, written as LLVM vectors.

A loop that LLVM vectorises by itself cannot hold a prefetch. Without one it waits for memory at the start of each page,
since the processor's own prefetcher stops there.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_LANES = 16
_STRIDE = 2 * _LANES
_LINE_BYTES, _AHEAD_BYTES = 64, 2048
_INT, _FLOAT, _LONG = ir.IntType(32), ir.FloatType(), ir.IntType(64)
_INTS, _FLOATS = ir.VectorType(_INT, _LANES), ir.VectorType(_FLOAT, _LANES)
_RESULT = types.Tuple([types.int64, types.int32, types.uint32, types.uint32, types.int32, types.float32, types.float32])


def _all(vector: Any, value: Any) -> Any:
    return ir.Constant(vector, [value] * _LANES)


def _shuffled(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(_INTS, order))


def _folded(builder: Any, combine: Any, vector: Any) -> Any:
    for half in (8, 4, 2, 1):
        vector = combine(vector, _shuffled(builder, vector, [lane ^ half for lane in range(_LANES)]))
    return builder.extract_element(vector, _INT(0))


def _bits(builder: Any, items: Any, index: Any, width: int) -> Any:
    """As float32 has them."""
    place = builder.bitcast(builder.gep(items, [index]), ir.VectorType(ir.IntType(width), _LANES).as_pointer())
    loaded = builder.load(place, align=width // 8)
    return loaded if width == 32 else builder.shl(builder.zext(loaded, _INTS), _all(_INTS, 16))


def _prefetch(builder: Any, items: Any, index: Any, width: int) -> None:
    """It never faults, so it may reach past the tensor."""
    bytes_at = ir.IntType(8).as_pointer()
    prototype = ir.FunctionType(ir.VoidType(), [bytes_at, _INT, _INT, _INT])
    prefetch = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    here = builder.bitcast(builder.gep(items, [index]), bytes_at)
    for offset in range(0, _STRIDE * width // 8, _LINE_BYTES):
        builder.call(prefetch, [builder.gep(here, [_LONG(_AHEAD_BYTES + offset)]), _INT(0), _INT(3), _INT(1)])


@intrinsic
def whole_vectors(_context: Any, items: Any, _start: Any, _stop: Any, _eps_bits: Any) -> Any:
    """Returns where it stopped, and the state of `_fast_block` there. Of other types it takes no element."""
    width = {types.int32: 32, types.uint16: 16}.get(items.dtype)

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer, start, stop, eps_bits = args
        end = builder.sub(stop, builder.urem(builder.sub(stop, start), _LONG(_STRIDE))) if width else start
        eps = _shuffled(builder, builder.insert_element(_all(_INTS, 0), eps_bits, _INT(0)), [0] * _LANES)

        def choice(compare: Any, order: str) -> Any:
            return lambda a, b: builder.select(compare(order, a, b), a, b)

        signed, unsigned = builder.icmp_signed, builder.icmp_unsigned
        combiners = (
            choice(signed, ">"),
            choice(unsigned, ">"),
            choice(unsigned, "<"),
            builder.add,
            *[builder.fadd] * 2,
        )
        firsts = (*(_all(_INTS, first) for first in (-1, 0, -1, 0)), _all(_FLOATS, 0.0), _all(_FLOATS, 0.0))
        state = [cgutils.alloca_once_value(builder, first) for first in firsts]

        def parts(bits: Any) -> tuple[Any, ...]:
            is_zero = signed("<", builder.and_(bits, _all(_INTS, 0x7FFFFFFF)), eps)
            value = builder.bitcast(bits, _FLOATS)
            return bits, bits, bits, builder.zext(is_zero, _INTS), value, builder.fmul(value, value)

        if width:
            with cgutils.for_range_slice(builder, start, end, _LONG(_STRIDE)) as (index, _):
                _prefetch(builder, pointer, index, width)
                pair = [parts(_bits(builder, pointer, at, width)) for at in (index, builder.add(index, _LONG(_LANES)))]
                for place, combine, a, b in zip(state, combiners, *pair, strict=True):
                    builder.store(combine(builder.load(place), combine(a, b)), place)
        found = [_folded(builder, combine, builder.load(at)) for at, combine in zip(state, combiners, strict=True)]
        return context.make_tuple(builder, _RESULT, [end, *found])

    return _RESULT(items, types.int64, types.int64, types.int32), generate
