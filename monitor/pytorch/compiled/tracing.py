"""The side of a module's hooks that dynamo traces. Whatever it looks at becomes a guard, so it looks at little."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from monitor.pytorch.compiled.lowering import define_operators, graph_in_progress, operators
from monitor.pytorch.compiled.runtime import Flags, Port
from monitor.recording.nested import MAX_DEPTH, MAX_ITEMS

_LEAVING, _WITH_GRADIENTS = Flags.LEAVING.value, Flags.WITH_GRADIENTS.value
_STARTED_WITH_GRADIENTS = Flags.STARTED_WITH_GRADIENTS.value


class Subgraphs:
    calls_passed_over = 0
    """Counted while graphs are built."""


@cache
def can_observe_graphs() -> bool:
    try:
        for question in (_takes_side_effects, _started_with_gradients):
            torch.compiler.assume_constant_result(question)
        return define_operators() is not None
    except Exception:  # a torch in which these have changed; it is said if anything is compiled
        return False


def trace_call(port: Port, module: nn.Module, value: Any, leaving: bool) -> None:
    if not (port.is_open and _takes_side_effects()):
        return
    flags = _LEAVING if leaving else 0
    if torch.is_grad_enabled():
        flags += _WITH_GRADIENTS
    if _started_with_gradients():
        flags += _STARTED_WITH_GRADIENTS
    # A graph for evaluation is left alone. One that trains without gradients may be in a reentrant checkpoint.
    if flags > _LEAVING or module.training:
        loss = _loss_in(value) if leaving else None
        operators.observe.default(port.key, _tensors_in(value, 0), loss, flags)


def _tensors_in(value: Any, depth: int) -> list[Tensor]:
    """As `tensors_in`, without `id` and with no mapping's own code, which dynamo would guard on or break at."""
    if isinstance(value, Tensor):
        return [value]
    items: Any
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, dict):
        items = list(value.values())
    elif _is_dataclass(value):
        items = [getattr(value, name, None) for name in type(value).__dataclass_fields__]
    else:
        return []
    found: list[Tensor] = []
    if depth <= MAX_DEPTH and len(items) <= MAX_ITEMS:
        for item in items:
            found += _tensors_in(item, depth + 1)
    return found


def _is_dataclass(value: Any) -> bool:
    return not isinstance(value, (int, float, str, type(None))) and hasattr(type(value), "__dataclass_fields__")


def _loss_in(output: Any) -> Tensor | None:
    loss = None
    if isinstance(output, dict):
        loss = output.get("loss")
    elif isinstance(output, tuple) or (not isinstance(output, Tensor) and _is_dataclass(output)):
        loss = getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else None


def _takes_side_effects() -> bool:
    """Not an exported graph, nor the body of `torch.cond`, `vmap`, an autograd function and the like."""
    try:
        output = graph_in_progress()
        if output.export or torch.compiler.is_exporting() or torch.is_inference_mode_enabled():
            return False
        if torch._C._are_functorch_transforms_active():
            return False
        checkpoint = torch.ops.higher_order.tag_activation_checkpoint
        if all(tracer.parent is None or tracer.source_target is checkpoint for tracer in output.tracers):
            return True
        Subgraphs.calls_passed_over += 1
        return False
    except AttributeError:  # a torch that keeps these elsewhere; the missing calls are noticed at the first step
        return False


def _started_with_gradients() -> bool:
    try:
        return graph_in_progress().tracing_context.global_context.global_state["grad_enabled"][1]
    except (AttributeError, LookupError):
        return True
