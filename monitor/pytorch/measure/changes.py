"""How tensors change: a copy of each, or of a fixed sample of a large one, is taken from what it later holds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure.meter import Meter, plain_address
from monitor.recording.readings import Reading
from monitor.stats import cpu
from monitor.stats.sampling import UPDATE_EXACT_UP_TO, update_sample


@lru_cache(maxsize=1024)
def _chosen(shape: torch.Size, device: torch.device) -> tuple[int, Tensor]:
    run, indices = update_sample(shape[0], shape.numel())
    return run, torch.from_numpy(indices).to(device, non_blocking=True)


def _sample(values: Tensor) -> Tensor:
    """In at least float32, so that a difference is not rounded."""
    if values.numel() > UPDATE_EXACT_UP_TO:
        run, indices = _chosen(values.shape, values.device)
        values = values.reshape((-1, run) if run > 1 else -1).index_select(0, indices)
    return values if values.itemsize >= 4 else values.float()


def _float32_addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    addresses = [plain_address(tensor) if tensor.dtype is torch.float32 else 0 for tensor in tensors]
    return addresses if addresses and all(addresses) else None


class _Plan:
    """Where the fused kernel reads tensors of these shapes. It keeps the indices alive, having only their addresses."""

    def __init__(self, shapes: tuple[torch.Size, ...]) -> None:
        cpu_device = torch.device("cpu")
        self._samples = [
            _chosen(s, cpu_device) if s.numel() > UPDATE_EXACT_UP_TO else (s.numel(), None) for s in shapes
        ]
        rows = [(run, 1, 0) if runs is None else (run, len(runs), runs.data_ptr()) for run, runs in self._samples]
        self.rows = np.array(rows, np.int64)
        self.sizes = self.rows[:, 0] * self.rows[:, 1]
        self.starts = np.cumsum(self.sizes) - self.sizes


_plan = lru_cache(maxsize=16)(_Plan)


class Snapshot:
    """Call it with gradients off."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._shapes = tuple(tensor.shape for tensor in tensors)
        self._copies: list[Tensor] | None = None
        if addresses := _float32_addresses(tensors):
            self._plan = _plan(self._shapes)
            self._flat = np.empty(self._plan.sizes.sum(), np.float32)
            cpu.gather_each(np.array(addresses), self._plan.rows, self._flat, False)
        else:
            self._copies = [sample.clone() if (sample := _sample(t)) is t else sample for t in tensors]

    def changes(self, meter: Meter) -> tuple[Sequence[Reading | None], list[int]]:
        """A reading of each sample's change, None where the shape changed; and the samples' sizes. Works once."""
        tensors, copies = self._tensors, self._copies
        if copies is None:
            plan, addresses = self._plan, _float32_addresses(tensors)
            if addresses and self._shapes == tuple(tensor.shape for tensor in tensors):
                cpu.gather_each(np.array(addresses), plan.rows, self._flat, True)
                return meter.measure_parts(self._flat, plan.starts, plan.sizes), plan.sizes.tolist()
            copies = list(torch.from_numpy(self._flat).split(plan.sizes.tolist()))
        readings = [
            meter.measure(_sample(now).flatten() - old.flatten().to(now.device)) if now.shape == shape else None
            for now, old, shape in zip(tensors, copies, self._shapes, strict=True)
        ]
        return readings, [old.numel() for old in copies]
