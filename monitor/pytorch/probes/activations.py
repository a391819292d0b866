"""Module inputs and outputs. Inputs are read on entry, before an in-place module can change them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from monitor.pytorch.backward import inside_custom_function
from monitor.pytorch.compiled.runtime import Flags, Run, Slot, Traced
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.private import next_node_number
from monitor.pytorch.probe import Context, Probe
from monitor.pytorch.probes.taps import Tap, Taps
from monitor.recording.activations import ActivationRows
from monitor.recording.calls import Site, Visit
from monitor.recording.probes import add_row
from monitor.recording.readings import Pending, Reading, Row, one


@dataclass(slots=True)
class _Seen:
    """A tensor is one module's output and the next one's input; while it is unchanged it is read once."""

    tensor: Callable[[], Tensor | None] = lambda: None
    version: int = -1
    reading: Reading | None = None
    counts: Pending | None = None
    tap: Tap | None = None
    slot: tuple[Run, Slot] | None = None
    """For a tensor inside a compiled graph."""


def _look_up(seen: dict[int, _Seen], tensor: Tensor) -> _Seen:
    entry = seen.get(id(tensor))
    if entry is not None and entry.tensor() is tensor and entry.version == tensor._version:
        return entry
    if tensor.is_inference() or type(tensor) is Parameter:
        return _Seen()
    entry = seen[id(tensor)] = _Seen(weakref.ref(tensor), tensor._version)
    return entry


class Activations(Probe, ActivationRows):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._taps = Taps(self)
        self._single_names = {
            site: (f"{site.name}.input", f"{site.name}.output", not site.module._modules)
            for site in context.inventory.sites
        }
        """For the commonest call, with one tensor: its rows' names, and whether the module has no children."""
        self._checkpointed: dict[tuple[Site, str], list[tuple[int, Visit, bool]]] = {}
        """Rows from inside a reentrant checkpoint: autograd's sequence number then, and whether it has a tap."""
        self._recomputed: dict[int, _Seen] = {}
        self._run: Run | None = None
        self._seen_in_run: dict[int, _Seen] = {}

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if visit.outermost:
            self._taps.release_spent_leaves()
        if type(args) is Traced:
            self._record(visit, "input", args, args)
        elif len(args) == 1 and not kwargs and type(tensor := args[0]) is Tensor:
            name = self._single_names[visit.site][0]
            self._record_one(visit, name, tensor, _look_up(visit.forward.seen, tensor), False, None)
        else:
            self._record(visit, "input", tensors_in((*args, *kwargs.values())))

    def leave(self, visit: Visit, output: Any) -> None:
        if type(output) is Tensor:
            _, name, is_leaf = self._single_names[visit.site]
            self._record_one(visit, name, output, _look_up(visit.forward.seen, output), is_leaf, None)
        elif type(output) is Traced:
            self._record(visit, "output", output, output)
        else:
            self._record(visit, "output", tensors_in(output))

    def recompute(self, site: Site, side: str, value: Any) -> None:
        """A reentrant checkpoint's tensors get their gradients only now, under the first call's name."""
        node = torch._C._current_autograd_node()
        if not self._checkpointed or node is None:
            return
        tensors = tensors_in(value)
        for index, name in enumerate(self._row_names(site, side, len(tensors))):
            calls = self._checkpointed.get((site, name), [])
            # The checkpoint's node was numbered just before the calls that it holds.
            first = min((call for call in calls if call[0] > node._sequence_nr()), key=itemgetter(0), default=None)
            if first is not None:
                calls.remove(first)
                _, visit, has_tap = first
                if self.context.backward.reach(visit.forward, recomputing=True):
                    tensor, known = tensors[index], self._recomputed
                    seen = (
                        self._look_up_traced(known, value, index) if type(value) is Traced else _look_up(known, tensor)
                    )
                    if seen and not has_tap:
                        self._follow(visit, name, tensor, seen)
                    if _is_checkpointed(value):  # in a further, inner checkpoint
                        self._await_recomputation(visit, name, has_tap or bool(seen and seen.tap))

    def end_backward(self) -> None:
        self._recomputed.clear()

    def end_step(self) -> None:
        self._checkpointed.clear()
        self._taps.release_leaves()

    def between_steps(self) -> None:
        if not self.recorder.in_step:  # else the next step's forward has run already
            self._taps.release_graphs()

    def detach(self) -> None:
        self.end_step()
        self._taps.release_graphs()

    def _record(self, visit: Visit, side: str, tensors: Sequence[Tensor], traced: Traced | None = None) -> None:
        from_leaf = side == "output" and len(tensors) == 1 and not visit.site.module._modules
        known = visit.forward.seen
        for index, name in enumerate(self._row_names(visit.site, side, len(tensors))):
            seen = _look_up(known, tensors[index]) if traced is None else self._look_up_traced(known, traced, index)
            if seen is not None:
                self._record_one(visit, name, tensors[index], seen, from_leaf, traced)

    def _record_one(
        self, visit: Visit, name: str, tensor: Tensor, seen: _Seen, from_leaf: bool, traced: Traced | None
    ) -> None:
        forward, features, reading = visit.forward, self.features, seen.reading
        if features.activations:
            if reading is None or (from_leaf and _may_write_unseen(visit.site)):
                reading = seen.reading = self.meter.measure(tensor)
                seen.counts = None
                if reading is None:
                    return
            if forward.detailed and self.context.wants_histogram(visit):
                seen.counts = seen.counts or self.meter.count_bins(tensor)
                add_row(forward.frame, "actv", Row(visit.origin, name, reading, seen.counts))
            else:
                forward.frame.rows["actv"].append(one(Row, (visit.origin, name, reading, None)))
        if features.activation_gradients:
            if seen.tap is not None:
                has_tap = True
                seen.tap.rows.append((visit, name))
            else:
                has_tap = self._follow(visit, name, tensor, seen, from_leaf and id(tensor._base) not in forward.seen)
            if not is_grad_enabled() and _is_checkpointed(traced):
                self._await_recomputation(visit, name, has_tap)

    def _look_up_traced(self, known: dict[int, _Seen], traced: Traced, index: int) -> _Seen | None:
        """A graph reuses its buffers without a trace in their versions, so its tensors go by their slots."""
        tensor, slot = traced[index], None if traced.slots is None else traced.slots[index]
        # The gradient of a graph's input may have a part from outside the graph, which only its own node gets.
        if slot is None or (slot.is_input and slot.has_gradient and tensor.requires_grad):
            return _look_up(known, tensor)
        if slot.number < 0:
            reason = "They are wrapped, sparse or partial sums, so their elements cannot be read."
            self.recorder.notice("some tensors inside compiled code", reason)
            return None
        if traced.run is not self._run:
            self._run, self._seen_in_run = traced.run, {}
        if slot.number not in self._seen_in_run:
            self._seen_in_run[slot.number] = _Seen(slot=(traced.run, slot))
        return self._seen_in_run[slot.number]

    def _follow(self, visit: Visit, name: str, tensor: Tensor, seen: _Seen, base_is_private: bool = False) -> bool:
        """Whether the row will get a gradient."""
        if seen.tap is None:
            if seen.slot is None:
                seen.tap = self._taps.place(tensor, base_is_private) if tensor.requires_grad else None
            elif seen.slot[1].has_gradient:
                seen.tap = self._taps.place_in_graph(seen.slot[0], seen.slot[1].number, visit.forward)
        if seen.tap:
            seen.tap.rows.append((visit, name))
        return seen.tap is not None

    def _await_recomputation(self, visit: Visit, name: str, has_tap: bool) -> None:
        calls = self._checkpointed.setdefault((visit.site, name), [])
        if calls and calls[0][1].forward.expired:
            calls.clear()
        calls.append((next_node_number(), visit, has_tap))


def _is_checkpointed(value: Any) -> bool:
    """In the first forward of a reentrant checkpoint. A compiled graph runs inside an autograd function of its own."""
    if type(value) is Traced and value.slots is not None and value.flags & Flags.STARTED_WITH_GRADIENTS:
        return False
    return not is_grad_enabled() and inside_custom_function()


def _may_write_unseen(site: Site) -> bool:
    """A user's module may have changed its input through `.data`, which leaves the version alone."""
    return not type(site.module).__module__.startswith("torch.")
