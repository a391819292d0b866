"""Reads a tensor once, with the best kernel for its device, into a row of the step's buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor.pytorch.measure import cuda, portable
from monitor.pytorch.measure.batches import ELEMENT_TYPES, PLAIN, Batch, Batches, kernel_for
from monitor.pytorch.measure.device_rows import DeviceRows
from monitor.pytorch.measure.layouts import is_dense, local, readable, stored_elements
from monitor.pytorch.measure.transfer import fetch
from monitor.recording.host_meter import HostMeter
from monitor.recording.readings import EMPTY_TENSOR, Derived, Pending, Reading, Ready, many, one
from monitor.records.histogram import LAST_BIN
from monitor.records.table import Floats
from monitor.stats import cpu

Scale = float | Tensor
"""A loss scale. On an accelerator it stays a tensor, since reading it would synchronise."""

_STRIDED = torch.strided
_OPENMP = cpu.find_openmp(torch._C.__file__)
_dtype_text = cache(str)


def plain_address(tensor: Tensor) -> int:
    """Where the elements of the commonest kind of tensor lie, in order and ready for the fused kernels; else 0."""
    plain = (
        type(tensor) in PLAIN
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.dtype in ELEMENT_TYPES
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.numel()
        and (not tensor.storage_offset() or tensor.untyped_storage().nbytes())  # its memory may have been freed
    )
    return tensor.data_ptr() if plain else 0


def _for_cpu_kernels(values: Tensor) -> Tensor | None:
    """The elements as the fused kernels take them, or None where that needs too large a copy."""
    if not values.is_cpu:
        return None
    if values.dtype in ELEMENT_TYPES and is_dense(values) and values.data_ptr():
        return values
    if values.numel() > portable.PIECE:
        return None
    exact = values.dtype if values.dtype in ELEMENT_TYPES else torch.float32 if values.itemsize < 4 else torch.float64
    return values.to(exact, memory_format=torch.contiguous_format, copy=True)


def _for_cuda_kernels(values: Tensor) -> Tensor | None:
    """As `_for_cpu_kernels`."""
    if cuda.takes(values):
        return values
    if values.numel() > portable.PIECE or not cuda.serves(values.device):
        return None
    copy = values.to(cuda.wanted_dtype(values), memory_format=torch.contiguous_format, copy=True)
    return copy if cuda.takes(copy) else None


def _with_implicit_zeros(row: int, stored: int, implicit: int, eps: float, page: Any) -> Any:
    norm, low, high, mean, zeros, nans, infs = np.ma.getdata(page)[row].tolist()
    size = stored + implicit
    zeros = (zeros * stored + implicit * (eps > 0)) / size
    return np.array([[norm, np.minimum(low, 0), np.maximum(high, 0), mean * stored / size, zeros, nans, infs]])


def _with_more_zeros(implicit: int, counts: Any) -> Any:
    return counts + implicit * (np.arange(len(counts)) == LAST_BIN)


class Meter(HostMeter):
    def __init__(self, eps: float, on_unreadable: Callable[[Tensor], None]) -> None:
        super().__init__(eps, _OPENMP, torch.get_num_threads, "torch.float32")
        self._on_unreadable = on_unreadable
        self._on_devices = DeviceRows(eps)
        self._batches = Batches()

    def measure(self, tensor: Tensor, scale: Scale = 1.0) -> Reading | None:
        """The `TENSOR_OPS` of `tensor / scale`; None for a tensor whose elements cannot be read."""
        if address := plain_address(tensor):
            worker, dtype = kernel_for(tensor.dtype)
            page, row = self._summarise(worker, address, tensor.numel(), scale)
            return one(Reading, (page, row, tensor.shape, dtype))
        self._note_unknown()
        return self._measure_any(tensor, scale)

    def batch(self, tensors: Sequence[Tensor]) -> Batch | None:
        """Where all the tensors are of the commonest kind."""
        return self._batches.of(tensors) if tensors and plain_address(tensors[0]) else None

    def measure_batch(self, batch: Batch) -> Floats:
        """A row of `TENSOR_OPS` for each tensor."""
        return self._summarise_each(batch.work, 1.0).values

    def agreement_of_batches(self, left: Batch, right: Batch) -> Floats | None:
        """As `sign_agreement`, with a row for each pair; None unless they match, and have one dtype."""
        if left.layout is not right.layout or len(dtypes := set(left.layout.dtypes)) > 1:
            return None
        pairs = left.addresses, right.addresses, left.work[2]
        return self.constants(cpu.sign_agreements(ELEMENT_TYPES[dtypes.pop()], _OPENMP, self._threads(), *pairs))

    def measure_each(self, tensors: Sequence[Tensor], scale: Scale = 1.0) -> Sequence[Reading | None]:
        """As `measure`, in one call of the kernel where all the tensors are of the commonest kind, or on CUDA."""
        if (batch := self.batch(tensors)) is None:
            self._note_unknown()
            return self._measure_mixed(tensors, scale)
        page = self._summarise_each(batch.work, scale)
        return many(Reading, repeat(page), count(), batch.layout.shapes, batch.layout.dtype_names)

    def count_bins(self, tensor: Tensor, scale: Scale = 1.0) -> Pending:
        """For a tensor that `measure` could read."""
        values, _, implicit = stored_elements(local(tensor))
        counts: Pending
        if not values.numel():
            counts = Ready(np.zeros(2 * LAST_BIN + 1, np.int64))
        elif (dense := _for_cpu_kernels(values)) is not None:
            element_type, threads = ELEMENT_TYPES[dense.dtype], torch.get_num_threads()
            counts = Ready(
                cpu.count_bins(element_type, _OPENMP, threads, dense.data_ptr(), dense.numel(), float(scale))
            )
        elif (dense := _for_cuda_kernels(values)) is not None:
            with self._on_devices.kernels(dense.device) as kernels:
                (counts,) = kernels.count_bins([dense], scale)
        else:
            counts = fetch(portable.count_bins(values, _on(values.device, scale)))
        return Derived(partial(_with_more_zeros, implicit), counts) if implicit else counts

    def count_bins_each(self, tensors: Sequence[Tensor | None], scale: Scale = 1.0) -> list[Pending | None]:
        """As `count_bins`, in one launch for each CUDA device. None gives None."""
        found: dict[int, Pending] = {}
        for device, group in cuda.by_device(None if t is None else local(t) for t in tensors).items():
            with self._on_devices.kernels(device) as kernels:
                found.update(zip(group, kernels.count_bins(list(group.values()), scale), strict=True))
        return [None if t is None else found.get(place) or self.count_bins(t, scale) for place, t in enumerate(tensors)]

    def sign_agreement(self, left: Tensor, right: Tensor) -> Reading | None:
        if left.shape != right.shape:
            return None
        addresses = plain_address(left), plain_address(right)
        if all(addresses) and left.dtype is right.dtype:
            element_type, threads = ELEMENT_TYPES[left.dtype], torch.get_num_threads()
            return self.constant(cpu.sign_agreement(element_type, _OPENMP, threads, *addresses, left.numel()))
        if _is_cuda_pair(left, right):
            return self._cuda_agreements([left], [right])[0]
        if not (readable(left) and readable(right) and left.numel()) or cuda.is_capturing(left.device):
            return None
        left, right = _real_and_strided(left), _real_and_strided(right)
        return self.measure(portable.sign_agreement(left, right.to(left.device)).float())

    def sign_agreement_each(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Reading | None]:
        """As `sign_agreement`, in one launch for each CUDA device."""
        groups: dict[torch.device, dict[int, tuple[Tensor, Tensor]]] = {}
        for place, (left, right) in enumerate(pairs):
            if _is_cuda_pair(left, right):
                groups.setdefault(left.device, {})[place] = left, right
        found: dict[int, Reading] = {}
        for group in groups.values():
            found.update(zip(group, self._cuda_agreements(*zip(*group.values(), strict=True)), strict=True))
        return [found.get(place) or self.sign_agreement(*pair) for place, pair in enumerate(pairs)]

    def send(self) -> None:
        """Starts the copy of all that was measured on devices. A full page is sent by itself."""
        self._on_devices.send()

    def _measure_mixed(self, tensors: Sequence[Tensor], scale: Scale) -> list[Reading | None]:
        found: dict[int, Reading] = {}
        for device, group in cuda.by_device(map(local, tensors)).items():
            with self._on_devices.kernels(device) as kernels:
                page, first = kernels.summarise_each(list(group.values()), scale)
            for row, (place, tensor) in enumerate(group.items(), first):
                found[place] = Reading(page, row, tensor.shape, _dtype_text(tensor.dtype))
        return [found.get(place) or self.measure(tensor, scale) for place, tensor in enumerate(tensors)]

    def _cuda_agreements(self, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> list[Reading]:
        with self._on_devices.kernels(lefts[0].device) as kernels:
            page, first = kernels.sign_agreements(lefts, rights)
        return [Reading(page, first + place, (), "torch.float32") for place in range(len(lefts))]

    def _summarise_on_cuda(self, tensor: Tensor, scale: Scale) -> tuple[Pending, int]:
        with self._on_devices.kernels(tensor.device) as kernels:
            return kernels.summarise(tensor, scale)

    def _measure_any(self, tensor: Tensor, scale: Scale) -> Reading | None:
        tensor = local(tensor)
        if cuda.takes(tensor):
            return Reading(*self._summarise_on_cuda(tensor, scale), tensor.shape, _dtype_text(tensor.dtype))
        if not readable(tensor) or cuda.is_capturing(tensor.device):
            self._on_unreadable(tensor)
            return None
        values, shape, implicit = stored_elements(tensor)
        source: Pending
        if not values.numel():
            source, row = EMPTY_TENSOR, 0
        elif (dense := _for_cpu_kernels(values)) is not None:
            source, row = self._summarise(kernel_for(dense.dtype)[0], dense.data_ptr(), dense.numel(), scale)
        elif (dense := _for_cuda_kernels(values)) is not None:
            source, row = self._summarise_on_cuda(dense, scale)
        else:
            source, row = self._on_devices.add(portable.summarise(values, self._eps, _on(values.device, scale)))
        if implicit:
            stored = math.prod(shape) - implicit
            source, row = Derived(partial(_with_implicit_zeros, row, stored, implicit, self._eps), source), 0
        return Reading(source, row, shape, _dtype_text(tensor.dtype))


def _on(device: torch.device, scale: Scale) -> Scale:
    return scale.to(device, non_blocking=device.type != "cpu") if isinstance(scale, Tensor) else scale


def _is_cuda_pair(left: Tensor, right: Tensor) -> bool:
    """Whether the kernels take both, with matching elements at matching places."""
    if not (cuda.takes(left) and cuda.takes(right) and left.device == right.device and left.shape == right.shape):
        return False
    return left.stride() == right.stride() or (left.is_contiguous() and right.is_contiguous())


def _real_and_strided(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor
