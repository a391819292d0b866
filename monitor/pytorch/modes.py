"""A TorchFunctionMode that changes no call, and that can come and go without a `with` block."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Mode(TorchFunctionMode):
    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if type(func) is FunctionType and str(func.__module__).endswith("functional"):
            kwargs = _dropped_arguments(func, args, kwargs) | kwargs
        return self.handle(func, types, args, kwargs)

    @property
    def on_stack(self) -> bool:
        """In this thread. While a mode handles a call, it is off the stack."""
        return any(torch._C._get_function_stack_at(at) is self for at in range(torch._C._len_torch_function_stack()))

    def join_stack(self) -> None:
        """Below the user's modes, whose `with` blocks may end first; but `set_default_device` insists on the bottom."""
        modes, default_device = take_modes(), getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes.insert(bool(modes) and modes[0] is default_device, self)
        put_modes(modes)

    def leave_stack(self) -> None:
        """Wherever it is: the user's modes may have been entered above it."""
        put_modes(mode for mode in take_modes() if mode is not self)

    def step_aside(self) -> Callable[[], None]:
        """Leaves the stack that it is on. The result puts it back in the same place."""
        modes = take_modes()
        place = modes.index(self)
        put_modes(mode for mode in modes if mode is not self)

        def come_back() -> None:
            modes = [mode for mode in take_modes() if mode is not self]
            put_modes([*modes[:place], self, *modes[place:]])

        return come_back


def take_modes() -> list[Any]:
    """Empties this thread's stack, and returns it from the bottom up."""
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def put_modes(modes: Iterable[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _dropped_arguments(func: FunctionType, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Some functions forget an argument when they hand over to a mode; `l1_loss` would lose its `weight`."""
    code, caller = func.__code__, sys._getframe(2).f_back
    if caller is None or caller.f_code is not code:
        return {}
    keyword_only = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    missing = [name for name in (*code.co_varnames[len(args) : code.co_argcount], *keyword_only) if name not in kwargs]
    return {name: caller.f_locals[name] for name in missing}
