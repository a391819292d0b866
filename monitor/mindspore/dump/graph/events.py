"""What a running graph reports, and who hears it.

A graph can only pass tensors to Python. All that is known when it is compiled stays here, as a numbered `Site`.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from monitor.dumping.values import Keys

Kind = Literal["enter", "leave", "save", "save_grad", "input", "output", "parameter", "saved"]
"""The last four are gradients."""
Outline = tuple[Any, ...]
"""A value without its elements: `("list", *items)`, `("dict", keys, *items)`, `("plain", constant)`, `("unknown",)`,
or `("tensor", dtype, shape)`."""


class Site(NamedTuple):
    kind: Kind
    subject: int
    """The number of a cell, or of the debugger that saves."""
    outline: Outline
    path: Keys
    """Of a gradient, the way to its tensor in the value. A saved value's begins with its name."""


class Event(NamedTuple):
    site: Site
    call: int
    """The same for all events of one call, forward and backward."""
    arrays: Sequence[np.ndarray]
    """Of the tensors that are not empty. They are valid only while the listener runs."""


class Listener(Protocol):
    def hear(self, event: Event) -> None: ...


listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_sites: list[Site] = []
_site_numbers: dict[str, int] = {}
_subjects: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


def site_number(site: Site) -> int:
    key = repr(site)  # 1, 1.0 and True are equal
    if key not in _site_numbers:
        _site_numbers[key] = len(_sites)
        _sites.append(site)
    return _site_numbers[key]


def subject_number(subject: Any) -> int:
    """Not its id, which another object may get while the graph lives on."""
    if subject not in _subjects:
        _subjects[subject] = next(_numbers)
    return _subjects[subject]


def receive(site: np.ndarray, call: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    """An operator of the graph, run on the executor's threads. Call 0 asks for a new number, which it returns."""
    number = int(call[0]) or next(_numbers)
    with suppress(Exception):  # listeners tell of their own faults, and none may end the graph
        for listener in tuple(listeners):
            listener.hear(Event(_sites[site[0]], number, arrays))
    return np.array([number], np.int64)


def filled(outline: Outline, leaf: Callable[[Outline, Keys], Any], path: Keys = ()) -> Any:
    """The value again, with `leaf(outline, path)` for each tensor and each unknown."""
    kind, *parts = outline
    if kind == "list":
        return [filled(item, leaf, (*path, index)) for index, item in enumerate(parts)]
    if kind == "dict":
        return {key: filled(item, leaf, (*path, key)) for key, item in zip(parts[0], parts[1:], strict=True)}
    return parts[0] if kind == "plain" else leaf(outline, path)


def tensor_paths(outline: Outline, path: Keys = ()) -> list[Keys]:
    paths: list[Keys] = []
    filled(outline, lambda _, found: paths.append(found), path)
    return paths
