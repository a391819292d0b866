"""Operators that report from inside a compiled graph. The cells and the functions that they call are compiled.

A report is one `ops.Custom` node with groups of tensors. On the CPU it runs the fused kernels over their elements; on
a device the graph reduces each to its summary first. What the compiler allows shapes the rest:

- A side effect, or the reading of a parameter, in a forward pre-hook makes a cycle. So a cell's call is reported at
  its end, by a pure node on which its outputs depend.
- A Python operator has one number of inputs, none empty or of dynamic shape. So a report's tensors travel as one, and
  those of dynamic shape stay behind.
"""

from __future__ import annotations

import gc
import itertools
import math
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from monitor.mindspore import portable
from monitor.mindspore.meter import REAL_TYPES, Sent
from monitor.recording.nested import MAX_ITEMS
from monitor.records.kinds import TENSOR_OPS

Groups = list[list[Sent]]
_FLOATS = (ms.float32, ms.float16, ms.bfloat16, ms.float64)
_GRADIENT = 0
"""In place of a port's number: the token says whose gradient it is."""


class Port:
    """Where a graph's reports arrive, on one of MindSpore's threads. A graph may outlive it."""

    def __init__(self, listener: Callable[[Groups, int], None]) -> None:
        """`listener` also gets the token under which the gradients of the report's outputs will come."""
        self.listener = listener
        self.number = next(_numbers)
        self.redirect: Callable[[], int] | None = None
        """Asked, while a graph is compiled, for the port to which that graph shall report instead."""
        _ports[self.number] = self


class _Thread(threading.local):
    is_in_graph = False


class Runtime:
    """On a graph's thread nothing of MindSpore may be touched: even a parameter's shape waits for that very graph."""

    thread = _Thread()
    was_compiled = False
    lock = threading.RLock()
    gradient_ports: ClassVar[weakref.WeakSet[Port]] = weakref.WeakSet()


_numbers = itertools.count(1)
_tokens = itertools.count(MAX_ITEMS, MAX_ITEMS)
_ports: weakref.WeakValueDictionary[int, Port] = weakref.WeakValueDictionary()
_labels: dict[Any, int] = {}
_layouts: list[Any] = []


def _receive(header: Any, payload: Any) -> Any:
    label, token = header.tolist()
    number, sizes, reduced, entries = _layouts[label]
    with Runtime.lock:
        ports = list(Runtime.gradient_ports) if number == _GRADIENT else filter(None, [_ports.get(number)])
        token = token if number == _GRADIENT else next(_tokens)
        Runtime.thread.is_in_graph, was_collecting = True, gc.isenabled()
        gc.disable()  # freeing a cell calls MindSpore
        try:
            for port in ports:
                port.listener(_unpack(sizes, reduced, entries, payload), token)
        finally:
            Runtime.thread.is_in_graph = False
            if was_collecting:
                gc.enable()
    return np.array([token], np.int64)


def _is_readable(dtype: str, shape: Any) -> bool:
    return dtype in REAL_TYPES and min(shape, default=1) > 0


def _unpack(sizes: Any, reduced: int, entries: Any, payload: Any) -> Groups:
    values, start = [Sent(shape, dtype) for dtype, shape in entries], 1
    for place, sent in enumerate(values):
        if not _is_readable(sent.dtype, sent.shape):
            continue
        size = len(TENSOR_OPS) if place < reduced else math.prod(sent.shape)
        if place < reduced:
            sent.summary = payload[start : start + size]
        else:
            sent.elements = payload[start : start + size].reshape(sent.shape)
        start += size
    return [values[first:last] for first, last in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _token_shape(_header: Any, _payload: Any) -> tuple[int]:
    return (1,)


def _token_type(_header: Any, _payload: Any) -> Any:
    return ms.int64


class Constant(ops.PrimitiveWithInfer):
    """A function of its arguments' types and shapes, which Python works out while a graph is compiled.

    The compiler takes far longer over the same logic written out. Called from Python itself, it is false.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(f"TrainerMon{function.__name__}")
        self.set_const_prim(True)
        self.function = function

    def __call__(self, *_: Any) -> Any:
        return False

    def __infer__(self, *arguments: Any) -> dict[str, Any]:
        return {"value": self.function(*arguments), "dtype": None, "shape": None}


@Constant
def in_graph() -> bool:
    return True


@Constant
def is_exported() -> bool:
    """A model that is written to a file must not take our operators along."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name in ("export", "_export") and "mindspore" in code.co_filename for code in frames)


is_exported.add_prim_attr("forbid_reuse_result", True)


@Constant
def redirected(number: Any) -> int:
    port = _ports.get(number["value"])
    return port.redirect() if port and port.redirect else int(number["value"])


redirected.add_prim_attr("forbid_reuse_result", True)


@Constant
def _label(number: Any, sizes: Any, reduced: Any, tensors: Any) -> Tensor:
    """Registers what a report holds: the sizes of its groups, and how many of its tensors are summaries."""
    described = zip(tensors["dtype"], tensors["shape"], strict=True)
    entries = tuple((str(kind.element_type()), tuple(shape)) for kind, shape in described)
    key = (number["value"], tuple(sizes["value"]), reduced["value"], entries)
    if key not in _labels:
        _labels[key] = len(_layouts)
        _layouts.append(key)
    Runtime.was_compiled = True
    return Tensor([_labels[key]], ms.int64)


@Constant
def _readable(tensors: Any) -> Any:
    """True if all are, and else their places."""
    described = zip(tensors["dtype"], tensors["shape"], strict=True)
    places = tuple(at for at, (kind, shape) in enumerate(described) if _is_readable(str(kind.element_type()), shape))
    return len(places) == len(tensors["shape"]) or places


@Constant
def _are_tensors(values: Any) -> bool:
    return all(isinstance(kind, ms.dtype.TensorType) for kind in values["dtype"])


@Constant
def _has_gradient(tensor: Any) -> bool:
    return tensor["dtype"].element_type() in _FLOATS and min(tensor["shape"], default=1) > 0


_cast, _reshape, _concat, _each, _depend = ops.Cast(), ops.Reshape(), ops.Concat(), ops.Map(), ops.Depend()
_stop = ops.StopGradient()


def _flat(tensor: Tensor) -> Tensor:
    return _reshape(_cast(_stop(tensor), ms.float32), (-1,))


def _only_readable(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    places = _readable(tensors)
    if isinstance(places, bool):
        return tensors
    found: tuple[Tensor, ...] = ()
    for place in places:
        found += (tensors[place],)
    return found


def tensors_of(values: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """What `tensors_in` is outside a graph."""
    if _are_tensors(values):
        return values
    found: tuple[Tensor, ...] = ()
    for value in values:
        if isinstance(value, Tensor):
            found += (value,)
        elif isinstance(value, dict):
            found += tensors_of(tuple(value.values()))
        elif isinstance(value, (tuple, list)):
            found += tensors_of(tuple(value))
    return found


class Reporter(nn.Cell):
    """For the CPU."""

    def __init__(self, in_order: bool) -> None:
        """`in_order`: the report counts as a side effect, and keeps its place among assignments."""
        super().__init__(auto_prefix=False)
        self.send = ops.Custom(_receive, _token_shape, _token_type, "pyfunc")
        self.send.recompute(False)
        if in_order:
            self.send.add_prim_attr("side_effect_mem", True)
        self.no_token, self.padding = Tensor([0], ms.int64), Tensor([0], ms.float32)

    def construct(
        self, number: int, sizes: Any, tensors: Any, in_full: Any = (), token: Tensor | None = None
    ) -> Tensor:
        """`sizes` cuts `tensors` and `in_full`, which are never reduced, into groups. Returns a token."""
        every = tensors + in_full
        return self.post(_label(number, sizes, 0, every), token, _each(_flat, _only_readable(every)))

    def post(self, label: Tensor, token: Tensor | None, parts: Any) -> Tensor:
        header = _concat((label, self.no_token if token is None else token))
        return _stop(self.send(header, _concat((self.padding,) + parts)))  # noqa: RUF005


class DeviceReporter(Reporter):
    def __init__(self, in_order: bool, eps: float) -> None:
        super().__init__(in_order)
        self.eps = eps

    def construct(
        self, number: int, sizes: Any, tensors: Any, in_full: Any = (), token: Tensor | None = None
    ) -> Tensor:
        parts = _each(self.reduce, _only_readable(tensors)) + _each(_flat, _only_readable(in_full))
        return self.post(_label(number, sizes, len(tensors), tensors + in_full), token, parts)

    def reduce(self, tensor: Tensor) -> Tensor:
        return portable.summarise(_stop(tensor), self.eps)


class _Tap(nn.Cell):
    def __init__(self, report: Reporter) -> None:
        super().__init__(auto_prefix=False)
        self.report = report

    def construct(self, tensor: Tensor, token: Tensor) -> Tensor:
        return _depend(tensor, token)

    def bprop(self, tensor: Tensor, token: Tensor, out: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return _depend(gradient, self.report(_GRADIENT, (1,), (gradient,), (), token)), self.report.no_token


class Ties(nn.Cell):
    """Makes each tensor of an output wait for its report, and report its gradient under the token plus its place."""

    def __init__(self, report: Reporter) -> None:
        super().__init__(auto_prefix=False)
        self.tap = _Tap(report)

    def construct(self, value: Any, token: Tensor, with_gradients: bool) -> Any:
        if isinstance(value, Tensor):
            return self.tap(value, token) if with_gradients and _has_gradient(value) else _depend(value, token)
        return self.inside(value, token, with_gradients)

    def inside(self, value: Any, token: Tensor, with_gradients: bool) -> Any:
        if isinstance(value, dict):
            tied = self.each(tuple(value.values()), token, with_gradients)
            mapping = {}
            for index, key in enumerate(value.keys()):
                mapping[key] = tied[index]
            return mapping
        if isinstance(value, list):
            return list(self.each(value, token, with_gradients))
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            return self.each(value, token, with_gradients)
        return value

    def each(self, values: Any, token: Tensor, with_gradients: bool) -> tuple[Any, ...]:
        tied: tuple[Any, ...] = ()
        place = 0
        for value in values:
            tied += (self.construct(value, token + place, with_gradients and place < MAX_ITEMS),)
            place += len(tensors_of((value,)))
        return tied
