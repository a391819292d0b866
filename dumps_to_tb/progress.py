"""How far a long job has come, for whoever waits for it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    what: str
    """As the page says it, such as `Reading the run`."""
    done: float = 0
    total: float = 0
    """0 where it is not known."""


listener: ContextVar[Callable[[Progress], None]] = ContextVar("listener", default=lambda _: None)


def report_progress(what: str, done: float = 0, total: float = 0) -> None:
    """Reaches the `Task` that the caller runs in, also from a worker process; without one, it does nothing."""
    listener.get()(Progress(what, done, total))
