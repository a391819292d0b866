"""When an adapter's probes are made anew: between steps, after a change of the config or the model."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from monitor.recording.probes import add_row
from monitor.recording.readings import Origin
from monitor.recording.recorder import Recorder

NOT_A_NUMBER = "log() takes real numbers and tensors of one element."


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (hasattr(value, "item") and getattr(value, "size", 0) == 1)


class BaseAttachment:
    def __init__(self, recorder: Recorder, parts: Any, reload: Callable[[], bool]) -> None:
        """`reload` runs between steps, and says whether the settings changed."""
        self.recorder = recorder
        self._parts = parts
        self._reload = reload
        self._context: Any = None
        self._switched_off = 0
        self._steps_seen = 0
        self._rebuild_wanted = False

    def refresh(self) -> None:
        """Takes up changed settings, now if no step is under way."""
        self._rebuild_wanted = self.recorder.in_step
        if not self._rebuild_wanted:
            self._rebuild()

    def settle(self) -> None:
        """Returns once we have heard of all that the user has called."""

    def deliver(self, callback: Callable[[], object]) -> None:
        """Runs a callback of the user's, where it cannot hang."""
        callback()

    def _remove_probes(self) -> None:
        raise NotImplementedError

    def _add_probes(self) -> None:
        raise NotImplementedError

    def _rebuild(self) -> None:
        self._remove_probes()
        self._rebuild_wanted, self._switched_off = False, len(self.recorder.switched_off)
        if not self.recorder.finished:
            self._add_probes()

    def _catch_up(self) -> None:
        """After each step."""
        recorder = self.recorder
        self._steps_seen += 1
        changed = self._reload() or self._rebuild_wanted
        changed |= self._context is not None and (recorder.finished or len(recorder.switched_off) != self._switched_off)
        now_and_then = self._steps_seen == 1 or recorder.step % 50 == 0  # lazy modules take shape in place
        if not recorder.finished and (changed or now_and_then or self._parts.inventory.is_outdated()):
            inventory = self._parts.new_inventory()
            if not inventory.same_as(self._parts.inventory):
                self._parts.inventory, changed = inventory, True
                recorder.describe(modules=inventory.modules, shards=inventory.shards)
        if changed:
            self._rebuild()

    def _measure(self, name: str, tensor: Any) -> None:
        if self._context and self.recorder.active:
            origin = Origin(0, call=self.recorder.micro_steps.next_call(name, self.recorder.step))
            add_row(self.recorder.frame, "adhoc", self._context.read(origin, name, tensor))
