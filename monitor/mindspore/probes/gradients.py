"""Gradients of parameters.

An optimizer of MindSpore is handed gradients that may have been clipped. So in one process the step's gradient is the
sum of what the backwards gave, and among ranks it is what a `DistributedGradReducer` returned, where there is one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor

from monitor.messages import logger
from monitor.mindspore.graphs import Runtime
from monitor.mindspore.inventory import Weight
from monitor.mindspore.meter import Sent, unnoticed
from monitor.mindspore.optimizers import Update
from monitor.mindspore.probe import Context, Probe
from monitor.recording.frame import Frame
from monitor.recording.probes import add_rows
from monitor.recording.readings import UNKNOWN, Origin, Reading, Row
from monitor.records.kinds import TENSOR_OPS

_COUNTS = [TENSOR_OPS.index("nans"), TENSOR_OPS.index("infs")]
_LEAST_LOSS_SCALE = 16


@dataclass(slots=True)
class _Track:
    """One weight's gradient in this step."""

    first: Row
    total: Any
    """As `Meter.floats`, with the loss scale in it. None where a graph has sent only summaries."""
    scale: float
    micro_step: int
    place: tuple[list[Row], int] | None = None
    arrivals: int = 1


def _numbers(reading: Reading) -> Any:
    return np.ma.getdata(reading.source.result())[reading.row] if reading.source.ready() else np.zeros(len(TENSOR_OPS))


class Gradients(Probe):
    part = "gradients"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._chosen = {
            w for w in context.inventory.weights if (w.origin.vpp_stage, w.name) in context.selection.parameters
        }
        self._tracks: dict[Weight, _Track] = {}
        self._readings: list[Reading] = []
        self._reductions: list[list[Row | None]] = []
        self._local: dict[Weight, Row] = {}
        self._reduced: dict[Weight, Row] = {}
        self._divisor = 1.0
        """What the loop itself divides the backwards' sum by."""
        self._takes_mean: bool | None = None
        """Settled by the first step with several backwards, so that the scale of a run never jumps."""
        self._has_warned = False

    def wanted(self) -> bool:
        return self.features.gradients

    def has_overflowed(self) -> bool:
        return any(_numbers(reading)[_COUNTS].any() for reading in self._readings)

    def arrive(self, weight: Weight, gradient: Any) -> None:
        backward, track = self.context.backward, self._tracks.get(weight)
        is_whole = track is None and not self.recorder.is_distributed
        histogram = is_whole and self.context.wants_histograms()
        row = self.context.read(weight.origin, weight.name, gradient, backward.scale, histogram)
        if row is None:
            return
        self._readings.append(row.reading)
        if track is None:
            track = self._tracks[weight] = _Track(row, self._keep(gradient), backward.scale, -1)
        else:
            self._add(track, gradient)
        if not self.features.gradients_by_micro_step:
            return
        if track.place and track.micro_step == backward.micro_step:  # it comes in pieces
            rows, index = track.place
            is_all = backward.count == 1 and track.total is not None
            whole = self.meter.measure(track.total, track.scale) if is_all else None
            rows[index] = rows[index]._replace(reading=_like(row.reading, whole or Reading(UNKNOWN)))
        else:
            rows = self.recorder.frame.rows["grad_unreduced"]
            track.place, track.micro_step = (rows, len(rows)), backward.micro_step
            rows.append(Row(Origin(weight.origin.vpp_stage, backward.micro_step), weight.name, row.reading))

    def reduced(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        histogram = self.context.wants_histograms()
        self._reductions.append([self.context.read(Origin(0), "", output, 1.0, histogram) for output in outputs])

    def gradients_ready(self, update: Update) -> None:
        weights = [weight for weight in update.weights if weight in self._chosen]
        is_alone = not self.recorder.is_distributed
        if is_alone:
            self._find_divisor(update)
        from_reducer = {} if is_alone else self._from_reducer(update)
        scale, histogram = update.optimizer.loss_scale if update.optimizer else 1.0, self.context.wants_histograms()
        for weight in weights:
            track, row = self._tracks.get(weight), from_reducer.get(weight)
            if track and not self.features.gradients_by_micro_step:
                self._local[weight] = self._sum(track, 1.0, False) or track.first._replace(reading=Reading(UNKNOWN))
            if track and (is_alone or update.optimizer is None):
                row = self._sum(track, self._divisor, histogram)
            if row is None and weight in update.gradients:
                row = self.context.read(weight.origin, weight.name, update.gradients[weight], scale, histogram)
            if row:
                self._reduced[weight] = row

    def preview(self, update: Update, frame: Frame) -> None:
        frame.rows["grad_unreduced"] += [self._local[weight] for weight in self._tracks if weight in self._local]
        frame.rows["grad_reduced"] += self._reduced.values()

    def after_update(self, update: Update) -> None:
        frame = self.recorder.frame
        frame.rows["grad_unreduced"] += [self._local[weight] for weight in self._tracks if weight in self._local]
        add_rows(frame, "grad_reduced", list(self._reduced.values()))
        for weight in update.weights:
            self._tracks.pop(weight, None)
        self._local, self._reduced, self._reductions = {}, {}, []

    def between_steps(self) -> None:
        self._readings = []
        if not self.recorder.in_step:
            self._tracks.clear()

    def _keep(self, gradient: Any) -> Any:
        """A copy where another backward may follow, since the loop may add that one to this in place."""
        if self.recorder.is_distributed and self.features.gradients_by_micro_step:
            return None
        if self.context.backward.usual_count == 1 and (isinstance(gradient, Sent) or not Runtime.was_compiled):
            return gradient if not isinstance(gradient, Sent) or gradient.elements is not None else None
        with unnoticed(isinstance(gradient, Tensor) and not self.context.on_host):
            floats = self.meter.floats(gradient)
            return None if floats is None else floats * 1.0

    def _add(self, track: _Track, gradient: Any) -> None:
        track.arrivals += 1
        with unnoticed(isinstance(gradient, Tensor) and not self.context.on_host):
            total, floats = None if track.total is None else self.meter.floats(track.total), self.meter.floats(gradient)
            ratio = track.scale / self.context.backward.scale
            track.total = (
                None if total is None or floats is None else total + (floats if ratio == 1 else floats * ratio)
            )

    def _sum(self, track: _Track, divisor: float, histogram: bool) -> Row | None:
        first = track.first
        if track.arrivals == 1 and divisor == 1:
            return first if histogram else first._replace(detail=None)
        if track.total is None or (isinstance(track.total, Tensor) and Runtime.thread.is_in_graph):
            return None
        row = self.context.read(first.origin, first.name, track.total, track.scale * divisor, histogram)
        return row and row._replace(reading=_like(first.reading, row.reading))

    def _from_reducer(self, update: Update) -> dict[Weight, Row]:
        """Only where it ran once, on unscaled gradients in the optimizer's order."""
        optimizer = update.optimizer
        if not optimizer or len(self._reductions) != 1 or self.context.backward.scale != 1:
            return {}
        rows = self._reductions[0]
        if [row and tuple(row.reading.shape) for row in rows] != optimizer.shapes:
            return {}
        found = {weight: rows[place] for weight in update.weights if (place := update.place_of(weight)) is not None}
        return {weight: row._replace(origin=weight.origin, name=weight.name) for weight, row in found.items() if row}

    def _find_divisor(self, update: Update) -> None:
        """A mean over micro-batches, or a loss scale of the loop's own, leaves an exact ratio. Clipping does not."""
        backward = self.context.backward
        is_known = backward.usual_count == backward.count and self._divisor == 1
        if update.optimizer is None or (is_known and (backward.count == 1 or not self.context.on_host)):
            return
        if (found := self._ratio_to_given(update, update.optimizer.loss_scale)) is None:
            return
        ratio, tolerance = found
        for mean in (backward.count, 1) if 0.5 < ratio < math.inf else ():
            scale = 2.0 ** round(math.log2(ratio / max(mean, 1)))
            if (scale == 1 or scale >= _LEAST_LOSS_SCALE) and abs(ratio / (mean * scale or 1) - 1) < tolerance:
                self._divisor = self._settle_mean(mean) if scale == 1 else mean * scale
                self._warn_of_scale(scale)
                return
        self._settle_mean(1)

    def _ratio_to_given(self, update: Update, loss_scale: float) -> tuple[float, float] | None:
        """Of our sum to what the optimizer gets, with its precision, for the first gradient that is not zero."""
        for weight in (weight for weight in self._tracks if weight in update.gradients):
            own = self._sum(self._tracks[weight], 1.0, False)
            given = self.meter.measure(update.gradients[weight], loss_scale)
            if not Runtime.thread.is_in_graph:
                self.meter.send()
            if not (own and given and (norm := _numbers(given)[0]) < math.inf):
                break
            if norm > 0:
                return float(_numbers(own.reading)[0] / norm), 1e-5 if given.dtype == "Float32" else 1e-3
        return None

    def _settle_mean(self, mean: int) -> int:
        """A clipped mean looks just like a clipped sum, so a run that starts clipped keeps to the sum."""
        if self._takes_mean is None and self.context.backward.count > 1:
            self._takes_mean = mean > 1
        if mean > 1 and not self._takes_mean:
            self.recorder.notice(
                "the mean of the accumulated gradients",
                f"grad_reduced and grad_norm stay their sum, {mean} times the mean, since the first step did not show "
                "the division, as when it is clipped. Divide the loss instead of the gradients.",
            )
            return 1
        return mean

    def _warn_of_scale(self, scale: float) -> None:
        if scale > 1 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The gradients look scaled by %g, but monitor() was given no scaler=. Pass it to have the scale "
                "divided out of actv_grad and grad_unreduced too, and skipped steps counted.",
                scale,
            )


def _like(model: Reading, reading: Reading) -> Reading:
    return Reading(reading.source, reading.row, model.shape, model.dtype)
