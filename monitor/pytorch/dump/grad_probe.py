"""The task grad_probe: every parameter's gradient, before each step of its optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.disk import TENSOR_SHARE, Budget
from monitor.messages import InputError, did_you_mean, logger
from monitor.pytorch.dump.checksums import checksum
from monitor.pytorch.hooks import shield, untraced
from monitor.pytorch.inventory import Inventory
from monitor.pytorch.measure import Meter, readable, widened
from monitor.pytorch.parts import has_closure, parameter_ids
from monitor.pytorch.process import is_distributed, own_rank
from monitor.recording.exits import close_at_exit
from monitor.records.grad_probe_writer import GradProbeWriter, Summary


class GradProbe:
    """Lives in torch's global optimizer hooks, and so holds the models weakly."""

    def __init__(self, settings: DumpSettings, root: Path, budget: Budget, models: Sequence[nn.Module], step: int):
        options, names = settings.grad_probe, Inventory(models).named_parameters()
        for name in options.param_list:
            if name not in names and not is_distributed():  # it may belong to another pipeline stage
                raise InputError(f"grad_probe.param_list: the model has no {name!r}.{did_you_mean(name, names)}")
        self.step = step
        self._settings, self._options, self._root, self._budget = settings, options, root, budget
        self._models = [weakref.ref(model) for model in models]
        self._parameters = weakref.WeakValueDictionary(names)
        self._stepped: set[int] = set()
        self._writer: GradProbeWriter | None = None
        self._meter = Meter(0.0, lambda _tensor: None)
        self._told_of_budget = False
        self._handles = [
            register_optimizer_step_pre_hook(untraced(shield(self._before_step, self._fail))),
            register_optimizer_step_post_hook(untraced(shield(self._after_step, self._fail))),
        ]
        self._closed = False
        close_at_exit(self)

    def restart_at(self, step: int) -> None:
        self.step, self._writer = step, None
        self._stepped.clear()

    def close(self, failure: BaseException | None = None) -> None:
        self._closed = True
        while self._handles:
            self._handles.pop().remove()

    abandon = close

    def _fail(self, error: Exception) -> None:
        self._closed = True  # the hooks stay, since torch is iterating over them
        logger.warning("grad_probe is switched off from step %d; training goes on. %r", self.step, error)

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
        if id(optimizer) in self._stepped:
            self.restart_at(self.step + 1)
        self._stepped.add(id(optimizer))
        if not self._settings.covers(self.step, own_rank()) or not self._has_room(0, 1.0):
            return
        options = self._options
        if self._writer is None:
            self._writer = GradProbeWriter(
                self._root / f"rank{own_rank()}", self.step, options.grad_level, options.bounds
            )
            self._budget.look_at(self._root)
        summaries = []
        for name, parameter in self._parameters_in(held).items():
            gradient = getattr(parameter, "main_grad", parameter.grad)
            gradient = getattr(gradient, "_local_tensor", gradient)
            wanted = name in options.param_list or not options.param_list
            if wanted and gradient is not None and gradient.numel() and readable(gradient):
                summaries.append(self._summarise(self._writer, name, _dense(gradient)))
        self._budget.used += self._writer.add(summaries)

    def _parameters_in(self, held: set[int]) -> dict[str, nn.Parameter]:
        """Walks the models anew, since their parameters may have been replaced."""
        models = [model for reference in self._models if (model := reference()) is not None]
        if len(models) == len(self._models):  # a wrapper that was made only for us is gone
            self._parameters = weakref.WeakValueDictionary(Inventory(models).named_parameters())
        return {name: value for name, value in self._parameters.items() if id(value) in held}

    def _summarise(self, writer: GradProbeWriter, name: str, gradient: Tensor) -> Summary:
        level, reading = self._options.grad_level, self._meter.measure(gradient)
        assert reading is not None
        self._meter.send()
        norm, low, high = reading.source.result()[reading.row, :3].tolist()
        extra: list[Any] = []
        if level == "L0":
            extra = [checksum(gradient.float(), "md5")]
        elif self._has_room(gradient.numel(), TENSOR_SHARE):
            self._budget.used += writer.add_direction(name, (gradient > 0).cpu().numpy())
        if level == "L2":
            values = widened(gradient)
            at_most = [
                0,
                *(int((values <= bound).sum()) for bound in self._options.bounds),
                int((values == values).sum()),
            ]
            counts = [above - below for below, above in pairwise(at_most)]
            extra = [count / values.numel() for count in (*counts, int((values == 0).sum()))]
        return Summary(name, extra, high, low, norm, list(gradient.shape))

    def _has_room(self, size: int, share: float) -> bool:
        has_room = self._budget.has_room(size, share)
        if not has_room and not self._told_of_budget:
            self._told_of_budget = True
            logger.warning("grad_probe leaves out files from step %d: %s.", self.step, self._budget.reason)
        return has_room


def _dense(gradient: Tensor) -> Tensor:
    gradient = gradient.detach() if gradient.layout is torch.strided else gradient.detach().to_dense()
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
