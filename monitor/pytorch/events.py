"""What the trackers hand to the probes."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from monitor.pytorch.inventory import Site, Weight
from monitor.pytorch.measure import Scale
from monitor.pytorch.parts import AnyOptimizer
from monitor.pytorch.stacks import is_a
from monitor.recording.frame import Frame
from monitor.recording.readings import Origin
from monitor.recording.recorder import Recorder


class Forward:
    """One outermost module call.

    It starts as a candidate, whose rows are kept aside. A model in train mode confirms it at once; otherwise only
    a backward can show that it was not evaluation, and if none comes it goes with its autograd graph.
    """

    def __init__(self, recorder: Recorder, site: Site, detailed: bool) -> None:
        self.detailed = detailed
        """Whether the probes that do not watch every step watch this one."""
        self.frame = Frame()
        self.micro_step: int | None = None
        """None while it is a candidate."""
        self.seen: dict[int, Any] = {}
        """By id, the activations that were read during the call."""
        self._recorder = recorder
        self._model = None if site.name else site
        self._started = time.perf_counter()
        self._unplaced: list[tuple[Hashable, Origin]] = []
        self._own_calls: Counter[Hashable] = Counter()

    @property
    def expired(self) -> bool:
        return self.frame.step is not None

    def new_origin(self, caller: Hashable, vpp_stage: int) -> Origin:
        if self.micro_step is not None:
            return Origin(vpp_stage, self.micro_step, self._recorder.micro_steps.next_call(caller, self.micro_step))
        origin = Origin(vpp_stage, 0, self._own_calls[caller])
        self._own_calls[caller] += 1
        self._unplaced.append((caller, origin))
        return origin

    def confirm(self) -> None:
        if self.micro_step is not None:
            return
        recorder = self._recorder
        self.micro_step = recorder.micro_steps.start_forward(self._model)
        recorder.note_training(self.micro_step, self._started)
        for caller, origin in self._unplaced:
            origin.micro_step, origin.call = self.micro_step, recorder.micro_steps.next_call(caller, self.micro_step)
        self._unplaced.clear()
        recorder.frame.absorb(self.frame)
        self.frame = recorder.frame


@dataclass(slots=True, eq=False)
class Visit:
    """One call of one module."""

    site: Site
    origin: Origin
    forward: Forward
    outermost: bool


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
