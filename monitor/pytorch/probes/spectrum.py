"""Stable rank and spectral norm of the weights that the step's forward used."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monitor.pytorch.events import Update
from monitor.pytorch.inventory import Weight
from monitor.pytorch.measure import fetch, local, readable, widened
from monitor.pytorch.measure.transfer import upload
from monitor.pytorch.probe import Context, Probe
from monitor.recording.calls import Site, Visit
from monitor.recording.frame import Frame
from monitor.recording.readings import Derived, Origin, Pending, Reading, Ready, Row
from monitor.stats.spectrum import lanczos, lanczos_on_host, stable_rank, start_vector

_SMALL = 8192
"""Up to so many elements the time is in the calls, where NumPy is faster, and its BLAS starts no threads."""


def _is_whole(weight: Tensor) -> bool:
    return local(weight).shape == weight.shape


def weight_matrix(module: nn.Module) -> Tensor | None:
    """A convolution's kernel counts as one row for each entry of its first axis."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return None
    for name in ("weight", "wg", "in_proj_weight"):
        # Not getattr: a parametrised weight is computed on access, and spectral_norm then advances its state.
        weight = module._parameters.get(name, vars(module).get(name))
        weight = local(weight) if isinstance(weight, Tensor) and _is_whole(weight) else None
        if isinstance(weight, Tensor) and readable(weight) and weight.layout is torch.strided:
            usable = weight.dim() >= 2 and weight.numel() and (weight.is_floating_point() or weight.is_complex())
            return weight.detach().flatten(1) if usable else None
    return None


def _module_of(weight: Weight) -> tuple[int, str]:
    return weight.origin.vpp_stage, weight.name.rpartition(".")[0]


def _add(frame: Frame, site: Site, reading: Reading | None) -> None:
    if reading:
        frame.rows["linear_hook"].append(Row(Origin(site.vpp_stage), site.name, reading))


def _lanczos_entries(matrix: Tensor) -> Pending:
    if matrix.is_cpu and matrix.numel() <= _SMALL:
        # A copy, since `numpy()` keeps a tensor's storage from ever being resized.
        return Ready(lanczos_on_host(matrix.clone().numpy()))
    magnitude = torch.maximum(matrix.amax(), -matrix.amin()).clamp_min(torch.finfo(matrix.dtype).tiny)
    start = upload(start_vector(matrix.shape[1]), matrix.device).to(matrix.dtype)
    with torch.autocast(matrix.device.type, enabled=False):
        return fetch(torch.stack([magnitude, *lanczos(matrix, start, magnitude)]))


class Spectrum(Probe):
    part = "stable rank"
    watches_every_step = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        homes = [(weight, weight.home) for weight in context.inventory.weights if weight.home]
        self._split = {_module_of(weight) for weight, home in homes if home.is_split and len(home.shape) > 1}
        self._split_parameters = {id(weight.parameter) for weight, home in homes if home.is_split}
        self._is_sharded = any(home.is_gathered for _, home in homes)
        self._read_in_forward: set[Site] = set()

    def wanted(self) -> bool:
        return self.features.layer_features

    def watches(self, site: Site) -> bool:
        return self._is_sharded and site.key in self.context.selection.matrices and site.key not in self._split

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A sharded weight is whole while its module runs."""
        site = visit.site
        is_due = self.recorder.features_due and site not in self._read_in_forward
        if is_due and (matrix := weight_matrix(site.module)) is not None:
            self._read_in_forward.add(site)
            _add(visit.forward.frame, site, self._read(matrix))

    def between_steps(self) -> None:
        self._read_in_forward.clear()

    def before_update(self, update: Update) -> None:
        if not (update.first and self.recorder.features_due):
            return
        if self._split & self.context.selection.matrices:
            self.recorder.notice("the stable rank of tensor-parallel weights", "It takes communication to know.")
        if self._is_sharded:
            if any(map(self.watches, self.context.regions.inside)):
                self.recorder.notice(
                    "the stable rank of sharded weights inside compiled code", "They are whole only there."
                )
            return
        self.recorder.frame.drop("linear_hook")  # from a step that raised
        readings: dict[int, Reading | None] = {}
        for site in self.context.inventory.sites:
            matrix = weight_matrix(site.module) if site.key in self.context.selection.matrices else None
            if matrix is None or id(site.module._parameters.get("weight")) in self._split_parameters:
                continue
            tied = id(site.module._parameters.get("weight", site))  # shared weights are read once
            if tied not in readings:
                readings[tied] = self._read(matrix)
            _add(self.recorder.frame, site, readings[tied])

    def _read(self, weight: Tensor) -> Reading | None:
        summary = self.meter.measure(weight)
        if summary is None:
            return None
        matrix = widened(weight)
        if matrix.is_complex():  # this real matrix has the same singular values
            matrix = torch.cat([torch.cat([matrix.real, -matrix.imag], 1), torch.cat([matrix.imag, matrix.real], 1)])
        if matrix.shape[1] > matrix.shape[0]:
            matrix = matrix.T
        return Reading(Derived(partial(stable_rank, summary.row), summary.source, _lanczos_entries(matrix)))
