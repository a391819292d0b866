"""Follows values through one dump. It does not say which tensor is which, so each is known again by its statistics."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property

from dumps_to_tb.compare.calls import Call, Tensor
from dumps_to_tb.compare.measures import MASKED, measure

_MAX_REACHED = 48
"""A difference that passes more calls than this has lasted."""


class Flow:
    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._positions = {call: position for position, call in enumerate(calls)}

    def outputs_after(self, call: Call, count: int) -> Iterator[Tensor]:
        start = self._positions[call] + 1
        for later in self._calls[start : start + count]:
            yield from later.side("output") if later.name.direction == call.name.direction else ()

    def gradients_of(self, call: Call) -> list[Call]:
        names = (call.name._replace(direction="backward"), call.name._replace(direction="parameters_grad"))
        return [self._by_name[str(name)] for name in names if str(name) in self._by_name]

    def has_twin(self, tensor: Tensor, tolerance: float) -> bool:
        """For a tensor of the other dump."""
        highs, tensors = self._by_size.get(tensor.size, ((), ()))
        high = tensor.high or 0.0
        slack = tolerance * max(abs(high), low if (low := abs(tensor.low or 0.0)) < -MASKED else 0.0)
        near = tensors[bisect_left(highs, high - slack) : bisect_right(highs, high + slack)]
        return any(measure(tensor, other, None).relative <= tolerance for other in near)

    def reach(self, start: Call, other: Flow, tolerance: float) -> set[Call] | None:
        """The calls that its outputs pass until the other dump has the same values again; None if that never is."""
        reached, waiting = {start}, [start]
        while waiting:
            call = waiting.pop()
            outputs = call.side("output")
            lone = [tensor for tensor in outputs if not other.has_twin(tensor, tolerance)]
            users = {user for tensor in lone for user in self._users_of(tensor, call)}
            if not outputs or (not users and outputs[0] in lone):
                # What used it was not recorded, so the module around it has to tell.
                if (around := self._by_name.get(call.entry.parent or "")) is None:
                    return None
                users = {around}
            waiting += users - reached
            reached |= users
            if len(reached) > _MAX_REACHED:
                return None
        return reached

    def _users_of(self, tensor: Tensor, maker: Call) -> Iterator[Call]:
        users, made_at = self._users.get((maker.name.direction, tensor.likeness), ()), self._positions[maker]
        return (user for user in users if self._positions[user] > made_at)

    @cached_property
    def _by_name(self) -> dict[str, Call]:
        return {call.entry.name: call for call in self._calls}

    @cached_property
    def _users(self) -> dict[Hashable, list[Call]]:
        users: dict[Hashable, list[Call]] = defaultdict(list)
        for call in self._calls:
            for tensor in call.side("input"):
                users[call.name.direction, tensor.likeness].append(call)
        return users

    @cached_property
    def _by_size(self) -> dict[int, tuple[tuple[float, ...], tuple[Tensor, ...]]]:
        """Each sorted by its largest element."""
        groups: dict[int, list[tuple[float, Tensor]]] = defaultdict(list)
        for tensor in (tensor for call in self._calls for tensor in call.tensors):
            if tensor.high is not None and math.isfinite(tensor.high):
                groups[tensor.size].append((tensor.high, tensor))
        ordered = {size: sorted(group, key=lambda pair: pair[0]) for size, group in groups.items()}
        return {size: (tuple(p[0] for p in group), tuple(p[1] for p in group)) for size, group in ordered.items()}
