"""Callbacks that dump the steps of MindSpore's `Model.train` and `Model.fit`."""

from __future__ import annotations

from typing import Any

from mindspore.train import Callback

from monitor.debugger import PrecisionDebugger
from monitor.messages import InputError

__all__ = ["DumpCallback", "MsprobeInitStep", "MsprobeStep"]


class DumpCallback(Callback):
    """`model.train(..., callbacks=[DumpCallback(debugger)])`. A debugger with no model gets the network."""

    def __init__(self, debugger: PrecisionDebugger) -> None:
        if not isinstance(debugger, PrecisionDebugger):
            raise InputError(f"Give the callback a PrecisionDebugger, not a {type(debugger).__name__}.")
        self.debugger = debugger

    def __exit__(self, *error: Any) -> None:
        self.debugger.stop()  # a step that raised has no end

    def on_train_step_begin(self, run_context: Any) -> None:
        self.debugger.start(None if self.debugger.has_model else run_context.original_args().network)

    def on_train_step_end(self, run_context: Any) -> None:
        self.debugger.stop()
        self.debugger.step()


MsprobeStep = DumpCallback


class MsprobeInitStep(Callback):
    """Makes the newest debugger count from the step at which training resumes."""

    def on_train_begin(self, run_context: Any) -> None:
        PrecisionDebugger.set_init_step(run_context.original_args().cur_step_num)
