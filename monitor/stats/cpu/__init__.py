"""Fused numba kernels over dense host memory, given by address so that any framework can call them.

Importing this package loads numba. Each kernel is compiled for an element type at first use, and cached on disk.
"""

from monitor.stats.cpu.agreement import sign_agreement, sign_agreements
from monitor.stats.cpu.elements import ELEMENT_TYPES
from monitor.stats.cpu.histogram import count_bins
from monitor.stats.cpu.samples import gather_each
from monitor.stats.cpu.summary import summarise, summarise_each, summary_worker
from monitor.stats.cpu.team import find_openmp

__all__ = [
    "ELEMENT_TYPES",
    "count_bins",
    "find_openmp",
    "gather_each",
    "sign_agreement",
    "sign_agreements",
    "summarise",
    "summarise_each",
    "summary_worker",
]
