"""Global module hooks, for what must happen whether or not a model was given."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from monitor.pytorch.dump.context import Context
from monitor.pytorch.dump.interception import Interception
from monitor.pytorch.dump.modules import ModuleCalls
from monitor.pytorch.fast_path import HAS_FAST_PATH, may_take_fast_path
from monitor.recording.patches import remove_all


class _Thread(threading.local):
    joined_in: nn.Module | None = None
    """The call that brought the mode to this thread."""
    opaque_in: nn.Module | None = None


class EveryModule:
    """Brings the mode to other threads, keeps it from torch's fused inference path, and counts tokens."""

    def __init__(self, context: Context, interception: Interception | None, modules: ModuleCalls) -> None:
        self._context = context
        self._interception = interception
        self._modules = modules
        self._thread = _Thread()
        self._handles: list[RemovableHandle] = []
        self._filter: Any = None
        self._forget_all = context.guard(context.tensors.memo.clear)

    def attach(self, roots: Collection[nn.Module], members: Collection[nn.Module]) -> None:
        """With no `members`, a call of any module counts."""
        self._roots, self._members = roots, members
        self._home = threading.get_ident()
        self._handles = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ]
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self._filter = warnings.filters[0]

    def detach(self) -> None:
        remove_all(self._handles)
        with suppress(ValueError):
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]
        self._roots = self._members = ()
        self._thread.opaque_in = None

    def _enter(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not self._context.active or Context.alone not in (None, self._context):
            return
        try:
            if module in self._roots:
                self._context.start_token()
                self._forget_all()  # an extension's optimizer may have changed the weights unseen
            if self._interception is not None:
                self._place_mode(self._interception, module, args)
        except Exception as error:
            self._context.collector.output.fail(error)
        self._modules.enter_scripted(module, args)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._modules.leave_scripted(module, args, output)
        if self._interception is not None:
            thread = self._thread
            if thread.opaque_in is module:
                thread.opaque_in = None
                self._interception.end_opaque()
            if thread.joined_in is module:
                thread.joined_in = None
                self._interception.leave_stack()

    def _place_mode(self, mode: Interception, module: nn.Module, args: Any) -> None:
        thread = self._thread
        is_new_thread = threading.get_ident() != self._home and thread.joined_in is None and not mode.is_opaque
        if is_new_thread and (module in self._members or not self._members) and not mode.on_stack:
            thread.joined_in = module
            mode.join_stack()
        if isinstance(module, HAS_FAST_PATH) and may_take_fast_path(module, args) and mode.begin_opaque():
            thread.opaque_in = module
