"""Gradients of parameters: as each arrives, and again when the backward ends, reduced but not yet clipped."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from monitor.pytorch.events import Update
from monitor.pytorch.hooks import Hook, tensor_hook
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import Scale
from monitor.pytorch.probe import Context, Probe
from monitor.pytorch.process import is_distributed
from monitor.recording.frame import Frame
from monitor.recording.patches import remove_all
from monitor.recording.probes import add_rows
from monitor.recording.readings import UNKNOWN, Origin, Reading, Row, one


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


_origin = lru_cache(maxsize=1024)(Origin)
"""The rows of one micro-step can share theirs, since it is final."""


class Gradients(Probe):
    part = "gradients"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracks = {weight: _Track(weight) for weight in context.weights}
        self.tracks_by_id = {id(track): track for track in self._tracks.values()}
        self._unhooked = [track for weight, track in self._tracks.items() if not weight.home]
        self._unsplit = list(self._unhooked) if self.features.gradients_by_micro_step else []
        self._at_home = [track for w, track in self._tracks.items() if w.home and w.home.is_reduced_in_backward]
        self._changed: dict[_Track, bool] = {}
        """Since the last reading, and whether that reading will serve as the local gradient too."""
        self._arrival_order: dict[_Track, None] = {}
        self._is_distributed = is_distributed()
        self._on_arrival = self.hook(self._arrive)
        self._on_accumulated = self.hook(self._accumulated)

    def wanted(self) -> bool:
        return self.features.gradients

    def attach(self) -> None:
        """Only a parameter that needs a gradient can be hooked, so the frozen ones are looked at again later."""
        for track in self._unhooked:
            if track.weight.trainable:
                hook = self._weakly("_on_accumulated", track)
                track.handles.append(track.weight.parameter.register_post_accumulate_grad_hook(hook))
        self._unhooked = [track for track in self._unhooked if not track.handles]

    def detach(self) -> None:
        for track in self._tracks.values():
            remove_all(track.handles)

    def start_backward(self) -> None:
        self._is_distributed = is_distributed()
        self.attach()
        # A gradient needs catching before it is accumulated only once there is something to add it to.
        for track in self._unsplit:
            if track.handles and track.weight.parameter.grad is not None and track.weight.trainable:
                track.handles.append(track.weight.parameter.register_hook(self._weakly("_on_arrival", track)))
        self._unsplit = [track for track in self._unsplit if len(track.handles) < 2]

    def end_backward(self) -> None:
        self._read_changed(self.context.backward.scale)
        self._read_reduced(self._at_home, self.context.backward.scale)
        for track in self._tracks.values():
            track.arriving = None

    def end_reduction(self) -> None:
        self._read_reduced(self._tracks.values(), self.context.backward.scale)

    def before_update(self, update: Update) -> None:
        self._read_changed(self.context.backward.scale)  # an optimizer may step inside the backward
        self.attach()
        if update.optimizer is not None:
            for weight in update.weights:
                if self.context.gradient_of(weight) is None:  # zeroed since
                    self._tracks[weight].local = self._tracks[weight].reduced = None

    def gradients_ready(self, update: Update) -> None:
        """Reads gradients that no backward left in `.grad`."""
        tracks, has_main = (self._tracks[weight] for weight in update.weights), self.context.main_gradient_of
        unread = [track for track in tracks if track.reduced is None or has_main(track.weight) is not None]
        self._read_reduced(unread, update.gradient_scale)

    def preview(self, update: Update, frame: Frame) -> None:
        held = [weight for weight in update.weights if update.holds(weight) or not update.groups]
        tracks = [self._tracks[weight] for weight in held]
        frame.rows["grad_unreduced"] += [track.local for track in reversed(tracks) if track.local]
        frame.rows["grad_reduced"] += [track.reduced for track in tracks if track.reduced]

    def after_update(self, update: Update) -> None:
        frame = self.recorder.frame
        tracks = dict.fromkeys(self._tracks[weight] for weight in update.weights)
        arrived = [track for track in self._arrival_order if track in tracks]
        add_rows(frame, "grad_unreduced", [track.local for track in arrived if track.local])
        # With no other rows to go by, the order of arrival tells where a NaN began.
        ordered = dict.fromkeys(arrived) | tracks if frame.is_thinned else tracks
        add_rows(frame, "grad_reduced", [track.reduced for track in ordered if track.reduced])
        for track in tracks:
            self._arrival_order.pop(track, None)
            track.local = track.reduced = track.share = None

    def end_step(self) -> None:
        """Drops what a later backward left on parameters that had stepped already."""
        for track in (*self._arrival_order, *self._at_home):
            track.local = track.reduced = track.share = None
        self._arrival_order.clear()

    def _weakly(self, handler: str, track: _Track) -> Hook:
        """The collector does not see through a parameter's hooks, so a strong one would keep the model for ever."""
        return tensor_hook(_call_weakly, weakref.ref(self), handler, id(track))

    def _arrive(self, track: _Track, gradient: Tensor | None) -> None:
        # Only kept when it will be added to `.grad`: a reference would stop autograd from taking over the tensor.
        if self.recorder.active and track.weight.parameter.grad is not None:
            track.arriving = gradient

    def _accumulated(self, track: _Track, parameter: Tensor) -> None:
        arriving, track.arriving = track.arriving, None
        context, accumulated = self.context, parameter.grad
        if self.part in self.recorder.switched_off or not context.backward.reach(at=parameter) or accumulated is None:
            return
        self._changed[track], self._arrival_order[track] = False, None
        if self.recorder.is_thinned and not self._is_distributed:  # the step's whole gradient is enough
            return
        if context.main_gradient_of(track.weight) is not None:  # `.grad` is then only a placeholder
            return
        local = self._share(track, accumulated, arriving) if self.features.gradients_by_micro_step else accumulated
        if local is accumulated and not self._is_distributed:
            self._changed[track] = True  # nothing will reduce it
        elif local is None:
            self._keep_local(track, Reading(UNKNOWN, 0, accumulated.shape, str(accumulated.dtype)))
        else:
            self._keep_local(track, self.meter.measure(local, context.backward.scale))

    def _share(self, track: _Track, accumulated: Tensor, arriving: Tensor | None) -> Tensor | None:
        """This micro-step's gradient so far; None if a second piece comes when the first was not kept."""
        micro_step, share = self.context.backward.micro_step, track.share
        if share is None or share.micro_step != micro_step:
            # In a step's first micro-step `.grad` was zeroed, even if not to None.
            share = track.share = _Share(micro_step, is_whole_gradient=arriving is None or share is None)
            if arriving is not None and track.comes_in_pieces and not share.is_whole_gradient:
                share.total = arriving.detach().clone()
            return accumulated if arriving is None else arriving
        track.comes_in_pieces = True
        if share.is_whole_gradient or arriving is None:
            return accumulated
        share.total = None if share.total is None else share.total + arriving.detach()
        return share.total

    def _keep_local(self, track: _Track, reading: Reading | None) -> None:
        weight, share = track.weight, track.share
        if reading is None:
            return
        if share is None:
            track.local = Row(weight.origin, weight.name, reading)
        elif share.place is None:
            rows = self.recorder.frame.rows["grad_unreduced"]
            share.place = (rows, len(rows))
            origin = _origin(weight.origin.vpp_stage, share.micro_step)
            rows.append(one(Row, (origin, weight.name, reading, None)))
        else:
            rows, index = share.place
            rows[index] = rows[index]._replace(reading=reading)

    def _read_changed(self, scale: Scale) -> None:
        changed, self._changed = self._changed, {}
        self._read_reduced(changed, scale)
        for track, is_local in changed.items():
            if is_local and track.reduced:
                self._keep_local(track, track.reduced.reading)

    def _read_reduced(self, tracks: Iterable[_Track], scale: Scale) -> None:
        context = self.context
        found = {t.weight: gradient for t in tracks if (gradient := context.gradient_of(t.weight)) is not None}
        if not found:
            return
        rows = context.read_each(list(found), list(found.values()), scale, context.wants_histograms())
        for weight, row in rows.items():
            self._tracks[weight].reduced = row


def _call_weakly(probe: Callable[[], Gradients | None], handler: str, track_id: int, tensor: Tensor | None) -> None:
    if (alive := probe()) is not None:
        getattr(alive, handler)(alive.tracks_by_id[track_id], tensor)
