"""Many tensors of the commonest kind, checked together and handed to one call of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monitor.recording.host_meter import worker_for
from monitor.records.table import Ints
from monitor.stats import cpu

PLAIN = frozenset({Tensor, torch.nn.Parameter})
ELEMENT_TYPES = {getattr(torch, name): name for name in cpu.ELEMENT_TYPES}

_IS_CPU, _SHAPE, _DTYPE = map(attrgetter, ("is_cpu", "shape", "dtype"))
_LAYOUTS_KEPT = 16


@cache
def kernel_for(dtype: torch.dtype) -> tuple[int, str]:
    """The address of its summary worker, 0 where it has none, and its name."""
    return worker_for(ELEMENT_TYPES[dtype]) if dtype in ELEMENT_TYPES else 0, str(dtype)


class Layout(NamedTuple):
    shapes: tuple[torch.Size, ...]
    dtypes: list[torch.dtype]
    dtype_names: list[str]
    work: Ints
    """As `summarise_each` takes it, but with no addresses."""


class Batch(NamedTuple):
    """It holds while the tensors are alive and stay as they are."""

    layout: Layout
    work: Ints

    @property
    def addresses(self) -> Ints:
        return self.work[1]


class Batches:
    """Weights, gradients and optimizer state have the same shapes, step after step, so a few layouts serve all."""

    def __init__(self) -> None:
        self._layouts: list[Layout] = []

    def of(self, tensors: Sequence[Tensor]) -> Batch | None:
        """None unless each has a `plain_address`. A test at a time over all of them spares a Python call for each."""
        if not (PLAIN.issuperset(map(type, tensors)) and all(map(_IS_CPU, tensors))):
            return None
        try:
            if not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.is_neg, tensors)):
                return None
            layout = self._layout(tuple(map(_SHAPE, tensors)), list(map(_DTYPE, tensors)))
            work = layout.work.copy()
            work[1] = list(map(Tensor.data_ptr, tensors))
        except RuntimeError:  # sparse, nested or otherwise without an address
            return None
        # With an offset, even a tensor whose memory has been freed has an address.
        if any(map(Tensor.storage_offset, tensors)) and not all(t.untyped_storage().nbytes() for t in tensors):
            return None
        return Batch(layout, work) if work.all() else None

    def _layout(self, shapes: tuple[torch.Size, ...], dtypes: list[torch.dtype]) -> Layout:
        for layout in self._layouts:
            if layout.dtypes == dtypes and layout.shapes == shapes:
                return layout
        workers, names = zip(*map(kernel_for, dtypes), strict=True)
        work = np.array([workers, workers, list(map(torch.Size.numel, shapes))], np.int64)
        self._layouts = [Layout(shapes, dtypes, list(names), work), *self._layouts[: _LAYOUTS_KEPT - 1]]
        return self._layouts[0]
