"""This rank's own gradients under a training stack, which takes each away as soon as autograd has delivered it."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from monitor.pytorch.hooks import tensor_hook
from monitor.pytorch.inventory import Weight
from monitor.pytorch.probe import Context, Probe
from monitor.recording.patches import remove_all
from monitor.recording.readings import UNKNOWN, Origin, Reading, Row


class OwnGradients(Probe):
    part = "this rank's own gradients"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.weights = [weight for weight in context.weights if weight.home]
        self.on_arrival = self.hook(self._arrive)
        self._unhooked = list(range(len(self.weights)))
        self._handles: list[RemovableHandle] = []
        self._places: dict[tuple[Weight, int], tuple[list[Row], int]] = {}
        """Of this step's rows, by micro-step."""

    def wanted(self) -> bool:
        return self.features.gradients and bool(self.weights)

    def attach(self) -> None:
        """A leaf may be frozen, or not exist before the first forward, so the rest are looked at again later."""
        waiting, self._unhooked = self._unhooked, []
        for index in waiting:
            weight = self.weights[index]
            leaf = weight.home.leaf() if weight.home and weight.trainable else None
            if leaf is not None and leaf.requires_grad:
                self._handles.append(leaf.register_hook(tensor_hook(_call_weakly, weakref.ref(self), index)))
            else:
                self._unhooked.append(index)

    def end_forward(self) -> None:
        self.attach()

    def start_backward(self) -> None:
        self.attach()

    def between_steps(self) -> None:
        self._places.clear()

    def detach(self) -> None:
        remove_all(self._handles)

    def _arrive(self, weight: Weight, arriving: Tensor | None) -> None:
        backward = self.context.backward
        if self.part in self.recorder.switched_off or not backward.reach() or arriving is None or not weight.home:
            return
        own = weight.home.own_gradient(arriving)
        if own is None:
            self.recorder.notice("grad_unreduced of fused layers", "Their kernel adds straight to main_grad.")
        elif place := self._places.get((weight, backward.micro_step)):  # it comes in pieces, and we keep none
            rows, index = place
            rows[index] = rows[index]._replace(reading=Reading(UNKNOWN, 0, own.shape, str(own.dtype)))
        elif reading := self.meter.measure(own, backward.scale):
            rows = self.recorder.frame.rows["grad_unreduced"]
            self._places[weight, backward.micro_step] = rows, len(rows)
            rows.append(Row(Origin(weight.origin.vpp_stage, backward.micro_step), weight.name, reading))


def _call_weakly(probe: Callable[[], OwnGradients | None], index: int, gradient: Tensor | None) -> None:
    """The collector does not see through a parameter's hooks, so a strong one would keep the model for ever."""
    if (alive := probe()) is not None:
        alive.on_arrival(alive.weights[index], gradient)
