"""A module's forward hooks, which serve both eager and compiled code."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from monitor.pytorch.compiled.runtime import Port
from monitor.pytorch.compiled.tracing import trace_call
from monitor.pytorch.hooks import Hook, ModuleHooks, never_compiled
from monitor.pytorch.private import frames, in_functorch, tracing_state

_dynamo_callback = getattr(frames, "get_eval_frame_callback", lambda: None)


class CallHooks(ModuleHooks):
    """Dynamo guards on a module's hooks, so taking them off compiles it again. They can rest instead."""

    def __init__(self, module: nn.Module) -> None:
        self.port = port = Port()
        self.enter: Hook | None = None
        """Gets the hook's arguments, and whether dynamo is waiting to compile the module's forward."""
        self.leave: Hook | None = None
        self.is_in_a_graph = False

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if is_compiling():
                if is_dynamo_compiling():
                    trace_call(port, module, (*args, *kwargs.values()), False)
            elif self.enter and not (tracing_state() or in_functorch()):
                self.enter(module, args, kwargs, _dynamo_callback() is not None)

        def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if is_compiling():
                if is_dynamo_compiling():
                    trace_call(port, module, output, True)
            elif self.leave and not (tracing_state() or in_functorch()):
                self.leave(module, args, kwargs, output)

        before.owner = self  # type: ignore[attr-defined]
        super().__init__(module, never_compiled(before, callees=False), never_compiled(after))

    @staticmethod
    def resting_on(module: nn.Module) -> CallHooks | None:
        owners = (getattr(hook, "owner", None) for hook in module._forward_pre_hooks.values())
        return next((o for o in owners if isinstance(o, CallHooks) and o._module is module and not o.enter), None)

    def rest(self) -> None:
        """They stay on the module, do nothing, and keep no monitor alive."""
        self.enter = self.leave = self.port.listener = None
