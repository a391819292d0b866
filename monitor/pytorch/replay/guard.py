"""Sees every operator of a replay before it runs, and ends the replay before one that could do harm."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.dump.operators import with_tensors_restored
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.private import TorchDispatchMode, next_node_number

MAX_SECONDS = 60.0
COLLECTIVE = "it reached a collective"
_COMMUNICATION = ("c10d", "_dtensor", "symm_mem", "fsdp")
_RUNNING_STATISTICS = ("running_mean", "running_var")
"""Batch norm writes to them, though its schema does not say so."""


class Abort(BaseException):
    """Not an Exception, which the model's own code might catch. Its text says why."""


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


class Guard(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._own: set[int] = set()
        """The storages that were made in the replay."""
        self._leaves: dict[int, Tensor] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._first_node = next_node_number()
        self._deadline = time.monotonic() + MAX_SECONDS

    def adopt(self, stand_in: Tensor, *, owns_memory: bool) -> None:
        self._leaves[id(stand_in)] = stand_in
        if owns_memory:
            self._own.add(_storage(stand_in))

    def release(self) -> None:
        self._leaves.clear()

    def restore_generators(self) -> None:
        for generator, state in reversed(self._generators):
            generator.set_state(state)

    def check_graph(self, roots: list[Tensor]) -> None:
        """A backward that left the replay's own graph would add to real gradients, and free real activations."""
        nested = torch._C._current_autograd_node() is not None  # in the engine's thread, with its own counter
        waiting: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            if (leaf := getattr(node, "variable", None)) is not None:
                is_own = id(leaf) in self._leaves or _storage(leaf) in self._own
            else:
                is_own = nested or node._sequence_nr() >= self._first_node
            if not is_own:
                raise Abort("it uses a tensor that needs a gradient and is neither its own nor an argument")
            new = {target for target, _ in node.next_functions if target is not None} - seen
            seen |= new
            waiting += new

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # or the dump would take each operator of a backward for a call
            return self._run(func, with_tensors_restored(func, args), kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(part in func.namespace for part in _COMMUNICATION):
            raise Abort(COLLECTIVE)
        if time.monotonic() > self._deadline:
            raise Abort(f"it took more than {MAX_SECONDS:g} seconds")
        if any(_storage(tensor) not in self._own for tensor in _written(func, args, kwargs)):
            raise Abort(f"{func} would write to a tensor that outlives it")
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._generators.append((value, value.get_state()))
        result = func(*args, **kwargs)
        given = () if func is torch.ops.aten.lift_fresh.default else tensors_in((args, kwargs))
        self._own |= set(map(_storage, tensors_in(result))) - set(map(_storage, given))
        return result


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    names = [argument.name for argument in func._schema.arguments]
    values = dict(zip(names, args, strict=False)) | kwargs
    for argument in func._schema.arguments:
        writes = argument.alias_info is not None and argument.alias_info.is_write
        if writes or (argument.name in _RUNNING_STATISTICS and values.get("training")):
            yield from tensors_in(values.get(argument.name))
