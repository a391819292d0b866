"""Inputs and outputs of cells, and their gradients.

A tap is a pre-hook on the autograd node that made the tensor, so it adds nothing to the graph. In a compiled graph only
outputs have taps, and an input shares that of the latest output with exactly its statistics.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from monitor.mindspore.arrays import executor
from monitor.mindspore.forward import recomputed_block
from monitor.mindspore.graphs import Runtime
from monitor.mindspore.meter import Sent
from monitor.mindspore.probe import Context, Probe
from monitor.recording.activations import ActivationRows
from monitor.recording.calls import Site, Visit
from monitor.recording.nested import instances_in
from monitor.recording.probes import add_row
from monitor.recording.readings import Pending, Reading, Row

_VALUES: Any = (Tensor, Sent)


@dataclass(slots=True)
class _Tap:
    rows: list[tuple[Visit, str]] = field(default_factory=list)
    """Every name under which the tensor was seen, in forward order."""
    backwards: int = 0


@dataclass(slots=True)
class _Seen:
    """A tensor is one cell's output and the next one's input; while it is unchanged it is read once."""

    tensor: Callable[[], Tensor | None] = lambda: None
    state: tuple[int, int] = (0, 0)
    reading: Reading | None = None
    counts: Pending | None = None
    tap: _Tap | None = None


def _fingerprint(reading: Reading | None) -> Hashable:
    """None where many tensors would have the same."""
    if reading is None:
        return None
    row = np.ma.getdata(reading.source.result())[reading.row]
    return (reading.shape, reading.dtype, row.tobytes()) if row[1] < row[2] and np.isfinite(row).all() else None


class Activations(Probe, ActivationRows):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._on_node, self._on_gradient = self.hook(self._node_fired), self.hook(self._record_gradient)
        self._leaves: list[tuple[_Tap, Any]] = []
        self._returned: dict[Hashable, _Tap] = {}
        """By fingerprint, what the cells of a graph have returned."""
        self._awaiting: dict[tuple[Site, str], list[tuple[int, Visit]]] = {}
        """Rows from inside a reentrant `recompute`, each with the number of its block."""
        self._block: Any = None
        self._blocks = 0
        self._recomputed: dict[int, _Seen] = {}

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if visit.outermost:
            self._release_leaves(only_spent=True)
            self._recomputed.clear()
        self._record(visit, "input", instances_in(_VALUES, (*args, *kwargs.values())))

    def leave(self, visit: Visit, output: Any) -> None:
        self._record(visit, "output", instances_in(_VALUES, output))

    def end_forward(self) -> None:
        self._block = None

    def recompute(self, site: Site, side: str, value: Any) -> None:
        """Such tensors get their gradients only now, under the first call's name. The last block comes first."""
        tensors = instances_in(Tensor, value) if self._awaiting and executor.requires_grad() else []
        for tensor, name in zip(tensors, self._row_names(site, side, len(tensors)), strict=True):
            if calls := self._awaiting.get((site, name)):
                first = next(call for call in calls if call[0] == calls[-1][0])
                calls.remove(first)
                self._follow(first[1], name, tensor, self._look_up(self._recomputed, tensor))

    def between_steps(self) -> None:
        if not self.recorder.in_step:  # else the next step's forward has run already
            self.detach()

    def detach(self) -> None:
        self._awaiting.clear()
        self._recomputed.clear()
        self._returned.clear()
        self._release_leaves(only_spent=False)

    def _release_leaves(self, only_spent: bool) -> None:
        """A leaf outlives its graph, and its old hook would take the next backward for its own."""
        if Runtime.thread.is_in_graph:
            return
        leaves, self._leaves = self._leaves, []
        for tap, handle in leaves:
            if (
                only_spent
                and tap.rows[0][0].forward.micro_step == self.recorder.micro_steps.current
                and not tap.backwards
            ):
                self._leaves.append((tap, handle))
            else:
                handle.remove()

    def _look_up(self, seen: dict[int, _Seen], tensor: Any) -> _Seen:
        if isinstance(tensor, Parameter | Sent):
            return _Seen()
        # On the CPU a change in place gives the tensor new memory, and leaves its version alone.
        state = (tensor._version, tensor._data_ptr() if self.context.on_host and not tensor.has_init else 0)
        entry = seen.get(id(tensor))
        if entry is None or entry.tensor() is not tensor or entry.state != state:
            entry = seen[id(tensor)] = _Seen(weakref.ref(tensor), state)
        return entry

    def _record(self, visit: Visit, side: str, values: Sequence[Any]) -> None:
        forward, features, cell = visit.forward, self.features, visit.site.module
        histogram = forward.detailed and features.activations and self.context.wants_histogram(visit)
        # A user's cell may have changed its input with `ops.assign`, which leaves no trace.
        rereads = side == "output" and not cell._cells and not type(cell).__module__.startswith("mindspore.")
        for value, name in zip(values, self._row_names(visit.site, side, len(values)), strict=True):
            seen, is_sent = self._look_up(forward.seen, value), type(value) is Sent
            if (features.activations or is_sent) and (seen.reading is None or rereads):
                seen.reading, seen.counts = self.meter.measure(value), None
            if features.activations and seen.reading:
                if histogram and seen.counts is None:
                    seen.counts = self.meter.count_bins(value)
                add_row(
                    forward.frame, "actv", Row(visit.origin, name, seen.reading, seen.counts if histogram else None)
                )
            if not features.activation_gradients:
                continue
            if is_sent:
                self._follow_in_graph(visit, name, side, value, _fingerprint(seen.reading))
            elif executor.enable_grad() or (value._requires_grad and not value._is_leaf):
                self._follow(visit, name, value, seen)
            elif block := recomputed_block():
                self._blocks += block is not self._block
                self._block = block
                self._awaiting.setdefault((visit.site, name), []).append((self._blocks, visit))

    def _follow(self, visit: Visit, name: str, tensor: Tensor, seen: _Seen) -> None:
        if seen.tap is None:
            if not tensor._requires_grad:
                return
            tap = seen.tap = _Tap()
            if not tensor._is_leaf:
                tensor._grad_node.register_prehook(partial(self._on_node, tap, tensor._output_index))
            elif not isinstance(tensor, Parameter):  # a hook on that would be compiled into graphs
                self._leaves.append((tap, tensor.register_hook(self._for_leaf(tap))))
        seen.tap.rows.append((visit, name))

    def _for_leaf(self, tap: _Tap) -> Callable[[Tensor], None]:
        def hook(gradient: Tensor) -> None:  # MindSpore takes only a plain function
            self._on_gradient(tap, gradient)

        return hook

    def _follow_in_graph(self, visit: Visit, name: str, side: str, value: Sent, fingerprint: Hashable) -> None:
        if side == "output":
            tap = _Tap([(visit, name)])
            value.on_gradient = partial(self._on_gradient, tap)
            if fingerprint:
                if self._returned and next(iter(self._returned.values())).rows[0][0].forward is not visit.forward:
                    self._returned.clear()
                self._returned[fingerprint] = tap
        elif (shared := self._returned.get(fingerprint)) and shared.rows[0][0].forward is visit.forward:
            shared.rows.append((visit, name))

    def _node_fired(self, tap: _Tap, position: int, gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[position]) is not None:
            self._record_gradient(tap, gradient)

    def _record_gradient(self, tap: _Tap, gradient: Any) -> None:
        context, earlier = self.context, tap.backwards
        tap.backwards += 1
        if self.part in self.recorder.switched_off or not context.backward.reach(tap.rows[0][0].forward):
            return
        scale, counts = context.backward.scale, None
        if (reading := self.meter.measure(gradient, scale)) is None:
            return
        for visit, name in reversed(tap.rows):
            origin, histogram = (
                visit.origin,
                visit.forward.detailed and not earlier and self.context.wants_histogram(visit),
            )
            if earlier:  # a second backward through one graph counts as further calls
                calls = self.recorder.micro_steps.calls(visit.site, origin.micro_step)
                origin = replace(origin, call=origin.call + earlier * calls)
            if histogram and counts is None:
                counts = self.meter.count_bins(gradient, scale)
            add_row(self.recorder.frame, "actv_grad", Row(origin, name, reading, counts if histogram else None))
