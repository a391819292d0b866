"""Gradients of activations.

A tap is a pre-hook on the autograd node that made the tensor. Unlike a module's backward hook it adds no node, so
in-place operators and the order of sums stay as they were; unlike a tensor hook it leaves no trace on the tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from monitor.pytorch.compiled.runtime import Run, gradient_listeners
from monitor.pytorch.hooks import tensor_hook
from monitor.pytorch.probe import Probe
from monitor.recording.calls import Forward, Visit
from monitor.recording.probes import add_row
from monitor.recording.readings import Reading, Row, one

MAX_UNCONFIRMED_RUNS = 256
"""Of compiled graphs in eval mode, which wait for a backward that may never come."""


@dataclass(slots=True)
class Tap:
    rows: list[tuple[Visit, str]] = field(default_factory=list)
    """Every name under which the tensor was seen, in forward order."""
    backwards: int = 0
    shape: torch.Size | None = None
    """Set where the tap sits on the base of a view."""


class _View:
    """Changing a view in place cuts its node out of the graph, and its gradient goes to its base's node."""

    __slots__ = ("_base_layout", "_counter", "_layout", "_version")

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._counter = view.detach()
        self._counter.data = view.new_empty(0)  # keeps the shared version counter, and lets go of the memory
        self._version = view._version
        self._base_layout = (base.shape, base.stride())
        self._layout = (view.shape, view.stride(), view.storage_offset() - base.storage_offset())

    @property
    def changed(self) -> bool:
        return self._counter._version != self._version

    def part_of(self, base_gradient: Tensor) -> Tensor:
        laid_out = base_gradient.new_empty_strided(*self._base_layout).copy_(base_gradient.detach())
        return laid_out.as_strided(*self._layout)


class Taps:
    def __init__(self, probe: Probe) -> None:
        self._context = probe.context
        self._part = probe.part
        self._on_node = probe.hook(self._node_fired)
        self._on_base = probe.hook(self._base_fired)
        self._on_leaf = probe.hook(self._leaf_fired)
        self._leaves: list[tuple[Tap, RemovableHandle]] = []
        self.on_gradient = probe.hook(self._graph_fired)
        self._in_graphs: dict[int, dict[int, Tap]] = {}
        """By the number of a compiled graph's node, and then by slot."""
        self._in_evaluation: list[tuple[int, Forward]] = []

    def place(self, tensor: Tensor, base_is_private: bool) -> Tap | None:
        """`base_is_private`: if the tensor is a view, nothing else can reach what it views."""
        tap, node, base = Tap(), tensor.grad_fn, tensor._base
        if node is None:
            if base is not None and base.requires_grad:  # a view taken with gradients off never gets one
                return None
            self._leaves.append((tap, tensor.register_hook(tensor_hook(self._on_leaf, tap))))
            return tap
        view, base_node = None, None if base is None else base.grad_fn
        if base is not None and base_node is not None:
            if base_is_private and _is_reshaped_at_once(tensor, node, base, base_node):
                # As a Linear returns it. Both have one gradient, whatever is later done in place.
                tap.shape = tensor.shape
                base_node.register_prehook(partial(self._on_node, tap, None, base.output_nr))
                return tap
            if _is_plain_view(tensor, base):
                view = _View(tensor, base)
                base_node.register_prehook(partial(self._on_base, tap, view, base.output_nr))
        node.register_prehook(partial(self._on_node, tap, view, tensor.output_nr))
        return tap

    def place_in_graph(self, run: Run, slot: int, forward: Forward) -> Tap:
        if run.node_number not in self._in_graphs:
            gradient_listeners.add(self)
            if forward.micro_step is None:
                self._in_evaluation.append((run.node_number, forward))
            if len(self._in_evaluation) > MAX_UNCONFIRMED_RUNS:
                number, oldest = self._in_evaluation.pop(0)
                if oldest.micro_step is None:
                    del self._in_graphs[number]
        return self._in_graphs.setdefault(run.node_number, {}).setdefault(slot, Tap())

    def release_graphs(self) -> None:
        self._in_graphs.clear()
        self._in_evaluation.clear()
        gradient_listeners.discard(self)

    def release_spent_leaves(self) -> None:
        """A leaf outlives its graph, and its old hook would take the next backward for its own."""
        for tap, handle in self._leaves:
            if tap.backwards:
                handle.remove()
        self._leaves = [leaf for leaf in self._leaves if not leaf[0].backwards]

    def release_leaves(self) -> None:
        while self._leaves:
            self._leaves.pop()[1].remove()

    def _node_fired(self, tap: Tap, view: _View | None, position: int, gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[position]) is not None and not (view and view.changed):
            self._record(tap, gradient)

    def _base_fired(self, tap: Tap, view: _View, position: int, gradients: Sequence[Tensor | None]) -> None:
        if view.changed and (gradient := gradients[position]) is not None:
            self._record(tap, view.part_of(gradient))

    def _graph_fired(self, node_number: int, slot: int, gradient: Tensor) -> None:
        if tap := self._in_graphs.get(node_number, {}).get(slot):
            self._record(tap, gradient)

    def _leaf_fired(self, tap: Tap, gradient: Tensor | None) -> None:
        if gradient is not None and tap.rows[0][0].forward.micro_step is not None:
            self._record(tap, gradient)

    def _record(self, tap: Tap, gradient: Tensor) -> None:
        context, earlier = self._context, tap.backwards
        tap.backwards += 1
        recorder, backward = context.recorder, context.backward
        if self._part in recorder.switched_off or not backward.reach(tap.rows[0][0].forward):
            return
        scale = backward.scale
        reading = context.meter.measure(gradient, scale)
        if reading is None:
            return
        if tap.shape is not None:
            reading = one(Reading, (reading.source, reading.row, tap.shape, reading.dtype))
        counts, rows = None, recorder.frame.rows["actv_grad"]
        for visit, name in reversed(tap.rows):
            if not (earlier or visit.forward.detailed):
                rows.append(one(Row, (visit.origin, name, reading, None)))
                continue
            origin, histogram = visit.origin, visit.forward.detailed and not earlier and context.wants_histogram(visit)
            if earlier:  # a second backward through one graph counts as further calls
                calls = recorder.micro_steps.calls(visit.site, origin.micro_step)
                origin = replace(origin, call=origin.call + earlier * calls)
            if histogram and counts is None:
                counts = context.meter.count_bins(gradient, scale)
            add_row(recorder.frame, "actv_grad", Row(origin, name, reading, counts if histogram else None))


def _is_reshaped_at_once(view: Tensor, node: Any, base: Tensor, base_node: Any) -> bool:
    whole = view.dtype is base.dtype and not view.is_nested and view.numel() == base.numel() and view.is_contiguous()
    return whole and node._sequence_nr() == base_node._sequence_nr() + 1


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    plain = type(view) is Tensor and type(base) is Tensor and view.dtype is base.dtype
    return plain and view.layout is base.layout is torch.strided and not (view.is_nested or base.is_nested)
