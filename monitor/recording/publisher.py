"""Takes closed steps through the rules to the launch's files and the user's callbacks."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monitor.config import Settings
from monitor.messages import logger
from monitor.recording.exits import close_at_exit
from monitor.recording.frame import Frame, Scalar
from monitor.recording.journal import Notes
from monitor.recording.launch import Launch
from monitor.recording.pulse import Locate, Pulse
from monitor.recording.responder import Action, Extensions, Responder
from monitor.recording.sinks import Presentation
from monitor.recording.tables import ClosedStep, build_record
from monitor.records.description import Description, Gap
from monitor.records.incidents import Incident, Verdict
from monitor.records.table import StepRecord

HOLD_SECONDS = 0.5
"""A closed step waits for scalars that are logged after it, until the next step begins or for this long."""


@dataclass
class _Underway:
    """A step on its way out. If Ctrl-C or a signal handler cuts in, the next call takes it from here."""

    closed: ClosedStep
    style: Presentation
    record: StepRecord
    opened: list[Incident] = field(default_factory=list)
    is_diagnosed: bool = False


class Publisher:
    """Holds nothing of the model, so that the writer thread keeps no model alive."""

    def __init__(
        self,
        root: Path,
        settings: Settings,
        description: Description,
        extensions: Extensions,
        locate: Locate | None,
        *,
        is_rollback: bool = False,
    ) -> None:
        self.pulse = Pulse(locate, description.first_step)
        self.style = Presentation(settings, description.modules)
        self.responder = Responder(settings, description.process, extensions, self.fail)
        self.latest: StepRecord | None = None
        self._modules = description.modules
        self._held: deque[tuple[ClosedStep, Presentation]] = deque()
        self._lock = threading.RLock()
        self._failed: set[str] = set()
        self._underway: _Underway | None = None
        self._closed = self._ended = self._dropped = False
        self.launch: Launch | None = None
        to_files = settings.format is None or set(settings.format) != {"api"}
        if to_files:
            self.launch = Launch(root, settings, description, self._tick, is_rollback=is_rollback)
            self.responder.diagnosis.resumed = self.launch.continues_training
            close_at_exit(self)
        self.run_id = self.launch.description.run_id if self.launch else description.run_id or description.launch_id

    def continue_run(self, run_id: str, first_step: int, rules: dict[str, Any]) -> None:
        """Before the first record, makes this launch part of a checkpoint's run."""
        self.run_id = run_id or self.run_id
        self.responder.diagnosis.load_state_dict(rules)
        if self.launch:
            self.launch.describe(run_id=self.run_id, first_step=first_step)

    def restyle(self, settings: Settings) -> None:
        self.style = Presentation(settings, self._modules)
        self.responder.retune(settings)

    def rules_state(self) -> dict[str, Any]:
        """For a checkpoint. The steps before it reach the disk first, since no later launch will run them again."""
        self.flush()
        with self._lock:
            return self.responder.diagnosis.state_dict()

    def decide(self, so_far: ClosedStep | None) -> Action | None:
        with self._lock:
            self.publish(wait=True)
            return self.responder.decide(build_record(so_far) if so_far else None)

    def take_stop(self) -> Incident | None:
        """The incident to stop for, once it is on disk."""
        self.flush()
        return self.responder.take_stop()

    def hold(self, closed: ClosedStep) -> None:
        self._held.append((closed, self.style))

    def add_scalar(self, frame: Frame, name: str, value: Scalar) -> None:
        """For a frame whose step has closed. Once that is published, the scalar follows in a record of its own."""
        assert frame.step is not None
        with self._lock:
            if not frame.accepts_scalars:
                if not self._held or self._held[-1][0].step != frame.step:
                    self.hold(ClosedStep(frame.step, [Frame()], time.time()))
                frame = self._held[-1][0].frames[0]
            frame.scalars[name].append(value)

    def publish(self, *, wait: bool = False, older_than: float | None = None) -> None:
        """Without `wait`, a step whose numbers are still on the device stays for a later call."""
        with self._lock:
            self._send()
            while self._held:
                closed, style = self._held[0]
                if older_than is not None and abs(time.time() - closed.wall_time) < older_than:
                    return
                try:
                    if not (wait or closed.ready()):
                        return
                    record = build_record(closed)
                except Exception as error:
                    if self._is_next(closed):
                        self.fail("all rows", error, closed.step)
                    record = None
                if record and self._is_next(closed) and "all rows" not in self._failed:
                    self._underway = _Underway(closed, style, record)
                    self._send()
                else:
                    self._release(closed)

    def fail(self, part: str, error: Exception, step: int) -> None:
        """Says once that a part is switched off, and notes the gap in the run."""
        if part not in self._failed:
            self._failed.add(part)
            reason = f"{type(error).__name__}: {error}"
            what = part.replace("the", "The", 1) if part.startswith("the rule ") else f"Recording of {part}"
            logger.warning("%s is switched off from step %d; training goes on. %s", what, step, reason)
            logger.debug("The fault in %s:", part, exc_info=error)
            self.add_gap(Gap(part, reason, step))

    def add_gap(self, gap: Gap) -> None:
        if self.launch:
            self.launch.add_gap(gap)

    def flush(self) -> None:
        self.publish(wait=True)
        if self.launch and not self._closed:
            self.launch.flush()

    def close(self, failure: BaseException | None = None) -> None:
        self.publish(wait=True)
        if not self.launch or self._ended:
            return
        if not self._closed:
            if failure:
                self.launch.describe(failure=f"{type(failure).__name__}: {failure}".removesuffix(": ")[:1000])
            self._closed = True
            self.pulse.end(failure)
            self.launch.describe(whereabouts=self.pulse.whereabouts)
        self.launch.close()
        self._ended = True

    def abandon(self) -> None:
        self._held.clear()
        self._underway, self._lock = None, threading.RLock()
        self._closed = self._ended = True

    def close_soon(self) -> None:
        """For a finalizer, which may interrupt any code and so must take no lock."""
        self._dropped = True

    def _tick(self) -> None:
        if self.launch and not self._closed:
            self.pulse.check()
            if self.pulse.whereabouts is not self.launch.description.whereabouts:
                self.launch.describe(whereabouts=self.pulse.whereabouts)
        # The training thread may hold the lock while it waits for this thread to make room.
        if self._lock.acquire(blocking=False):
            try:
                self.publish(older_than=HOLD_SECONDS)
                if self._dropped:
                    self.close()
            finally:
                self._lock.release()

    def _is_next(self, closed: ClosedStep) -> bool:
        return bool(self._held) and self._held[0][0] is closed

    def _release(self, closed: ClosedStep) -> None:
        if self._is_next(closed):
            self._held.popleft()
        for frame in closed.frames:
            frame.accepts_scalars = False
            frame.drop(*frame.rows, *frame.blocks)

    def _send(self) -> None:
        step = self._underway
        if step is None:
            return
        self._release(step.closed)
        record = step.record
        if not step.is_diagnosed:
            step.is_diagnosed = True  # for a call from inside the rules
            try:
                step.opened = self._diagnose(record, step.closed.notes)
            except BaseException:
                step.is_diagnosed = False
                raise
        if self.latest is None or record.step != self.latest.step:
            self.latest = record
        has_room = False
        if self.launch:
            verdict = Verdict(self.responder.diagnosis.incidents, self.responder.diagnosis.unchecked)
            if verdict != self.launch.verdict:
                self.launch.verdict = verdict
            has_room = self.launch.make_room(record.step)
        if self._underway is step:
            if self.launch and has_room:
                self.launch.write(record, step.opened, step.style)
            self._underway = None
        opened, step.opened = step.opened, []
        self.responder.announce(opened, record.step)

    def _diagnose(self, record: StepRecord, notes: Notes) -> list[Incident]:
        if "incidents" not in self._failed:
            try:
                return self.responder.observe(record, notes)
            except Exception as error:
                self.fail("incidents", error, record.step)
        return []
