"""The names of torch's that it does not promise to keep, and what is switched off without each.

Code that runs only for a part in `NEEDS` may use that part's names directly. Whatever is needed at import, or outside
any part, is taken from here. `Class().name` is an attribute of each instance.

Not listed are a module's `_modules`, `_parameters` and `_buffers`, without which there is no model to look at, and the
insides of FSDP, which `Inventory.with_homes` guards as a whole.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

MODULE_CALLS, IN_GRAPHS, DUMPS = "module calls", "activations inside compiled code", "dumps"
JOINT_RUN, COLLECTIVES = "the ranks as one run", "the last collective of a rank that stops"

_SHIELD = (
    "torch._C.DisableTorchFunction",
    "torch._C._len_torch_dispatch_stack",
    "torch.utils._python_dispatch._disable_current_modes",
)
_BACKWARD = ("torch._C._current_graph_task_id", "torch.autograd.Variable._execution_engine")
_TABLES = (
    "torch.nn.Module()._forward_hooks",
    "torch.nn.Module()._forward_hooks_always_called",
    "torch.nn.Module()._forward_hooks_with_kwargs",
    "torch.nn.Module()._forward_pre_hooks",
    "torch.nn.Module()._forward_pre_hooks_with_kwargs",
)
_HOOKS = (
    *_SHIELD,
    *_BACKWARD,
    *_TABLES,
    "torch.Tensor._base",
    "torch._C._are_functorch_transforms_active",
    "torch._C._get_tracing_state",
    "torch._C._is_fwd_grad_enabled",
)
_NODES = (
    "torch.Tensor._version",
    "torch._C._FunctionBase._sequence_nr",
    "torch._C._autograd._get_sequence_nr",
    "torch._C._current_autograd_node",
)
_MODES = (
    "torch._C._get_function_stack_at",
    "torch._C._len_torch_function_stack",
    "torch._C._pop_torch_function_stack",
    "torch._C._push_on_torch_function_stack",
    "torch._GLOBAL_DEVICE_CONTEXT",
    "torch._ops.OpOverload",
    "torch._ops.OpOverloadPacket",
    "torch.ops.aten.mm._qualified_op_name",
    "torch.ops.aten.mm.default._schema",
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
    MODULE_CALLS: _HOOKS,
    "activations": _NODES,
    "attention": (*_MODES, "torch._C._EnableTorchFunction"),
    "replay": (
        *_DUMPS,
        "torch.Tensor._backward_hooks",
        "torch.UntypedStorage._cdata",
        "torch._C._EnableTorchFunction",
        "torch.nn.Module()._non_persistent_buffers_set",
        "torch.utils._pytree.tree_map",
    ),
    "communication": ("torch._C.DispatchKey", "torch.library.Library._destroy"),
    "gradients left from the last step": ("torch.Tensor._version",),
    "gradients": ("torch.autograd.Variable._execution_engine",),
    "this rank's own gradients": _BACKWARD,
    "this rank's own time": (*_BACKWARD, *_TABLES),
    JOINT_RUN: ("torch.distributed.distributed_c10d._get_default_store",),
    COLLECTIVES: ("torch._C._distributed_c10d._dump_fr_trace_json",),
    DUMPS: _DUMPS,
    IN_GRAPHS: (
        "torch._C._get_dispatch_mode",
        "torch._C._TorchDispatchModeKey",
        "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
        "torch._from_functional_tensor",
        "torch._functorch.config",
        "torch._library.effects.EffectType",
        "torch.fx.experimental.proxy_tensor.get_proxy_mode",
        "torch.fx.experimental.proxy_tensor.get_proxy_slot",
        "torch.library.Library._register_effectful_op",
        "torch.utils._python_dispatch.is_traceable_wrapper_subclass",
        *_NODES,
    ),
}


def find(name: str, otherwise: Any = None) -> Any:
    path, _, of_instance = name.partition("().")
    try:
        found = pkgutil.resolve_name(path)
        return getattr(found(), of_instance) if of_instance else found
    except (ImportError, AttributeError):
        return otherwise


def lacks(what: str) -> str:
    return f"torch {torch.__version__} has no {what}. Upgrade torch or trainermon."


def why_off(part: str) -> str | None:
    """None if this torch has all that the part needs."""
    return next((lacks(name) for name in NEEDS.get(part, ()) if find(name) is None), None)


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
_STRATEGY = ("torch._C._dynamo.eval_frame._FrameAction", "torch._C._dynamo.eval_frame._FrameExecStrategy")
frames = find("torch._C._dynamo.eval_frame") if all(map(find, _STRATEGY)) else None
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
