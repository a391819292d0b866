"""A stack's optimizer, made to look like one of torch's.

Such an optimizer unscales and clips before it steps those of torch inside it, may step them once for each group, and
leaves them out after an overflow. So a step is its own method, and what it holds are the `held` of the homes.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from monitor.pytorch.hooks import Hook
from monitor.pytorch.measure import Scale
from monitor.pytorch.stacks.home import Home
from monitor.pytorch.wrapped import Wrapped


class _States(ChainMap[Any, Any]):
    """Looking into an optimizer's defaultdict would add to it."""

    def __init__(self, states: Sequence[Any]) -> None:
        super().__init__(*states)

    def __getitem__(self, held: Any) -> Any:
        return next((state[held] for state in self.maps if held in state), {})


class StackOptimizer:
    can_skip = False
    """Whether training can go on after a step was left out."""

    def __init__(self, stepper: Any, method: str) -> None:
        self.homes: dict[int, Home] = {}
        """By the id of the model's parameter."""
        self.passes_over = False
        """Set before a step, to leave it out."""
        self.result: Any = None
        """Of the last step."""
        self.param_groups: list[dict[str, Any]] = []
        self._step = (stepper, method)
        self._held: list[list[Tensor]] = []

    def inner(self) -> Sequence[Any]:
        """The optimizers of torch."""
        raise NotImplementedError

    def loss_scale(self) -> Scale | None:
        raise NotImplementedError

    def overflowed(self) -> bool:
        """In the step that has just ended, as is `gradient_norm`."""
        raise NotImplementedError

    def gradient_norm(self) -> Any:
        """Of the whole model, where the stack has computed it."""
        raise NotImplementedError

    def left_out(self) -> Any:
        """What a step returns that did not take place."""
        return None

    @property
    def state(self) -> Mapping[Any, Any]:
        return _States([optimizer.state for optimizer in self.inner()])

    def hold(self, by_group: Iterable[Iterable[Tensor | None]]) -> None:
        """What each group of the inner optimizers stands for."""
        self._held = [list({id(one): one for one in held if one is not None}.values()) for held in by_group]
        self.read_groups()

    def read_groups(self) -> None:
        """Before a step, since a scheduler inside it may move on."""
        groups = [group for optimizer in self.inner() for group in optimizer.param_groups]
        self.param_groups = [{**group, "params": held} for group, held in zip(groups, self._held, strict=False)]

    def watch(self, before: Hook, after: Hook) -> Wrapped:
        def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.passes_over = False
            before(self)
            self.result = self.left_out() if self.passes_over else step(*args, **kwargs)
            after(self)
            return self.result

        return Wrapped(*self._step, around)
