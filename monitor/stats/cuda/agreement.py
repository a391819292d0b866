"""How far the signs of two tensors agree."""

import triton
import triton.language as tl

from monitor.stats.cuda.elements import load_float64
from monitor.stats.cuda.kernel import kernel
from monitor.stats.cuda.partials import AGREEMENT, Target, open_row, own_partial
from monitor.stats.cuda.work import TILE, Work, bounds, extra, find_chunk


@triton.jit
def _sign(values: tl.tensor) -> tl.tensor:
    return (values > 0).to(tl.int32) - (values < 0).to(tl.int32)


@kernel(warps=8)
def _balance(table: tl.int64, tensors: tl.int64, rows: tl.int64, partials: tl.int64) -> None:
    tensor, chunk, chunks, left, left_type, size = find_chunk(table, tensors)
    right, right_type = extra(table, tensor, 0), extra(table, tensor, 1)
    first, last = bounds(chunk, chunks, size)
    balance, out = tl.full([TILE], 0, tl.int32), own_partial(partials)
    for start in range(first, last, TILE):
        index = tl.arange(0, TILE).to(tl.int64) + start
        signs = _sign(load_float64(left, left_type, index, index < last))
        balance += signs * _sign(load_float64(right, right_type, index, index < last))
    tl.store(out + 2, tl.sum(balance, 0).to(tl.float64))
    if chunk == 0:
        open_row(rows, tensor, out, chunks, size, tl.full([], 1, tl.float64), AGREEMENT)


def sign_balances(work: Work, target: Target) -> None:
    """Opens a row for each pair, to describe the one number (mean(sign a * sign b) + 1) / 2. The sign of NaN is 0.

    The table's extras are the address and the element type of the second tensor, which has the first one's layout.
    """
    _balance(work.programs, work.address, work.tensors, *target)
