"""Which devices and tensors the kernels take. All others go the portable way."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from monitor.messages import logger
from monitor.pytorch.measure.cuda import streams
from monitor.pytorch.measure.layouts import is_dense
from monitor.pytorch.private import has_storage

_PLAIN = (Tensor, torch.nn.Parameter)
_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}

_verdicts: dict[torch.device, bool] = {}
_reasons: set[str] = set()
_checking = threading.Lock()


def serves(device: torch.device) -> bool:
    """The first call for a device compiles the kernels and waits for their check."""
    if device.type != streams.DEVICE_TYPE or streams.is_capturing(device):
        return False
    if device not in _verdicts:
        with _checking:  # autograd has a thread for each device
            if device not in _verdicts:
                _verdicts[device] = os.environ.get("TRAINERMON_TRITON") != "0" and _passes(device)
    return _verdicts[device]


def _passes(device: torch.device) -> bool:
    try:
        from monitor.pytorch.measure.cuda.check import check

        check(device)
    except Exception as error:
        if (reason := _reason(error)) not in _reasons:
            _reasons.add(reason)
            logger.warning("The Triton kernels are not used on %s; slower torch operators are. %s", device, reason)
        logger.debug("The fault in the Triton kernels:", exc_info=error)
        return False
    return True


def _reason(error: BaseException) -> str:
    """Triton wraps the cause in errors that only quote the source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def takes(tensor: Tensor) -> bool:
    """Whether the kernels can read the tensor where it lies."""
    return (
        type(tensor) in _PLAIN
        and tensor.device.type == streams.DEVICE_TYPE
        and tensor.layout is torch.strided
        and tensor.dtype in _DTYPES
        and not tensor.is_nested
        and (tensor.is_contiguous() or is_dense(tensor))
        and not tensor.is_neg()
        and _is_in_memory(tensor)
        and serves(tensor.device)
    )


def _is_in_memory(tensor: Tensor) -> bool:
    """FSDP frees a storage under its views. A read past the end would be fatal to the whole process."""
    if not (tensor.numel() and has_storage(tensor) and tensor.data_ptr()):
        return False
    return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def by_device(tensors: Iterable[Tensor | None]) -> dict[torch.device, dict[int, Tensor]]:
    """Those that the kernels take, each under its place among all."""
    groups: dict[torch.device, dict[int, Tensor]] = {}
    for place, tensor in enumerate(tensors):
        if tensor is not None and takes(tensor):
            groups.setdefault(tensor.device, {})[place] = tensor
    return groups


def wanted_dtype(tensor: Tensor) -> torch.dtype:
    """One that the kernels take and that holds the elements."""
    return tensor.dtype if tensor.dtype in _DTYPES else torch.float32 if tensor.itemsize < 4 else torch.float64
