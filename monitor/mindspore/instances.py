"""Finds the cells that train a model. They hold the model, and nothing leads from the model to them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

from monitor.recording.patches import Patch, remove_all


class Instances:
    """Tells of every instance of some classes: of those that exist, and of each new one until `remove`."""

    def __init__(self, kinds: tuple[type, ...], found: Callable[[Any], None]) -> None:
        """`found` is a method, which is held weakly, and raises nothing."""
        self._found = weakref.WeakMethod(found)
        self._patches = [Patch(kind, "__init__", self._telling(vars(kind)["__init__"])) for kind in kinds]
        for one in gc.get_objects():
            if issubclass(type(one), kinds):
                found(one)

    def remove(self) -> None:
        remove_all(self._patches)

    def _telling(self, initialise: Callable[..., None]) -> Callable[..., None]:
        @wraps(initialise)
        def telling(instance: Any, *args: Any, **kwargs: Any) -> None:
            initialise(instance, *args, **kwargs)
            if self._patches and (found := self._found()):
                found(instance)

        return telling
