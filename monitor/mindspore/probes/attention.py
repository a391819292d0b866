"""Finds attention in a forward, through a dispatch mode that is active on feature steps and the first step only.

It knows `flash_attention_score`, and attention written by hand, as `nn.MultiheadAttention` is: a softmax over the last
axis of scores shaped like the latest product of two batches of matrices.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mindspore import Parameter, Tensor
from mindspore.utils.ms_dispatch import MsDispatchMode

from monitor.mindspore import logits
from monitor.mindspore.graphs import Runtime
from monitor.mindspore.hooks import Hook
from monitor.mindspore.meter import Sent, unnoticed
from monitor.mindspore.probe import Context, Probe
from monitor.recording.attention import (
    ATTENTION_ATTRIBUTE,
    ATTENTION_CLASS,
    add_attention_rows,
    fit,
    has_shape_of,
    head_count,
)
from monitor.recording.calls import Site, Visit

_PRODUCTS = frozenset({"MatMulExt", "BatchMatMul", "BatchMatMulExt", "Baddbmm", "Einsum", "EinsumExt"})
_WATCHED = _PRODUCTS | {"Softmax", "FlashAttentionScore"}


def looks_like_attention(site: Site) -> bool:
    """By the name of its class; or by its own, unless it is one of MindSpore's plain layers."""
    kind = type(site.module)
    is_named = not kind.__module__.startswith("mindspore.") and ATTENTION_ATTRIBUTE.fullmatch(
        site.name.rpartition(".")[2]
    )
    return bool(ATTENTION_CLASS.search(kind.__name__) or is_named)


class _Mode(MsDispatchMode):
    def __init__(self, observe: Hook) -> None:
        super().__init__()
        self._observe = observe

    def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
        result = func(*args)
        if (name := getattr(func, "name", None)) in _WATCHED:
            self._observe(name, args, result)
        return result


@dataclass(slots=True)
class _Open:
    visit: Visit
    query_and_key: list[Tensor] | None = None
    """A target's first two inputs, until attention is seen inside it."""
    is_observed: bool = False


class Attention(Probe):
    part = "attention"
    watches_every_step = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mode = _Mode(self.hook(self._observe))
        self._calls: list[_Open] = []
        self._product: tuple[_Open, tuple[int, ...]] | None = None
        self._observed: set[Site] = set()
        self._missed: dict[Site, str] = {}

    def wanted(self) -> bool:
        return self.features.layer_features

    def watches(self, site: Site) -> bool:
        return site.key in self.context.selection.attention

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if Runtime.thread.is_in_graph or any(isinstance(one, Sent) for one in args):
            return
        if not self._calls:
            self._mode.__enter__()
        self._calls.append(call := _Open(visit))
        if visit.site.key in self.context.selection.attention_targets:
            call.query_and_key = [arg for arg in args[:2] if isinstance(arg, Tensor)]

    def leave(self, visit: Visit, output: Any) -> None:
        if not self._calls or self._calls[-1].visit is not visit:
            return
        call, site = self._calls.pop(), visit.site
        if not self._calls:
            self._mode.__exit__(None, None, None)
        if self._product and self._product[0] is call:
            self._product = None
        if output is None:
            return
        order, pair = self.recorder.settings.sa_order, call.query_and_key
        if pair and len(pair) == 2 and fit(pair[0].shape, pair[1].shape, order):
            self._read(call, partial(logits.cell_inputs, self.meter, pair[0], pair[1], order))
        elif not call.is_observed and (pair is not None or looks_like_attention(site)):
            self._missed.setdefault(site, "No known attention call ran inside, or it was compiled.")
            for outer in self._calls:  # only the innermost is named
                outer.is_observed = True

    def end_forward(self) -> None:
        if self._calls:
            self._calls.clear()
            self._mode.__exit__(None, None, None)

    def between_steps(self) -> None:
        new = {site: reason for site, reason in self._missed.items() if site not in self._observed}
        self._observed.update(new)
        self._missed.clear()
        if new:
            first, reason = next(iter(new.items()))
            self.recorder.notice(f"attention of {first.name!r}" + f" and {len(new) - 1} more" * (len(new) > 1), reason)

    def detach(self) -> None:
        self.end_forward()

    def _observe(self, name: str, args: Any, result: Any) -> None:
        if not self._calls:
            return
        call = self._calls[-1]
        if len(args) == 3 and isinstance(args[1], str) and isinstance(args[2], tuple):  # an operator of the older kind
            args = args[2]
        if name == "FlashAttentionScore":
            self._read(call, partial(logits.flash, self.meter, *args))
        elif name in _PRODUCTS:
            self._product = (call, tuple(result.shape)) if _is_product_of_batches(args, result) else None
        elif self._product:
            (maker, shape), scores = self._product, args[0]
            axes = args[1] if isinstance(args[1], tuple | list) else (args[1],)
            if tuple(axes) in ((-1,), (scores.ndim - 1,)) and has_shape_of(scores.shape, shape):
                self._product = None
                self._read(maker, partial(logits.written_out, self.meter, scores, head_count(maker.visit.site)))

    def _read(self, call: _Open, read: Callable[[], logits.Sums | None]) -> None:
        for one in (*self._calls, call):
            one.is_observed = True
        targets = self.context.selection.attention_targets
        call = next((one for one in reversed([*self._calls, call]) if one.visit.site.key in targets), call)
        call.query_and_key = None
        try:
            with unnoticed():
                sums = read() if self.recorder.features_due else None
        except logits.Unreadable as reason:
            self._missed[call.visit.site] = str(reason)
            return
        self._observed.add(call.visit.site)
        if sums:
            add_attention_rows(call.visit, *sums)


def _is_product_of_batches(args: Any, result: Any) -> bool:
    """A product with a weight, as in a router or a classifier, is not attention."""
    flat = [one for arg in args for one in (arg if isinstance(arg, tuple | list) else (arg,))]
    operands = [one for one in flat if isinstance(one, Tensor)][-2:]
    return result.ndim >= 3 and all(one.ndim >= 3 and not isinstance(one, Parameter) for one in operands)
