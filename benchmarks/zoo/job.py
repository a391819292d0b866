"""One training loop, with the places where a scenario can interfere."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from monitor import TrainerMon


@dataclass
class Job:
    model: nn.Module
    draw: Callable
    """Returns inputs and targets. Takes `size`, and for text `length`."""
    loss: Callable
    """Of the model, inputs and targets."""
    lr: float
    layer: str
    """A layer with a weight matrix, somewhere in the middle."""
    head: str
    optimizers: list = field(default_factory=list)
    """Default: AdamW over the whole model."""
    autocast: torch.dtype | None = None
    scaler: torch.amp.GradScaler | None = None
    accumulation: int = 1
    clip: float | None = None
    rate: Callable = lambda step: 1.0
    """The schedule, as a factor of each group's first rate."""
    before_step: Callable = lambda step: None
    zeroes: Callable = lambda step: True
    set_to_none: bool = True
    logs_loss: bool = True
    step: int = 0

    def optimizer(self):
        if not self.optimizers:
            self.optimizers = [torch.optim.AdamW(self.model.parameters(), self.lr)]
        return self.optimizers[0]

    def edit_batches(self, edit):
        """`edit(inputs, targets)` returns the two."""
        draw = self.draw
        self.draw = lambda **options: edit(*draw(**options))

    def use_float16(self, **scaler_options):
        self.autocast, self.scaler = torch.float16, torch.amp.GradScaler("cpu", **scaler_options)

    def run(self, steps, config, prepare=lambda monitor: None):
        """Returns the closed monitor and the losses."""
        self.optimizer()
        groups = [(group, group["lr"]) for optimizer in self.optimizers for group in optimizer.param_groups]
        losses = []
        with TrainerMon(config).monitor(self.model.train(), self.optimizers, scaler=self.scaler) as monitor:
            prepare(monitor)
            for self.step in range(steps):
                for group, first in groups:
                    group["lr"] = first * self.rate(self.step)
                self.before_step(self.step)
                losses.append(self.take_step())
                if self.logs_loss:
                    monitor.log(loss=losses[-1])
        return monitor, losses

    def take_step(self):
        scaler, total = self.scaler or torch.amp.GradScaler("cpu", enabled=False), 0.0
        for optimizer in self.optimizers if self.zeroes(self.step) else ():
            optimizer.zero_grad(self.set_to_none)
        for _ in range(self.accumulation):
            with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                loss = self.loss(self.model, *self.draw()) / self.accumulation
            scaler.scale(loss).backward()
            total += loss.item()
        for optimizer in self.optimizers:
            if self.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            scaler.step(optimizer)
        scaler.update()
        return total
