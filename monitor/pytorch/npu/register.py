"""The overflow register, which stays set until it is cleared.

We only read it. The GradScaler decides by it whether to skip a step, so we must neither clear it nor set it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monitor.pytorch.npu import backend


def saturates() -> bool:
    """Whether an overflow gives the largest finite number, and NaN gives 0. To ask starts the device."""
    return not backend().utils.is_support_inf_nan()


def is_in_use() -> bool:
    is_forced = getattr(backend().utils, "is_force_overflow_check", bool)  # not in older releases
    return saturates() or is_forced()


def read(device: torch.device) -> Tensor:
    """1 if it is set, else 0. `get_npu_overflow_flag` would wait for the device."""
    # Older chips write into the argument, and newer ones return integers.
    status = torch.ops.npu.npu_get_float_status(torch.zeros(8, dtype=torch.float32, device=device))
    return (status[0] != 0).float()
