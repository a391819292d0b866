"""Copies samples of many tensors into float32 arrays, or takes those copies from what the tensors hold now."""

import triton.language as tl

from monitor.stats.cuda.elements import load_float64
from monitor.stats.cuda.kernel import kernel
from monitor.stats.cuda.work import Work, bounds, extra, find_chunk

_BLOCK = tl.constexpr(1024)


@kernel(warps=4)
def _gather(table: tl.int64, tensors: tl.int64, subtract: tl.int64) -> None:
    tensor, chunk, chunks, address, element_type, size = find_chunk(table, tensors)
    run, runs = extra(table, tensor, 0).to(tl.int32), extra(table, tensor, 1)
    copy = extra(table, tensor, 2).to(tl.pointer_type(tl.float32))
    first, last = bounds(chunk, chunks, size)
    for start in range(first, last, _BLOCK):
        place = (tl.arange(0, _BLOCK) + start).to(tl.int32)
        inside, index = place < last, place.to(tl.int64)
        if runs != 0:
            index = tl.load(runs.to(tl.pointer_type(tl.int64)) + place // run, inside, 0) * run + place % run
        values = load_float64(address, element_type, index, inside).to(tl.float32)
        if subtract != 0:
            values -= tl.load(copy + place, inside, 0)
        tl.store(copy + place, values, inside)


def gather_each(work: Work, subtract: bool) -> None:
    """The table's sizes are the samples'.

    Its extras are a run's length, the address of the runs' int64 indices (0: the whole tensor), and that of the copy.
    """
    _gather(work.programs, work.address, work.tensors, int(subtract))
