"""What a task does on the device right before and after a call, forward or backward."""

from __future__ import annotations

from typing import Protocol

from monitor.dumping.collector import Call


class Watch(Protocol):
    """It is told only of the calls that are kept. Collectives are not among them."""

    def before(self, call: Call) -> None: ...

    def after(self, call: Call) -> None:
        """Also after an exception. The entry is still open."""

    def finish(self) -> None:
        """At `stop`, for a call that never ended."""
