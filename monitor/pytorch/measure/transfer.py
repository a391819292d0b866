"""Brings results from a device to the host without making the host wait."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.measure.layouts import local
from monitor.recording.frame import Scalar
from monitor.recording.readings import Pending, Ready


class _InFlight:
    def __init__(self, tensor: Tensor) -> None:
        backend = torch.get_device_module(tensor.device)
        self._host = tensor.to("cpu", non_blocking=True)
        self._arrived = backend.Event()
        with backend.device(tensor.device):
            self._arrived.record()

    def ready(self) -> bool:
        return self._arrived.query()

    def result(self) -> Any:
        self._arrived.synchronize()
        return self._host.numpy()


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
    """Rows that wait on one device, to leave it in a single copy."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []
        self._sent: Pending | None = None

    def send(self) -> None:
        self._sent = fetch(torch.stack(self.rows))
        self.rows = []

    def ready(self) -> bool:
        return self._sent is not None and self._sent.ready()

    def result(self) -> Any:
        if self._sent is None:
            raise RuntimeError("the page never left its device")
        return self._sent.result()
