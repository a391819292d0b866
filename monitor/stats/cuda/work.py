"""How a launch is shared out: a table has a row for each tensor, and each program takes one chunk of one tensor."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import ArrayLike

from monitor.records.table import Ints

TILE = tl.constexpr(4096)
MAX_CHUNKS = tl.constexpr(512)
_MIN_CHUNK = 4 * TILE.value

_COLUMNS = tl.constexpr(8)
_FIRST_PROGRAM, _CHUNKS, _ADDRESS, _ELEMENT_TYPE, _SIZE, _EXTRAS = map(tl.constexpr, range(6))


class Work(NamedTuple):
    """A `work_table` that is on the device."""

    address: int
    tensors: int
    programs: int


class Divisor(NamedTuple):
    """A number, times the float32 at a device address unless that is 0."""

    number: float = 1.0
    address: int = 0


def chunk_count(size: int) -> int:
    """It depends on nothing else, so neither do the results."""
    return min(MAX_CHUNKS.value, -(-size // _MIN_CHUNK))


def work_table(
    addresses: ArrayLike, element_types: ArrayLike, sizes: ArrayLike, *extras: ArrayLike
) -> tuple[Ints, int]:
    """The table, and the number of programs. No size is 0. `extras` are up to three columns for the kernel."""
    chunks = np.array(list(map(chunk_count, np.asarray(sizes).tolist())), np.int64)
    table = np.zeros((len(chunks), _COLUMNS.value), np.int64)
    for place, column in enumerate((np.cumsum(chunks) - chunks, chunks, addresses, element_types, sizes, *extras)):
        table[:, place] = column
    return table, int(chunks.sum())


@triton.jit
def find_chunk(table: tl.tensor, tensors: tl.tensor) -> tuple:
    """This program's tensor, its chunk and the number of chunks, and the tensor's address, element type and size."""
    rows, program = table.to(tl.int64).to(tl.pointer_type(tl.int64)), tl.program_id(0).to(tl.int64)
    tensor, after = program * 0, tensors.to(tl.int64)
    while after - tensor > 1:
        middle = (tensor + after) >> 1
        started = tl.load(rows + middle * _COLUMNS + _FIRST_PROGRAM) <= program
        tensor, after = tl.where(started, middle, tensor), tl.where(started, after, middle)
    row = rows + tensor * _COLUMNS
    chunk, chunks = program - tl.load(row + _FIRST_PROGRAM), tl.load(row + _CHUNKS)
    return tensor, chunk, chunks, tl.load(row + _ADDRESS), tl.load(row + _ELEMENT_TYPE), tl.load(row + _SIZE)


@triton.jit
def extra(table: tl.tensor, tensor: tl.tensor, place: tl.constexpr) -> tl.tensor:
    return tl.load(table.to(tl.int64).to(tl.pointer_type(tl.int64)) + tensor * _COLUMNS + _EXTRAS + place)


@triton.jit
def bounds(chunk: tl.tensor, chunks: tl.tensor, size: tl.tensor) -> tuple:
    """A chunk's range of elements. It starts on a whole tile, and may be empty."""
    length = (size + chunks * TILE - 1) // (chunks * TILE) * TILE
    return tl.minimum(chunk * length, size), tl.minimum(chunk * length + length, size)


@triton.jit
def divisor_value(number_bits: tl.tensor, address: tl.tensor) -> tl.tensor:
    on_device = tl.load(address.to(tl.int64).to(tl.pointer_type(tl.float32)), address != 0, 1.0)
    return number_bits.to(tl.int64).to(tl.float64, bitcast=True) * on_device.to(tl.float64)
