"""Moves small arrays between a device and the host without making the host wait."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.measure.layouts import local
from monitor.recording.frame import Scalar
from monitor.recording.readings import Pending, Ready
from monitor.stats.device_summaries import finish


class _InFlight:
    def __init__(self, tensor: Tensor) -> None:
        backend = torch.get_device_module(tensor.device)
        self._host = tensor.to("cpu", non_blocking=True)
        self._event = backend.Event()
        self._has_arrived = False
        with backend.device(tensor.device):
            self._event.record()

    def ready(self) -> bool:
        self._has_arrived = self._has_arrived or self._event.query()
        return self._has_arrived

    def result(self) -> Any:
        if not self.ready():  # an NPU drains all its queues even for an event that is done
            self._event.synchronize()
            self._has_arrived = True
        return self._host.numpy()


def upload(array: Any, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned may wait for the stream, even a non-blocking one."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type in ("cuda", "npu") else tensor).to(device, non_blocking=True)


def fetch(tensor: Tensor) -> Pending:
    """For a tensor of our own that nothing will change."""
    if tensor.is_cpu or not hasattr(torch.get_device_module(tensor.device), "device"):
        return Ready(tensor.cpu().numpy())
    return _InFlight(tensor)


def fetch_scalar(value: Any) -> Scalar:
    if not isinstance(value, Tensor):
        return float(value)
    value = local(value).detach()
    return float(value) if value.is_cpu else fetch(value.to(torch.float32, copy=True))


class DevicePage:
    """Summaries that wait on one device, to leave it in a single copy."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []
        self._sent: Pending | None = None
        self._table: Any = None

    def send(self) -> None:
        self._sent = fetch(torch.stack(self.rows))
        self.rows = []

    def ready(self) -> bool:
        return self._sent is not None and self._sent.ready()

    def result(self) -> Any:
        if self._sent is None:
            raise RuntimeError("the page never left its device")
        if self._table is None:
            self._table = finish(self._sent.result())
        return self._table
