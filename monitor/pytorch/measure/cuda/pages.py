"""The pages that the kernels of one stream write into. Importing this loads Triton."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.measure.cuda import streams
from monitor.pytorch.measure.cuda.launches import ELEMENT_TYPES, divisor, locations, work_on
from monitor.pytorch.measure.transfer import fetch
from monitor.recording.readings import Derived, Pending
from monitor.records.histogram import LAST_BIN
from monitor.records.kinds import TENSOR_OPS
from monitor.stats import cuda as kernels

ROWS = 2**14
HISTOGRAMS = 2**8
PARTIALS = 2**16
"""A page grows past these only to hold one launch."""


class _Page:
    """Rows on a device, which leave it in one copy."""

    def __init__(self, values: Tensor) -> None:
        self._values: Tensor | None = values
        self._start, self._row_bytes = values.data_ptr(), values.stride(0) * values.itemsize
        self._sent: Pending | None = None
        self.capacity, self.used = len(values), 0

    def address(self, row: int) -> int:
        return self._start + row * self._row_bytes

    def send(self) -> None:
        if self._values is not None:
            self._sent, self._values = fetch(self._values[: self.used]), None

    def ready(self) -> bool:
        return self._sent is not None and self._sent.ready()

    def result(self) -> Any:
        if self._sent is None:
            raise RuntimeError("the page never left its device")
        return self._sent.result()


def _bins(row: int, page: Any) -> Any:
    return page[row, : 2 * LAST_BIN + 1]


class StreamPages:
    """Make and call it with one stream current. The stream's order is then all that its memory needs.

    A row counts as used only once its launch is queued: combining one that was never opened would read anywhere.
    """

    def __init__(self, device: torch.device, eps: float) -> None:
        self._device, self._eps = device, eps
        self._rows: _Page | None = None
        self._counts: _Page | None = None
        self._partials: _Page | None = None
        self._combined = 0

    def summarise(self, tensor: Tensor, scale: float | Tensor) -> tuple[Pending, int]:
        size, (by, _held) = tensor.numel(), divisor(scale, self._device)
        programs = kernels.chunk_count(size)
        with streams.backend.device(self._device):
            target = self._make_room(1, programs)
            kernels.summarise(tensor.data_ptr(), ELEMENT_TYPES[tensor.dtype], size, self._eps, by, target)
        return self._use(1, programs)

    def summarise_each(self, tensors: Sequence[Tensor], scale: float | Tensor) -> tuple[Pending, int]:
        """The page, and the first of the tensors' rows."""
        by, _held = divisor(scale, self._device)
        with work_on(tensors) as work:
            kernels.summarise_each(work, self._eps, by, self._make_room(work.tensors, work.programs))
        return self._use(work.tensors, work.programs)

    def sign_agreements(self, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> tuple[Pending, int]:
        with work_on(lefts, *locations(rights)) as work:
            kernels.sign_balances(work, self._make_room(work.tensors, work.programs))
        return self._use(work.tensors, work.programs)

    def count_bins(self, tensors: Sequence[Tensor], scale: float | Tensor) -> list[Pending]:
        page, (by, _held) = self._counts, divisor(scale, self._device)
        if page is None or page.used + len(tensors) > page.capacity:
            self._send_counts()
            shape = max(HISTOGRAMS, len(tensors)), kernels.HISTOGRAM_WIDTH
            page = self._counts = _Page(torch.zeros(shape, dtype=torch.int64, device=self._device))
        first, page.used = page.used, page.used + len(tensors)
        with work_on(tensors) as work:
            kernels.count_bins(work, by, page.address(first))
        return [Derived(partial(_bins, row), page) for row in range(first, page.used)]

    def send(self) -> None:
        self._send_rows()
        self._send_counts()

    def _new_page(self, rows: int) -> _Page:
        return _Page(torch.empty((rows, len(TENSOR_OPS)), dtype=torch.float64, device=self._device))

    def _make_room(self, rows: int, partials: int) -> kernels.Target:
        if self._rows is None or self._rows.used + rows > self._rows.capacity:
            self._send_rows()
            self._rows = self._new_page(max(ROWS, rows))
        if self._partials is None or self._partials.used + partials > self._partials.capacity:
            self._combine()
            self._partials = self._new_page(max(PARTIALS, partials))
        return kernels.Target(self._rows.address(self._rows.used), self._partials.address(self._partials.used))

    def _use(self, rows: int, partials: int) -> tuple[Pending, int]:
        assert self._rows is not None and self._partials is not None
        self._partials.used += partials
        self._rows.used += rows
        return self._rows, self._rows.used - rows

    def _combine(self) -> None:
        if self._rows is not None and self._combined < self._rows.used:
            with streams.backend.device(self._device):
                kernels.combine(self._rows.address(self._combined), self._rows.used - self._combined, self._eps)
            self._combined = self._rows.used

    def _send_rows(self) -> None:
        if self._rows is not None:
            self._combine()
            self._rows.send()
            self._rows, self._combined = None, 0

    def _send_counts(self) -> None:
        if self._counts is not None:
            self._counts.send()
            self._counts = None
