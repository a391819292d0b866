"""The task grad_probe, from torch's global optimizer hooks."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from monitor.config.dump_settings import DumpSettings
from monitor.dumping import grad_probe
from monitor.dumping.disk import Budget
from monitor.pytorch.dump.checksums import checksum
from monitor.pytorch.hooks import shield, untraced
from monitor.pytorch.inventory import Inventory
from monitor.pytorch.measure import Meter, readable, widened
from monitor.pytorch.parts import has_closure, parameter_ids
from monitor.pytorch.process import is_distributed, own_rank
from monitor.recording.readings import Reading


class GradProbe(grad_probe.GradProbe):
    """Lives in global hooks, and so holds the models weakly."""

    def __init__(self, settings: DumpSettings, root: Path, budget: Budget, models: Sequence[nn.Module], step: int):
        names = Inventory(models).named_parameters()
        super().__init__(settings, root, budget, step, None if is_distributed() else names)
        self._models = [weakref.ref(model) for model in models]
        self._parameters = weakref.WeakValueDictionary(names)
        self._meter = Meter(0.0, lambda _tensor: None)
        self._handles += [
            register_optimizer_step_pre_hook(untraced(shield(self._before_step, self._fail))),
            register_optimizer_step_post_hook(untraced(shield(self._after_step, self._fail))),
        ]

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not has_closure(args, kwargs):
            self._record(optimizer)

    def _after_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if has_closure(args, kwargs):  # its backward ran inside the step
            self._record(optimizer)

    def _record(self, optimizer: Any) -> None:
        if self._closed:
            return
        held = set(parameter_ids(optimizer))
        is_ours = any(id(value) in held for value in self._parameters.values()) or self._parameters_in(held)
        if not is_ours or any(isinstance(inner, torch.optim.Optimizer) for inner in vars(optimizer).values()):
            return  # another model's, or a wrapper whose inner optimizer will step too
        self._add(optimizer, own_rank(), self._gradients(held))

    def _gradients(self, held: set[int]) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters_in(held).items():
            gradient = getattr(parameter, "main_grad", parameter.grad)
            gradient = getattr(gradient, "_local_tensor", gradient)
            if self._wants(name) and gradient is not None and gradient.numel() and readable(gradient):
                yield name, _dense(gradient)

    def _parameters_in(self, held: set[int]) -> dict[str, nn.Parameter]:
        """Walks the models anew, since their parameters may have been replaced."""
        models = [model for reference in self._models if (model := reference()) is not None]
        if len(models) == len(self._models):  # a wrapper that was made only for us is gone
            self._parameters = weakref.WeakValueDictionary(Inventory(models).named_parameters())
        return {name: value for name, value in self._parameters.items() if id(value) in held}

    def _measure(self, gradient: Tensor) -> Reading:
        reading = self._meter.measure(gradient)
        assert reading is not None
        self._meter.send()
        return reading

    def _checksum(self, gradient: Tensor) -> str:
        return checksum(gradient.float(), "md5")

    def _is_positive(self, gradient: Tensor) -> Any:
        return (gradient > 0).cpu().numpy()

    def _comparable(self, gradient: Tensor) -> Tensor:
        return widened(gradient)


def _dense(gradient: Tensor) -> Tensor:
    gradient = gradient.detach() if gradient.layout is torch.strided else gradient.detach().to_dense()
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
