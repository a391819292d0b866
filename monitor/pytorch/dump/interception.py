"""Brings API calls to the dump: from Python through a function mode, and from C++ through a dispatch mode."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.dump.apis import Api, Role, Writes, api_of
from monitor.pytorch.dump.calls import ApiCalls
from monitor.pytorch.dump.collectives import Collectives
from monitor.pytorch.dump.context import Context
from monitor.pytorch.dump.operators import Operators
from monitor.pytorch.modes import Mode, put_modes, take_modes
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.private import SCRIPT_TYPES
from monitor.recording.patches import Patch, remove_all

_PLAIN = {Tensor, torch.nn.Parameter}
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class _Thread(threading.local):
    operators: Operators | None = None


class Interception(Mode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.calls = ApiCalls(context)
        self.collectives = Collectives(context, self.calls)
        self.before_backward: Callable[[list[Tensor]], None] | None = None
        self._context = context
        self._apis: dict[Any, Api | None] = {}
        self._patches: list[Patch] = []
        self._thread = _Thread()
        self._expose = context.guard(lambda args: context.tensors.memo.expose(tensors_in(args)))
        self._forget_all = context.guard(context.tensors.memo.clear)
        self._learn = context.guard(lambda func: self._apis.setdefault(func, api_of(func)))

    def attach(self) -> None:
        drop_stale_modes()
        self.join_stack()
        self._patches = [Patch(kind, "__call__", self._script_call(kind.__call__)) for kind in SCRIPT_TYPES]

    def detach(self) -> None:
        self.end_opaque()
        self.leave_stack()
        self.collectives.detach()
        remove_all(self._patches)

    @property
    def is_stale(self) -> bool:
        return not self._context.active

    @property
    def is_opaque(self) -> bool:
        return self._thread.operators is not None

    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            api = self._apis[func]
        except KeyError:
            self._learn(func)
            api = self._apis.get(func)
        except TypeError:  # a callable of the user's that has no hash
            api = None
        if api is None:
            return func(*args, **kwargs)
        if api.role is Role.BACKWARD:
            return self._backward(func, types, args, kwargs)
        if api.role is Role.EXPOSES:
            self._expose(args)
        elif self._context.apis_paused:
            self._forget_all()
        else:
            return (self.calls if api.role is Role.CALL else self.collectives).run(api, func, args, kwargs)
        return func(*args, **kwargs)

    def run(self, api: Api, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """For a function that we wrapped. Like any other, it is recorded in the threads that have the mode."""
        if self.on_stack and not self._context.apis_paused:
            return self.calls.run(api, func, args, kwargs)
        return func(*args, **kwargs)

    def begin_opaque(self) -> bool:
        """For TorchScript, which a function mode does not see, and for code whose path a function mode would change.

        A dispatch mode is used nowhere else, since it makes some of torch's composite operators take other paths.
        """
        if not self.on_stack:
            return False
        self.leave_stack()
        self._thread.operators = Operators(self.handle).__enter__()
        return True

    def end_opaque(self) -> None:
        operators, self._thread.operators = self._thread.operators, None
        if operators is not None:
            operators.__exit__(None, None, None)
            if self._context.active:
                self.join_stack()

    def _backward(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Keeps the mode on in the engine, for recomputation and for backward functions that are written in Python."""
        if self.before_backward:
            self.before_backward(tensors_in(args[:1]))
        self._forget_all()
        if _redispatch is None or not _PLAIN.issuperset(types):
            return func(*args, **kwargs)
        self.join_stack()
        try:
            return _redispatch(func, types, args, kwargs)
        finally:
            self.leave_stack()
            self._forget_all()

    def _script_call(self, real_call: Callable[..., Any]) -> Callable[..., Any]:
        def opaque(script: Any, *args: Any, **kwargs: Any) -> Any:
            self.begin_opaque()
            try:
                return real_call(script, *args, **kwargs)
            finally:
                self.end_opaque()

        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (self._context.listening and self.on_stack):
                return real_call(script, *args, **kwargs)
            api = Api(f"Jit.{_script_name(script)}", writes=Writes.ANY)
            return self.run(api, lambda *args, **kwargs: opaque(script, *args, **kwargs), args, kwargs)

        return call


def _script_name(script: Any) -> str:
    try:
        kind = script.owner._type().name()
    except (AttributeError, RuntimeError):  # a function, or a method of a class from C++
        return script.name
    return kind if script.name == "forward" else f"{kind}.{script.name}"


def drop_stale_modes() -> None:
    """A `stop` that ran in another thread, or inside a backward, could not reach this thread's stack."""
    put_modes(mode for mode in take_modes() if not (isinstance(mode, Interception) and mode.is_stale))
