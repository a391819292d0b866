"""A rank's own part of a step's time. The whole step takes every rank as long as the slowest, so it names nobody."""

from __future__ import annotations

import time
from typing import Any

from monitor.pytorch.events import Update
from monitor.pytorch.hooks import ModuleHooks, eager_only
from monitor.pytorch.private import engine
from monitor.pytorch.probe import Context, Probe
from monitor.pytorch.stacks import is_a
from monitor.recording.calls import Site, Visit
from monitor.recording.patches import remove_all
from monitor.records.kinds import OWN_TIME


class OwnTime(Probe):
    """The clock stands where DDP waits for the others: before its forward, and after its backward."""

    part = "this rank's own time"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hooks: list[ModuleHooks] = []
        self._on_gradients_done = self.hook(self._pause)
        self._total: float | None = None
        """None until a step is seen from its start."""
        self._since: float | None = None

    def wanted(self) -> bool:
        return self.recorder.is_distributed

    def watches(self, site: Site) -> bool:
        return not site.name

    def attach(self) -> None:
        for model in self.context.inventory.models:
            if is_a(model, "DistributedDataParallel", "FullyShardedDataParallel"):
                pause, resume = (eager_only(self.hook(handler)) for handler in (self._pause, self._resume))
                self._hooks.append(ModuleHooks(model, pause, resume))
                self._hooks[-1].add()

    def detach(self) -> None:
        remove_all(self._hooks)

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._resume()

    def start_backward(self) -> None:
        engine.queue_callback(self._on_gradients_done)  # ahead of the one in which the wrapper waits

    def end_backward(self) -> None:
        self._resume()

    def before_update(self, update: Update) -> None:
        if update.first and self._total is not None and self.recorder.pipeline_stage is None:
            self._pause()
            self.recorder.frame.noticed_scalars[OWN_TIME].append(self._total)

    def between_steps(self) -> None:
        self._total, self._since = 0.0, time.perf_counter()

    def _pause(self, *_: Any) -> None:
        if self._total is not None and self._since is not None:
            self._total += time.perf_counter() - self._since
        self._since = None

    def _resume(self, *_: Any) -> None:
        self._since = self._since or time.perf_counter()
