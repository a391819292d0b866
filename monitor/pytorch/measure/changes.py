"""How tensors change: a copy of each, or of a fixed sample of a large one, is taken from what it later holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure import cuda
from monitor.pytorch.measure.batches import Batch
from monitor.pytorch.measure.meter import Meter
from monitor.pytorch.measure.plans import plan_for, sample
from monitor.recording.readings import Reading
from monitor.records.table import Floats
from monitor.stats import cpu

if TYPE_CHECKING:
    from monitor.pytorch.measure.cuda.samples import Samples

_CPU = torch.device("cpu")


def _for_cuda_kernel(tensors: Sequence[Tensor]) -> dict[torch.device, dict[int, Tensor]]:
    """It samples in the order of memory, and keeps float32."""
    return cuda.by_device(
        t if t.layout is torch.strided and t.is_contiguous() and t.itemsize <= 4 else None for t in tensors
    )


class BatchSnapshot:
    """Of float32 tensors. It needs no operator of torch's."""

    def __init__(self, batch: Batch) -> None:
        self.layout = batch.layout
        self.plan = plan_for(batch.layout.shapes, _CPU)
        self.flat = np.empty(self.plan.sizes.sum(), np.float32)
        cpu.gather_each(batch.addresses, self.plan.rows, self.flat, False)

    @staticmethod
    def takes(batch: Batch) -> bool:
        return set(batch.layout.dtypes) == {torch.float32}

    def changes(self, now: Batch | None, meter: Meter) -> Floats | None:
        """The `TENSOR_OPS` of each sample's change, which works once; None if the tensors are of another layout now."""
        if now is None or now.layout is not self.layout:
            return None
        cpu.gather_each(now.addresses, self.plan.rows, self.flat, True)
        return meter.measure_parts(self.flat, self.plan.starts, self.plan.sizes)


class Snapshot:
    """Call it with gradients off."""

    def __init__(self, tensors: Sequence[Tensor], batch: Batch | None = None) -> None:
        """`batch` is of the same tensors."""
        self.tensors = tensors
        self._shapes = batch.layout.shapes if batch else tuple(tensor.shape for tensor in tensors)
        self.together = BatchSnapshot(batch) if batch and BatchSnapshot.takes(batch) else None
        self._batches: list[tuple[list[int], Samples]] = []
        self._copies: dict[int, Tensor] = {}
        if self.together:
            return
        others = dict(enumerate(tensors))
        for group in _for_cuda_kernel(tensors).values():
            from monitor.pytorch.measure.cuda import samples

            self._batches.append((list(group), samples.Samples([others.pop(place) for place in group])))
        self._copies = {place: copy.clone() if (copy := sample(t)) is t else copy for place, t in others.items()}

    def changes(self, meter: Meter) -> tuple[Sequence[Reading | None], list[int]]:
        """A reading of each sample's change, None where the shape changed; and the samples' sizes. Works once."""
        tensors, copies = self.tensors, self._copies
        same_shapes = self._shapes == tuple(tensor.shape for tensor in tensors)
        if self.together:
            copies = dict(enumerate(torch.from_numpy(self.together.flat).split(self.together.plan.sizes.tolist())))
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
