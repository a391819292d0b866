"""Functions that the user asks to have dumped as APIs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from monitor.dumping.tracer import Tracer
from monitor.messages import InputError, did_you_mean, warn
from monitor.recording.patches import Patch, remove_all

_FRAMEWORKS = ("torch", "mindspore")


class RegisteredFunctions:
    def __init__(self, current_tracer: Callable[[], Tracer | None]) -> None:
        self._current_tracer = current_tracer
        self._patches: dict[tuple[int, str], list[Patch]] = {}

    def register(self, owner: Any, name: str, prefix: str | None) -> None:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        function = getattr(owner, name, None)
        if not callable(function) or isinstance(function, type):
            raise InputError(f"{owner_name} has no function {name!r}.{did_you_mean(name, set(dir(owner)) - {name})}")
        if (id(owner), name) in self._patches:
            return
        wrapper = self._wrap(f"{prefix or owner_name}.{name}", function)
        try:
            patches = self._patches[id(owner), name] = [Patch(owner, name, wrapper)]
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"{owner_name}.{name} cannot be replaced: {error}. Register a function around it."
            ) from None
        if isinstance(owner, ModuleType):
            patches += [Patch(module, alias, wrapper) for module, alias in _imported_as(function)]

    def restore(self, owner: Any, name: str) -> None:
        if (id(owner), name) not in self._patches:
            warn(f"{name!r} was not registered, so there is nothing to restore.")
        remove_all(self._patches.pop((id(owner), name), []))

    def restore_all(self) -> None:
        while self._patches:
            remove_all(self._patches.popitem()[1])

    def _wrap(self, label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def registered(*args: Any, **kwargs: Any) -> Any:
            tracer = self._current_tracer()
            if tracer is None or not tracer.attached:
                return function(*args, **kwargs)
            return tracer.run_registered(label, function, args, kwargs)

        return registered


def _imported_as(function: Any) -> list[tuple[ModuleType, str]]:
    """Where `from … import` has put the function already. A framework tells its own functions apart by identity."""
    outside = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] not in _FRAMEWORKS)
    modules = [module for module in outside if type(module) is ModuleType]
    return [(module, name) for module in modules for name, value in list(vars(module).items()) if value is function]
