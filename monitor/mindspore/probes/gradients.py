"""Gradients of parameters.

An optimizer of MindSpore is handed gradients that may have been clipped. So in one process the step's gradient is the
sum of what the backwards gave, and among ranks it is what a `DistributedGradReducer` returned, where there is one.
A loop may also throw a backward's gradients away. Then only what the optimizer gets is true.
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
    latest: Reading
    total: Any
    """As `Meter.floats`, with the loss scale in it. None where a graph has sent only summaries."""
    scale: float
    micro_step: int
    place: tuple[list[Row], int] | None = None
    arrivals: int = 1


def _numbers(reading: Reading) -> Any:
    return np.ma.getdata(reading.source.result())[reading.row] if reading.source.ready() else np.zeros(len(TENSOR_OPS))


def _is_multiple(one: Reading, other: Reading) -> bool:
    """Going by the extremes and the mean."""
    with np.errstate(all="ignore"):
        shapes = [numbers[1:4] / numbers[0] for numbers in map(_numbers, (one, other))]
    return np.allclose(shapes[0], shapes[1], 1e-4 if other.dtype == "Float32" else 3e-2, 1e-6)


class Gradients(Probe):
    part = "gradients"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracks: dict[Weight, _Track] = {}
        self._readings: list[Reading] = []
        self._reductions: list[list[Row | None]] = []
        self._local: dict[Weight, Row] = {}
        self._reduced: dict[Weight, Row] = {}
        self._own_scale, self._divides = 1.0, False
        """The loop's own loss scale, and whether it took the mean, when that could last be seen."""
        self._takes_mean: bool | None = None
        """Settled by the first step with several backwards, so that the scale of a run never jumps."""
        self._has_warned = False

    def wanted(self) -> bool:
        return self.features.gradients

    @property
    def _divisor(self) -> float:
        """What the loop itself divides the backwards' sum by."""
        return self._own_scale * (max(self.context.backward.count, 1) if self._divides else 1)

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
            track = self._tracks[weight] = _Track(row, row.reading, self._keep(gradient), backward.scale, -1)
        else:
            track.latest = row.reading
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
        is_alone = not self.recorder.is_distributed
        is_sum = self._compare_with_given(update) if is_alone else update.optimizer is None
        from_reducer = {} if is_alone else self._from_reducer(update)
        scale, histogram = update.optimizer.loss_scale if update.optimizer else 1.0, self.context.wants_histograms()
        for weight in self.context.chosen(update):
            track, row = self._tracks.get(weight), from_reducer.get(weight)
            if track and not self.features.gradients_by_micro_step:
                self._local[weight] = self._sum(track, 1.0, False) or track.first._replace(reading=Reading(UNKNOWN))
            if track and is_sum:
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

    def _compare_with_given(self, update: Update) -> bool:
        """Learns what the loop divides by. False if it has thrown some of the step's gradients away."""
        backward = self.context.backward
        is_known = backward.usual_count == backward.count and self._divisor == 1
        if update.optimizer is None or (is_known and (backward.count == 1 or not self.context.on_host)):
            return True
        for weight in sorted(self._tracks, key=lambda weight: math.prod(weight.shape) == 1):
            track, gradient = self._tracks[weight], update.gradients.get(weight)
            if gradient is None:
                continue
            own, given = self._sum(track, 1.0, False), self.meter.measure(gradient, update.optimizer.loss_scale)
            if not Runtime.thread.is_in_graph:
                self.meter.send()
            if not (own and given and (norm := _numbers(given)[0]) < math.inf):
                break
            if norm > 0:
                is_suspect = backward.count > (backward.usual_count or math.inf) or _is_multiple(track.latest, given)
                if backward.count > 1 and is_suspect and not _is_multiple(own.reading, given):
                    return False
                self._learn(float(_numbers(own.reading)[0] / norm), 1e-5 if given.dtype == "Float32" else 1e-3)
                break
        return True

    def _learn(self, ratio: float, tolerance: float) -> None:
        """A mean over micro-batches, or a loss scale of the loop's own, leaves an exact ratio. Clipping does not."""
        count = max(self.context.backward.count, 1)
        for mean in (count, 1) if 0.5 < ratio < math.inf else ():
            scale = 2.0 ** round(math.log2(ratio / mean))
            if (scale == 1 or scale >= _LEAST_LOSS_SCALE) and abs(ratio / (mean * scale) - 1) < tolerance:
                self._own_scale = scale
                if count > 1:
                    self._divides = (self._settle_mean(mean) if scale == 1 else mean) > 1
                self._warn_of_scale(scale)
                return
        self._settle_mean(1)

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
