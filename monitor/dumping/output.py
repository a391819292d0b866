"""Where a collector puts one step's entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Output:
    """This one keeps nothing. No method of any raises for a fault of its destination."""

    is_open = True
    is_prompt = False
    """Entries may not wait for their statistics, since their tensors are held in memory until then."""

    def add(self, name: str, text: str | None, parent: str | None, frames: Sequence[str] | None) -> None:
        """An entry with no text goes into the tree and the stacks only."""

    def save(self, stem: str, tensor: Any) -> str | None:
        """Returns the name that the tensor is found under."""
        return None

    def gap(self, kind: str, sentence: str) -> None:
        """Tells what is left out, once for each kind."""

    def fail(self, error: Exception) -> None:
        kind = type(error).__name__
        self.gap(kind, f"A call is left out, after a fault of the debugger: {kind}: {str(error)[:300]}")

    def mark(self, *, complete: bool) -> None:
        """At each `start` and `stop`."""

    def close(self) -> None:
        self.is_open = False
