"""A probe records one thing. It overrides the events that it needs, and it fails alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Generic, TypeVar

from monitor.config.selection import Selection
from monitor.recording.calls import Site, Visit
from monitor.recording.frame import Frame
from monitor.recording.readings import Row
from monitor.recording.recorder import Recorder
from monitor.records.kinds import HISTOGRAM_PREFIX

Shared = TypeVar("Shared", bound="BaseContext")
Update = TypeVar("Update")
"""An adapter's account of one optimizer's step."""


class BaseProbe(Generic[Shared, Update]):
    part: ClassVar[str]
    """What the user is told is switched off, should the probe fail."""
    watches_every_step: ClassVar[bool] = True
    """If false, it is told of module calls only on feature steps and in the first recorded step."""

    def __init__(self, context: Shared) -> None:
        self.context = context
        self.recorder = context.recorder
        self.features = context.recorder.features

    def wanted(self) -> bool:
        return True

    def watches(self, site: Site) -> bool:
        """Whether the probe is told of this module's calls."""
        return False

    def attach(self) -> None: ...

    def detach(self) -> None: ...

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def leave(self, visit: Visit, output: Any) -> None:
        """Also after an exception, with no output."""

    def recompute(self, site: Site, side: str, value: Any) -> None:
        """A module's `input` or `output` during a backward."""

    def end_forward(self) -> None: ...

    def start_backward(self) -> None: ...

    def end_backward(self) -> None: ...

    def end_reduction(self) -> None:
        """A pipeline has changed the gradients after its last backward."""

    def before_update(self, update: Update) -> None: ...

    def gradients_ready(self, update: Update) -> None:
        """Follows `before_update`; with a closure, it comes after each backward in it instead."""

    def preview(self, update: Update, frame: Frame) -> None:
        """Adds to `frame` the rows that it holds back until `after_update`, for a decision on the update."""

    def after_update(self, update: Update) -> None: ...

    def end_step(self) -> None:
        """Not sent for a step that is found to have ended only once the next is under way."""

    def between_steps(self) -> None:
        """After every step, recorded or not."""


AnyProbe = BaseProbe[Any, Any]


class BaseContext:
    """What the trackers and probes share, until the config or the model changes."""

    def __init__(self, recorder: Recorder, selection: Selection) -> None:
        self.recorder = recorder
        self.selection = selection
        self.probes: list[Any] = []
        self._listeners: dict[str, list[AnyProbe]] = defaultdict(list)

    def add(self, probe: AnyProbe) -> None:
        self.probes.append(probe)
        for event, default in vars(BaseProbe).items():
            if callable(default) and event[0] != "_" and getattr(type(probe), event) is not default:
                self._listeners[event].append(probe)

    def emit(self, event: str, *args: Any, among: Sequence[AnyProbe] | None = None) -> None:
        switched_off = self.recorder.switched_off
        for probe in self._listeners[event] if among is None else among:
            if probe.part not in switched_off:
                try:
                    getattr(probe, event)(*args)
                except Exception as error:
                    self.fail(probe, error)

    def fail(self, probe: AnyProbe, error: Exception) -> None:
        # Hooks stay until the step ends, since autograd may be iterating over them.
        self.recorder.fail(probe.part, error)
        if probe in self._listeners["end_forward"]:
            self.quietly(probe.end_forward)

    def quietly(self, callback: Callable[[], None]) -> None:
        with suppress(Exception):
            callback()

    def wants_histograms(self) -> bool:
        return self.recorder.features_due and self.recorder.features.histograms

    def wants_histogram(self, visit: Visit) -> bool:
        """Only a module's first call in the first micro-step has histograms."""
        is_first = visit.origin.call == 0 and visit.forward.micro_step == visit.forward.frame.first_micro_step
        return is_first and self.wants_histograms()


def add_rows(frame: Frame, kind: str, rows: Collection[Row]) -> None:
    frame.rows[kind] += rows
    if with_histogram := [row for row in rows if row.detail is not None]:
        frame.rows[HISTOGRAM_PREFIX + kind] += with_histogram


def add_row(frame: Frame, kind: str, row: Row | None) -> None:
    """Adds a row from `Context.read`, and its histogram."""
    if row is not None:
        frame.rows[kind].append(row)
        if row.detail is not None:
            frame.rows[HISTOGRAM_PREFIX + kind].append(row)
