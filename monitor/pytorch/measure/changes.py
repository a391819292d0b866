"""How tensors change: a copy of each, or of a fixed sample of a large one, is taken from what it later holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure import cuda
from monitor.pytorch.measure.meter import Meter, plain_address
from monitor.pytorch.measure.plans import plan_for, sample
from monitor.recording.readings import Reading
from monitor.stats import cpu

if TYPE_CHECKING:
    from monitor.pytorch.measure.cuda.samples import Samples

_CPU = torch.device("cpu")


def _float32_addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    addresses = [plain_address(tensor) if tensor.dtype is torch.float32 else 0 for tensor in tensors]
    return addresses if addresses and all(addresses) else None


def _for_cuda_kernel(tensors: Sequence[Tensor]) -> dict[torch.device, dict[int, Tensor]]:
    """It samples in the order of memory, and keeps float32."""
    return cuda.by_device(
        t if t.layout is torch.strided and t.is_contiguous() and t.itemsize <= 4 else None for t in tensors
    )


class Snapshot:
    """Call it with gradients off."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._shapes = tuple(tensor.shape for tensor in tensors)
        self._flat: np.ndarray | None = None
        self._batches: list[tuple[list[int], Samples]] = []
        self._copies: dict[int, Tensor] = {}
        if addresses := _float32_addresses(tensors):
            self._plan = plan_for(self._shapes, _CPU)
            self._flat = np.empty(self._plan.sizes.sum(), np.float32)
            cpu.gather_each(np.array(addresses), self._plan.rows, self._flat, False)
            return
        others = dict(enumerate(tensors))
        for group in _for_cuda_kernel(tensors).values():
            from monitor.pytorch.measure.cuda import samples

            self._batches.append((list(group), samples.Samples([others.pop(place) for place in group])))
        self._copies = {place: copy.clone() if (copy := sample(t)) is t else copy for place, t in others.items()}

    def changes(self, meter: Meter) -> tuple[Sequence[Reading | None], list[int]]:
        """A reading of each sample's change, None where the shape changed; and the samples' sizes. Works once."""
        tensors, copies = self._tensors, self._copies
        same_shapes = self._shapes == tuple(tensor.shape for tensor in tensors)
        if self._flat is not None:
            plan, addresses = self._plan, _float32_addresses(tensors)
            if addresses and same_shapes:
                cpu.gather_each(np.array(addresses), plan.rows, self._flat, True)
                return meter.measure_parts(self._flat, plan.starts, plan.sizes), plan.sizes.tolist()
            copies = dict(enumerate(torch.from_numpy(self._flat).split(plan.sizes.tolist())))
        readings: list[Reading | None] = [None] * len(tensors)
        sizes = [0] * len(tensors)
        for places, samples in self._batches:
            now, parts = [tensors[place] for place in places], samples.parts()
            if same_shapes and len(_for_cuda_kernel(now).get(samples.device, ())) == len(now):
                samples.subtract_from(now)
                for place, part, reading in zip(places, parts, meter.measure_each(parts), strict=True):
                    readings[place], sizes[place] = reading, part.numel()
            else:
                copies.update(zip(places, parts, strict=True))
        for place, old in copies.items():
            tensor, sizes[place] = tensors[place], old.numel()
            if tensor.shape == self._shapes[place]:
                readings[place] = meter.measure(sample(tensor).flatten() - old.flatten().to(tensor.device))
        return readings, sizes
