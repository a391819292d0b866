"""Dumps the steps after a fault that could not be replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from monitor.config.dump_settings import load_dump_settings
from monitor.diagnosis.origin import Origin
from monitor.dumping.collector import Collector
from monitor.dumping.disk import Budget
from monitor.dumping.disk_thread import DiskThread
from monitor.dumping.output import Output
from monitor.dumping.stacks import Stacks
from monitor.dumping.step_files import StepFiles
from monitor.dumping.suspects import Suspects
from monitor.pytorch.dump.tensors import TorchTensors
from monitor.pytorch.dump.tracer import Tracer

DISK_BUDGET_GB = 0.5
"""For one step."""


def has_compiled_parts(models: Sequence[nn.Module]) -> bool:
    return any(
        isinstance(module, torch._dynamo.OptimizedModule)
        or module._compiled_call_impl is not None
        or hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
        for model in models
        for module in model.modules()
    )


class StepDump:
    """From a step's first forward to its end. Compiled code that it meets, such as a loss, stays compiled."""

    def __init__(self, models: Sequence[nn.Module], directory: Path | None, report: Callable[[Origin], None]) -> None:
        settings, tensors = load_dump_settings({"level": "mix"}), TorchTensors("statistics")
        self._thread, budget = DiskThread(directory or Path()), Budget(DISK_BUDGET_GB * 1e9)
        output = StepFiles(directory, settings, tensors, budget, self._thread, set()) if directory else Output()
        self._suspects, self._report = Suspects(), report
        self._tracer = Tracer(Collector(settings, tensors, output, listener=self._suspects.observe), tensors, Stacks())
        self._tracer.attach(models, eager=False)

    def close(self) -> None:
        self._tracer.close()
        self._thread.close()
        if self._suspects.origin:
            self._report(self._suspects.origin)
