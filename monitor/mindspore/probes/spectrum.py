"""Stable rank and spectral norm of the weights that the step's forward used."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from monitor.mindspore.optimizers import Update
from monitor.mindspore.probe import Context, Probe
from monitor.recording.readings import Derived, Origin, Reading, Row
from monitor.stats.spectrum import lanczos, stable_rank, start_vector

_MATRICES = ("weight", "embedding_table", "wg", "in_proj_weight")
_TINY = float(np.finfo(np.float32).tiny)


class Spectrum(Probe):
    part = "stable rank"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        weights = {id(weight.parameter): weight for weight in context.inventory.weights}
        self._matrices = {}
        for site in context.inventory.sites:
            own = next((one for name in _MATRICES if (one := site.module._params.get(name)) is not None), None)
            shape = weights[id(own)].shape if id(own) in weights else ()
            is_matrix = len(shape) >= 2 and 0 not in shape
            if is_matrix and site.key in context.selection.matrices and "Norm" not in type(site.module).__name__:
                self._matrices[site] = weights[id(own)]
        self._done: set[Any] = set()

    def wanted(self) -> bool:
        return self.features.layer_features

    def before_update(self, update: Update) -> None:
        if not self.recorder.features_due:
            return
        readings: dict[Any, Reading | None] = {}
        for site, weight in self._matrices.items():
            if weight in update.values and site not in self._done:
                self._done.add(site)
                if weight not in readings:  # shared weights are read once
                    readings[weight] = self._read(update.values[weight])
                if reading := readings[weight]:
                    self.recorder.frame.rows["linear_hook"].append(Row(Origin(site.vpp_stage), site.name, reading))

    def between_steps(self) -> None:
        self._done.clear()

    def _read(self, value: Any) -> Reading | None:
        """A convolution's kernel counts as one row for each entry of its first axis."""
        if (matrix := self.meter.floats(value)) is None or (summary := self.meter.measure(value)) is None:
            return None
        matrix = matrix.reshape((matrix.shape[0], math.prod(matrix.shape[1:])))
        matrix = matrix.T if matrix.shape[1] > matrix.shape[0] else matrix
        vector, stack = (Tensor, ops.stack) if isinstance(matrix, Tensor) else (np.asarray, np.stack)
        with np.errstate(all="ignore"):
            magnitude = abs(matrix).max() + _TINY
            entries = stack([magnitude, *lanczos(matrix, vector(start_vector(matrix.shape[1])), magnitude)])
        return Reading(Derived(partial(stable_rank, summary.row), summary.source, self.meter.fetch(entries)))
