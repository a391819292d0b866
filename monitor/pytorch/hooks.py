"""Hooks that cannot hurt: they raise nothing, are unseen by the user's modes, and stay out of copies."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._C import (
    DisableTorchFunction,
    _are_functorch_transforms_active,
    _get_tracing_state,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

Hook = Callable[..., None]

_our_ids: set[int] = set()
_MODULE_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def shield(callback: Callable[..., object], fail: Callable[[Exception], None]) -> Hook:
    """Selective checkpointing, for one, would take our operators for the model's and corrupt its gradients."""

    def shielded(*args: Any) -> None:
        try:
            with DisableTorchFunction():
                if _len_torch_dispatch_stack():
                    with _disable_current_modes():
                        callback(*args)
                else:
                    callback(*args)
        except Exception as error:
            fail(error)

    # Keeps torch from warning that a pickled tensor loses this hook.
    shielded.__torch_unserializable__ = True  # type: ignore[attr-defined]
    return shielded


def tensor_hook(hook: Callable[..., None], *args: Any) -> Hook:
    """`hook` with its first arguments bound. The mark keeps torch from warning that a pickled tensor loses it."""
    bound: Any = partial(hook, *args)
    bound.__torch_unserializable__ = True
    return bound


def untraced(hook: Hook) -> Hook:
    """For hooks that must run even inside compiled code, at the price of a graph break."""
    return torch.compiler.disable(hook)


def eager_only(hook: Hook) -> Hook:
    """For hooks that leave a compiled, traced or vmapped graph alone."""

    def eager(*args: Any) -> None:
        if not (is_compiling() or _get_tracing_state() or _are_functorch_transforms_active()):
            hook(*args)

    return eager


def _users_hooks(table: OrderedDict[int, Any]) -> list[tuple[int, Any]]:
    return [item for item in table.items() if item[0] not in _our_ids]


def _reduced(table: OrderedDict[int, Any], _protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_users_hooks(table))


def without_our_hooks(module: nn.Module) -> dict[str, OrderedDict[int, Any]]:
    """Copies of the module's tables of hooks, by name."""
    return {name: OrderedDict(_users_hooks(getattr(module, name))) for name in _MODULE_TABLES}


class ModuleHooks:
    """A pair of forward hooks. A pickle or deep copy of the module holds no trace of them."""

    def __init__(self, module: nn.Module, before: Hook, after: Hook) -> None:
        self._module = module
        self._before, self._after = before, after
        self._handles: list[RemovableHandle] = []

    def add(self) -> None:
        if self._handles:
            return
        self._handles = [
            self._module.register_forward_pre_hook(self._before, with_kwargs=True),
            self._module.register_forward_hook(self._after, with_kwargs=True, always_call=True),
        ]
        _our_ids.update(handle.id for handle in self._handles)
        for table in self._tables():
            # pickle and copy both look this up on the instance
            table.__reduce_ex__ = partial(_reduced, table)

    def remove(self) -> None:
        while self._handles:
            handle = self._handles.pop()
            handle.remove()
            _our_ids.discard(handle.id)
        for table in self._tables():
            if _our_ids.isdisjoint(table):
                with suppress(AttributeError):
                    del table.__reduce_ex__

    def _tables(self) -> list[Any]:
        return [getattr(self._module, name) for name in _MODULE_TABLES]
