"""The names of torch's that it does not promise to keep, and what is switched off without each.

Code that runs only for a part in `NEEDS` may use that part's names directly. Whatever is needed at import, or outside
any part, is taken from here.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

MODULE_CALLS, IN_GRAPHS, DUMPS = "module calls", "activations inside compiled code", "dumps"

_SHIELD = (
    "torch._C.DisableTorchFunction",
    "torch._C._len_torch_dispatch_stack",
    "torch.utils._python_dispatch._disable_current_modes",
)
_BACKWARD = ("torch._C._current_graph_task_id", "torch.autograd.Variable._execution_engine")
_HOOKS = (*_SHIELD, *_BACKWARD, "torch._C._get_tracing_state", "torch._C._are_functorch_transforms_active")
_NODES = ("torch._C._autograd._get_sequence_nr", "torch._C._current_autograd_node")
_MODES = (
    "torch._C._get_function_stack_at",
    "torch._C._len_torch_function_stack",
    "torch._C._pop_torch_function_stack",
    "torch._C._push_on_torch_function_stack",
    "torch._GLOBAL_DEVICE_CONTEXT",
    "torch._ops.OpOverload",
    "torch._ops.OpOverloadPacket",
)
_DUMPS = (
    *_HOOKS,
    *_NODES,
    *_MODES,
    "torch._C.ScriptFunction",
    "torch._C.ScriptMethod",
    "torch._C.TensorBase",
    "torch._C._should_allow_numbers_as_tensors",
    "torch.utils._python_dispatch.TorchDispatchMode",
)

NEEDS: dict[str, tuple[str, ...]] = {
    MODULE_CALLS: (*_HOOKS, "torch._C._is_fwd_grad_enabled"),
    "activations": _NODES,
    "attention": (*_MODES, "torch._C._EnableTorchFunction"),
    "replay": (*_DUMPS, "torch._C._EnableTorchFunction", "torch.utils._pytree.tree_map"),
    "communication": ("torch._C.DispatchKey",),
    "gradients": ("torch.autograd.Variable._execution_engine",),
    "this rank's own gradients": _BACKWARD,
    "this rank's own time": _BACKWARD,
    DUMPS: _DUMPS,
    # Looked up only when a graph is built, since some load the compiler.
    IN_GRAPHS: (
        "torch._C._get_dispatch_mode",
        "torch._C._TorchDispatchModeKey",
        "torch._from_functional_tensor",
        "torch._library.effects.EffectType",
        "torch.library.Library._register_effectful_op",
        "torch.utils._python_dispatch.is_traceable_wrapper_subclass",
        *_NODES,
    ),
}


def find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def why_off(part: str) -> str | None:
    """None if this torch has all that the part needs."""
    if absent := [name for name in NEEDS.get(part, ()) if find(name) is None]:
        return f"torch {torch.__version__} has no {absent[0]}. Upgrade torch or trainermon."
    return None


def _or_raising(name: str) -> Callable[..., Any]:
    def absent(*_args: Any) -> None:
        raise NotImplementedError(f"torch {torch.__version__} has no {name}")

    return find(name, absent)


class _Absent:
    """Nothing is an instance of it."""


DisableTorchFunction = find("torch._C.DisableTorchFunction", nullcontext)
OpOverload = find("torch._ops.OpOverload", _Absent)
OpOverloadPacket = find("torch._ops.OpOverloadPacket", _Absent)
TorchDispatchMode = find("torch.utils._python_dispatch.TorchDispatchMode", _Absent)
SCRIPT_TYPES: tuple[Any, ...] = (find("torch._C.ScriptFunction", _Absent), find("torch._C.ScriptMethod", _Absent))

engine = find("torch.autograd.Variable._execution_engine")
frames = find("torch._C._dynamo.eval_frame")
disable_dynamo = find("torch._disable_dynamo") or torch.compiler.disable
disable_dispatch_modes = find("torch.utils._python_dispatch._disable_current_modes", nullcontext)
dispatch_depth = find("torch._C._len_torch_dispatch_stack", lambda: 0)
graph_task = find("torch._C._current_graph_task_id", lambda: -1)
has_storage = find("torch._C._has_storage", lambda tensor: type(tensor) in (torch.Tensor, torch.nn.Parameter))
in_functorch = find("torch._C._are_functorch_transforms_active", lambda: False)
tracing_state = find("torch._C._get_tracing_state", lambda: None)
is_wrapper = _or_raising("torch.utils._python_dispatch.is_traceable_wrapper_subclass")
next_node_number = _or_raising("torch._C._autograd._get_sequence_nr")
tree_map = _or_raising("torch.utils._pytree.tree_map")
