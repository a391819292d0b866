"""Finds attention in a forward, through a TorchFunctionMode that is active on feature steps only.

It knows `scaled_dot_product_attention`, `nn.MultiheadAttention`, and attention written by hand: a softmax over the
last axis of scores shaped like the latest product of two batches of matrices.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monitor.pytorch.backward import in_backward
from monitor.pytorch.events import Visit
from monitor.pytorch.fast_path import HAS_FAST_PATH, may_take_fast_path
from monitor.pytorch.hooks import Hook, eager_only
from monitor.pytorch.inventory import Site
from monitor.pytorch.measure import fetch
from monitor.pytorch.measure.attention import as_four_axes, finish, from_scores
from monitor.pytorch.modes import Mode
from monitor.pytorch.probe import Context, Probe
from monitor.pytorch.probes import attention_calls
from monitor.recording.readings import Derived, Reading, Row

_FUSED: dict[Any, Callable[..., Tensor | None]] = {
    F.scaled_dot_product_attention: attention_calls.scaled_dot_product,
    F.multi_head_attention_forward: attention_calls.multi_head,
}
_PRODUCTS = {torch.matmul, torch.bmm, torch.baddbmm, torch.einsum, Tensor.matmul, Tensor.__matmul__, Tensor.bmm}
_PRODUCTS |= {Tensor.baddbmm, Tensor.baddbmm_}
_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax}
_WATCHED = {*_FUSED, *_PRODUCTS, *_SOFTMAXES}
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")


class _Mode(Mode):
    def __init__(self, observe: Hook) -> None:
        super().__init__()
        self._observe = observe

    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func in _WATCHED:
            self._observe(func, args, kwargs, result)
        return result


@dataclass(slots=True)
class _Open:
    visit: Visit
    query_and_key: list[Tensor] | None = None
    """A target's first two inputs, until attention is seen inside it."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Open] = []
        self.paused_by: Visit | None = None
        self.product: tuple[_Open, torch.Size] | None = None


class Attention(Probe):
    part = "attention"
    watches_every_step = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._selection = context.selection
        self._mode = _Mode(eager_only(self.hook(self._observe)))
        self._thread = _Thread()

    def wanted(self) -> bool:
        return self.features.layer_features and bool(self._selection.attention)

    def watches(self, site: Site) -> bool:
        return site.key in self._selection.attention or isinstance(site.module, HAS_FAST_PATH)

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        thread, site = self._thread, visit.site
        if not self.recorder.features_due or thread.paused_by:
            return
        if may_take_fast_path(site.module, (args, kwargs)):
            thread.paused_by = visit
            self._mode.leave_stack()
            return
        if site.key not in self._selection.attention:
            return
        if not thread.calls:
            torch._C._push_on_torch_function_stack(self._mode)
        thread.calls.append(_Open(visit))
        if site.key in self._selection.attention_targets:
            thread.calls[-1].query_and_key = [arg for arg in args[:2] if isinstance(arg, Tensor)]

    def leave(self, visit: Visit, output: Any) -> None:
        thread = self._thread
        if thread.paused_by is visit:
            thread.paused_by = None
            if thread.calls:
                torch._C._push_on_torch_function_stack(self._mode)
        elif thread.calls and thread.calls[-1].visit is visit:
            call = thread.calls.pop()
            if thread.product and thread.product[0] is call:
                thread.product = None
            if not thread.calls:
                self._mode.leave_stack()
            if call.query_and_key is not None and output is not None:
                self._read_inputs(call, call.query_and_key)

    def end_forward(self) -> None:
        if self._thread.calls or self._thread.paused_by:
            self._mode.leave_stack()
            self._thread.calls, self._thread.paused_by, self._thread.product = [], None, None

    def detach(self) -> None:
        self.end_forward()

    def _observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        thread = self._thread
        if not thread.calls or in_backward():
            return
        call = thread.calls[-1]
        if func in _FUSED:
            self._record(call, _FUSED[func](_head_count(call), *args, **kwargs))
        elif func in _PRODUCTS:
            thread.product = (call, result.shape) if _is_product_of_batches(args, result) else None
        elif thread.product and args:
            scores, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
            maker, shape = thread.product
            if result is not scores and dim in (-1, scores.dim() - 1) and _has_shape_of(scores, shape):
                thread.product = None
                self._record(maker, from_scores(as_four_axes(scores.detach(), _head_count(maker))))

    def _read_inputs(self, call: _Open, tensors: list[Tensor]) -> None:
        order, name = self.recorder.settings.sa_order, call.visit.site.name
        if len(tensors) == 2 and attention_calls.observable(*tensors) and _fit(tensors[0], tensors[1], order):
            self._record(call, attention_calls.module_inputs(tensors[0], tensors[1], order))
        else:
            reason = f"None was seen inside it, and its first two inputs are not q and k in sa_order {order!r}."
            self.recorder.notice(f"attention of {name!r}", reason)

    def _record(self, call: _Open, head_sums: Tensor | None) -> None:
        if head_sums is None:
            return
        targets = self._selection.attention_targets
        call = next((c for c in reversed([*self._thread.calls, call]) if c.visit.site.key in targets), call)
        call.query_and_key = None
        site, forward = call.visit.site, call.visit.forward
        origin = forward.new_origin((site, self.part), site.vpp_stage)
        source, heads = Derived(finish, fetch(head_sums)), len(head_sums)
        forward.frame.rows["attention_hook"].append(Row(origin, site.name, Reading(source, heads)))
        forward.frame.rows["attention_head"] += (Row(origin, site.name, Reading(source, h)) for h in range(heads))


def _head_count(call: _Open) -> int | None:
    """Needed only where batch and heads share one axis."""
    own = vars(call.visit.site.module)
    return next((own[name] for name in _HEAD_COUNTS if type(own.get(name)) is int), None)


def _is_product_of_batches(args: Any, result: Tensor) -> bool:
    """A product with a weight, as in a router or a classifier, is not attention."""
    operands = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[-2:]
    batches = all(isinstance(t, Tensor) and t.dim() >= 3 and not isinstance(t, torch.nn.Parameter) for t in operands)
    return batches and not result.is_nested and result.dim() >= 3


def _has_shape_of(scores: Tensor, product: torch.Size) -> bool:
    """Batch and heads may have been regrouped, and a column for an attention sink added."""
    if scores.dim() < 3 or not attention_calls.observable(scores):
        return False
    return scores.shape[:-1].numel() == product[:-1].numel() and scores.shape[-1] - product[-1] in (0, 1)


def _fit(query: Tensor, key: Tensor, order: str) -> bool:
    batch = order.split(",").index("b")
    if not query.dim() == key.dim() == 4:
        return False
    return (
        query.shape[batch] == key.shape[batch] and query.shape[3] == key.shape[3] and query.shape[2] % key.shape[2] == 0
    )
