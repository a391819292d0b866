"""Tells of each call from eager code into `torch.compile`d code.

Each compiled function runs its own list of hooks around a call, but nothing leads to the functions. So, while someone
listens, their class has a property that adds the listeners to that list.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import cached_property, partial
from types import FrameType, FunctionType
from typing import Any

from torch import nn

_DYNAMO, _HOOKS = "torch._dynamo.eval_frame", "enter_exit_hooks"
_DYNAMOS_WRAPPERS = "torch._dynamo.external_utils"


class CompiledCall:
    def __init__(self, wrapper: FrameType) -> None:
        self._wrapper = wrapper
        self.caller = wrapper.f_back
        self.afterwards: Callable[[], None] = lambda: None
        """For a listener to set. It runs when the call ends, also by an exception."""

    @cached_property
    def bound(self) -> partial[Any]:
        """The user's function with its arguments."""
        given = self._wrapper.f_locals
        function = given["fn"]
        if isinstance(function, FunctionType) and function.__globals__["__name__"] == _DYNAMOS_WRAPPERS:
            function = getattr(function, "__wrapped__", function)
        if isinstance(function, partial):
            return partial(function.func, *function.args, *given["args"], **function.keywords | given["kwargs"])
        return partial(function, *given["args"], **given["kwargs"])

    @property
    def modules(self) -> list[nn.Module]:
        """Those that it runs, as far as can be told."""
        candidates = (self.bound.func, getattr(self.bound.func, "__self__", None), *self.bound.args)
        return [one for one in candidates if isinstance(one, nn.Module)]


Listener = Callable[[CompiledCall], None]
"""Must not raise."""

_listeners: list[tuple[int, Listener]] = []
_lock = threading.RLock()  # a signal handler may close the monitor while it is held


def listen(listener: Listener) -> None:
    """In this thread."""
    with _lock:
        if (entry := (threading.get_ident(), listener)) not in _listeners:
            _listeners.append(entry)
        if (owner := _contexts()) and _HOOKS not in vars(owner):
            setattr(owner, _HOOKS, _PROPERTY)


def stop_listening(listener: Listener, *, everywhere: bool = False) -> None:
    with _lock:
        here = threading.get_ident()
        _listeners[:] = [one for one in _listeners if not (one[1] is listener and (everywhere or one[0] == here))]
        if not _listeners and (owner := _contexts()) and vars(owner).get(_HOOKS) is _PROPERTY:
            delattr(owner, _HOOKS)


def runs_eagerly() -> bool:
    """Under `torch.compiler.set_stance("force_eager")`."""
    return getattr(getattr(sys.modules.get(_DYNAMO), "_stance", None), "stance", None) == "force_eager"


def _contexts() -> Any:
    return getattr(sys.modules.get(_DYNAMO), "_TorchDynamoContext", None)


def _get_hooks(context: Any) -> Any:
    own, frame, here = vars(context)[_HOOKS], sys._getframe(1), threading.get_ident()
    if "fn" not in frame.f_code.co_freevars:  # not a call: a new context is adding to its list
        return own
    return [*own, *(partial(_tell, listener, frame) for thread, listener in _listeners if thread == here)]


def _set_hooks(context: Any, hooks: Any) -> None:
    vars(context)[_HOOKS] = hooks


def _tell(listener: Listener, wrapper: FrameType) -> Callable[[], None]:
    call = CompiledCall(wrapper)
    listener(call)
    return call.afterwards


_PROPERTY = property(_get_hooks, _set_hooks)
