"""What the parts of one step's tracer share, on MindSpore."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mindspore import Tensor

from monitor.dumping import context
from monitor.dumping.collector import Collector
from monitor.dumping.context import Hook
from monitor.dumping.gradients import BackwardEntries
from monitor.dumping.stacks import Stacks
from monitor.mindspore.arrays import device_target, dtype_name, executor, wait
from monitor.mindspore.dump.compiled import TensorHook, hidden
from monitor.mindspore.dump.tensors import HostTensor, MindSporeTensors, elements, needs_gradient
from monitor.recording.patches import Handle


class Context(context.Context):
    tensors: MindSporeTensors

    def __init__(self, collector: Collector, tensors: MindSporeTensors, stacks: Stacks) -> None:
        super().__init__(collector, tensors, stacks)
        self._waits = collector.reads and device_target() == "CPU"
        self.backward = BackwardEntries(self)

    def settle(self) -> None:
        """Outside any shield: it raises what an operator of the user's raised."""
        if self._waits:
            wait()

    def shield(self, callback: Callable[..., object]) -> Hook:
        def shielded(*args: Any) -> None:
            hidden.depth += 1
            try:
                callback(*args)
            except Exception as error:
                self.collector.output.fail(error)
            finally:
                hidden.depth -= 1

        return shielded

    def guard(self, callback: Callable[..., object]) -> Hook:
        shielded, lock = self.shield(callback), self.collector.lock

        def guarded(*args: Any) -> None:
            if self.listening:
                self.settle()
                with lock:
                    shielded(*args)

        return guarded

    def needs_gradient(self, value: Any) -> bool:
        return isinstance(value, Tensor) and needs_gradient(value)

    def hook_tensor(self, tensor: Any, hook: Hook, *args: Any) -> Handle:
        return TensorHook(tensor, partial(hook, *args))

    def backward_number(self) -> int:
        return executor.get_current_autodiff_engine_id()

    def after_backward(self, callback: Callable[[], None]) -> None:
        executor.queue_backward_final_callback(callback)

    def add_gradients(self, total: Any, piece: Any, *, owns_total: bool) -> Any:
        """On the host, where no node is made for it."""
        array = elements(piece)
        return HostTensor(np.array(array) if total is None else np.asarray(total.array + array), dtype_name(piece))

    def forget_statistics(self) -> None:
        """None are remembered."""
