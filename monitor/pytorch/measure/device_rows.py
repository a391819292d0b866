"""What waits on devices until it is sent. Each stream has its own pages, so that none reads what another wrote."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from monitor.pytorch.measure import cuda
from monitor.pytorch.measure.transfer import DevicePage
from monitor.recording.readings import PAGE_ROWS

if TYPE_CHECKING:
    from monitor.pytorch.measure.cuda.pages import StreamPages

_Place = tuple[torch.device, Any]


class DeviceRows:
    def __init__(self, eps: float) -> None:
        self._eps = eps
        self._portable: dict[_Place, DevicePage] = {}
        self._fused: dict[_Place, StreamPages] = {}
        self._lock = threading.RLock()

    def add(self, summary: Tensor) -> tuple[DevicePage, int]:
        """A row from the portable path."""
        place = summary.device, cuda.current_stream(summary.device)
        with self._lock:
            page = self._portable.setdefault(place, DevicePage())
            row = len(page.rows)
            page.rows.append(summary)
            if row + 1 == PAGE_ROWS:
                self._portable.pop(place).send()
        return page, row

    @contextmanager
    def kernels(self, device: torch.device) -> Iterator[StreamPages]:
        """For a device that they serve. A launch lets go of the GIL, hence the lock."""
        place = device, cuda.current_stream(device)
        with self._lock:
            if place not in self._fused:
                from monitor.pytorch.measure.cuda import pages

                self._fused[place] = pages.StreamPages(device, self._eps)
            yield self._fused[place]

    def send(self) -> None:
        if not (self._fused or self._portable):
            return
        with self._lock:
            for waiting in (self._fused, self._portable):
                for device, stream in [place for place in waiting if not cuda.is_capturing(place[0])]:
                    with cuda.using(stream):
                        waiting.pop((device, stream)).send()
