"""Keeps the arguments of a replay's calls, and packs those of the one that failed for `torch.load`."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from monitor.dumping.collector import Call
from monitor.pytorch.measure import readable
from monitor.pytorch.nested import map_tensors, tensors_in
from monitor.pytorch.private import tree_map
from monitor.pytorch.replay.moment import MEMORY_BUDGET, Moment, detached, size_of, version_of

MAX_FILE_BYTES = 256 * 2**20
_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)


class CallArguments:
    """Past the budget, the oldest go."""

    def __init__(self) -> None:
        self._calls: dict[str, tuple[Any, list[int], int]] = {}
        self._gradients: dict[str, dict[int, Tensor]] = {}
        self._size = 0

    def keep(self, call: Call, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> None:
        def hold(tensor: Tensor) -> Tensor:
            is_written = any(tensor is other for other in written) and readable(tensor)
            return tensor.detach().clone().requires_grad_(tensor.requires_grad) if is_written else detached(tensor)

        size = sum(map(size_of, tensors_in((args, kwargs))))
        if size <= MEMORY_BUDGET:
            held = map_tensors(hold, (args, kwargs))
            self._calls[call.name] = (held, list(map(version_of, tensors_in(held))), size)
            self._size += size
        while self._size > MEMORY_BUDGET:
            self._size -= self._calls.pop(next(iter(self._calls)))[2]

    def keep_gradient(self, forward: Call, slot: int, gradient: Tensor) -> None:
        if not forward.is_module:
            self._gradients.setdefault(forward.name, {})[slot] = gradient.detach()

    def release_gradients(self, forward_name: str) -> None:
        self._gradients.pop(forward_name, None)

    def release(self) -> None:
        self._calls.clear()
        self._gradients.clear()

    def pack(self, forward_name: str, op: str) -> bytes | None:
        held, versions, _ = self._calls.get(forward_name, (None, None, 0))
        if held is None or list(map(version_of, tensors_in(held))) != versions:
            return None
        gradients = self._gradients.get(forward_name, {})
        return _packed({"op": op, "args": held[0], "kwargs": held[1], "grad_outputs": _as_list(gradients)})


def pack_module(moment: Moment) -> bytes | None:
    gradients = {slot: value for slot, value in moment.gradients.items() if isinstance(value, Tensor)}
    content = {"module": moment.site.name, "args": moment.args, "kwargs": moment.kwargs}
    content |= {"grad_outputs": _as_list(gradients), "rng_state": moment.random.cpu, "autocast": moment.autocast}
    # Not `state_dict()`, whose hooks are the user's code, and may hold a collective.
    module = moment.site.module
    state = {
        **dict(module.named_parameters(remove_duplicate=False)),
        **{
            f"{path}.{name}".lstrip("."): moment.counters.get(child, {}).get(name, buffer)
            for path, child in module.named_modules(remove_duplicate=False)
            for name, buffer in child.named_buffers(recurse=False)
            if name not in child._non_persistent_buffers_set
        },
    }
    return _packed(content | {"state_dict": state}) or _packed(content | {"state_dict": None})


def _as_list(gradients: Mapping[int, Tensor]) -> list[Tensor | None]:
    return [gradients.get(slot) for slot in range(max(gradients, default=-1) + 1)]


def _packed(content: dict[str, Any]) -> bytes | None:
    """Any other object becomes None, so that the file loads with `weights_only`."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor) and readable(value):
            return value.detach().to("cpu", copy=True).as_subclass(Tensor).requires_grad_(value.requires_grad)
        return value if type(value) in _PLAIN else None

    def is_leaf(value: Any) -> bool:
        return type(value) not in (tuple, list, dict)

    if sum(map(size_of, tensors_in(content))) > MAX_FILE_BYTES:
        return None
    file = io.BytesIO()
    torch.save({"format_version": 1, **tree_map(plain, content, is_leaf=is_leaf)}, file)
    return file.getvalue()
