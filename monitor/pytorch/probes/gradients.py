"""Gradients of parameters: as each arrives, and again when the backward ends, reduced but not yet clipped."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from monitor.pytorch.events import Update
from monitor.pytorch.hooks import Hook
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import Scale
from monitor.pytorch.probe import Context, Probe, add_row
from monitor.recording.readings import UNKNOWN, Origin, Row


@dataclass(eq=False, slots=True)
class _Share:
    """One micro-step's gradient of one parameter, which can arrive in pieces: under reentrant checkpoints, say."""

    micro_step: int
    place: tuple[list[Row], int] | None = None
    is_whole_gradient: bool = False
    """Whether `.grad` holds this share and nothing else."""
    total: Tensor | None = None


@dataclass(eq=False, slots=True)
class _Track:
    weight: Weight
    handles: list[RemovableHandle] = field(default_factory=list)
    arriving: Tensor | None = None
    share: _Share | None = None
    comes_in_pieces: bool = False
    local: Row | None = None
    reduced: Row | None = None


class Gradients(Probe):
    part = "gradients"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracks = {weight: _Track(weight) for weight in context.weights}
        self.tracks_by_id = {id(track): track for track in self._tracks.values()}
        self._unhooked = list(self._tracks.values())
        self._changed: dict[_Track, None] = {}
        self._arrival_order: dict[_Track, None] = {}
        self._on_arrival = self.hook(self._arrive)
        self._on_accumulated = self.hook(self._accumulated)

    def wanted(self) -> bool:
        return self.features.gradients

    def attach(self) -> None:
        """Only a parameter that needs a gradient can be hooked, so the frozen ones are looked at again later."""
        for track in self._unhooked:
            if track.weight.trainable:
                parameter = track.weight.parameter
                track.handles.append(
                    parameter.register_post_accumulate_grad_hook(self._weakly("_on_accumulated", track))
                )
                if self.features.gradients_by_micro_step:
                    track.handles.append(parameter.register_hook(self._weakly("_on_arrival", track)))
        self._unhooked = [track for track in self._unhooked if not track.handles]

    def detach(self) -> None:
        for track in self._tracks.values():
            while track.handles:
                track.handles.pop().remove()

    def start_backward(self) -> None:
        if self._unhooked:
            self.attach()

    def end_backward(self) -> None:
        self._read_changed(self.context.backward.scale)
        for track in self._tracks.values():
            track.arriving = None

    def before_update(self, update: Update) -> None:
        self._read_changed(self.context.backward.scale)  # an optimizer may step inside the backward
        self.start_backward()
        if update.optimizer is not None:
            for weight in update.weights:
                if self.context.gradient_of(weight) is None:  # zeroed since
                    self._tracks[weight].local = self._tracks[weight].reduced = None

    def gradients_ready(self, update: Update) -> None:
        """Reads gradients that no backward left in `.grad`."""
        for weight in update.weights:
            track = self._tracks[weight]
            if track.reduced is None or self.context.main_gradient_of(weight) is not None:
                self._read_reduced(track, update.gradient_scale)

    def after_update(self, update: Update) -> None:
        frame = self.recorder.frame
        tracks = dict.fromkeys(self._tracks[weight] for weight in update.weights)
        for track in [track for track in self._arrival_order if track in tracks]:
            add_row(frame, "grad_unreduced", track.local)
            del self._arrival_order[track]
        for track in tracks:
            add_row(frame, "grad_reduced", track.reduced)
            track.local = track.reduced = track.share = None

    def end_step(self) -> None:
        """Drops what a later backward left on parameters that had stepped already."""
        for track in self._arrival_order:
            track.local = track.reduced = track.share = None
        self._arrival_order.clear()

    def _weakly(self, handler: str, track: _Track) -> Hook:
        """The collector does not see through a parameter's hooks, so a strong one would keep the model for ever."""
        hook: Any = partial(_call_weakly, weakref.ref(self), handler, id(track))
        hook.__torch_unserializable__ = True
        return hook

    def _arrive(self, track: _Track, gradient: Tensor | None) -> None:
        # Only kept when it will be added to `.grad`: a reference would stop autograd from taking over the tensor.
        if self.recorder.active and track.weight.parameter.grad is not None:
            track.arriving = gradient

    def _accumulated(self, track: _Track, parameter: Tensor) -> None:
        arriving, track.arriving = track.arriving, None
        context = self.context
        if self.part in self.recorder.switched_off or not context.backward.reach() or parameter.grad is None:
            return
        self._changed[track] = self._arrival_order[track] = None
        if context.main_gradient_of(track.weight) is not None:  # `.grad` is then only a placeholder
            return
        if self.features.gradients_by_micro_step:
            self._record_share(track, parameter.grad, arriving)
        else:
            weight = track.weight
            track.local = context.read(Origin(weight.vpp_stage), weight.name, parameter.grad, context.backward.scale)

    def _record_share(self, track: _Track, accumulated: Tensor, arriving: Tensor | None) -> None:
        backward, share = self.context.backward, track.share
        gradient: Tensor | None
        if share is None or share.micro_step != backward.micro_step:
            # In a step's first micro-step `.grad` was zeroed, even if not to None.
            share = track.share = _Share(backward.micro_step, is_whole_gradient=arriving is None or share is None)
            gradient = accumulated if arriving is None else arriving
            if track.comes_in_pieces and not share.is_whole_gradient:
                share.total = gradient.detach().clone()
        else:
            track.comes_in_pieces = True
            if share.is_whole_gradient or arriving is None:
                gradient = accumulated
            else:
                gradient = share.total = None if share.total is None else share.total + arriving.detach()
        origin = Origin(track.weight.vpp_stage, backward.micro_step)
        row = None if gradient is None else self.context.read(origin, track.weight.name, gradient, backward.scale)
        if share.place is None:
            rows = self.recorder.frame.rows["grad_unreduced"]
            if row:
                share.place = (rows, len(rows))
                rows.append(row)
        else:
            rows, index = share.place
            rows[index] = row or Row(origin, track.weight.name, rows[index].reading._replace(source=UNKNOWN, row=0))

    def _read_changed(self, scale: Scale) -> None:
        changed, self._changed = self._changed, {}
        for track in changed:
            self._read_reduced(track, scale)

    def _read_reduced(self, track: _Track, scale: Scale) -> None:
        context, weight = self.context, track.weight
        if (gradient := context.gradient_of(weight)) is not None:
            track.reduced = context.read(
                Origin(weight.vpp_stage), weight.name, gradient, scale, context.wants_histograms()
            )


def _call_weakly(probe: Callable[[], Gradients | None], handler: str, track_id: int, tensor: Tensor | None) -> None:
    if (alive := probe()) is not None:
        getattr(alive, handler)(alive.tracks_by_id[track_id], tensor)
