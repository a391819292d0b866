"""Where an optimizer keeps its state and its learning rates, and what is read around its call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mindspore import Parameter, Tensor, nn

from monitor.mindspore.arrays import to_numpy
from monitor.mindspore.inventory import Weight
from monitor.recording.frame import Scalar
from monitor.records.kinds import optimizer_state_kind

_ADAMS_NAMES = {"moment1": "exp_avg", "moments1": "exp_avg", "moment2": "exp_avg_sq", "moments2": "exp_avg_sq"}
"""As msprobe and the rules know them."""
_NO_STATE = ("learning_rate", "weight_decay", "lrs", "stat")


def _states(cell: nn.Cell) -> dict[str, Sequence[Parameter]]:
    """Any tuple with a parameter of the optimizer's own for each weight."""
    held, found = {id(parameter) for parameter in cell.parameters}, {}
    for key, values in vars(cell).items():
        is_parallel = isinstance(values, tuple | list) and len(values) == len(cell.parameters) and key not in _NO_STATE
        if is_parallel and all(isinstance(value, Parameter) and id(value) not in held for value in values):
            is_adams = type(cell).__name__ != "AdaMax" or key != "moment2"  # that one is no mean of squares
            found[optimizer_state_kind(_ADAMS_NAMES.get(key, key) if is_adams else "exp_inf")] = values
    return found


def _momentum_key(cell: nn.Cell) -> str:
    if isinstance(cell, nn.Momentum):
        return "moments"
    return "exp_avg" if type(cell).__name__ != "SGD" else "momentum_buf" if "momentum_buf" in vars(cell) else "accum"


def _number(value: Any) -> float:
    return float(to_numpy(value).item()) if isinstance(value, Tensor) else float(value)


class Optimizer:
    def __init__(self, cell: nn.Cell, number: int) -> None:
        self.cell, self.number = cell, number
        self.places = {id(parameter): place for place, parameter in enumerate(cell.parameters)}
        self.shapes = [tuple(parameter.shape) for parameter in cell.parameters]
        self.states = _states(cell)
        self.momenta = self.states.get(_momentum_key(cell))
        scale = getattr(cell, "loss_scale", 1.0)
        self.loss_scale = scale if isinstance(scale, float) else 1.0
        """What it divides the gradients by."""
        self.groups: Sequence[dict[str, Any]] = getattr(cell, "param_groups", ())
        self.steps_taken = getattr(cell, "state_step", getattr(cell, "global_step", None))
        own = [getattr(cell, name, None) for name in ("beta1", "beta2", "eps")]
        self._adam = None if any(value is None for value in own) else tuple(map(_number, own))
        rate = getattr(cell, "learning_rate", None)
        each: Any = rate if getattr(cell, "is_group_lr", False) else [rate] * len(cell.parameters)
        self._rates = list({id(one): one for one in each if one is not None}.values())
        order = {id(one): place for place, one in enumerate(self._rates)}
        self.group_of = [order.get(id(one)) for one in each]
        """For each parameter, which of the `rates` it has."""
        if self.groups:
            self.group_of = [place for place, group in enumerate(self.groups) for _ in group["params"]]

    @property
    def rates(self) -> list[Any]:
        """Numbers, parameters, or schedules of `steps_taken`."""
        return [group["lr"] for group in self.groups] or self._rates

    def adam_settings(self, place: int) -> tuple[float, ...] | None:
        """The two betas and eps."""
        group = self.groups[self.group_of[place] or 0] if self.groups else {}
        return (*group["betas"], group["eps"]) if {"betas", "eps"} <= group.keys() else self._adam


@dataclass
class Update:
    """One optimizer's call, or a step that ended without one. Its values are as `Meter` takes them."""

    optimizer: Optimizer | None
    weights: Sequence[Weight]
    """The watched, trainable ones. Those that no optimizer holds go with the step's first update."""
    first: bool
    values: dict[Weight, Any] = field(default_factory=dict)
    """Before the call, and later after it."""
    samples: dict[Weight, Any] = field(default_factory=dict)
    """Where a graph has sent only the values' summaries."""
    gradients: dict[Weight, Any] = field(default_factory=dict)
    """As the optimizer got them."""
    momenta: dict[Weight, Any] = field(default_factory=dict)
    rates: list[Scalar] = field(default_factory=list)
    states: dict[str, dict[Weight, Any]] = field(default_factory=dict)
    buffers: dict[Weight, Any] = field(default_factory=dict)
    steps_taken: Any = None

    def place_of(self, weight: Weight) -> int | None:
        return self.optimizer.places.get(id(weight.parameter)) if self.optimizer else None


class Watched:
    """What is read around one optimizer's call: as tensors here, or as the same groups in a graph's report."""

    def __init__(
        self, optimizer: Optimizer | None, weights: Sequence[Weight], buffers: Sequence[Weight], with_state: bool
    ) -> None:
        self.weights, self.buffers = weights, buffers
        self.note_frozen()
        places = optimizer.places if optimizer else {}
        self.held = {weight: places[id(weight.parameter)] for weight in weights if id(weight.parameter) in places}
        states = optimizer.states if optimizer and with_state else {}
        self.kinds = list(states)
        values = tuple(weight.parameter for weight in weights)
        self.before = (values, self._of(optimizer.momenta) if optimizer and with_state and optimizer.momenta else ())
        self.after = (values, tuple(buffer.parameter for buffer in buffers), *map(self._of, states.values()))

    def note_frozen(self) -> None:
        self.trainable = [weight for weight in self.weights if weight.parameter.requires_grad]

    def fill_before(self, update: Update, groups: Sequence[Sequence[Any]], gradients: Sequence[Any]) -> None:
        """`gradients` has one for each of `held`, or is empty."""
        update.values = dict(zip(self.weights, groups[0], strict=True))
        update.momenta = dict(zip(self.held, groups[1], strict=False))
        update.gradients = dict(zip(self.held, gradients, strict=False))

    def fill_after(self, update: Update, groups: Sequence[Sequence[Any]]) -> None:
        update.values = dict(zip(self.weights, groups[0], strict=True))
        update.buffers = dict(zip(self.buffers, groups[1], strict=True))
        for kind, values in zip(self.kinds, groups[2:], strict=False):
            update.states[kind] = dict(zip(self.held, values, strict=True))

    def _of(self, state: Sequence[Parameter]) -> tuple[Parameter, ...]:
        return tuple(state[place] for place in self.held.values())
