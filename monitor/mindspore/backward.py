"""Knows which micro-step a gradient serves, and the loss scale that it carries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from monitor.mindspore.arrays import executor
from monitor.mindspore.graphs import Runtime
from monitor.recording.calls import Forward
from monitor.recording.recorder import Recorder


def in_backward() -> bool:
    return executor.get_current_autodiff_engine_id() != -1


class AfterBackward:
    """Puts calls off until the running backward ends, so that its operators are waited for once and not for each."""

    def __init__(self, callback: Callable[..., None]) -> None:
        self._callback = callback
        self._engine = -1
        self._calls: list[tuple[Any, ...]] = []

    def add(self, *args: Any) -> None:
        engine = executor.get_current_autodiff_engine_id()
        if engine != self._engine or not self._calls:  # backwards nest, and one that raises never ends
            self._engine, self._calls = engine, []
            executor.queue_backward_final_callback(partial(self._run, self._calls))
        self._calls.append(args)

    def _run(self, calls: list[tuple[Any, ...]]) -> None:
        waiting, calls[:] = calls[:], []
        for args in waiting:
            self._callback(*args)


class Backward:
    """A backward lasts from its first gradient to the next forward or update: a graph marks no end."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.running = self.saw_forward = False
        self.micro_step = 0
        self.count = 0
        """In this step."""
        self.usual_count: int | None = None
        """In the last step that ended with an update."""
        self.loss_scale: float | None = None
        self.before_training: Callable[[], None] = lambda: None
        self.on_start: Callable[[], None] = lambda: None

    @property
    def scale(self) -> float:
        return self.loss_scale or 1.0

    def confirm(self, forward: Forward, started: float | None = None) -> None:
        """The forward is training."""
        if forward.micro_step is None:
            self.before_training()
            self.running, self.saw_forward = False, True
            if started is not None:
                self.recorder.note_training(since=started)
            forward.confirm()

    def reach(self, forward: Forward | None = None) -> bool:
        """Called for every gradient. False if there is nothing to record."""
        recorder = self.recorder
        if forward is not None:
            if forward.expired:
                return False
            self.confirm(forward)
        if not self.running:
            if not self.saw_forward:
                self.before_training()
            self.running, self.count = True, self.count + 1
            known = None if forward is None else forward.micro_step
            self.micro_step = recorder.micro_steps.start_backward() if known is None else known
            recorder.note_training(self.micro_step)
            if recorder.active and self.loss_scale is not None:
                recorder.frame.noticed_scalars["loss_scale"] = [self.loss_scale]
            self.on_start()
        # A gradient penalty's backward, which builds a graph, is part of the forward.
        if Runtime.thread.is_in_graph or not executor.requires_grad():
            recorder.micro_steps.finish()
        return recorder.active
