"""Finds attention in a forward, through a TorchFunctionMode that is active on feature steps and the first step only.

It knows the calls in `monitor.pytorch.attention`, and attention written by hand: a softmax over the last axis of scores
shaped like the latest product of two batches of matrices.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from monitor.pytorch.attention import compiled, flex, library_calls, torch_calls, transformer_engine
from monitor.pytorch.attention.operands import Empty, Unreadable
from monitor.pytorch.attention.unobserved import UNKNOWN, Unobserved
from monitor.pytorch.backward import in_backward
from monitor.pytorch.fast_path import HAS_FAST_PATH, may_take_fast_path
from monitor.pytorch.hooks import Hook, eager_only
from monitor.pytorch.measure import fetch
from monitor.pytorch.measure.attention import head_sums
from monitor.pytorch.modes import Mode, put_modes
from monitor.pytorch.private import in_functorch
from monitor.pytorch.probe import Context, Probe
from monitor.recording.attention import add_attention_rows, fit, has_shape_of, head_count
from monitor.recording.calls import Site, Visit

_FUSED: dict[Any, Callable[..., Tensor]] = {
    F.scaled_dot_product_attention: torch_calls.scaled_dot_product,
    F.multi_head_attention_forward: torch_calls.multi_head,
}
_PRODUCTS = {torch.matmul, torch.bmm, torch.baddbmm, torch.einsum, Tensor.matmul, Tensor.__matmul__, Tensor.bmm}
_PRODUCTS |= {Tensor.baddbmm, Tensor.baddbmm_}
_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax}
_WATCHED = {*_FUSED, *_PRODUCTS, *_SOFTMAXES}


@dataclass(slots=True)
class _Open:
    visit: Visit
    query_and_key: list[Tensor] | None = None
    """A target's first two inputs, until attention is seen inside it."""
    is_observed: bool = False
    missed: dict[Site, str] = field(default_factory=dict)
    """The modules in it whose attention was not read, and why."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Open] = []
        self.paused_by: Visit | None = None
        self.product: tuple[_Open, torch.Size] | None = None
        self.function: FrameType | None = None
        """The library's function that is running, and has been read."""
        self.engine: _Open | None = None
        """The TransformerEngine module that is running. Whichever backend it picks, it is read once."""
        self.awaited: CodeType | None = None
        """Its `forward`, until that has begun."""


class _Mode(Mode):
    def __init__(self, thread: _Thread, observe_call: Hook, observe_frame: Hook) -> None:
        super().__init__()
        self._thread, self._observe_call, self._observe_frame = thread, observe_call, observe_frame

    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        thread = self._thread
        if thread.engine:
            if thread.awaited and (frame := library_calls.frame_of(thread.awaited, sys._getframe(1))):
                self._observe_frame(frame)
            return func(*args, **kwargs)
        earlier = thread.function
        frame = thread.function = library_calls.running_function(sys._getframe(1).f_back)
        if frame is not None:
            if frame is not earlier:
                self._observe_frame(frame)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _WATCHED or type(func) in library_calls.OPERATOR_TYPES:
            self._observe_call(func, args, kwargs, result)
        return result


class Attention(Probe):
    part = "attention"
    watches_every_step = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._selection = selection = context.selection
        self._thread = _Thread()
        self._mode = _Mode(self._thread, *(eager_only(self.hook(one)) for one in (self._on_call, self._on_frame)))
        self._listener = self.hook(self._on_compiled)
        sites = [site for site in context.inventory.sites if site.key in selection.attention]
        self._engines = {site: code for site in sites if (code := transformer_engine.forward_code(site.module))}
        self._unobserved = Unobserved(self.recorder, context.inventory.models, sites)
        self._saw_forward = self._has_news = False

    def wanted(self) -> bool:
        is_wanted = self.features.layer_features and bool(self._selection.attention)
        return is_wanted and not self.recorder.settings.leave_graph_alone

    def watches(self, site: Site) -> bool:
        return not site.name or site.key in self._selection.attention or isinstance(site.module, HAS_FAST_PATH)

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        thread, site = self._thread, visit.site
        self._saw_forward = self._has_news = True
        if not thread.calls:
            compiled.listen(self._listener)
        if thread.paused_by or thread.engine:
            return
        if may_take_fast_path(site.module, (args, kwargs)):
            thread.paused_by = visit
            self._mode.leave_stack()
            self._mark_observed()  # left out on purpose
            return
        if site.key not in self._selection.attention:
            return
        if not thread.calls:
            put_modes([self._mode])
        thread.calls.append(call := _Open(visit))
        if site in self._engines:
            thread.engine, thread.awaited = call, self._engines[site]
        if site.key in self._selection.attention_targets:
            call.query_and_key = [arg for arg in args[:2] if isinstance(arg, Tensor)]

    def leave(self, visit: Visit, output: Any) -> None:
        thread = self._thread
        thread.function = None
        if thread.paused_by is visit:
            thread.paused_by = None
            if thread.calls:
                put_modes([self._mode])
        elif thread.calls and thread.calls[-1].visit is visit:
            call = thread.calls.pop()
            if thread.product and thread.product[0] is call:
                thread.product = None
            if thread.engine is call:
                thread.engine = thread.awaited = None
            if not thread.calls:
                self._mode.leave_stack()
            if output is not None:
                self._conclude(call)

    def end_forward(self) -> None:
        compiled.stop_listening(self._listener)
        if self._thread.calls or self._thread.paused_by or self._mode.on_stack:
            self._mode.leave_stack()
            vars(self._thread).update(vars(_Thread()))

    def end_step(self) -> None:
        all_is_hidden = not self._saw_forward and self.recorder.active and self.context.backward.ever_ran
        if self._has_news or all_is_hidden:
            self._saw_forward, self._has_news = True, False
            self._unobserved.tell(all_is_hidden=all_is_hidden)

    def between_steps(self) -> None:
        if self._has_news:
            self.end_step()

    def detach(self) -> None:
        self.end_forward()
        compiled.stop_listening(self._listener, everywhere=True)

    def _on_call(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        thread = self._thread
        if not thread.calls or in_backward():
            return
        call = thread.calls[-1]
        if func in _FUSED:
            self._read(call, partial(_FUSED[func], head_count(call.visit.site), *args, **kwargs))
        elif func in _PRODUCTS:
            thread.product = (call, result.shape) if _is_product_of_batches(args, result) else None
        elif func not in _SOFTMAXES:
            if library_calls.is_attention(func):
                self._read(call, partial(library_calls.operator_logits, func, args, kwargs))
        elif thread.product and args:
            scores, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
            maker, shape = thread.product
            if (
                result is not scores
                and dim in (-1, scores.dim() - 1)
                and not scores.is_nested
                and has_shape_of(scores.shape, shape)
            ):
                thread.product = None
                self._read(maker, partial(torch_calls.written_out, head_count(maker.visit.site), scores))

    def _on_frame(self, frame: FrameType) -> None:
        thread = self._thread
        if thread.engine:
            thread.awaited = None
            self._read(thread.engine, partial(transformer_engine.logits, frame.f_locals))
        elif thread.calls and not in_backward():
            self._read(thread.calls[-1], partial(library_calls.function_logits, frame))

    def _on_compiled(self, call: compiled.CompiledCall) -> None:
        """Compiled code is guarded on the stack of modes, so with ours there it would be compiled a second time."""
        thread, read = self._thread, flex.reader(call)
        if read is None and compiled.runs_eagerly():
            return
        self._unobserved.compiled.update(call.modules)
        if thread.calls and self._mode.on_stack:
            if read and not (thread.engine or in_backward() or in_functorch()):
                self._read(thread.calls[-1], read)
            call.afterwards = self.hook(partial(self._come_back, self._mode.step_aside()))

    def _come_back(self, put_back: Callable[[], None]) -> None:
        if self._thread.calls:
            put_back()

    def _conclude(self, call: _Open) -> None:
        site = call.visit.site
        if call.query_and_key is not None:
            self._read_inputs(call, call.query_and_key)
        if site in self._unobserved.candidates and not (call.is_observed or call.missed):
            call.missed[site] = UNKNOWN
        self._unobserved.note_call(site, call.is_observed)
        if self._thread.calls:
            self._thread.calls[-1].missed |= call.missed
        else:
            self._unobserved.add(call.missed)

    def _read_inputs(self, call: _Open, tensors: list[Tensor]) -> None:
        order, site = self.recorder.settings.sa_order, call.visit.site
        if call.missed and set(call.missed.values()) != {UNKNOWN}:  # the reason would hold for its inputs too
            return
        call.missed.clear()
        if (
            len(tensors) == 2
            and not any(t.is_nested for t in tensors)
            and fit(tensors[0].shape, tensors[1].shape, order)
        ):
            self._read(call, partial(torch_calls.module_inputs, tensors[0], tensors[1], order))
        else:
            reason = f"None was seen inside it, and its first two inputs are not q and k in sa_order {order!r}."
            self.recorder.notice(f"attention of {site.name!r}", reason)
            self._mark_observed(call)

    def _read(self, call: _Open, logits: Callable[[], Tensor]) -> None:
        try:
            # A graph of ours would be saved through the hooks of the user's checkpoint.
            with torch.no_grad():
                sums = head_sums(logits())
        except Unreadable as reason:
            call.missed[call.visit.site] = str(reason)
            return
        except Empty:
            sums = None
        self._mark_observed(call)
        targets = self._selection.attention_targets
        call = next((c for c in reversed([*self._thread.calls, call]) if c.visit.site.key in targets), call)
        call.query_and_key = None
        if sums is not None and self.recorder.features_due:
            add_attention_rows(call.visit, fetch(sums), len(sums))

    def _mark_observed(self, *others: _Open) -> None:
        for call in (*self._thread.calls, *others):
            call.is_observed = True


def _is_product_of_batches(args: Any, result: Tensor) -> bool:
    """A product with a weight, as in a router or a classifier, is not attention."""
    operands = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[-2:]
    batches = all(isinstance(t, Tensor) and t.dim() >= 3 and not isinstance(t, torch.nn.Parameter) for t in operands)
    return batches and not result.is_nested and result.dim() >= 3
