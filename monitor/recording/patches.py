"""For the few calls that no hook or mode sees: replaces an attribute for a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Protocol

_ABSENT = object()


class Handle(Protocol):
    def remove(self) -> None: ...


class Patch:
    """Patches of one attribute may be removed in any order."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._original = vars(owner).get(name, _ABSENT)
        unbound = inspect.isclass(owner) and isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
        self._replacement: Any = staticmethod(replacement) if unbound else replacement
        self._is_lifted = False
        setattr(owner, name, self._replacement)

    def remove(self) -> None:
        """One that something else has wrapped since stays, until that is removed too."""
        self.put_back()
        _removed.append(self)
        while top := next((patch for patch in _removed if patch._is_on_top()), None):
            _removed.remove(top)
            top._restore()

    def lift(self) -> None:
        """Until `put_back`. One that something else has wrapped since stays."""
        self._is_lifted = self._is_on_top()
        if self._is_lifted:
            self._restore()

    def put_back(self) -> None:
        if self._is_lifted:
            self._is_lifted = False
            setattr(self._owner, self._name, self._replacement)

    def _restore(self) -> None:
        if self._original is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)

    def _is_on_top(self) -> bool:
        return vars(self._owner).get(self._name) is self._replacement


_removed: list[Patch] = []


def remove_all(handles: list[Any]) -> None:
    """Empties a list of `Handle`s, the newest first."""
    while handles:
        handles.pop().remove()


def after_wait(kind: Any, hook: Callable[[Any], object]) -> Patch:
    """`hook` is given each collective's handle of this class whose `wait` has returned."""
    real_wait = kind.wait

    def wait(handle: Any, *args: Any, **kwargs: Any) -> Any:
        result = real_wait(handle, *args, **kwargs)
        hook(handle)
        return result

    return Patch(kind, "wait", wait)
