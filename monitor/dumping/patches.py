"""For the few calls that no hook or mode sees: replaces an attribute for a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patch:
    """Patches of one attribute may be removed in any order."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._original = vars(owner).get(name, _ABSENT)
        unbound = inspect.isclass(owner) and isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
        self._replacement: Any = staticmethod(replacement) if unbound else replacement
        setattr(owner, name, self._replacement)

    def remove(self) -> None:
        """One that something else has wrapped since stays, until that is removed too."""
        _removed.append(self)
        while top := next((patch for patch in _removed if patch._is_on_top()), None):
            _removed.remove(top)
            if top._original is _ABSENT:
                delattr(top._owner, top._name)
            else:
                setattr(top._owner, top._name, top._original)

    def _is_on_top(self) -> bool:
        return vars(self._owner).get(self._name) is self._replacement


_removed: list[Patch] = []
