"""Hooks that cannot hurt: they raise nothing of ours, and stay out of copies.

MindSpore runs the same hook in Python and, under `jit` or in graph mode, compiles it. So each has two halves, and a
test that is constant to the compiler.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from monitor.mindspore import arrays
from monitor.mindspore.graphs import Runtime, in_graph, is_exported
from monitor.recording.costs import COSTS
from monitor.recording.hook_tables import OUR_IDS, hide_from_copies, remove_hook

Hook = Callable[..., Any]
_TABLES = (
    "_forward_pre_hook",
    "_forward_hook",
    "_forward_pre_hook_with_kwargs",
    "_forward_hook_with_kwargs",
    "_forward_hook_always_called",
)


def catch_up(on_host: bool) -> None:
    """Before we read the CPU's memory, or what graphs report. An error here is of the user's own operators."""
    if (on_host or Runtime.was_compiled) and not Runtime.thread.is_in_graph:
        arrays.wait()


def shield(callback: Hook, fail: Callable[[Exception], None], on_host: bool) -> Hook:
    def shielded(*args: Any) -> None:
        catch_up(on_host)
        mark = COSTS.now() - COSTS.spent
        try:
            callback(*args)
        except Exception as error:
            fail(error)
        COSTS.spent = COSTS.now() - mark

    return shielded


def weakly(method: Any, *first: Any) -> Hook:
    """The collector does not see through a tensor's hooks, so a strong one would keep the model for ever."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if (alive := reference()) is not None:
            alive(*first, *args)

    return call


class _Opaque(ops.Primitive):
    """A Python function, hidden from the compiler, which reads even the branch that it will not take."""

    def __init__(self, function: Hook) -> None:
        super().__init__("TrainerMonInPython")
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __deepcopy__(self, _memo: Any) -> _Opaque:
        return self


def unchanged(_inputs: Any, output: Any) -> Any:
    return output


class CellHooks:
    """`compiled` gets the inputs and the output, and returns the output."""

    def __init__(self, cell: nn.Cell, enter: Hook, leave: Hook, compiled: Hook) -> None:
        enter, leave = _Opaque(enter), _Opaque(leave)

        # A compiled graph passes no keyword arguments.
        def before(called: nn.Cell, args: Any, kwargs: Any = None) -> None:
            if kwargs is not None:
                enter(called, args, kwargs)

        def after(called: nn.Cell, args: Any, kwargs_or_output: Any, output: Any = None) -> Any:
            if in_graph():
                return kwargs_or_output if is_exported() else compiled(args, kwargs_or_output)
            return leave(called, output)

        self._tables = [getattr(cell, name) for name in _TABLES]
        self._key = next(key for key in OUR_IDS if key not in cell._forward_hook)
        for table, entry in zip(self._tables, (before, after, True, True, True), strict=True):
            table[self._key] = entry
            hide_from_copies(table)

    def remove(self) -> None:
        for table in self._tables:
            remove_hook(table, self._key)


def hook_gradient(parameter: Parameter, eager: Hook, compiled: Hook) -> Any:
    eager = _Opaque(eager)

    def hook(gradient: Tensor) -> Any:
        if in_graph():
            return compiled(gradient)
        return eager(gradient)

    return Tensor.register_hook(parameter, hook)  # that of Parameter may have all graphs compiled again


class ListedCell:
    """The compiler leaves out the hooks of a cell that is taken from a list, so its `construct` reports instead."""

    def __init__(self, cell: nn.Cell, compiled: Hook) -> None:
        inner, in_python = cell.construct, _Opaque(cell.construct)

        def construct(self: nn.Cell, *args: Any, **kwargs: Any) -> Any:
            if in_graph():
                output = inner(*args, **kwargs)
                return output if is_exported() else compiled(args, output)
            return in_python(*args, **kwargs)

        self._cell = cell
        # pickle and copy both look `__getstate__` up on the instance
        self._added = {"construct": MethodType(construct, cell), "__getstate__": self._state_for_copies}
        vars(cell).update(self._added)

    @staticmethod
    def is_possible(cell: nn.Cell) -> bool:
        """Not where the compiler goes by `construct` itself, or shares one graph among several cells."""
        is_special = cell.has_bprop or "construct" in vars(cell) or hasattr(cell.construct, "__wrapped_by_jit__")
        return not (is_special or "lazy_inline" in str(vars(cell).get("_cell_init_args")))

    def remove(self) -> None:
        for name, value in self._added.items():
            if vars(self._cell).get(name) is value:
                del vars(self._cell)[name]

    def _state_for_copies(self) -> Any:
        kind: Any = type(self._cell)
        base, attributes = kind.__getstate__(self._cell)
        return base, {name: value for name, value in attributes.items() if name not in self._added}


class WrappedConstruct:
    """Takes the place of one cell's `construct`, where hooks can neither leave out the call nor be compiled.

    Both halves get the cell's own `construct`, and then its positional and keyword arguments.
    """

    def __init__(self, cell: nn.Cell, eager: Hook, compiled: Hook) -> None:
        self._cell, self._own = cell, vars(cell).get("construct")
        self._eager: Hook | None = eager
        inner, run = cell.construct, _Opaque(self._run)

        def construct(self: nn.Cell, *args: Any, **kwargs: Any) -> Any:
            if in_graph():
                return compiled(inner, args, kwargs)
            return run(inner, args, kwargs)

        self._method = vars(cell)["construct"] = MethodType(construct, cell)

    def remove(self) -> None:
        self._eager = None
        if vars(self._cell).get("construct") is self._method:
            self._put(self._cell, self._own)

    def _run(self, inner: Hook, args: Any, kwargs: Any) -> Any:
        cell = self._cell

        def call() -> Any:
            """`jit` compiles whatever the cell has under that name, and would find us again."""
            outermost = vars(cell).get("construct")
            try:
                self._put(cell, self._own)
                return inner(*args, **kwargs)
            finally:
                self._put(cell, outermost)

        return self._eager(call, args, kwargs) if self._eager else call()

    @staticmethod
    def _put(cell: nn.Cell, construct: Hook | None) -> None:
        vars(cell).pop("construct", None)
        if construct is not None:
            vars(cell)["construct"] = construct
