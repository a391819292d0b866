"""What the trackers hand to the probes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import Scale
from monitor.pytorch.parts import AnyOptimizer
from monitor.pytorch.stacks import is_a


@dataclass(frozen=True)
class Update:
    """One optimizer's step, or a step that the user ended by hand."""

    optimizer: AnyOptimizer | None
    weights: Sequence[Weight]
    """The watched, trainable ones. Those that no optimizer holds go with the step's first update."""
    first: bool
    gradient_scale: Scale = 1.0
    """What the gradients are still multiplied by."""
    number: int = 0
    """The optimizer's place among the monitored ones, from 1."""

    @cached_property
    def states(self) -> Mapping[Any, Any]:
        """By what the optimizer holds. Not for indexing, which would add an entry."""
        optimizer: Any = self.optimizer
        owner = optimizer.optim if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer
        return owner.state if owner else {}

    def holds(self, weight: Weight) -> bool:
        return id(weight.held) in self.groups

    @cached_property
    def groups(self) -> dict[int, dict[str, Any]]:
        """By the id of each parameter that the optimizer holds, its group."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return {id(parameter): group for group in groups for parameter in group["params"]}
