"""`torch.distributed.pipelining`. The user hands us only the modules, so a stage is found when it calls one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from monitor.pytorch.hooks import Hook
from monitor.pytorch.wrapped import Wrapped

_MODULE = "torch.distributed.pipelining.stage"
_REHEARSALS = ("_forward_metadata_inference", "_shape_inference")
_MAX_DEPTH = 32


class PipelineWatch:
    def __init__(self, on_stage: Callable[[Any], None], after_reduction: Hook) -> None:
        """A stage reduces its gradients, and divides them by the number of micro-batches, after its last backward."""
        self._on_stage, self._after_reduction = on_stage, after_reduction
        self._wrapped: dict[int, list[Wrapped]] = {}

    def is_rehearsal(self) -> bool:
        """At the start of a forward: whether a stage makes it only to learn the shapes. Notes a new stage."""
        frame: FrameType | None = sys._getframe(1) if _MODULE in sys.modules else None
        for _ in range(_MAX_DEPTH):
            if frame is None:
                break
            if frame.f_globals.get("__name__") == _MODULE:
                if frame.f_code.co_name in _REHEARSALS:
                    return True
                if frame.f_code.co_name == "forward_one_chunk":
                    self._note(frame.f_locals["self"])
                    break
            frame = frame.f_back
        return False

    def detach(self) -> None:
        while self._wrapped:
            for wrapped in self._wrapped.popitem()[1]:
                wrapped.remove()

    def _note(self, stage: Any) -> None:
        if id(stage) not in self._wrapped:
            names = [name for name in ("scale_grads", "perform_reduce_grad") if hasattr(stage, name)]
            self._wrapped[id(stage)] = [Wrapped(stage, name, self._around) for name in names]
            self._on_stage(stage)

    def _around(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._after_reduction()
        return result
