"""Wraps MindSpore's functions, primitives and cells while any dump listens, and puts the originals back after the last.

Hooks cannot do this. A function has none, a cell with a `bprop` refuses them, and `jit` compiles them into its graph.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

from mindspore import nn
from mindspore.ops import Primitive

from monitor.mindspore.dump import jit_calls
from monitor.mindspore.dump.apis import Api, all_sites, api_named, is_dumped, primitive_classes
from monitor.mindspore.dump.calls import Calls
from monitor.mindspore.dump.compiled import CALLABLES, FUNCTIONS, Layer, hidden
from monitor.mindspore.dump.mindtorch import module_types
from monitor.recording.identity import OWN_DIRECTORY
from monitor.recording.patches import Patch

Function = Callable[..., Any]

_CALLS_BY_NAME = ("mindspore.nn.", "mindspore.mint.nn.layer")
"""MindSpore's modules whose imported names are wrapped too. The others only implement what is wrapped."""
_NOT_THE_PROGRAM = sys.stdlib_module_names | {"mindspore", "monitor", "numpy", "scipy", "numba", "pandas", "sympy"}


@dataclass
class _Thread(threading.local):
    cells: list[Any] = field(default_factory=list)


_thread = _Thread()
_listeners: list[Calls] = []
_patches: list[tuple[Patch, Layer | None]] = []
_wrappers: dict[int, Function] = {}
"""By the id of the function, for the other names that it goes by."""
_primitive_apis: dict[int, Api] = {}


def listen(calls: Calls) -> None:
    _listeners.append(calls)
    _remove_patches()
    _add_patches()


def stop_listening(calls: Calls) -> None:
    if calls in _listeners:
        _listeners.remove(calls)
        _remove_patches()
        if _listeners:
            _add_patches()


def run(listeners: Sequence[Calls], subject: Any, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """`subject` is an `Api` or a cell."""
    with observed(listeners, subject, args, kwargs, sys._getframe(1)) as results:
        results.append(function(*args, **kwargs))
    return results[0]


@contextmanager
def observed(
    listeners: Sequence[Calls], subject: Any, args: Any, kwargs: dict[str, Any], caller: FrameType
) -> Iterator[list[Any]]:
    """The body puts the call's result into the list."""
    results: list[Any] = []
    begun = []
    try:
        for calls in () if hidden.depth else tuple(listeners):
            if running := calls.begin(subject, args, kwargs, caller):
                begun.append((calls, running))
        yield results
        while begun:
            calls, running = begun.pop()
            calls.end(running, results[0])
    except BaseException as error:
        for calls, running in reversed(begun):
            calls.raised(running, error)
        raise


def _run_api(api: Api, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if not sys._getframe(2).f_code.co_filename.startswith(OWN_DIRECTORY):
        return run(_listeners, api, function, args, kwargs)
    hidden.depth += 1  # a monitor's own arithmetic
    try:
        return function(*args, **kwargs)
    finally:
        hidden.depth -= 1


@functools.cache
def _function_wrapper(function: Function, api: Api) -> Function:
    """One that the program has kept, as by an import in a dumped step, only passes calls on between dumps."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if hidden.depth or not any(calls.takes_apis for calls in _listeners):
            return function(*args, **kwargs)
        return _run_api(api, function, args, kwargs)

    return wrapper


@functools.cache
def _primitive_wrapper(call: Function) -> Function:
    @functools.wraps(call)
    def wrapper(primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hidden.depth or not any(calls.takes_apis for calls in _listeners) or not is_dumped(_kind(primitive)):
            return call(primitive, *args, **kwargs)
        # What it was made with, such as an epsilon, is recorded as if it had been passed by keyword.
        made_with = {name: value for name, value in getattr(primitive, "init_attrs", {}).items() if name != "name"}
        return _run_api(_api_of(primitive), lambda *_, **__: call(primitive, *args, **kwargs), args, made_with | kwargs)

    return wrapper


def _kind(primitive: Primitive) -> str:
    """Some have no class of their own, as `Primitive("typeof")`."""
    return primitive.name if type(primitive) is Primitive else type(primitive).__name__


def _api_of(primitive: Primitive) -> Api:
    kind = _kind(primitive)
    for name, value in vars(_thread.cells[-1]).items() if _thread.cells else ():
        if value is primitive:
            return api_named(f"Primitive.{name}", kind)
    return _primitive_apis.get(id(primitive)) or api_named(f"Primitive.{kind}", kind)


def _cell_wrapper(call: Function) -> Function:
    @functools.wraps(call)
    def wrapper(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hidden.depth:
            return call(cell, *args, **kwargs)
        with ExitStack() as undo:
            _thread.cells.append(cell)
            undo.callback(_thread.cells.pop)
            for name, value in list(vars(cell).items()):  # as after `self.act = ops.gelu`
                if type(value) is FunctionType and id(value) in _wrappers:
                    undo.callback(_unpatch, _patch(cell, name, _wrappers[id(value)], FUNCTIONS), FUNCTIONS)
            return run(_listeners, cell, functools.partial(call, cell), args, kwargs)

    return wrapper


def _patch(owner: Any, name: str, replacement: Function, layer: Layer | None) -> Patch:
    patch = Patch(owner, name, replacement)
    if layer:
        layer.members[patch] = None
    return patch


def _unpatch(patch: Patch, layer: Layer | None) -> None:
    if layer:
        del layer.members[patch]
    patch.remove()


def _replacements() -> Iterator[tuple[Any, str, Function, Layer | None]]:
    for owner, name, replacement in jit_calls.replacements(functools.partial(observed, _listeners)):
        yield owner, name, replacement, None
    for kind in (nn.Cell, *(kind for kind in module_types() if not issubclass(kind, nn.Cell))):
        yield kind, "__call__", _cell_wrapper(kind.__call__), CALLABLES
    if not any(calls.has_apis for calls in _listeners):
        return
    for kind in primitive_classes():
        yield kind, "__call__", _primitive_wrapper(vars(kind)["__call__"]), CALLABLES
    for owner, name, function, api in all_sites([group for calls in _listeners for group in calls.extra_apis]):
        if isinstance(function, Primitive):
            _primitive_apis.setdefault(id(function), api)
            continue
        wrapper = _function_wrapper(function, api)
        if isinstance(owner, ModuleType):
            _wrappers.setdefault(id(function), wrapper)
        yield owner, name, wrapper, FUNCTIONS
    for path, module in list(sys.modules.items()):
        is_users = path == "__main__" or path.partition(".")[0] not in _NOT_THE_PROGRAM
        if type(module) is ModuleType and (is_users or path.startswith(_CALLS_BY_NAME)):
            for name, value in list(vars(module).items()):
                if id(value) in _wrappers:
                    yield module, name, _wrappers[id(value)], FUNCTIONS


def _add_patches() -> None:
    for owner, name, replacement, layer in _replacements():
        _patches.append((_patch(owner, name, replacement, layer), layer))


def _remove_patches() -> None:
    while _patches:
        _unpatch(*_patches.pop())
    _wrappers.clear()
    _primitive_apis.clear()
