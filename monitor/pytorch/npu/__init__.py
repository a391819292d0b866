"""What only an Ascend NPU needs. `torch_npu` is never imported: it registers `torch.npu` and `torch.ops.npu` itself."""

from __future__ import annotations

from typing import Any

import torch


def backend() -> Any:
    """`torch.npu`, or None."""
    return getattr(torch, "npu", None)
