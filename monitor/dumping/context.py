"""What the parts of one step's tracer share, and what they ask of a framework's autograd."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from monitor.dumping.collector import Collector
from monitor.dumping.stacks import Stacks
from monitor.dumping.values import Tensors
from monitor.recording.patches import Handle

Hook = Callable[..., None]


class Context(ABC):
    def __init__(self, collector: Collector, tensors: Tensors, stacks: Stacks) -> None:
        self.collector = collector
        self.tensors = tensors
        self.stacks = stacks
        self.active = False
        self.apis_paused = False
        self.choose_tokens(None)

    @property
    def listening(self) -> bool:
        return self.active and self._in_token_range and self.collector.is_open

    def choose_tokens(self, tokens: range | None) -> None:
        """Which calls of the model are dumped, counted from now. None for all."""
        self._tokens, self._token, self._in_token_range = tokens, 0, tokens is None

    def start_token(self) -> None:
        """At each call of the model."""
        if self._tokens is not None:
            self._in_token_range = self._token in self._tokens
            self._token += 1

    @abstractmethod
    def shield(self, callback: Callable[..., object]) -> Hook:
        """A hook that raises nothing, and whose own calls are not dumped."""

    @abstractmethod
    def guard(self, callback: Callable[..., object]) -> Hook:
        """A shielded hook that runs only while the dump does, in one thread at a time."""

    @abstractmethod
    def needs_gradient(self, value: Any) -> bool: ...

    @abstractmethod
    def hook_tensor(self, tensor: Any, hook: Hook, *args: Any) -> Handle:
        """`hook` is called with `args` and then the tensor's gradient."""

    @abstractmethod
    def backward_number(self) -> int:
        """Of the backward that is running; -1 outside one."""

    @abstractmethod
    def after_backward(self, callback: Callable[[], None]) -> None: ...

    @abstractmethod
    def add_gradients(self, total: Any, piece: Any, *, owns_total: bool) -> Any:
        """Their sum, with no graph. `total` is None at first, and may be changed only if it is ours."""

    @abstractmethod
    def forget_statistics(self) -> None:
        """Any tensor may have changed unseen."""
