"""What the parts of one step's tracer share."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state
from torch.compiler import is_compiling

from monitor.dumping.collector import Call, Collector
from monitor.dumping.stacks import Stacks
from monitor.pytorch.dump.gradients import BackwardEntries
from monitor.pytorch.dump.tensors import TorchTensors
from monitor.pytorch.dump.watch import Watch
from monitor.pytorch.hooks import Hook, shield


class Context:
    alone: ClassVar[Context | None] = None
    """Set while a replay runs, whose calls are no part of any other dump."""

    def __init__(self, collector: Collector, tensors: TorchTensors, stacks: Stacks, watch: Watch | None) -> None:
        self.collector = collector
        self.tensors = tensors
        self.stacks = stacks
        self.watch = watch
        self.active = False
        self.in_token_range = True
        self.apis_paused = False
        self.backward = BackwardEntries(collector, self.guard, watch)
        self.on_call: Callable[[Call, Any, dict[str, Any], list[Tensor]], None] | None = None
        """Told of each API call before it runs: its arguments, and the tensors that it may write."""
        self._outer_task = torch._C._current_graph_task_id()

    @property
    def listening(self) -> bool:
        return (
            self.active
            and self.in_token_range
            and (Context.alone or self) is self
            and self.collector.is_open
            and not (_get_tracing_state() or _are_functorch_transforms_active())
        )

    def guard(self, callback: Callable[..., object]) -> Hook:
        """A hook that runs only while the dump does, in one thread at a time, and that raises nothing."""
        shielded, lock = shield(callback, self.collector.output.fail), self.collector.lock

        def guarded(*args: Any) -> None:
            if not is_compiling() and self.listening:
                with lock:
                    shielded(*args)

        return guarded

    def begin(self, label: str, caller: FrameType | None, *, is_module: bool = False) -> Call:
        is_recompute = torch._C._current_graph_task_id() not in (-1, self._outer_task) and torch.is_grad_enabled()
        return self.collector.begin(label, self.stacks.take(caller), is_module=is_module, is_recompute=is_recompute)
