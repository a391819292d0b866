"""Lets a module run without a trace: for the time, it and its children hold copies of all that they own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from monitor.pytorch.modes import put_modes, take_modes
from monitor.pytorch.replay.copier import Copier
from monitor.pytorch.replay.guard import Abort, Guard
from monitor.pytorch.replay.moment import Moment, RandomState

_SHARDING_MARKS = ("_is_fsdp_managed_module", "_fsdp_wrapped_module", "_get_fsdp_state")


@contextmanager
def sandbox(moment: Moment, guard: Guard) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields copies of the arguments. The monitor's hooks and the user's function modes are off inside."""
    modules = list(moment.site.module.modules())
    is_marked = any(hasattr(module, mark) for module in modules[1:] for mark in _SHARDING_MARKS)
    if is_marked or any(hasattr(parameter, "ds_id") for parameter in moment.site.module.parameters()):
        raise Abort("its weights are sharded")
    if moment.inputs_changed:
        raise Abort("its input was changed in place")
    copier = Copier(guard)
    # What is likeliest to be written comes first in the budget.
    args, kwargs = copier.copy((moment.args, moment.kwargs))
    for buffer in moment.site.module.buffers():
        copier.copy(buffer)
    with ExitStack() as undo:
        undo.callback(RandomState.now(moment.device).restore)
        undo.callback(guard.restore_generators)
        undo.callback(put_modes, take_modes())
        undo.callback(take_modes)
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                undo.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", copier.state_of(module))
                for name, value in moment.counters.get(module, {}).items():
                    (module._buffers if name in module._buffers else vars(module))[name] = copier.copy(value)
        undo.enter_context(torch._C._EnableTorchFunction())
        yield args, kwargs
