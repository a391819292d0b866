"""Lets a module run without a trace: for the time, it and its children hold copies of all that they own."""

from __future__ import annotations

import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monitor.pytorch.hooks import drop_our_hooks
from monitor.pytorch.measure import readable
from monitor.pytorch.modes import put_modes, take_modes
from monitor.pytorch.replay.guard import Abort, Guard
from monitor.pytorch.replay.moment import MEMORY_BUDGET, Moment, random_state, set_random_state, size_of

MAX_DEPTH = 5
MAX_ITEMS = 10_000
_SHARDING_MARKS = ("_is_fsdp_managed_module", "_fsdp_wrapped_module", "_get_fsdp_state")


class _Copier:
    """Tensors past the budget share their memory with the real ones, and the guard lets nothing write to those."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._room = MEMORY_BUDGET
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._copies:
            if depth > MAX_DEPTH and not isinstance(value, Tensor):
                return value
            self._copies[id(value)] = (value, self._make(value, depth + 1))
        return self._copies[id(value)][1]

    def _make(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._stand_in(value)
        if kind in (list, dict, set, deque) and (kind in (set, deque) or len(value) > MAX_ITEMS):
            return copy.copy(value)
        if kind in (list, tuple):
            return kind(self.copy(item, depth) for item in value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self.copy(item, depth) for item in value)
        if kind in (dict, OrderedDict, defaultdict):
            twin: Any = defaultdict(value.default_factory) if kind is defaultdict else kind()
            twin.update((key, self.copy(item, depth)) for key, item in value.items())
            return twin
        if _is_plain_object(value):
            twin = object.__new__(kind)
            vars(twin).update(self._make(vars(value), depth))
            return twin
        return value

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not readable(tensor) or hasattr(tensor, "ds_id"):
            raise Abort("its weights or inputs are sharded")
        fits = size_of(tensor) <= self._room
        self._room -= fits * size_of(tensor)
        twin = tensor.detach().clone() if fits else tensor.data
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, tensor.requires_grad)
            vars(twin).update((key, value) for key, value in vars(tensor).items() if isinstance(value, bool | int))
        self._guard.adopt(twin.requires_grad_(tensor.requires_grad), owns_memory=fits)
        if not twin.requires_grad:
            return twin
        twin.register_post_accumulate_grad_hook(_drop_gradient)
        if fits and not isinstance(twin, nn.Parameter):
            with torch.enable_grad():
                twin = twin.clone()  # a leaf could not be changed in place
            self._guard.adopt(twin, owns_memory=True)
        return twin


def _drop_gradient(tensor: Tensor) -> None:
    tensor.grad = None


def _is_plain_object(value: Any) -> bool:
    """Such as a cache of keys and values: all its state is in its `__dict__`, and a copy can be dropped unnoticed."""
    kind = type(value)
    is_special = callable(value) or isinstance(value, Enum) or hasattr(kind, "__del__")
    return kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not is_special


@contextmanager
def sandbox(moment: Moment, guard: Guard) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields copies of the arguments. The monitor's hooks and the user's function modes are off inside."""
    modules = list(moment.site.module.modules())
    if any(hasattr(module, mark) for module in modules[1:] for mark in _SHARDING_MARKS):
        raise Abort("its weights are sharded")
    if moment.inputs_changed:
        raise Abort("its input was changed in place")
    copier = _Copier(guard)
    # What is likeliest to be written comes first in the budget.
    args, kwargs = copier.copy((moment.args, moment.kwargs))
    for buffer in moment.site.module.buffers():
        copier.copy(buffer)
    with ExitStack() as undo:
        undo.callback(set_random_state, moment.device, random_state(moment.device))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(guard.restore_generators)
        undo.callback(put_modes, take_modes())
        undo.callback(take_modes)
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                undo.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", {key: copier.copy(value) for key, value in vars(module).items()})
                for name, value in moment.counters.get(module, {}).items():
                    (module._buffers if name in module._buffers else vars(module))[name] = copier.copy(value)
                drop_our_hooks(module)
        undo.enter_context(torch._C._EnableTorchFunction())
        yield args, kwargs
