"""msprobe's functions for saving single values on MindSpore, in a compiled graph or outside one.

Each directory is the dump of a debugger of its own, with the task tensor at the level debug.
"""

from __future__ import annotations

from typing import Any

from mindspore import ops

from monitor.debugger import PrecisionDebugger

__all__ = ["save", "save_grad", "step"]

_debuggers: dict[str, PrecisionDebugger] = {}
_steps_ended = 0


@ops.constexpr(reuse_result=False)
def _debugger_of(save_dir: str) -> PrecisionDebugger:
    if save_dir not in _debuggers:
        newest = PrecisionDebugger._newest
        config = {"task": "tensor", "level": "debug", "dump_path": save_dir, "framework": "mindspore"}
        _debuggers[save_dir] = PrecisionDebugger(config)
        _debuggers[save_dir].set_init_step(_steps_ended)
        PrecisionDebugger._newest = newest  # the user's own goes on answering for the class
    return _debuggers[save_dir]


def save(save_dir: str, name: str, data: Any) -> Any:
    return _debugger_of(save_dir).save(data, name, False)


def save_grad(save_dir: str, name: str, data: Any) -> Any:
    """Returns the value, which the model must go on with."""
    return _debugger_of(save_dir).save_grad(data, name)


def step() -> None:
    """Ends the step in every directory. Call it outside the graph."""
    global _steps_ended
    _steps_ended += 1
    for debugger in _debuggers.values():
        debugger.step()
