"""Leaves out a step of an `NpuFused*` optimizer.

It updates combined buffers, whatever each `.grad` is. Hidden gradients would not stop it, and in its first step they
would keep it from ever making its state.
"""

from __future__ import annotations

from typing import Any

from monitor.pytorch.stacks import is_a

_WRITERS = ("_maybe_init_combined_states", "_group_step")


def _nothing(*_args: Any) -> None: ...


def pause(optimizer: Any) -> bool:
    """False for any other kind of optimizer."""
    is_fused = is_a(optimizer, "NpuFusedOptimizerBase")
    if is_fused:
        vars(optimizer).update(dict.fromkeys(_WRITERS, _nothing))
    return is_fused


def resume(optimizer: Any) -> None:
    for name in _WRITERS:
        if vars(optimizer).get(name) is _nothing:
            delattr(optimizer, name)
