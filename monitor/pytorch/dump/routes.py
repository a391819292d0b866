"""Finds where gradients enter and leave the part of the autograd graph that one call made.

Autograd numbers its nodes as it makes them, so a call's nodes are those between two readings of that counter.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from monitor.dumping.routes import Port, Route

Edges = dict[Hashable, tuple[int, torch.Size | None]]
"""From where an edge leads, to the slot and shape of the input that it stands for."""


def _whole_shape(view: Tensor, base: Tensor) -> torch.Size | None:
    plain = not (view.is_nested or base.is_nested) and view.dtype is base.dtype
    whole = plain and view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()
    return view.shape if whole else None


def _edge(tensor: Tensor) -> Hashable:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _edge_to(node: Any, position: int) -> Hashable:
    return id(node.variable) if type(node).__name__ == "AccumulateGrad" else (node, position)


def input_edges(inputs: Sequence[Tensor]) -> Edges:
    """Taken before the call, which may change an input in place."""
    edges: Edges = {}
    for slot, tensor in enumerate(inputs):
        if tensor.requires_grad:
            edges.setdefault(_edge(tensor), (slot, None))
    for slot, tensor in enumerate(inputs):
        # Once a view is changed in place, its gradient goes straight to its base.
        if tensor.requires_grad and (base := tensor._base) is not None and (shape := _whole_shape(tensor, base)):
            edges.setdefault(_edge(base), (slot, shape))
    return edges


def _arrivals(outputs: Sequence[Tensor], made: range) -> Route:
    route = Route(len(outputs))
    for slot, tensor in enumerate(outputs):
        if (node := tensor.grad_fn) is not None and node._sequence_nr() in made:
            route.ports[node][0].append(Port(slot, tensor.output_nr))
        # A view that is later changed in place gets no gradient of its own; its base does.
        if (base := tensor._base) is not None and (node := base.grad_fn) is not None and node._sequence_nr() in made:
            route.ports[node][0].append(Port(slot, base.output_nr, _whole_shape(tensor, base)))
    return route


def _is_shared_cast(node: Any) -> bool:
    """Autocast casts a weight once, so the gradients of all later calls pass through the first call's cast."""
    if type(node).__name__ != "ToCopyBackward0" or not torch.is_autocast_cache_enabled():
        return False
    leaf = getattr(node.next_functions[0][0], "variable", None)
    if leaf is None or leaf.dtype is not torch.float32:
        return False
    return torch.amp.is_autocast_available(leaf.device.type) and torch.is_autocast_enabled(leaf.device.type)


def _departures(route: Route, made: range, ends_at: str = "") -> Iterator[tuple[Any, int, Hashable | None]]:
    """Depth first, each edge out of the call: its node, its position there, and where it leads."""
    seen = set()
    for root in list(route.ports):
        path = [] if root in seen else [(root, enumerate(root.next_functions))]
        seen.add(root)
        while path:
            node, edges = path[-1]
            for position, (target, target_position) in edges:
                if target is None:
                    yield node, position, None
                elif target._sequence_nr() not in made or type(target).__name__ == ends_at or _is_shared_cast(target):
                    yield node, position, _edge_to(target, target_position)
                elif target not in seen:
                    seen.add(target)
                    path.append((target, enumerate(target.next_functions)))
                    break
            else:
                path.pop()
    route.composite = len(seen) > 1


def api_route(outputs: Sequence[Tensor], made: range, *, is_linear: bool) -> Route:
    route = _arrivals(outputs, made)
    # As in msprobe, a weight's gradient is taken before `linear` transposes it back.
    departures = list(_departures(route, made, "TBackward0" if is_linear else ""))
    slots: dict[Hashable, int] = {}
    for node, position, edge in departures:
        key = edge if edge is not None and route.composite else (node, position, None)
        slot = slots.setdefault(key, len(slots))
        if edge is not None:
            route.ports[node][1].append(Port(slot, position))
    route.outputs = len(slots)
    return route


def module_route(outputs: Sequence[Tensor], made: range, edges: Edges, input_count: int) -> Route:
    route = _arrivals(outputs, made)
    if edges:
        route.outputs = input_count
        for node, position, edge in list(_departures(route, made)):
            if edge in edges:
                route.ports[node][1].append(Port(edges[edge][0], position, edges[edge][1]))
        route.composite = False
    return route


def passed_through(outputs: Sequence[Tensor], edges: Edges) -> int | None:
    """For a module that returns one of its inputs as it came, the slot of that input."""
    if len(outputs) == 1 and outputs[0].grad_fn is not None and (found := edges.get(_edge(outputs[0]))):
        return found[0]
    return None
