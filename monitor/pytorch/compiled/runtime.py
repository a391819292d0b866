"""What a compiled graph calls while it runs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntFlag
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from monitor.pytorch.private import next_node_number


class Flags(IntFlag):
    LEAVING = 1
    WITH_GRADIENTS = 2
    """They were on at the module's call."""
    STARTED_WITH_GRADIENTS = 4
    """They were on at the graph's start."""
    FIRST = 8
    """Of the graph's events."""


class Slot(NamedTuple):
    """What was known of a tensor when the graph was built."""

    number: int
    """The same for as long as the tensor is unchanged. Negative for one whose elements cannot be read."""
    has_gradient: bool
    is_input: bool
    """Of the graph."""


@dataclass(frozen=True, eq=False, slots=True)
class Run:
    """One execution of one graph."""

    node_number: int
    """Of the autograd node that will run its backward, if it has one."""


class Traced(tuple[Tensor, ...]):
    """A module's input or output tensors, as a graph hands them over. Their memory may be reused at once."""

    flags: Flags
    loss: Tensor | None
    run: Run
    slots: list[Slot] | None
    """None where the graph is run operator by operator, on tensors that autograd follows."""

    @property
    def is_paused(self) -> bool:
        """Under a `no_grad` that was traced into a training graph, which shows no sign of it when it runs."""
        return self.flags & (Flags.WITH_GRADIENTS | Flags.STARTED_WITH_GRADIENTS) == Flags.STARTED_WITH_GRADIENTS


class Port:
    """Where the graphs reach one module's listener."""

    def __init__(self) -> None:
        number = next(_port_numbers)
        with torch.inference_mode(False):
            self.key = torch.tensor([number], device="cpu")
        self.is_open = False
        """Whether the graphs that are built from now on report the module's calls."""
        self.listener: Callable[[Traced], None] | None = None
        _ports[number] = self


class GradientListener(Protocol):
    def on_gradient(self, node_number: int, slot: int, gradient: Tensor, /) -> None: ...


_port_numbers = count()
_ports: weakref.WeakValueDictionary[int, Port] = weakref.WeakValueDictionary()
_thread = threading.local()
gradient_listeners: weakref.WeakSet[GradientListener] = weakref.WeakSet()


def pack(slot: Slot) -> int:
    return 4 * slot.number + 2 * slot.has_gradient + slot.is_input


def module_event(key: Tensor, tensors: list[Tensor], loss: Tensor | None, flags: int, slots: list[int] | None) -> None:
    if flags & Flags.FIRST or not hasattr(_thread, "run"):
        _thread.run = Run(next_node_number() - 1)  # a node is numbered just before its forward runs
    port = _ports.get(int(key))
    if port is not None and port.listener is not None:
        traced = Traced(tensors)
        traced.flags, traced.loss, traced.run = Flags(flags), loss, _thread.run
        traced.slots = None if slots is None else [Slot(slot >> 2, bool(slot & 2), bool(slot & 1)) for slot in slots]
        port.listener(traced)


def gradient_event(gradient: Tensor, slot: int) -> None:
    node: Any = torch._C._current_autograd_node()
    if node is not None:
        for listener in list(gradient_listeners):
            listener.on_gradient(node._sequence_nr(), slot, gradient)
