"""Tells of every collective, also those that DDP issues from C++, through a kernel in the dispatcher's path."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from monitor.pytorch.nested import tensors_in
from monitor.recording.patches import Patch, after_wait

_SAME, _SECOND = (0, 0), (1, 0)
_OPERATORS: dict[str, tuple[str, tuple[int | None, int | None]]] = {
    "allreduce_": ("all_reduce", _SAME),
    "allreduce_coalesced_": ("all_reduce", _SAME),
    "broadcast_": ("broadcast", _SAME),
    "reduce_": ("reduce", _SAME),
    "allgather_": ("all_gather", _SECOND),
    "allgather_coalesced_": ("all_gather", _SECOND),
    "_allgather_base_": ("all_gather_into_tensor", _SECOND),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", _SECOND),
    "reduce_scatter_": ("reduce_scatter", _SECOND),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", _SECOND),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", _SECOND),
    "gather_": ("gather", _SECOND),
    "scatter_": ("scatter", _SECOND),
    "alltoall_": ("all_to_all", _SECOND),
    "alltoall_base_": ("all_to_all_single", _SECOND),
    "send": ("send", (0, None)),
    "recv_": ("recv", (None, 0)),
    "recv_any_source_": ("recv", (None, 0)),
}
"""The function that users know, and the arguments that hold the input and the output."""


@dataclass(eq=False)
class Transfer:
    function: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    work: Any = None
    """Its outputs are valid only once this has been waited for. None: they are valid at once."""


class Listener(Protocol):
    """Its methods raise nothing."""

    before: Callable[[Transfer], None]
    issued: Callable[[Transfer], None]
    waited: Callable[[Any], None]


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_installed: list[tuple[Any, Patch]] = []


def listen(listener: Listener) -> None:
    _listeners.add(listener)
    if _installed:
        return
    library = torch.library.Library("c10d", "IMPL")
    for name, (function, places) in _OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            kernel = partial(_kernel, getattr(torch.ops.c10d, name).default, function, places)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    _installed.append((library, after_wait(dist.Work, _waited)))


def stop_listening(listener: Listener) -> None:
    _listeners.discard(listener)
    if _installed and not _listeners:
        library, patch = _installed.pop()
        library._destroy()
        patch.remove()


def _waited(work: Any) -> None:
    for listener in list(_listeners):
        listener.waited(work)


def _kernel(operator: Any, function: str, places: tuple[int | None, ...], keys: Any, *args: Any) -> Any:
    inputs, outputs = ([] if place is None else tensors_in(args[place]) for place in places)
    told = [(listener, Transfer(function, inputs, outputs)) for listener in list(_listeners)]
    for listener, transfer in told:
        listener.before(transfer)
    result = operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)
    for listener, transfer in told:
        transfer.work = result[-1] if isinstance(result, tuple) else result
        listener.issued(transfer)
    return result
