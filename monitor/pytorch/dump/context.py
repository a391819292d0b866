"""What the parts of one step's tracer share, on torch."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from monitor.dumping import context
from monitor.dumping.collector import Call, Collector
from monitor.dumping.gradients import BackwardEntries
from monitor.dumping.stacks import Stacks
from monitor.dumping.watch import Watch
from monitor.pytorch.dump.tensors import TorchTensors
from monitor.pytorch.hooks import Hook, shield, tensor_hook
from monitor.pytorch.private import engine, in_functorch, tracing_state
from monitor.recording.patches import Handle


class Context(context.Context):
    tensors: TorchTensors
    alone: ClassVar[Context | None] = None
    """Set while a replay runs, whose calls are no part of any other dump."""

    def __init__(self, collector: Collector, tensors: TorchTensors, stacks: Stacks, watch: Watch | None) -> None:
        super().__init__(collector, tensors, stacks)
        self.watch = watch
        self.backward = BackwardEntries(self, watch)
        self.on_call: Callable[[Call, Any, dict[str, Any], list[Tensor]], None] | None = None
        """Told of each API call before it runs: its arguments, and the tensors that it may write."""
        self._outer_task = self.backward_number()

    @property
    def listening(self) -> bool:
        return super().listening and (Context.alone or self) is self and not (tracing_state() or in_functorch())

    def shield(self, callback: Callable[..., object]) -> Hook:
        return shield(callback, self.collector.output.fail)

    def guard(self, callback: Callable[..., object]) -> Hook:
        shielded, lock = self.shield(callback), self.collector.lock

        def guarded(*args: Any) -> None:
            if not is_compiling() and self.listening:
                with lock:
                    shielded(*args)

        return guarded

    def needs_gradient(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad

    def hook_tensor(self, tensor: Any, hook: Hook, *args: Any) -> Handle:
        return tensor.register_hook(tensor_hook(hook, *args))

    def backward_number(self) -> int:
        return torch._C._current_graph_task_id()

    def after_backward(self, callback: Callable[[], None]) -> None:
        engine.queue_callback(callback)

    def add_gradients(self, total: Tensor | None, piece: Tensor, *, owns_total: bool) -> Tensor:
        piece = piece.detach()
        if total is None:
            return piece
        if total.layout is not torch.strided:
            return piece + total
        return total.add_(piece) if owns_total else total + piece

    def forget_statistics(self) -> None:
        self.tensors.memo.clear()

    def begin(self, label: str, caller: FrameType | None, *, is_module: bool = False) -> Call:
        is_recompute = self.backward_number() not in (-1, self._outer_task) and torch.is_grad_enabled()
        return self.collector.begin(label, self.stacks.take(caller), is_module=is_module, is_recompute=is_recompute)
