"""Keeps the dump out of what MindSpore compiles, which would take our wrappers and hooks for the model's."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from mindspore import Tensor

from monitor.mindspore.arrays import executor


class _Hidden(threading.local):
    depth = 0
    """Above 0 in our own code and in compiled code, whose calls no dump records."""


hidden = _Hidden()


class Liftable(Protocol):
    def lift(self) -> None: ...

    def put_back(self) -> None: ...


class Layer:
    """Things that are taken off for a time, together."""

    def __init__(self) -> None:
        self.members: dict[Liftable, None] = {}
        self._depth = 0

    @contextmanager
    def lifted(self) -> Iterator[None]:
        members = [] if self._depth else list(self.members)
        self._depth += 1
        try:
            for member in reversed(members):
                member.lift()
            yield
        finally:
            self._depth -= 1
            for member in members:
                if member in self.members:
                    member.put_back()


FUNCTIONS = Layer()
"""Off during every compiled call, since its gradient is parsed after the compiler proper has returned."""
CALLABLES = Layer()
"""The `__call__` of cells and primitives, which only the bytecode compiler reads."""
HOOKS = Layer()
"""Off while the compiler runs."""


class TensorHook:
    """Not `Parameter.register_hook`, which makes MindSpore compile everything anew."""

    def __init__(self, tensor: Tensor, hook: Callable[[Any], None]) -> None:
        self._tensor, self._hook = tensor, hook
        self._handle: Any = None
        self.put_back()
        HOOKS.members[self] = None

    def lift(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.remove()

    def put_back(self) -> None:
        hook = self._hook
        self._handle = Tensor.register_hook(self._tensor, lambda gradient: hook(gradient))  # it takes no partial

    def remove(self) -> None:
        HOOKS.members.pop(self, None)
        if executor.get_current_autodiff_engine_id() < 0:
            self.lift()
        else:  # to remove a hook while it runs crashes the process
            executor.queue_backward_final_callback(self.lift)
