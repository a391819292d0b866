"""The kernels' arguments, from tensors that they take. Importing this loads Triton."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from monitor.pytorch.measure.cuda import streams
from monitor.pytorch.measure.transfer import upload
from monitor.stats import cuda as kernels

ELEMENT_TYPES = {getattr(torch, name): code for name, code in kernels.ELEMENT_TYPES.items()}


def locations(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(Tensor.data_ptr, tensors)), [ELEMENT_TYPES[tensor.dtype] for tensor in tensors]


@contextmanager
def work_on(tensors: Sequence[Tensor], *extras: ArrayLike, sizes: ArrayLike | None = None) -> Iterator[kernels.Work]:
    """Launch inside it. The table may be freed once the launch is queued, since its memory belongs to that stream."""
    device = tensors[0].device
    sizes = list(map(Tensor.numel, tensors)) if sizes is None else sizes
    table, programs = kernels.work_table(*locations(tensors), sizes, *extras)
    with streams.backend.device(device):
        uploaded = upload(table, device)
        yield kernels.Work(uploaded.data_ptr(), len(table), programs)


def divisor(scale: float | Tensor, device: torch.device) -> tuple[kernels.Divisor, Tensor | None]:
    """And the tensor that it points to, which must be held until the launch is queued."""
    if not isinstance(scale, Tensor) or scale.device.type != device.type:
        return kernels.Divisor(float(scale)), None
    scale = scale.to(device, torch.float32, non_blocking=True)
    return kernels.Divisor(address=scale.data_ptr()), scale
