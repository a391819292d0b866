"""Fused Triton kernels over dense device memory, given by address so that any framework can call them.

Importing this package loads Triton. A call queues one launch on the current stream of the current device, and
neither allocates nor waits. Every argument is an unspecialised int64, so each kernel is compiled once.
"""

from monitor.stats.cuda.agreement import sign_balances
from monitor.stats.cuda.elements import ELEMENT_TYPES
from monitor.stats.cuda.histogram import HISTOGRAM_WIDTH, count_bins
from monitor.stats.cuda.kernel import INTERPRETED
from monitor.stats.cuda.partials import PARTIAL_BYTES, Target, combine
from monitor.stats.cuda.samples import gather_each
from monitor.stats.cuda.summary import summarise, summarise_each
from monitor.stats.cuda.work import Divisor, Work, chunk_count, work_table

__all__ = [
    "ELEMENT_TYPES",
    "HISTOGRAM_WIDTH",
    "INTERPRETED",
    "PARTIAL_BYTES",
    "Divisor",
    "Target",
    "Work",
    "chunk_count",
    "combine",
    "count_bins",
    "gather_each",
    "sign_balances",
    "summarise",
    "summarise_each",
    "work_table",
]
