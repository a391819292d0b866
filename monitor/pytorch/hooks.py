"""Hooks that cannot hurt: they raise nothing, are unseen by the user's modes, and stay out of copies."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling

from monitor.pytorch.private import (
    DisableTorchFunction,
    disable_dispatch_modes,
    dispatch_depth,
    frames,
    in_functorch,
    tracing_state,
)
from monitor.recording.costs import COSTS
from monitor.recording.hook_tables import OUR_IDS, hide_from_copies, remove_hook, users_hooks

Hook = Callable[..., None]
Function = TypeVar("Function", bound=Callable[..., Any])

_MODULE_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def never_compiled(function: Function, *, callees: bool = True) -> Function:
    """Dynamo makes no graph of it when torch calls it, as in a backward inside a compiled function.

    Unlike `untraced` it costs nothing, and compiled code that calls the function still traces it.
    """
    if frames and hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if callees else actions.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def shield(callback: Callable[..., object], fail: Callable[[Exception], None]) -> Hook:
    """Selective checkpointing, for one, would take our operators for the model's and corrupt its gradients."""

    def shielded(*args: Any) -> None:
        mark = COSTS.now() - COSTS.spent
        try:
            with DisableTorchFunction():
                if dispatch_depth():
                    with disable_dispatch_modes():
                        callback(*args)
                else:
                    callback(*args)
        except Exception as error:
            fail(error)
        COSTS.spent = COSTS.now() - mark

    # Keeps torch from warning that a pickled tensor loses this hook.
    shielded.__torch_unserializable__ = True  # type: ignore[attr-defined]
    return never_compiled(shielded)


def tensor_hook(hook: Callable[..., None], *args: Any) -> Hook:
    """`hook` with its first arguments bound. The mark keeps torch from warning that a pickled tensor loses it."""
    bound: Any = partial(never_compiled(hook), *args)
    bound.__torch_unserializable__ = True
    return bound


def untraced(hook: Hook) -> Hook:
    """For hooks that must run even inside compiled code, at the price of a graph break."""
    return torch.compiler.disable(hook)


def eager_only(hook: Hook) -> Hook:
    """For hooks that leave a compiled, traced or vmapped graph alone."""

    def eager(*args: Any) -> None:
        if not (is_compiling() or tracing_state() or in_functorch()):
            hook(*args)

    return never_compiled(eager)


def without_our_hooks(module: nn.Module) -> dict[str, OrderedDict[int, Any]]:
    """Copies of the module's tables of hooks, by name."""
    return {name: OrderedDict(users_hooks(getattr(module, name))) for name in _MODULE_TABLES}


class ModuleHooks:
    """A pair of forward hooks. A pickle or deep copy of the module holds no trace of them."""

    def __init__(self, module: nn.Module, before: Hook, after: Hook) -> None:
        self._module = module
        self._before, self._after = before, after
        self._id: int | None = None

    @property
    def is_alone(self) -> bool:
        """Whether the module has no other hooks, among which these would lose their place if taken off."""
        return len(self._module._forward_pre_hooks) == len(self._module._forward_hooks) == 1

    def add(self) -> None:
        if self._id is not None:
            return
        module = self._module
        key = self._id = next(key for key in OUR_IDS if key not in module._forward_hooks)
        module._forward_pre_hooks[key], module._forward_hooks[key] = self._before, self._after
        module._forward_pre_hooks_with_kwargs[key] = module._forward_hooks_with_kwargs[key] = True
        module._forward_hooks_always_called[key] = True
        for table in self._tables():
            hide_from_copies(table)

    def remove(self) -> None:
        key, self._id = self._id, None
        for table in self._tables():
            remove_hook(table, key)

    def _tables(self) -> list[Any]:
        return [getattr(self._module, name) for name in _MODULE_TABLES]
