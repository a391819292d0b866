"""All that one monitor has put on the models and optimizers, and who hears of what the hooks see."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from mindspore import Tensor

from monitor.config.selection import select
from monitor.messages import logger
from monitor.mindspore import arrays, limits
from monitor.mindspore.backward import Backward, in_backward
from monitor.mindspore.forward import ForwardTracker, Modes
from monitor.mindspore.graphs import Groups, Runtime
from monitor.mindspore.hooks import Hook, catch_up, shield
from monitor.mindspore.inventory import Weight
from monitor.mindspore.meter import REAL_TYPES
from monitor.mindspore.parts import Parts
from monitor.mindspore.probe import Context, Probe
from monitor.mindspore.probes import PROBES
from monitor.mindspore.process import in_graph_mode
from monitor.mindspore.scaling import Scaling
from monitor.mindspore.stepping import PART, StepTracker
from monitor.mindspore.wiring import Plan, Wiring
from monitor.recording.attachment import NOT_A_NUMBER, BaseAttachment, is_number
from monitor.recording.calls import Site
from monitor.recording.recorder import Recorder


def _tell_of_failure(done: Future[object]) -> None:
    if error := done.exception():
        logger.warning("An on_incident callback raised %r; training goes on.", error)


class Attachment(BaseAttachment):
    _context: Context | None

    def __init__(self, recorder: Recorder, parts: Parts, _main_grad: bool | None, reload: Callable[[], bool]) -> None:
        super().__init__(recorder, parts, reload)
        self.on_host = arrays.device_target() == "CPU"
        self.scaling = Scaling(parts.scaler, parts.optimizers)
        self._backward = Backward(recorder)
        self.steps = StepTracker(self._backward, parts.optimizers, self.scaling, self._between_steps)
        self._forward: ForwardTracker | None = None
        self._wiring: Wiring | None = None
        self._listeners: dict[str, list[Probe]] = {}
        self._is_behind = False
        """Whether steps have ended on a graph's thread, where hooks cannot be changed."""
        self._arrived: set[Weight] = set()
        self._counts_at_attach: list[Any] | None = self._optimizers_counts()
        """Until a step is seen."""
        self._is_in_graphs = False
        self._thread = threading.current_thread()
        self._courier: ThreadPoolExecutor | None = None
        self._rebuild()
        self._rewire()
        limits.tell_at_attach(recorder, parts.inventory, self.on_host, in_graph_mode())
        if in_graph_mode():
            self._tell_of_unreported()

    def settle(self) -> None:
        if threading.current_thread() is self._thread:
            with suppress(Exception):  # a monitor is also flushed after the user's operators have failed
                catch_up(self.on_host)
            self._shield(self._settle, PART)()
            if self._courier:
                self._courier.submit(int).result()

    def deliver(self, callback: Callable[[], object]) -> None:
        """A callback that touched a tensor would wait for the graph, while the graph waits for us."""
        if not Runtime.was_compiled or threading.current_thread() is self._thread:
            callback()
            return
        self._courier = self._courier or ThreadPoolExecutor(1, "trainermon-callbacks")
        self._courier.submit(callback).add_done_callback(_tell_of_failure)

    def end_step(self, *, only_if_started: bool = False) -> None:
        if only_if_started:  # a monitor is closed after a failure too
            with suppress(Exception):
                catch_up(self.on_host)
        self._shield(self._settle, PART)()
        self._shield(partial(self.steps.end_by_hand, only_if_started=only_if_started), PART)()
        if not only_if_started:
            self.steps.raise_if_stopped()

    def log(self, name: str, value: Any) -> None:
        if (
            value.size == 1 and arrays.dtype_name(value) in REAL_TYPES
            if isinstance(value, Tensor)
            else is_number(value)
        ):
            self._shield(self._log, f"the scalar {name!r}")(name, value)
        elif value is not None:
            self.recorder.notice(f"the scalar {name!r}", NOT_A_NUMBER)

    def measure(self, name: str, tensor: Tensor) -> None:
        self._shield(self._measure, "adhoc_check")(name, tensor)

    def refresh(self) -> None:
        self.settle()
        super().refresh()
        if not self.recorder.in_step:
            self._rewire()

    def restart(self) -> None:
        self.steps.forget_step()
        self._rebuild()

    def detach(self) -> None:
        self._remove_probes()
        if self._wiring:
            self._wiring.remove()
            self._wiring = None
        if self._courier:
            self._courier.shutdown(wait=threading.current_thread() is self._thread)

    def follows(self, site: Site) -> bool:
        """In a step that is not recorded, the model's own call is enough to count it."""
        return not site.name or (self.recorder.active and not (self._forward and self._forward.passes_over(site)))

    def enter(self, site: Site, args: Any, kwargs: Any) -> None:
        if not site.name and self._wiring:
            self._wiring.hook_weights()
        if self._forward:
            self._forward.enter(site, args, kwargs)

    def leave(self, site: Site, output: Any) -> None:
        if self._forward:
            self._forward.leave(site, output)

    def hear_call(self, site: Site, modes: Modes, groups: Groups, token: int) -> None:
        if not self._is_in_graphs:
            self._is_in_graphs = True
            limits.tell_of_graphs(self.recorder, self.on_host)
            self._tell_of_unreported()
        if self._forward:
            self._forward.hear_call(site, modes, groups[0], groups[1], token)
        for scale in groups[2]:
            self.scaling.reported = float(scale.elements.item())

    def hear_gradient(self, groups: Groups, token: int) -> None:
        if self._forward and groups[0]:
            self._forward.hear_gradient(groups[0][0], token)

    def replay_reports(self) -> None:
        if self._forward:
            self._forward.replay_reports()

    def arrive(self, weight: Weight, gradient: Any) -> None:
        self.replay_reports()
        backward = self._backward
        if weight in self._arrived and not backward.saw_forward:  # the only sign of another backward
            backward.running = False
        if not backward.running:
            self._arrived.clear()
        self._arrived.add(weight)
        if backward.reach():
            self._emit("arrive", weight, gradient)

    def reduced(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._emit("reduced", inputs, outputs)

    def note_loss(self, losses: Sequence[Any]) -> None:
        """Of a `TrainOneStepCell`'s network."""
        is_training = Runtime.thread.is_in_graph or (arrays.executor.requires_grad() and not in_backward())
        self.replay_reports()
        forward = self._forward.latest if self._forward else None
        if (
            self._context
            and is_training
            and losses
            and min(losses[0].shape, default=1) > 0
            and forward
            and not forward.expired
            and self.recorder.active
        ):
            forward.frame.noticed_scalars["loss"][self._backward.count :] = [self._context.meter.scalar(losses[0])]

    def _shield(self, callback: Hook, part: str) -> Hook:
        return shield(callback, partial(self.recorder.fail, part), self.on_host)

    def _emit(self, event: str, *args: Any) -> None:
        if self._context and self.recorder.active:
            self._context.emit(event, *args, among=self._listeners[event])

    def _settle(self) -> None:
        self.replay_reports()
        if self._context:
            self._context.meter.send()
        for watched in self.steps.watched.values() if self._is_in_graphs else ():
            watched.note_frozen()
        if self._is_behind and not self.recorder.in_step:
            self._rewire()
        self._look_for_unseen_steps()

    def _tell_of_unreported(self) -> None:
        if self._wiring and (names := self._wiring.unreported):
            reason = "They are in a list, where the compiler drops hooks, and have a bprop, jit or lazy_inline."
            self.recorder.notice(f"in graphs, the calls of {names[0]!r} and the like", reason)

    def _optimizers_counts(self) -> list[Any]:
        counts = (optimizer.steps_taken for optimizer in self._parts.optimizers)
        return [arrays.to_numpy(count).tolist() for count in counts if isinstance(count, Tensor)]

    def _look_for_unseen_steps(self) -> None:
        """An optimizer counts its steps, also those of a graph without our reports."""
        if self._steps_seen or self.recorder.in_step or self._counts_at_attach is None:
            return
        if self._optimizers_counts() != self._counts_at_attach:
            self._counts_at_attach = None
            limits.tell_of_stale_graph(self.recorder)

    def _log(self, name: str, value: Any) -> None:
        self.replay_reports()
        self._look_for_unseen_steps()
        if isinstance(value, Tensor) and self._context and self.recorder.in_step:
            self.recorder.log(name, self._context.meter.scalar(value))
        elif self._context:
            self.recorder.log(name, float(arrays.to_numpy(value).item() if isinstance(value, Tensor) else value))

    def _between_steps(self) -> None:
        if self._context:
            self._context.emit("between_steps")
        if self._forward:
            self._forward.end_step()
        context = self._context
        self._catch_up()
        if Runtime.thread.is_in_graph:
            self._is_behind |= self._context is not context
        elif self._is_behind or self._context is not context:
            self._rewire()

    def _rewire(self) -> None:
        self._is_behind, plan = False, Plan.of(self.recorder, self._parts.inventory)
        if self._wiring and plan == self._wiring.plan:
            return
        if self._wiring and self._is_in_graphs:  # new hooks would reach no graph, and the old ones would fall silent
            self.recorder.notice(
                "in graphs, what the config adds later", "They keep the reports that they were compiled with."
            )
            if self._wiring.plan.inventory is plan.inventory:
                return
            limits.tell_of_stale_graph(self.recorder)
        if self._wiring:
            self._wiring.remove()
        self._wiring = Wiring(self, plan, self._parts.optimizers)

    def _remove_probes(self) -> None:
        context, self._context, self.steps.context = self._context, None, None
        if self._forward:
            self._forward.unwind()
            self._forward = None
        if context:
            if not Runtime.thread.is_in_graph:
                context.meter.send()
            for probe in context.probes:
                probe.detach()

    def _add_probes(self) -> None:
        recorder, inventory = self.recorder, self._parts.inventory
        selection = select(recorder.settings, inventory.modules)
        context = self._context = self.steps.context = Context(self._backward, inventory, selection, self.on_host)
        for probe in (make(context) for make in PROBES):
            if probe.wanted() and probe.part not in recorder.switched_off:
                context.add(probe)
        own = [probe for probe in context.probes if isinstance(probe, Probe)]
        for event in ("arrive", "reduced"):
            self._listeners[event] = [one for one in own if getattr(type(one), event) is not getattr(Probe, event)]
        recorder.has_every_gradient = len(selection.parameters) == len(inventory.weights)
        self._forward = ForwardTracker(context, self.steps.look_for_skip)
        context.emit("attach")
