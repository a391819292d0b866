"""Defines the operators, and runs while AOTAutograd traces a forward and its backward."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from monitor.pytorch.backward import in_backward
from monitor.pytorch.compiled.runtime import Flags, Slot, gradient_event, module_event, pack
from monitor.pytorch.hooks import never_compiled
from monitor.pytorch.private import IN_GRAPHS, is_wrapper, why_off

# torch caches graphs on disk by the names of their operators: change the number whenever the lowering changes.
operators: Any = torch.ops.trainermon_1
_EVENT = "Tensor key, Tensor[] tensors, Tensor? loss, int flags"
_UNREADABLE = Slot(-1, False, False)


@cache
def define_operators() -> torch.library.Library | None:
    """None where torch is too old to keep operators with side effects in order, in a forward and its backward."""
    if why_off(IN_GRAPHS):
        return None
    library = torch.library.Library(operators.name, "DEF")
    library.define(f"observe({_EVENT}) -> ()")
    library.impl("observe", never_compiled(_observe), "CompositeImplicitAutograd")
    torch.fx.node.has_side_effect(operators.observe.default)
    # A CUDA graph would replay the kernels without the Python around them.
    tags = (torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe)
    events: list[tuple[Any, str]] = [
        (module_event, f"{_EVENT}, int[] slots"),
        (gradient_event, "Tensor gradient, int slot"),
    ]
    for event, arguments in events:
        name = f"{operators.name}::{event.__name__}"
        library.define(f"{event.__name__}({arguments}) -> ()", tags=tags)
        library.impl(event.__name__, never_compiled(event), "CompositeExplicitAutograd")
        torch.library.register_fake(name, lambda *_: None, lib=library)
        library._register_effectful_op(name, torch._library.effects.EffectType.ORDERED)
    return library


def _observe(key: Tensor, tensors: list[Tensor], loss: Tensor | None, flags: int) -> None:
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    if tracing is None:
        if type(key) is Tensor:  # else it is a fake, and only shapes are being worked out
            module_event(key, tensors, loss, flags, None)
        return
    graph = vars(tracing).setdefault("_trainermon_graph", _Graph())
    if in_backward() and graph.task != torch._C._current_graph_task_id():  # a checkpoint's recomputation
        return
    plain = [_plain(tensor) for tensor in tensors]
    slots = [_UNREADABLE if own is None else graph.slot(t, own) for t, own in zip(tensors, plain, strict=True)]
    if graph.is_empty:
        flags, graph.is_empty = flags | Flags.FIRST, False
        _adjust_compiler()
    shown = [key if own is None else own for own in plain]
    operators.module_event(key, shown, None if loss is None else _plain(loss), int(flags), list(map(pack, slots)))


def graph_in_progress() -> Any:
    """Dynamo's. Raises AttributeError where there is none."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


def _adjust_compiler() -> None:
    """Only until this graph is built."""
    with suppress(AttributeError):
        graph, config, undo = graph_in_progress(), torch._functorch.config, ExitStack()
        graph.add_cleanup_hook(undo.close)
        # The partitioner would save, and no longer recompute, what follows an operator that it cannot fuse.
        if config.ban_recompute_used_far_apart:
            undo.enter_context(config.patch(ban_recompute_used_far_apart=False))
        # Where DDP splits a graph, it would take the token that orders our operators for an output.
        if graph.tracing_context.fakify_first_call and not config.unlift_effect_tokens:
            undo.enter_context(config.patch(unlift_effect_tokens=True))


def _plain(tensor: Any) -> Tensor | None:
    """A wrapper would not know our operators. Of a DTensor we take this rank's elements, unless it is a partial sum."""
    if not is_wrapper(tensor):
        return tensor if tensor.layout is torch.strided and not tensor.is_meta else None
    wrapper: Any = tensor
    is_shard = hasattr(wrapper, "_local_tensor") and not any(place.is_partial() for place in wrapper.placements)
    return _plain(wrapper._local_tensor) if is_shard else None


class _Graph:
    def __init__(self) -> None:
        self.is_empty = True
        self.task = torch._C._current_graph_task_id()
        """A graph can be compiled in the middle of a real backward."""
        self._slots: dict[tuple[int, int], tuple[Tensor, Slot]] = {}

    def slot(self, tensor: Tensor, plain: Tensor) -> Slot:
        state = id(tensor), tensor._version
        if state not in self._slots:
            number, is_input = len(self._slots), _is_input(plain)
            self._slots[state] = tensor, Slot(number, _follow(tensor, number, is_input), is_input)
        return self._slots[state][1]


def _is_input(tensor: Tensor) -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode, functional = get_proxy_mode(), getattr(tensor, "elem", None)
    if mode is None or functional is None:
        return False
    traced: Any = get_proxy_slot(torch._from_functional_tensor(functional), mode.tracer, None)
    return traced is not None and traced.proxy.node.op == "placeholder"


def _follow(tensor: Tensor, slot: int, is_input: bool) -> bool:
    """Has the backward report the tensor's gradient. The hooks run only now, while that backward is traced."""
    node, base = tensor.grad_fn, tensor._base
    if not tensor.requires_grad or (node is None and base is not None and base.requires_grad):
        return False
    if node is None or is_input:  # the traced backward stops short of an input's node
        tensor.register_hook(partial(_report, slot))
        return True
    # Changing a view in place cuts its node out of the graph, and its gradient goes to its base's node.
    version, position = tensor._version, tensor.output_nr
    if base is None or base.grad_fn is None or is_wrapper(tensor) or base.dtype != tensor.dtype:
        node.register_prehook(lambda gradients: _report(slot, gradients[position]))
        return True
    base_position, base_layout = base.output_nr, (base.shape, base.stride())
    layout = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def own_node_fired(gradients: Any) -> None:
        if tensor._version == version:
            _report(slot, gradients[position])

    def base_node_fired(gradients: Any) -> None:
        if tensor._version != version and (whole := gradients[base_position]) is not None:
            with suppress(RuntimeError):  # a layout that cannot be rebuilt costs a row, not the compilation
                _report(slot, whole.new_empty_strided(*base_layout).copy_(whole).as_strided(*layout))

    node.register_prehook(own_node_fired)
    base.grad_fn.register_prehook(base_node_fired)
    return True


def _report(slot: int, gradient: Tensor | None) -> None:
    if gradient is not None and (own := _plain(gradient)) is not None:
        operators.gradient_event(own, slot)
