"""Copies of the samples of many tensors on one device, in one launch. Importing this loads Triton."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from monitor.pytorch.measure.cuda.launches import work_on
from monitor.pytorch.measure.plans import plan_for
from monitor.stats import cuda as kernels


class Samples:
    """Of contiguous tensors that the kernels take. They are kept as float32."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.device = tensors[0].device
        self._plan = plan_for(tuple(tensor.shape for tensor in tensors), self.device)
        self._flat = torch.empty(int(self._plan.sizes.sum()), dtype=torch.float32, device=self.device)
        self._gather(tensors, subtract=False)

    def subtract_from(self, tensors: Sequence[Tensor]) -> None:
        """Turns the copies into changes. The tensors have the first ones' shapes and device."""
        self._gather(tensors, subtract=True)

    def parts(self) -> Sequence[Tensor]:
        return self._flat.split(self._plan.sizes.tolist())

    def _gather(self, tensors: Sequence[Tensor], *, subtract: bool) -> None:
        plan = self._plan
        copies = self._flat.data_ptr() + 4 * plan.starts
        with work_on(tensors, plan.rows[:, 0], plan.rows[:, 2], copies, sizes=plan.sizes) as work:
            kernels.gather_each(work, subtract)
