"""Stable rank and spectral norm of the weights that the step's forward used."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monitor.pytorch.events import Update
from monitor.pytorch.measure import fetch, readable, widened
from monitor.pytorch.probe import Probe
from monitor.recording.readings import Derived, Origin, Reading, Row
from monitor.records.kinds import TENSOR_OPS
from monitor.stats.spectrum import lanczos, largest_singular_value, start_vector


def weight_matrix(module: nn.Module) -> Tensor | None:
    """A convolution's kernel counts as one row for each entry of its first axis."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return None
    for name in ("weight", "wg", "in_proj_weight"):
        # Not getattr: a parametrised weight is computed on access, and spectral_norm then advances its state.
        weight = module._parameters.get(name, vars(module).get(name))
        if isinstance(weight, Tensor) and readable(weight) and weight.layout is torch.strided:
            usable = weight.dim() >= 2 and weight.numel() and (weight.is_floating_point() or weight.is_complex())
            return weight.detach().flatten(1) if usable else None
    return None


def _stable_rank(row: int, summaries: Any, entries: Any) -> Any:
    norm = summaries[row, TENSOR_OPS.index("norm")]
    largest = largest_singular_value(entries[1:].astype(np.float64), float(entries[0]))
    if norm == 0:
        return np.ma.array([[0.0, 0.0]], mask=[[True, False]])
    return np.array([[norm / largest, largest]])


class Spectrum(Probe):
    part = "stable rank"

    def wanted(self) -> bool:
        return self.features.layer_features

    def before_update(self, update: Update) -> None:
        if not (update.first and self.recorder.features_due):
            return
        readings: dict[int, Reading | None] = {}
        for site in self.context.inventory.sites:
            matrix = weight_matrix(site.module) if site.key in self.context.selection.matrices else None
            if matrix is None:
                continue
            tied = id(site.module._parameters.get("weight", site))  # shared weights are read once
            if tied not in readings:
                readings[tied] = self._read(matrix)
            if reading := readings[tied]:
                self.recorder.frame.rows["linear_hook"].append(Row(Origin(site.vpp_stage), site.name, reading))

    def _read(self, weight: Tensor) -> Reading | None:
        summary = self.meter.measure(weight)
        if summary is None:
            return None
        matrix = widened(weight)
        if matrix.is_complex():  # this real matrix has the same singular values
            matrix = torch.cat([torch.cat([matrix.real, -matrix.imag], 1), torch.cat([matrix.imag, matrix.real], 1)])
        if matrix.shape[1] > matrix.shape[0]:
            matrix = matrix.T
        magnitude = torch.maximum(matrix.amax(), -matrix.amin()).clamp_min(torch.finfo(matrix.dtype).tiny)
        start = torch.from_numpy(start_vector(matrix.shape[1])).to(matrix.device, matrix.dtype, non_blocking=True)
        with torch.autocast(matrix.device.type, enabled=False):
            entries = torch.stack([magnitude, *lanczos(matrix, start, magnitude)])
        return Reading(Derived(partial(_stable_rank, summary.row), summary.source, fetch(entries)))
