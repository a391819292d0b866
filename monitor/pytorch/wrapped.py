"""Hooks for a method of an object that offers none. Only that instance is changed, and only until `remove`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any


class Wrapped:
    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method, and then its arguments."""
        self._owner, self._name = owner, name
        self._replaced = vars(owner).get(name)
        self._method = getattr(owner, name)
        self._around: Callable[..., Any] | None = around
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._method, *args, **kwargs) if self._around else self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets its own plain method."""
        return partial, (getattr(type(self._owner), self._name), self._owner)

    def remove(self) -> None:
        self._around = None  # someone may have wrapped this in turn
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._replaced is not None:
                setattr(self._owner, self._name, self._replaced)
