"""A module, a forward, and one call of a module in it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from monitor.recording.frame import Frame
from monitor.recording.readings import Origin
from monitor.recording.recorder import Recorder


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    module: Any
    vpp_stage: int
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return self.vpp_stage, self.name

    def path(self, member: str) -> str:
        return f"{self.name}.{member}" if self.name else member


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
