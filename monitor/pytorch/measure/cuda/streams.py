"""Streams and copies. Our work is queued where torch's own would be, and no stream is made to wait for another."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

backend: Any = torch.cuda
DEVICE_TYPE = "cuda"
"""Tests name the CPU and a stand-in backend here, to run the kernels in Triton's interpreter."""


def current_stream(device: torch.device) -> Any:
    """None on a device of another type."""
    return backend.current_stream(device) if device.type == DEVICE_TYPE else None


def using(stream: Any) -> AbstractContextManager[Any]:
    return nullcontext() if stream is None else backend.stream(stream)


def is_capturing(device: torch.device) -> bool:
    """A CUDA graph would replay our launches into memory that we have long given back."""
    return device.type == DEVICE_TYPE and backend.is_current_stream_capturing()
