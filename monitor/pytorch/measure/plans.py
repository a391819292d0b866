"""Which elements of a tensor stand for it when its change is measured."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure.transfer import upload
from monitor.stats.sampling import UPDATE_EXACT_UP_TO, update_sample


@lru_cache(maxsize=1024)
def _chosen(shape: torch.Size, device: torch.device) -> tuple[int, Tensor]:
    run, indices = update_sample(shape[0], shape.numel())
    return run, upload(indices, device)


def sample(values: Tensor) -> Tensor:
    """In at least float32, so that a difference is not rounded."""
    if values.numel() > UPDATE_EXACT_UP_TO:
        run, indices = _chosen(values.shape, values.device)
        values = values.reshape((-1, run) if run > 1 else -1).index_select(0, indices)
    return values if values.itemsize >= 4 else values.float()


class Plan:
    """Where a fused kernel reads tensors of these shapes. It keeps the indices alive, having only their addresses."""

    def __init__(self, shapes: tuple[torch.Size, ...], device: torch.device) -> None:
        self._samples = [_chosen(s, device) if s.numel() > UPDATE_EXACT_UP_TO else (s.numel(), None) for s in shapes]
        rows = [(run, 1, 0) if runs is None else (run, len(runs), runs.data_ptr()) for run, runs in self._samples]
        self.rows = np.array(rows, np.int64)
        self.sizes = self.rows[:, 0] * self.rows[:, 1]
        self.starts = np.cumsum(self.sizes) - self.sizes


plan_for = lru_cache(maxsize=64)(Plan)
