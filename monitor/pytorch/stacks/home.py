"""This rank's part of one parameter, wherever a training stack keeps it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from monitor.pytorch.measure import local


@dataclass(frozen=True, eq=False)
class Home:
    shape: tuple[int, ...]
    """Of the whole parameter."""
    held: Tensor | None
    """What the optimizer updates: the parameter, its float32 master, or a flat buffer. None where there is no part."""
    gradient: Callable[[], Tensor | None]
    """Of the part, once it is reduced."""
    leaf: Callable[[], Tensor | None]
    """Where autograd delivers this rank's own gradient."""
    own_gradient: Callable[[Tensor], Tensor | None] = lambda arriving: arriving
    """The parameter's share of what arrives there."""
    span: slice | None = None
    """Where the part lies in the flattened `held`. None: it is all of it."""
    part: str = ""
    """Ranks with the same text hold the same elements."""
    is_gathered: bool = False
    """Whether its module has it only while it runs."""
    is_split: bool = False
    """Whether its module only ever has a part of it, as under tensor parallelism."""
    is_reduced_in_backward: bool = True

    @property
    def elements(self) -> int:
        if self.held is None:
            return 0
        return local(self.held).numel() if self.span is None else self.span.stop - self.span.start

    @property
    def is_whole(self) -> bool:
        return self.elements == math.prod(self.shape)

    def cut(self, tensor: Tensor) -> Tensor | None:
        """The part, out of `held` or of a state that is laid out like it. None for any other."""
        if self.held is None or tensor.shape != self.held.shape:
            return None
        if self.span is None:
            return self.shaped(local(tensor))
        flat = tensor.detach().view(-1)
        return self.shaped(flat[self.span]) if len(flat) >= self.span.stop else None

    def shaped(self, part: Tensor) -> Tensor:
        return part.view(self.shape) if part.dim() == 1 and part.numel() == math.prod(self.shape) else part


Homes = dict[nn.Module, dict[str, tuple[nn.Parameter, Home]]]
"""By module and name. With each is the parameter that says whether it is trained."""


def is_a(thing: Any, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(thing).__mro__)
