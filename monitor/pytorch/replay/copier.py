"""Copies whatever a forward might change: tensors, containers, plain objects, generators and closures."""

from __future__ import annotations

import copy
import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monitor.pytorch.hooks import without_our_hooks
from monitor.pytorch.measure import readable
from monitor.pytorch.replay.guard import Abort, Guard
from monitor.pytorch.replay.moment import GENERATORS, MEMORY_BUDGET, size_of

MAX_DEPTH = 6
MAX_ITEMS = 10_000
MAX_COPIES = 1_000_000
_FLAT = (set, deque, Counter, bytearray)


class Copier:
    """Tensors past the budget share their memory with the real ones, and the guard lets nothing write to those."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._room = MEMORY_BUDGET
        self._copies: dict[int, tuple[Any, Any]] = {}

    def state_of(self, module: nn.Module) -> dict[str, Any]:
        state = {key: self.copy(value) for key, value in (vars(module) | without_our_hooks(module)).items()}
        forward = type(module).forward
        if "forward" not in state and (twin := self.copy(forward)) is not forward:
            state["forward"] = MethodType(twin, module)
        return state

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._copies:
            if (depth > MAX_DEPTH or len(self._copies) > MAX_COPIES) and not isinstance(value, Tensor):
                return value
            self._copies[id(value)] = (value, self._make(value, depth + 1))
        return self._copies[id(value)][1]

    def _make(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._stand_in(value)
        if kind in _FLAT or (kind in (list, dict) and len(value) > MAX_ITEMS):
            return copy.copy(value)
        if kind in (list, tuple):
            return kind(self.copy(item, depth) for item in value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self.copy(item, depth) for item in value)
        if kind in (dict, OrderedDict, defaultdict):
            twin: Any = defaultdict(value.default_factory) if kind is defaultdict else kind()
            twin.update((key, self.copy(item, depth)) for key, item in value.items())
            return twin
        if kind in GENERATORS:
            return copy.deepcopy(value)
        if kind is itertools.count:  # only its text tells where it stands without moving it
            return itertools.count(*map(int, repr(value)[len("count(") : -1].split(",")))
        if kind is np.ndarray and value.nbytes <= self._room:
            self._room -= value.nbytes
            return value.copy(order="K")
        if kind in (FunctionType, MethodType, partial):
            return self._callable(value, depth)
        if _is_plain_object(value):
            twin = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            vars(twin).update(self._make(vars(value), depth))
            return twin
        return value

    def _callable(self, value: Any, depth: int) -> Any:
        if type(value) is partial:
            return partial(self.copy(value.func, depth), *self.copy(value.args), **self.copy(value.keywords))
        if type(value) is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if not value.__closure__ or _is_not_the_users(value):
            return value
        cells = tuple(self._cell(cell, depth) for cell in value.__closure__)
        twin = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        vars(twin).update(vars(value))
        return twin

    def _cell(self, cell: CellType, depth: int) -> CellType:
        if id(cell) not in self._copies:
            twin = CellType()
            self._copies[id(cell)] = (cell, twin)
            with suppress(ValueError):  # a variable that has no value yet
                twin.cell_contents = self.copy(cell.cell_contents, depth)
        return self._copies[id(cell)][1]

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not readable(tensor) or hasattr(tensor, "ds_id"):
            if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
                raise Abort("its weights or inputs are sharded")
            return tensor
        fits = size_of(tensor) <= self._room
        self._room -= fits * size_of(tensor)
        twin = tensor.detach().clone() if fits else tensor.data
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, tensor.requires_grad)
            vars(twin).update((key, value) for key, value in vars(tensor).items() if isinstance(value, bool | int))
        self._copies[id(tensor)] = (tensor, twin)  # its hook may hold it
        self._guard.adopt(twin.requires_grad_(tensor.requires_grad), owns_memory=fits)
        if not twin.requires_grad:
            return twin
        for hook in (tensor._backward_hooks or {}).values() if tensor.is_leaf else ():
            if not getattr(hook, "__torch_unserializable__", False):  # as all of ours are
                twin.register_hook(self.copy(hook))
        twin.register_post_accumulate_grad_hook(_drop_gradient)
        if fits and not isinstance(twin, nn.Parameter):
            with torch.enable_grad():
                twin = twin.clone()  # a leaf could not be changed in place
            self._guard.adopt(twin, owns_memory=True)
        return twin


def _drop_gradient(tensor: Tensor) -> None:
    tensor.grad = None


def _is_not_the_users(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in ("torch", "monitor")


def _is_plain_object(value: Any) -> bool:
    """Such as a cache of keys and values: all its state is in its `__dict__`, and a copy can be dropped unnoticed."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    is_special = isinstance(value, nn.Module | Enum) or hasattr(kind, "__del__") or _is_not_the_users(kind)
    return kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not is_special
