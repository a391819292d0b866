"""All that a dump puts on a framework for one step. Between `detach` and `attach` nothing of it is there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from monitor.dumping.context import Context
from monitor.dumping.saved import SavedValues
from monitor.recording.exits import close_at_exit


class Tracer(ABC):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.attached = False
        self._collector = context.collector
        self._saved = SavedValues(context)
        self._closed = False
        # `save` needs no `start`.
        self._is_debug = context.active = context.collector.settings.real_level == "debug"
        close_at_exit(self)

    def attach(self, models: Sequence[Any], *, tokens: range | None = None, **options: Any) -> None:
        """`options` are the framework's own."""
        if not (self.attached or self._closed or self._is_debug):
            self.attached = True
            self._safely(self._collector.output.mark, complete=False)
            self.context.choose_tokens(tokens)
            self._safely(self._attach, models, **options)

    def detach(self) -> None:
        if self._closed:
            return
        if self.attached:
            self._safely(self._finish_calls)
            self._leave()
        self._safely(self._flush, True)

    def save(self, variable: Any, name: str, *, value: bool = True, gradients: bool = True) -> Any:
        """Returns what the caller should go on with."""
        self._saved.save(variable, name, value, gradients)
        return variable

    def close(self, failure: BaseException | None = None) -> None:
        if self._closed:
            return
        was_cut_short = self.attached and failure is not None
        self._safely(self._saved.finish)
        self.detach()
        if was_cut_short:
            self._safely(self._flush, False)
        self._closed, self.context.active = True, False
        with self._collector.lock:
            self._collector.close()

    def abandon(self) -> None:
        self._closed, self.context.active = True, False
        if self.attached:
            self._leave()

    @abstractmethod
    def begin_unit(self, module: Any, name: str) -> None:
        """Until `end_unit`, dumps this module under `name`, and no API calls."""

    @abstractmethod
    def end_unit(self) -> None: ...

    @abstractmethod
    def run_registered(self, label: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the function, as an API."""

    @abstractmethod
    def _attach(self, models: Sequence[Any]) -> None: ...

    @abstractmethod
    def _finish_calls(self) -> None:
        """Ends the entries that `stop` came in the middle of."""

    @abstractmethod
    def _remove(self) -> None: ...

    def _leave(self) -> None:
        self.attached = self.context.active = False
        self.end_unit()
        self._remove()

    def _safely(self, action: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        with self._collector.lock:
            self.context.shield(lambda: action(*args, **kwargs))()

    def _flush(self, complete: bool) -> None:
        self._collector.flush(wait=True)
        self._collector.output.mark(complete=complete)
