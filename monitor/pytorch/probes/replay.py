"""Decides when to look for the call that made a NaN or Inf. It reads only what the other probes have measured."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from monitor.diagnosis.origin import Origin
from monitor.dumping.disk import step_directory
from monitor.messages import logger
from monitor.pytorch.events import Update
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.probe import Context, Probe
from monitor.pytorch.replay.following import StepDump, has_compiled_parts
from monitor.pytorch.replay.moment import MEMORY_BUDGET, Moment, counters_of, size_of, version_of
from monitor.pytorch.replay.rerun import Outcome, Rerun
from monitor.recording.calls import Site, Visit
from monitor.recording.culprits import MAX_REPLAYS, Culprits, Search
from monitor.recording.frame import Frame
from monitor.recording.readings import HostPage, Row, one

MAX_MOMENTS = 64
MAX_BACKWARD_REPLAYS = 4
_MIN, _MAX = 1, 2
_HINT = 'With "skip_on": ["non_finite"] the weights stay finite, so that a dump of the next steps can find it.'


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    versions: list[int]
    first_row: int
    first_inner_row: int
    """The rows between the two are its inputs."""


def _versions(args: tuple[Any, ...]) -> list[int]:
    return [version_of(value) for value in args if isinstance(value, Tensor)]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.outermost: Moment | None = None
        self.scanned = 0
        self.doubts = -1
        """While the meter's count stays at this, no new row needs a look."""
        self.first_bad: int | None = None
        self.judged = self.is_new_fault = False
        """Set when the innermost call around the first bad row ends."""
        self.outcome: Outcome | None = None


class Replay(Probe):
    part = "replay"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._device = context.inventory.device
        modules = (site.module for site in context.inventory.sites)
        self._users_modules = [module for module in modules if not type(module).__module__.startswith("torch.")]
        self._thread = _Thread()
        self._moments: list[Moment] = []
        """Outermost calls that wait for their backward."""
        self._room = MEMORY_BUDGET
        self._gradient_rows = (self.recorder.frame, 0, 0)
        self._doubts_before_step = 0
        self._last_bad_step: int | None = None
        self._dump_next = False
        self._dump: StepDump | None = None
        self._on_gradient = self.hook(self._keep_gradient)

    @property
    def _culprits(self) -> Culprits:
        assert self.recorder.publisher is not None
        return self.recorder.publisher.responder.culprits

    def wanted(self) -> bool:
        settings = self.recorder.settings
        is_on = self._device.type == "cpu" if settings.replay is None else settings.replay
        rules: Any = settings.rules
        return is_on and rules.non_finite.enabled and self.recorder.publisher is not None

    def watches(self, site: Site) -> bool:
        return not site.name or self._has_rows(site)

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        thread, count = self._thread, len(visit.forward.frame.rows.get("actv", []))
        if visit.outermost:
            thread.calls, thread.first_bad, thread.outcome, thread.judged = [], None, None, False
            inputs = tensors_in((args, kwargs)) if self._has_rows(visit.site) else ()
            thread.scanned, thread.doubts = max(count - len(inputs), 0), -1
            thread.outermost = Moment.now(visit.site, self._device, args, kwargs)
            if self._culprits.replays_left:
                thread.outermost.counters = counters_of(self._users_modules)
            self._start_dump()
        thread.calls.append(one(_Call, (args, kwargs, _versions(args), thread.scanned, count)))
        if thread.doubts == self.meter.doubts:
            thread.scanned = count
        else:
            self._scan(visit, thread)

    def leave(self, visit: Visit, output: Any) -> None:
        thread = self._thread
        call = thread.calls.pop()
        if thread.doubts == self.meter.doubts:
            thread.scanned = len(visit.forward.frame.rows.get("actv", ()))
        else:
            self._scan(visit, thread)
        if thread.first_bad is not None and not thread.judged and thread.first_bad >= call.first_inner_row:
            thread.judged, thread.is_new_fault = True, self._is_new_fault()
            if thread.is_new_fault and not visit.outermost and self._can_stand_alone(visit, call):
                thread.outcome = Rerun(Moment.now(visit.site, self._device, call.args, call.kwargs)).run()
        if visit.outermost:
            self._end_outermost(thread, output)

    def end_forward(self) -> None:
        self._thread.calls.clear()

    def end_backward(self) -> None:
        served = [moment for moment in reversed(self._moments) if moment.gradients]
        self._keep_only([moment for moment in self._moments if not moment.gradients])
        scale = self.context.backward.scale
        is_scaled = isinstance(scale, Tensor) or scale != 1
        # A loss scaler makes gradients overflow on purpose, so there it takes an incident.
        if (is_scaled and not self._culprits.wanted) or not self._backward_went_wrong():
            return
        if not self._is_new_fault():
            return
        outcome = Outcome(excuse="the bad gradient came from outside the model, as from a loss")
        if not served and (self.recorder.settings.leave_graph_alone or self.context.regions.hides_a_model):
            reason = "The model's call was not seen from outside a compiled graph, so it cannot be run again."
            self.recorder.notice("a replay", reason)
            return
        for moment in served[:MAX_BACKWARD_REPLAYS]:
            moment.gradients = {
                slot: value / float(scale)
                for slot, value in moment.gradients.items()
                if not isinstance(value, Tensor) or value.isfinite().all()
            }
            # Where the model's output is not recorded, its forward may be at fault.
            if outcome.origin is None and (moment.gradients or not self._has_rows(moment.site)):
                outcome = Rerun(moment).run()
        self._conclude(outcome)

    def between_steps(self) -> None:
        self._keep_only([])
        if not self.recorder.in_step:
            self._doubts_before_step = self.meter.doubts
        dump, self._dump = self._dump, None
        if dump:
            dump.close()

    def detach(self) -> None:
        self.hook(self.between_steps)()

    def _can_stand_alone(self, visit: Visit, call: _Call) -> bool:
        """A -inf among its inputs may be the real fault, and not a mask."""
        inputs = visit.forward.frame.rows["actv"][call.first_row : call.first_inner_row]
        return call.versions == _versions(call.args) and not self._holds_non_finite(inputs)

    def _end_outermost(self, thread: _Thread, output: Any) -> None:
        moment, outcome = thread.outermost, thread.outcome
        thread.outermost = thread.outcome = None
        assert moment is not None
        if thread.first_bad is None:
            self._await_backward(moment, output)
        elif not thread.judged:  # it came with the data
            self._last_bad_step = self.recorder.step
        elif thread.is_new_fault:
            self._conclude(outcome if outcome and outcome.origin else self._rerun_whole(moment, outcome))

    def _rerun_whole(self, moment: Moment, of_part: Outcome | None) -> Outcome:
        whole = Rerun(moment).run()
        is_in_weights = of_part is not None and of_part.excuse is None
        return Outcome() if whole.excuse and is_in_weights else whole

    def _has_rows(self, site: Site) -> bool:
        return self.features.activations and site.key in self.context.selection.activations

    def _scan(self, visit: Visit, thread: _Thread) -> None:
        """Looks for NaN and +inf. Rows on a device wait for the forward's end, so that it synchronises once."""
        rows, may_wait = visit.forward.frame.rows.get("actv", []), not thread.calls
        doubts = self.meter.doubts
        while thread.first_bad is None and thread.scanned < len(rows):
            source, row = rows[thread.scanned].reading[:2]
            if type(source) is not HostPage:
                if not (may_wait or source.ready()):
                    return
                self.meter.send()
            if not source.result().item(row, _MAX) < math.inf:
                thread.first_bad = thread.scanned
            thread.scanned += 1
        thread.doubts = doubts

    def _holds_non_finite(self, rows: Iterable[Row]) -> bool:
        self.meter.send()
        for row in rows:
            values, place = row.reading.source.result(), row.reading.row
            if not (values.item(place, _MAX) < math.inf and values.item(place, _MIN) > -math.inf):
                return True
        return False

    def _backward_went_wrong(self) -> bool:
        if self.meter.doubts == self._doubts_before_step:
            return False
        frame, weights = self.recorder.frame, Frame()
        self.context.emit("preview", Update(None, self.context.weights, first=True), weights)
        _, old_activations, old_shares = self._gradient_rows if self._gradient_rows[0] is frame else (frame, 0, 0)
        activations, shares = frame.rows.get("actv_grad", []), frame.rows.get("grad_unreduced", [])
        self._gradient_rows = (frame, len(activations), len(shares))
        # A reduced gradient may hold another rank's fault.
        own = shares[old_shares:] or weights.rows["grad_unreduced"] or weights.rows["grad_reduced"]
        return self._holds_non_finite((*activations[old_activations:], *own))

    def _is_new_fault(self) -> bool:
        """After a bad step the weights are usually spoilt, and a replay would only find that."""
        step, last = self.recorder.step, self._last_bad_step
        self._last_bad_step = step
        return self._culprits.replays_left > 0 and (last is None or not 0 <= step - last <= 1)

    def _await_backward(self, moment: Moment, output: Any) -> None:
        if moment.size > MEMORY_BUDGET or not self._culprits.replays_left:
            return
        nodes = [(slot, tensor.grad_fn, tensor.output_nr) for slot, tensor in enumerate(tensors_in(output))]
        for slot, node, position in nodes:
            if node is not None:
                node.register_prehook(partial(self._on_gradient, moment.key, slot, position))
        if any(node is not None for _, node, _ in nodes):
            self._keep_only([*self._moments[1 - MAX_MOMENTS :], moment])
            while self._room < 0:  # the oldest may have been evaluation, and will get no backward
                self._keep_only(self._moments[1:])

    def _keep_gradient(self, key: object, slot: int, position: int, gradients: Sequence[Tensor | None]) -> None:
        moment, gradient = next((moment for moment in self._moments if moment.key is key), None), gradients[position]
        if moment is not None and gradient is not None:
            fits = size_of(gradient) <= self._room
            self._room -= fits * size_of(gradient)
            moment.gradients[slot] = gradient.detach() if fits else 1.0

    def _keep_only(self, moments: list[Moment]) -> None:
        self._moments = moments
        self._room = MEMORY_BUDGET - sum(moment.size for moment in moments)

    def _conclude(self, outcome: Outcome) -> None:
        culprits, details = self._culprits, {}
        culprits.replays_left -= 1
        if outcome.origin and (directory := self._directory(f"replay{MAX_REPLAYS - culprits.replays_left}")):
            self.recorder.write_once("a replay's files", lambda _: outcome.write(directory))
            details = {"dump": str(directory)} | {name[:-3]: str(directory / name) for name in outcome.files}
        if outcome.excuse:
            self._dump_next, details = True, {"failed": f"The replay found no call: {outcome.excuse}. {_HINT}"}
        culprits.add(Search(self.recorder.step, outcome.origin, details))

    def _start_dump(self) -> None:
        culprits, models, step = self._culprits, self.context.inventory.models, self.recorder.step
        # Under a loss scaler the replay has yet to have its turn.
        is_unexplained = culprits.wanted and (self.context.backward.read_scale() is None or not culprits.replays_left)
        is_due = is_unexplained or (self._dump_next and step != self._last_bad_step)
        if self._dump or not (is_due and culprits.dumps_left):
            return
        if self.context.regions.inside or has_compiled_parts(models):
            return
        self._dump_next = True
        culprits.dumps_left -= 1
        directory = self._directory("following")

        def report(origin: Origin) -> None:
            culprits.add(Search(step, origin, {"dump": str(directory)} if directory else {}))

        self._dump = StepDump(models, directory, report)
        if directory:
            logger.info("Step %d is dumped to %s, to find the call that makes NaN or Inf.", step, directory)

    def _directory(self, name: str) -> Path | None:
        launch = self.recorder.publisher and self.recorder.publisher.launch
        if not launch:
            return None
        dumps = launch.directory.absolute() / f"dumps{launch.description.launch or ''}"
        return step_directory(dumps / name, self.recorder.step, self.recorder.rank)
