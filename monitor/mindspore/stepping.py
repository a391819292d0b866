"""Follows the optimizers, and decides where a step ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mindspore import Tensor, nn

from monitor.mindspore.backward import Backward
from monitor.mindspore.graphs import Groups, Runtime
from monitor.mindspore.hooks import catch_up, shield
from monitor.mindspore.meter import Meter, unnoticed
from monitor.mindspore.optimizers import Optimizer, Update, Watched
from monitor.mindspore.probe import Context
from monitor.mindspore.probes.gradients import Gradients
from monitor.mindspore.scaling import Scaling
from monitor.recording.frame import Frame
from monitor.recording.responder import Action, TrainingStopped
from monitor.records.incidents import Incident

PART = "optimizer steps"
_KINDS_BEFORE_UPDATE = ("param_origin", "histogram_param_origin", "other")


class StepTracker:
    """Outlives changes of config and model, so that steps are counted while nothing is recorded."""

    def __init__(
        self, backward: Backward, optimizers: Sequence[Optimizer], scaling: Scaling, after_step: Callable[[], None]
    ) -> None:
        self.context: Context | None = None
        self.watched: dict[Optimizer | None, Watched] = {}
        self._backward, self._recorder = backward, backward.recorder
        self._optimizers, self._scaling, self._after_step = optimizers, scaling, after_step
        self._open: dict[Optimizer | None, Update] = {}
        self._stepped: set[Optimizer | None] = set()
        self._action: Action | None = None
        self._stopped_by: Incident | None = None
        backward.before_training, backward.on_start = self.look_for_skip, self._start_by_hand

    def call(self, optimizer: Optimizer, on_host: bool, run: Callable[[], Any], gradients: Any) -> Any:
        """In place of the optimizer's `construct`, outside graphs."""
        fail = partial(self._recorder.fail, PART)
        shield(self._before, fail, on_host)(optimizer, gradients)
        result = False if self._action else run()
        shield(self._after, fail, on_host)(optimizer, self._action is not None)
        self.raise_if_stopped()
        return result

    def hear_before(self, optimizer: Optimizer, watched: Watched, groups: Groups) -> None:
        *values, gradients, samples, rates = groups
        update = self._start(optimizer)
        if self._is_recording:
            watched.fill_before(update, values, gradients)
            update.samples = dict(zip(watched.weights, samples, strict=False))
            update.rates = list(map(self._meter.scalar, rates))
            self._emit("before_update", update)
            self._emit("gradients_ready", update)
        if self._recorder.settings.stop_on or self._recorder.settings.skip_on:
            self._recorder.notice("stop_on and skip_on", "They cannot hold back an update inside a compiled graph.")

    def hear_after(self, optimizer: Optimizer, watched: Watched, groups: Groups) -> None:
        *values, samples, steps_taken = groups
        if update := self._open.get(optimizer):
            watched.fill_after(update, values)
            update.samples = dict(zip(watched.weights, samples, strict=False))
            update.steps_taken = steps_taken[0] if steps_taken else None
            self._finish(update, skipped=False)

    def look_for_skip(self) -> None:
        """At a forward: the gradients before it were thrown away if the scale has fallen, or if they overflowed."""
        backward, scale = self._backward, self._scaling.read()
        earlier = backward.loss_scale
        if earlier is not None and scale is not None and self._recorder.in_step and not self._stepped:
            is_complete = backward.count >= (backward.usual_count or 1) and not self._scaling.falls_on_overflow(earlier)
            if scale < earlier or (is_complete and self._has_overflowed()):
                self._skip()
        backward.loss_scale = scale

    def end_by_hand(self, *, only_if_started: bool) -> None:
        """Ends the step without waiting for an optimizer."""
        if (only_if_started or self._optimizers) and not self._recorder.in_step:
            return
        if self._backward.loss_scale is not None and not self._stepped and self._has_overflowed():
            self._skip()
            return
        if not self._stepped and (self._backward.count or not only_if_started):
            self._before(None, None, may_act=not only_if_started)
            self._after(None, False)
        else:
            self._close()

    def forget_step(self) -> None:
        self._open.clear()
        self._stepped.clear()
        self._backward.count, self._backward.running, self._action = 0, False, None

    def raise_if_stopped(self) -> None:
        """The one exception that we let into training, so it is raised outside every shield."""
        incident, self._stopped_by, self._action = self._stopped_by, None, None
        if incident:
            raise TrainingStopped(incident)

    @property
    def _is_recording(self) -> bool:
        return self.context is not None and self._recorder.active

    @property
    def _meter(self) -> Meter:
        assert self.context is not None
        return self.context.meter

    def _emit(self, event: str, *args: Any) -> None:
        if self.context and self._recorder.active:
            self.context.emit(event, *args)

    def _send(self) -> None:
        if self.context and not Runtime.thread.is_in_graph:
            self._meter.send()

    def _has_overflowed(self) -> bool:
        self._send()
        probes = self.context.probes if self.context else ()
        return any(isinstance(probe, Gradients) and probe.has_overflowed() for probe in probes)

    def _start_by_hand(self) -> None:
        """With no optimizer, a backward is the last moment at which the weights are known to be the old ones."""
        if not self._optimizers and None not in self._open:
            self._open_update(None, None)

    def _skip(self) -> None:
        usual = self._backward.usual_count
        for optimizer in self._optimizers or [None]:  # type: ignore[list-item]
            self._before(optimizer, None, may_act=False)
            self._after(optimizer, True)
        self._backward.usual_count = usual

    def _start(self, optimizer: Optimizer | None) -> Update:
        if optimizer in self._stepped:
            self._close(late=True)
        self._recorder.note_training()
        if optimizer in self._open or (self._open and optimizer is None):  # its call raised, and this is the next try
            self._recorder.frame.drop(*_KINDS_BEFORE_UPDATE)
        self._backward.running &= optimizer is None
        first = not self._stepped
        watched = self.watched[optimizer]
        if not Runtime.thread.is_in_graph:
            watched.note_frozen()
        weights = [weight for weight in watched.trainable if first or weight in watched.held]
        update = self._open[optimizer] = Update(optimizer, weights, first)
        return update

    def _open_update(self, optimizer: Optimizer | None, gradients: Any) -> Update:
        update, watched = self._start(optimizer), self.watched[optimizer]
        if self._is_recording and not Runtime.thread.is_in_graph:
            fits = optimizer and isinstance(gradients, tuple | list) and len(gradients) == len(optimizer.group_of)
            watched.fill_before(update, watched.before, [gradients[at] for at in watched.held.values()] if fits else ())
            update.gradients = {weight: one for weight, one in update.gradients.items() if isinstance(one, Tensor)}
            if optimizer:
                update.rates = [self._rate(optimizer, rate) for rate in optimizer.rates]
        self._emit("before_update", update)
        return update

    def _before(self, optimizer: Optimizer | None, gradients: Any, may_act: bool = True) -> None:
        update = (None if optimizer else self._open.get(None)) or self._open_update(optimizer, gradients)
        self._emit("gradients_ready", update)
        if may_act and (self._recorder.settings.stop_on or self._recorder.settings.skip_on):
            preview = Frame()
            self._emit("preview", update, preview)
            self._send()
            self._action = self._recorder.decide(preview, optimizer.number if optimizer else 0)

    def _rate(self, optimizer: Optimizer, rate: Any) -> Any:
        if isinstance(rate, nn.Cell):
            with unnoticed():
                rate = rate(optimizer.steps_taken)
            catch_up(self.context is not None and self.context.on_host)
        return self._meter.scalar(rate)

    def _after(self, optimizer: Optimizer | None, skipped: bool) -> None:
        if update := self._open.get(optimizer):
            if self._is_recording and not Runtime.thread.is_in_graph:
                watched = self.watched[optimizer]
                watched.fill_after(update, watched.after)
                update.steps_taken = optimizer.steps_taken if optimizer else None
            self._finish(update, skipped)

    def _finish(self, update: Update, skipped: bool) -> None:
        optimizer, recorder = update.optimizer, self._recorder
        del self._open[optimizer]
        self._emit("after_update", update)
        if recorder.active:
            scalars = recorder.frame.noticed_scalars
            before = sum(len(other.rates) for other in self._optimizers[: optimizer.number - 1]) if optimizer else 0
            for index, rate in enumerate(update.rates, before):
                scalars[f"lr/{index}" if index else "lr"].append(rate)
            if skipped or (optimizer and self._backward.loss_scale is not None):
                scalars["skipped"].append(float(skipped))
        self._stepped.add(optimizer)
        if optimizer is None or len(self._stepped) == len(self._optimizers) or self._action == "stop":
            self._close()
        else:
            recorder.seal()

    def _close(self, *, late: bool = False) -> None:
        if not late:
            self._emit("end_step")
        self._send()
        self._recorder.close_step(keep_open_frame=late)
        if self._action == "stop":
            self._stopped_by = self._recorder.take_stop()
        self._backward.usual_count = self._backward.count or self._backward.usual_count
        self.forget_step()
        self._after_step()
