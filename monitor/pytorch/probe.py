"""A probe records one thing. It overrides the events that it needs, and it fails alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any, ClassVar

from torch import Tensor

from monitor.config.selection import Selection
from monitor.pytorch.backward import BackwardTracker
from monitor.pytorch.compiled.regions import Regions
from monitor.pytorch.events import Update, Visit
from monitor.pytorch.hooks import Hook, shield
from monitor.pytorch.inventory import Inventory, Site, Weight
from monitor.pytorch.measure import Meter, Scale, cuda
from monitor.pytorch.stacks import is_a
from monitor.recording.frame import Frame
from monitor.recording.readings import Origin, Row, many
from monitor.recording.recorder import Recorder
from monitor.records.kinds import HISTOGRAM_PREFIX

_ORIGIN, _NAME = attrgetter("origin"), attrgetter("name")


class Probe:
    part: ClassVar[str]
    """What the user is told is switched off, should the probe fail."""
    watches_every_step: ClassVar[bool] = True
    """If false, it is told of module calls only on feature steps and in the first recorded step."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.recorder = context.recorder
        self.features = context.recorder.features
        self.meter = context.meter

    def wanted(self) -> bool:
        return True

    def watches(self, site: Site) -> bool:
        """Whether the probe is told of this module's calls."""
        return False

    def hook(self, callback: Callable[..., object]) -> Hook:
        """For the probe's own hooks."""
        return shield(callback, partial(self.context.fail, self))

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


class Context:
    """What the trackers and probes share, until the config or the model changes."""

    def __init__(self, recorder: Recorder, inventory: Inventory, selection: Selection, main_grad: bool | None) -> None:
        self.recorder = recorder
        self.inventory = inventory
        self.selection = selection
        self.weights = [w for w in inventory.weights if (w.origin.vpp_stage, w.name) in selection.parameters]
        self.meter = Meter(recorder.settings.eps, self._unreadable)
        self.backward = BackwardTracker(recorder, self.emit)
        self.regions = Regions(recorder, inventory)
        self.probes: list[Probe] = []
        self._main_grad = main_grad
        self._listeners: dict[str, list[Probe]] = defaultdict(list)

    def add(self, probe: Probe) -> None:
        self.probes.append(probe)
        for event, default in vars(Probe).items():
            if callable(default) and getattr(type(probe), event) is not default:
                self._listeners[event].append(probe)

    def emit(self, event: str, *args: Any, among: Sequence[Probe] | None = None) -> None:
        switched_off = self.recorder.switched_off
        for probe in self._listeners[event] if among is None else among:
            if probe.part not in switched_off:
                try:
                    getattr(probe, event)(*args)
                except Exception as error:
                    self.fail(probe, error)

    def fail(self, probe: Probe, error: Exception) -> None:
        # Hooks stay until the step ends, since autograd may be iterating over them.
        self.recorder.fail(probe.part, error)
        if probe in self._listeners["end_forward"]:
            shield(probe.end_forward, lambda _: None)()

    def gradient_of(self, weight: Weight) -> Tensor | None:
        if weight.home:
            return weight.home.gradient() if weight.home.held is not None else None
        main_grad = self.main_gradient_of(weight)
        return weight.parameter.grad if main_grad is None else main_grad

    def main_gradient_of(self, weight: Weight) -> Tensor | None:
        return None if self._main_grad is False or weight.home else getattr(weight.parameter, "main_grad", None)

    def read_values(self, weights: Sequence[Weight], histogram: bool = False) -> dict[Weight, Row]:
        found = {weight: values for weight in weights if (values := weight.values) is not None}
        if len(found) < len(weights):
            self.recorder.notice("weights that are swapped out", "Their values are not in memory at the step.")
        return self.read_each(list(found), list(found.values()), histogram=histogram)

    def wants_histograms(self) -> bool:
        return self.recorder.features_due and self.recorder.features.histograms

    def read(
        self, origin: Origin, name: str, tensor: Tensor, scale: Scale = 1.0, histogram: bool = False
    ) -> Row | None:
        """The row's `detail` holds the bin counts, where a histogram is asked for."""
        reading = self.meter.measure(tensor, scale)
        if reading is None:
            return None
        return Row(origin, name, reading, self.meter.count_bins(tensor, scale) if histogram else None)

    def read_each(
        self, weights: Sequence[Weight], tensors: Sequence[Tensor], scale: Scale = 1.0, histogram: bool = False
    ) -> dict[Weight, Row]:
        """As `read`, for a tensor of each weight."""
        readings = self.meter.measure_each(tensors, scale)
        counts: Iterable[Any] = repeat(None)
        if histogram:
            counts = self.meter.count_bins_each([seen and t for t, seen in zip(tensors, readings, strict=True)], scale)
        rows = many(Row, map(_ORIGIN, weights), map(_NAME, weights), readings, counts)
        return {weight: row for weight, row in zip(weights, rows, strict=True) if row.reading}

    def _unreadable(self, tensor: Tensor) -> None:
        if is_a(tensor, "DTensor"):
            self.recorder.notice("DTensors that are partial sums", "Their values take communication to know.")
        elif cuda.is_capturing(tensor.device):
            self.recorder.notice("what runs in a CUDA graph", "Its replays call no hooks.")
        else:
            self.recorder.notice(
                f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device.type}",
                "Such a tensor is wrapped, packed or holds no data, so its elements cannot be read.",
            )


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
