"""Finds where gradients enter and leave the part of the autograd graph that one call made.

MindSpore numbers its nodes as it makes them, but does not show the counter. So a call's nodes are those that are newer
than any seen before it began, its inputs' among them.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from mindspore import Tensor

from monitor.dumping.routes import Port, Route

Edge = tuple[int, int]
"""A node's id, and the position among its outputs."""


class _Newest(threading.local):
    number = -1


class Source(NamedTuple):
    """Where a tensor came from, taken before a call can change it in place."""

    tensor: Tensor
    node: Any
    """None for a leaf."""
    position: int

    @property
    def edge(self) -> Edge | None:
        # A parameter gets its node when it is first used.
        node = self.node or self.tensor._grad_node
        return node and (node._unique_id(), self.position)


class Routes:
    def __init__(self) -> None:
        self._newest = _Newest()

    @property
    def next_node(self) -> int:
        return self._newest.number + 1

    def sources(self, tensors: Sequence[Tensor]) -> list[Source]:
        found = []
        for tensor in tensors:
            node = tensor._grad_node
            if node is None or node.is_leaf():
                found.append(Source(tensor, None, 0))
            else:
                self._newest.number = max(self._newest.number, node._sequence_nr())
                found.append(Source(tensor, node, tensor._output_index))
        return found


def route_of(inputs: Sequence[Source], outputs: Sequence[Source], first_node: int, *, is_cell: bool) -> Route:
    """The entry's `output` follows the tensors among the arguments."""
    route, nodes = Route(len(outputs)), dict[int, Any]()  # each look at a node gives a new object
    for slot, (_, node, position) in enumerate(outputs):
        if node is not None and node._sequence_nr() >= first_node:
            route.ports[nodes.setdefault(node._unique_id(), node)][0].append(Port(slot, position))
    slots: defaultdict[Edge, list[int]] = defaultdict(list)
    for slot, source in enumerate(inputs if nodes else ()):
        if edge := source.edge:
            slots[edge].append(slot)
    if not slots:
        return route
    route.outputs = len(inputs)
    departures: defaultdict[Edge, list[tuple[Any, int]]] = defaultdict(list)
    left = list(nodes.values())
    while left:
        node = left.pop()
        for position, (target, target_position) in enumerate(node.next_functions):
            if target is None:
                continue
            key = target._unique_id()
            if (key, target_position) in slots:
                departures[key, target_position].append((node, position))
            elif key not in nodes and not target.is_leaf() and target._sequence_nr() >= first_node:
                nodes[key] = target
                left.append(target)
    for edge, ways in departures.items():
        # In `x * x` each argument has a gradient of its own. Past one node it is not known which is whose.
        is_told_apart = not is_cell and len(nodes) == 1 and len(ways) == len(slots[edge])
        for index, (node, position) in enumerate(ways):
            route.ports[node][1].append(Port(slots[edge][index if is_told_apart else 0], position))
    return route


def passed_through(inputs: Sequence[Source], outputs: Sequence[Source]) -> int | None:
    """For a cell that returns one of its inputs as it came, the slot of that input."""
    if len(outputs) != 1 or outputs[0].node is None:
        return None
    return next((slot for slot, source in enumerate(inputs) if source.node and source.edge == outputs[0].edge), None)
