"""Streams and copies. Our work is queued where torch's own would be, and no stream is made to wait for another."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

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


def upload(array: Any, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the stream. torch keeps a pinned block until its copy is done."""
    host = torch.from_numpy(array)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
