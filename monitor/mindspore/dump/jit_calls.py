"""A compiled function is one call, in each of the three ways that `jit` captures it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from monitor.mindspore.dump.apis import api_named
from monitor.mindspore.dump.compiled import CALLABLES, FUNCTIONS, HOOKS, Layer, hidden

Observe = Callable[[Any, Any, dict[str, Any], FrameType], AbstractContextManager[list[Any]]]
Replacement = tuple[Any, str, Callable[..., Any]]


@dataclass
class _Thread(threading.local):
    open: list[tuple[ExitStack, list[Any]]] = field(default_factory=list)
    """Calls whose beginning and end reach us apart."""


_thread = _Thread()


def replacements(observe: Observe) -> Iterator[Replacement]:
    # Imported late, so that a MindSpore that keeps them elsewhere costs the dump and not the job.
    from mindspore._c_expression import GraphExecutor_, JitExecutor_
    from mindspore.graph import api, jit_trace
    from mindspore.graph._utils import pijit_context

    yield from _parsed(observe, api._JitExecutor)
    yield from _bytecode(observe, pijit_context.PIJitCaptureContext)
    yield from _traced(observe, jit_trace)
    for executor in (GraphExecutor_, JitExecutor_):
        yield executor, "compile", _unseen_by(executor.compile)


@contextmanager
def _out_of_sight(*layers: Layer) -> Iterator[None]:
    hidden.depth += 1
    try:
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.lifted())
            yield
    finally:
        hidden.depth -= 1


def _unseen_by(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    def compile_unseen(*args: Any, **kwargs: Any) -> Any:
        with _out_of_sight(FUNCTIONS, HOOKS):
            return compile_graph(*args, **kwargs)

    return compile_unseen


@contextmanager
def _one_call(observe: Observe, function: Any, args: Any, kwargs: Any, *layers: Layer) -> Iterator[list[Any]]:
    name = function.__name__
    if args and hasattr(type(args[0]), name) and not hasattr(args[0], "asnumpy"):  # a method
        name, args = type(args[0]).__name__ if name == "construct" else name, args[1:]
    with observe(api_named("Jit", name), args, kwargs, sys._getframe()) as results, _out_of_sight(*layers):
        yield results


def _begin(call: AbstractContextManager[list[Any]]) -> None:
    stack = ExitStack()
    _thread.open.append((stack, stack.enter_context(call)))


def _end(result: Any, error: BaseException | None) -> None:
    if _thread.open:  # else `start` came inside it
        stack, results = _thread.open.pop()
        results.append(result)
        stack.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]


def _parsed(observe: Observe, kind: Any) -> Iterator[Replacement]:
    real_call = kind.__call__

    def call(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _one_call(observe, executor.fn, args, kwargs, FUNCTIONS) as results:
            results.append(real_call(executor, *args, **kwargs))
        return results[0]

    yield kind, "__call__", call


def _bytecode(observe: Observe, context: Any) -> Iterator[Replacement]:
    real_enter, real_exit = context.__enter__, context.__exit__

    def enter(capture: Any) -> Any:
        given = sys._getframe(1).f_locals
        args, kwargs = given.get("args", ()), given.get("kwds", {})
        _begin(_one_call(observe, capture.fn, args, kwargs, FUNCTIONS, CALLABLES, HOOKS))
        return real_enter(capture)

    def leave(capture: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        try:
            return real_exit(capture, kind, error, traceback)
        finally:
            _end(capture.ret, error)

    yield context, "__enter__", enter
    yield context, "__exit__", leave


def _traced(observe: Observe, jit_trace: Any) -> Iterator[Replacement]:
    real_begin, real_end = jit_trace._jit_trace_begin, jit_trace._jit_trace_end

    def begin(name: str, /, *args: Any, **kwargs: Any) -> Any:
        given = sys._getframe(1).f_locals
        _begin(_one_call(observe, given.get("fn", begin), given.get("args", args), {}, FUNCTIONS, HOOKS))
        try:
            return real_begin(name, *args, **kwargs)
        except BaseException as error:
            _end(None, error)
            raise

    def end(*args: Any, **kwargs: Any) -> Any:
        try:
            result = real_end(*args, **kwargs)
        except BaseException as error:
            _end(None, error)
            raise
        _end(result, None)
        return result

    yield jit_trace, "_jit_trace_begin", begin
    yield jit_trace, "_jit_trace_end", end


def finish() -> None:
    """A function that raised while it was traced never reached its end."""
    while _thread.open:
        _end(None, None)
