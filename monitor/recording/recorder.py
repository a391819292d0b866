"""The step in progress: its number, whether it is recorded, and the frame that hooks add rows to.

A framework adapter calls `begin` at each sign of training, `seal` when one of several optimizers has stepped, and
`close_step` at the end of a step.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from monitor.config import Features, Settings
from monitor.config.watcher import ConfigWatcher
from monitor.diagnosis import Diagnosis
from monitor.messages import InputError, logger
from monitor.recording.agreement import Agreement
from monitor.recording.costs import COSTS
from monitor.recording.frame import Frame, Scalar
from monitor.recording.micro_steps import MicroSteps
from monitor.recording.overhead import Detail, OverheadBudget, Totals
from monitor.recording.publisher import Publisher
from monitor.recording.responder import Action
from monitor.recording.schedule import Schedule
from monitor.recording.sieve import Sieve
from monitor.recording.tables import ClosedStep, TextColumns
from monitor.records.description import Gap
from monitor.records.incidents import Incident
from monitor.records.kinds import is_feature

MAX_ROWS_PER_STEP = 2_000_000
STEPS_IN_DETAIL_AFTER_INCIDENT = 10
_DECISIONS = "stop_on and skip_on"
_TOGETHER = "decisions of all ranks together"
_NO_AGREEMENT = (
    "Not every rank answered, so no update is skipped, and a rank stops alone. Give every rank a monitor with the "
    "same stop_on and skip_on; module_ranks chooses those that record."
)
_THINNED = (
    "To stay within overhead_budget, steps with the scalar `thinned` are checked only by their loss and gradients, the "
    "model's input and output, and for NaN and Inf."
)
_OUT_OF_REACH = "Looking for NaN and Inf at every step costs more than overhead_budget. To pay less, set step_interval."


class Recorder:
    def __init__(self, settings: Settings, rank: int, first_step: int, grad_acc_steps: int | None, waits: bool) -> None:
        """Nothing is recorded until `restart`; with `waits`, not until `reload` switches it on either."""
        self.settings = settings
        self.features = Features.of(settings)
        self.rank = rank
        self.publisher: Publisher | None = None
        self.step = first_step
        self.frame = Frame()
        self.micro_steps = MicroSteps(grad_acc_steps)
        self.has_every_gradient = False
        self.is_distributed = False
        self.has_uneven_inputs: Callable[[], bool] = lambda: False
        self.agreement: Agreement | None = None
        self.pipeline_stage: int | None = None
        """Where other ranks hold other layers."""
        self.active = False
        """Whether hooks should record now."""
        self.features_due = False
        self.is_thinned = False
        """Whether hooks should record only what finds NaN and Inf: the outermost modules, gradients, new weights and
        buffers."""
        self.switched_off: set[str] = set()
        self._sealed: list[Frame] = []
        self._latest_forward = self.frame
        self._note: dict[str, Any] = {}
        self._texts = TextColumns()
        self._begun = False
        self._last_close = time.perf_counter()
        self._noticed: set[str] = set()
        self._reschedule(None if waits else settings.start_step)

    @property
    def finished(self) -> bool:
        """Whether nothing will be recorded until the config changes."""
        return self._schedule.finished

    @property
    def in_step(self) -> bool:
        return bool(self._sealed) or self.frame.started is not None

    @property
    def next_step(self) -> int:
        """Where a checkpoint taken now resumes: a step in which some optimizer has stepped counts as done."""
        return self.step + bool(self._sealed)

    def begin(self) -> None:
        """Publishes the last step, whose incidents decide whether this one is taken in detail."""
        if self._begun:
            return
        self._begun = True
        if self.publisher:
            self.publisher.publish()
            responder = self.publisher.responder
            if responder.step_of_last_incident is not None:
                self._schedule.look_closely_until(responder.step_of_last_incident + STEPS_IN_DETAIL_AFTER_INCIDENT)
            if responder.diagnosis.wants_detail:
                self._schedule.look_closely_until(self.step)
            if self._budget:
                self._keep_to_budget(self._budget, responder.diagnosis)
        self._decide()

    def note_training(self, micro_step: int | None = None, since: float | None = None) -> None:
        """The step has really started. Scalars logged from now on belong to it."""
        self.begin()
        frame = self.frame
        if frame.started is None:
            frame.started = self._last_close if since is None else since
        if frame.first_micro_step is None:
            frame.first_micro_step = micro_step
        if self._note and micro_step is not None:
            frame.notes[micro_step], self._note = frame.notes.get(micro_step, {}) | self._note, {}
        if since is not None or self._latest_forward.step is not None:
            self._latest_forward = frame
        if self.active and len(frame) > MAX_ROWS_PER_STEP:
            self._halt_overlong_step()

    def log(self, name: str, value: Scalar) -> None:
        frame = self._latest_forward
        if frame.step is None:
            if self.active:
                frame.scalars[name].append(value)
        elif self.publisher and frame.step >= 0:
            self.publisher.add_scalar(frame, name, value)

    def note(self, values: dict[str, Any]) -> None:
        """For the micro-step whose forward or backward starts next."""
        self._note |= values

    def decide(self, gradients: Frame, optimizer: int) -> Action | None:
        """Whether the update that is about to happen should. This waits for the device, and for the other ranks."""
        action = None
        try:
            if self.publisher and _DECISIONS not in self.switched_off:
                action = self._own_decision(gradients)
        except Exception as error:  # the other ranks still wait for this one's vote
            self.fail(_DECISIONS, error)
        if self.agreement is None:
            return action
        if self.has_uneven_inputs():
            self.agreement.is_abandoned = True
            self.notice(
                _TOGETHER, "Under join() not every rank steps, so no update is skipped, and a rank stops alone."
            )
        responder = self.publisher.responder if self.publisher else None
        cause = responder.cause_of_action(self.step) if responder else None
        with COSTS.waiting():
            agreed = self.agreement.settle(self.step, optimizer, action, cause)
        if responder and action:
            responder.overrule(self.step, agreed)
        if self.agreement.is_abandoned:
            self.notice(_TOGETHER, _NO_AGREEMENT)
        return agreed

    def take_stop(self) -> Incident | None:
        """This rank's own incident, or else that of the rank which asked."""
        own = self.publisher.take_stop() if self.publisher else None
        return own or (self.agreement.cause if self.agreement else None)

    def _own_decision(self, gradients: Frame) -> Action | None:
        assert self.publisher is not None
        frames = [*self._sealed, self.frame, gradients]
        left_out = frozenset(kind for frame in frames for kind in frame.rows if is_feature(kind))
        so_far = ClosedStep(self.step, frames, time.time(), left_out)
        return self.publisher.decide(so_far if self._schedule.records(self.step) else None)

    def seal(self) -> None:
        self._sealed.append(self.frame)
        self.frame = Frame()
        self.micro_steps.finish()
        self._decide()

    def close_step(self, *, keep_open_frame: bool = False) -> None:
        """With `keep_open_frame`, what came after the last `seal` turns out to belong to the next step."""
        if keep_open_frame and not self._sealed:  # Ctrl-C cut into the end of the last step
            return
        self.begin()
        frames, self._sealed = self._sealed, []
        if keep_open_frame:
            self.micro_steps.forget_before(self.frame.first_micro_step or 0)
        else:
            frames.append(self.frame)
            self.frame = Frame()
            self.micro_steps.reset()
        self._hand_over(frames, until=self.frame.started)
        if self.publisher:
            self.publisher.pulse.beat(self.step + 1)
        self.step += 1
        self._begun = False
        self._decide()

    def reload(self, watcher: ConfigWatcher[Settings], check: Callable[[Settings], object]) -> bool:
        """Between steps, applies an edit of the config file. `check` raises InputError if it does not fit the model."""
        try:
            edited = watcher.poll()
            if edited is None or edited.dynamic_on is None:
                return False
            if edited.dynamic_on:
                check(edited)
        except InputError as error:
            logger.warning("The edited config is not used, and the last one stays in force. %s", error)
            return False
        if not edited.dynamic_on and self.finished:
            return False
        if edited.dynamic_on:
            self.settings, self.features = edited, Features.of(edited)
            if self.publisher:
                self.publisher.restyle(edited)
        logger.info("Recording is switched %s from step %d.", "on" if edited.dynamic_on else "off", self.step)
        self._reschedule(self.step if edited.dynamic_on else None)
        return True

    def restart(self, publisher: Publisher | None, step: int) -> None:
        """Goes on from a checkpoint's step, dropping any step in progress."""
        if publisher and self.publisher and self.publisher.launch and publisher is not self.publisher:
            for gap in self.publisher.launch.description.gaps:
                if gap.part in self.switched_off or gap.part in self._noticed:  # these are not told a second time
                    publisher.add_gap(replace(gap, first_step=step))
        self.publisher, self.step = publisher, step
        self._sealed, self._begun = [], False
        self.frame.step = -1
        self.frame = self._latest_forward = Frame()
        self.micro_steps.reset()
        self._reschedule(self._start_step)
        if self.pipeline_stage is not None:
            self.join_pipeline(self.pipeline_stage)

    def stop(self) -> None:
        self.publisher = None
        self._reschedule(None)

    def fail(self, part: str, error: Exception) -> None:
        self.switched_off.add(part)
        if self.publisher:
            self.publisher.fail(part, error, self.step)

    def notice(self, part: str, reason: str) -> None:
        """Says once that something cannot be recorded, and notes it in the run."""
        if part not in self._noticed and self.publisher:
            self._noticed.add(part)
            logger.warning("Not recorded: %s. %s", part, reason)
            self.publisher.add_gap(Gap(part, reason, self.step))

    def describe(self, **changes: Any) -> None:
        if self.publisher and self.publisher.launch:
            self.publisher.launch.describe(**changes)

    def join_pipeline(self, stage: int) -> None:
        self.pipeline_stage = stage
        if self.publisher and self.publisher.launch:
            process = self.publisher.launch.description.process
            self.describe(process=replace(process, parallel=process.parallel | {"pipeline": stage}))

    def write_once(self, part: str, write: Callable[[Path], object]) -> None:
        if self.publisher and self.publisher.launch:
            self.publisher.launch.write_once(part, write)

    def _reschedule(self, start_step: int | None) -> None:
        self._start_step = start_step
        records_here = self.publisher and self.rank in (self.settings.module_ranks or [self.rank])
        self._schedule = Schedule(self.settings, self.step, start_step if records_here else None)
        allowed, interval = self.settings.overhead_budget, self.features.interval / self.settings.step_interval
        self._budget = None if allowed is None else OverheadBudget(allowed, interval)
        self._sieve = None if allowed is None else Sieve()
        self._unpaid: Detail | None = None
        """The last recorded step, until its cost is known."""
        self._decide()

    def _keep_to_budget(self, budget: OverheadBudget, diagnosis: Diagnosis) -> None:
        detail, self._unpaid = self._unpaid, None
        if detail:
            budget.add_step(detail, Totals(COSTS.now(), COSTS.spent - COSTS.waited, COSTS.background))
            self._schedule.plan = budget.plan
        if (is_asked := diagnosis.wants_rows) or diagnosis.hint is not None:
            self._schedule.spare(self.step, for_a_rule=is_asked)
        if budget.plan.stretch > 1:
            self.notice("some feature steps", "overhead_budget makes feature_interval longer.")
        if budget.is_out_of_reach:
            self.notice("all but the least detail", _OUT_OF_REACH)

    def _decide(self) -> None:
        # After one of several optimizers, what follows may belong to this step or to the next.
        steps = (self.step, self.step + 1) if self._sealed else (self.step,)
        recorded = [step for step in steps if self._schedule.records(step)]
        self.active = bool(recorded)
        self.features_due = any(map(self._schedule.has_features, recorded))
        self.is_thinned = self.active and all(map(self._schedule.is_thinned, recorded))
        # A frame in which nothing has happened yet can still be taken in full.
        self.frame.is_thinned = self.is_thinned or (self.frame.is_thinned and self.frame.started is not None)

    def _hand_over(self, frames: list[Frame], until: float | None) -> None:
        recorded = self._schedule.records(self.step)
        started = next((frame.started for frame in frames if frame.started is not None), self._last_close)
        self._last_close = time.perf_counter() if until is None else max(until, started)
        for frame in frames:
            frame.step = self.step if recorded else -1
        if recorded and self.publisher:
            frames[0].noticed_scalars["step_time"].append(self._last_close - started)
            kinds = {kind for frame in frames for kind in frame.rows}
            left_out = frozenset(
                () if self._schedule.has_features(self.step) else filter(self._waits_for_features, kinds)
            )
            is_comparable = self.is_distributed and not self.has_uneven_inputs()
            is_whole = self.has_every_gradient and self.pipeline_stage is None
            closed = ClosedStep(self.step, frames, time.time(), left_out, is_whole, is_comparable, self._sieve)
            closed.texts = self._texts
            if self._budget:
                self._account_for(closed, self._budget.overhead)
            self.publisher.hold(closed)
            self._schedule.count(self.step)

    def _account_for(self, closed: ClosedStep, overhead: float | None) -> None:
        has_features = self._schedule.has_features(self.step)
        self._unpaid = "thinned" if closed.is_thinned else "features" if has_features else "full"
        if overhead is not None:
            closed.frames[0].noticed_scalars["overhead"].append(overhead)
        if closed.is_thinned:
            self.notice("the detail of some steps", _THINNED)

    def _waits_for_features(self, kind: str) -> bool:
        return is_feature(kind) and not (kind.startswith("adam_") and self.features.adam_ratio_every_step)

    def _halt_overlong_step(self) -> None:
        self.active = False
        self.notice(
            f"rows past {MAX_ROWS_PER_STEP:,} in one step",
            "A step ends with the optimizer's step: pass the optimizer to monitor(), or call step() on the monitor.",
        )
