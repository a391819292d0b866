"""One monitor from attach to close: it joins the framework's adapter to the recorder and the files."""

from __future__ import annotations

import hashlib
import importlib
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from monitor.config import Settings
from monitor.config.actions import check_actions
from monitor.config.selection import select
from monitor.config.watcher import ConfigWatcher, waits_for_switch
from monitor.diagnosis.custom import rule_name
from monitor.frameworks import framework_of
from monitor.messages import InputError, warn
from monitor.recording.agreement import Agreement
from monitor.recording.exits import close_at_exit
from monitor.recording.publisher import Publisher
from monitor.recording.recorder import Recorder
from monitor.recording.responder import Extensions
from monitor.recording.resume import output_root
from monitor.records.description import Description
from monitor.records.incidents import Incident


@dataclass(frozen=True)
class Setup:
    settings: Settings
    watcher: ConfigWatcher[Settings] | None
    groups: Mapping[str, Any]
    main_grad: bool | None
    extensions: Extensions
    grad_acc_steps: int | None


def _actions(settings: Settings) -> tuple[object, ...]:
    return settings.stop_on, settings.skip_on


class Session:
    """The hooks keep it alive, so a user need not keep the monitor; and nothing else does, so a model can be freed."""

    def __init__(
        self,
        setup: Setup,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        scaler: Any,
        first_step: int,
        state: Mapping[str, Any] | None,
    ) -> None:
        self._setup = setup
        adapter = self._adapter = importlib.import_module(f"monitor.{framework_of([*models, *optimizers])}")
        self._parts = adapter.Parts.check(models, optimizers, scaler)
        self._process = adapter.describe_process(self._parts.inventory, setup.groups)
        self._is_in_group = self._process.world_size > 1 and adapter.job_store() is not None
        self._root = output_root(setup.settings)
        for message in self._check(setup.settings):
            warn(f"{message} It may belong to another pipeline stage.")
        self._launch_id = adapter.shared_launch_id(self._root)
        self._restarts = 0
        self._earlier_incidents: list[Incident] = []
        self._publisher: Publisher | None = None
        first_step = first_step if state is None else state["step"]
        waits = setup.watcher is not None and waits_for_switch()
        self._recorder = Recorder(setup.settings, self._process.rank, first_step, setup.grad_acc_steps, waits)
        if setup.groups["pipeline"] is None or adapter.size_of(setup.groups["pipeline"]) > 1:
            self._recorder.pipeline_stage = self._process.parallel.get("pipeline")
        self._recorder.is_distributed = self._process.world_size > 1
        self._attachment: Any = None
        setup.extensions.deliver = weakref.WeakMethod(self.deliver)
        self._join_agreement(setup.settings)
        self._open_launch(first_step, state)
        self._attachment = adapter.Attachment(self._recorder, self._parts, setup.main_grad, self._reload)
        close_at_exit(self)

    def log(self, scalars: Mapping[str, Any]) -> None:
        if self._attachment:
            for name, value in scalars.items():
                self._attachment.log(name, value)

    def note(self, values: dict[str, Any]) -> None:
        self._settle()
        self._recorder.note(values)

    @property
    def next_step(self) -> int:
        self._settle()
        return self._recorder.next_step

    def deliver(self, callback: Callable[[], object]) -> None:
        if attachment := self._attachment:
            attachment.deliver(callback)
        else:
            callback()

    def measure(self, name: str, tensor: Any, ranks: Sequence[int]) -> None:
        if self._attachment and (not ranks or self._process.rank in ranks):
            self._attachment.measure(name, tensor)

    def end_step(self) -> None:
        if self._attachment:
            self._attachment.end_step()

    def switch_activations(self, on: bool) -> None:
        if self._attachment:
            settings, recorder = self._recorder.settings, self._recorder
            recorder.features = replace(
                recorder.features,
                activations=on and not settings.backward_only,
                activation_gradients=on and not settings.forward_only,
            )
            self._attachment.refresh()

    def incidents(self) -> list[Incident]:
        self._settle()
        if self._publisher is None:
            return []
        self._publisher.publish(wait=True)
        found = self._publisher.responder.diagnosis.incidents
        return sorted([*self._earlier_incidents, *found], key=lambda incident: incident.order)

    def latest(self) -> dict[str, list[dict[str, Any]]]:
        self._settle()
        if self._publisher is None:
            return {}
        self._publisher.publish(wait=True)
        record = self._publisher.latest and self._publisher.style.apply(self._publisher.latest)
        return {kind: table.to_dicts() for kind, table in record.tables.items()} if record else {}

    def state(self) -> dict[str, Any]:
        self._settle()
        publisher = self._publisher
        return {
            "run_id": publisher.run_id if publisher else self._setup.settings.run_id or self._launch_id,
            "step": self._recorder.next_step,
            "rules": publisher.rules_state() if publisher else {},
        }

    def resume(self, state: Mapping[str, Any]) -> None:
        """Going back after steps were recorded starts a new launch, whose steps supersede those."""
        self._settle()
        if self._attachment is None:
            return
        publisher = self._publisher
        if publisher:
            publisher.publish(wait=True)
        if publisher and publisher.latest is None:
            publisher.continue_run(self._run_id(state), state["step"], state["rules"])
            self._recorder.restart(publisher, state["step"])
        else:
            self._earlier_incidents = self.incidents()
            self._close_launch()
            self._launch_id = hashlib.sha256(self._launch_id.encode()).hexdigest()[:12]  # the same on every rank
            self._open_launch(state["step"], state, is_rollback=True)
        self._join_agreement(self._recorder.settings)
        self._attachment.restart()

    def flush(self) -> None:
        self._settle()
        if self._publisher:
            self._publisher.flush()

    def close(self, failure: BaseException | None = None) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment:
            if self._publisher:
                self._publisher.pulse.end(failure)  # before the step that was under way counts as done
            attachment.end_step(only_if_started=True)
            attachment.detach()
            self._close_launch(failure)
            self._recorder.stop()

    def abandon(self) -> None:
        if self._publisher:
            self._when_dropped.detach()
        self._attachment = self._publisher = None
        self._setup = replace(self._setup, watcher=None)
        self._recorder.stop()

    def _settle(self) -> None:
        if self._attachment:
            self._attachment.settle()

    def _run_id(self, state: Mapping[str, Any] | None) -> str:
        return self._setup.settings.run_id or (state and state["run_id"]) or ""

    def _join_agreement(self, settings: Settings) -> None:
        if self._is_in_group and (settings.stop_on or settings.skip_on):
            prefix = f"trainermon/{self._launch_id}/{self._restarts}"
            self._recorder.agreement = Agreement(self._adapter.job_store(), prefix, self._process.world_size)
        self._restarts += 1

    def _open_launch(self, step: int, state: Mapping[str, Any] | None, *, is_rollback: bool = False) -> None:
        settings = self._recorder.settings
        self._publisher = None
        # An edit of the config may choose this rank later.
        may_be_chosen = self._setup.watcher is not None and waits_for_switch()
        if may_be_chosen or self._process.rank in (settings.module_ranks or [self._process.rank]):
            config = settings.model_dump(mode="json", exclude_unset=True)
            modules, shards = self._parts.inventory.modules, self._parts.inventory.shards
            description = Description(self._run_id(state), self._launch_id, time.time(), step, self._process)
            description = replace(description, config=config, modules=modules, shards=shards)
            locate = self._adapter.locate if self._is_in_group else None
            self._publisher = Publisher(
                self._root, settings, description, self._setup.extensions, locate, is_rollback=is_rollback
            )
            if state:
                self._publisher.responder.diagnosis.load_state_dict(state["rules"])
            self._when_dropped = weakref.finalize(self, self._publisher.close_soon)
            self._when_dropped.atexit = False
        self._recorder.restart(self._publisher, step)

    def _close_launch(self, failure: BaseException | None = None) -> None:
        if self._publisher:
            self._when_dropped.detach()
            self._publisher.close(failure)

    def _check(self, settings: Settings) -> list[str]:
        """Returns the unmatched targets that a rank, holding only part of a model, cannot judge."""
        custom = list(map(rule_name, self._setup.extensions.rules))
        check_actions(settings, custom, bool(self._parts.optimizers))
        self._parts.check_actions(settings, self._process.world_size > 1 and not self._is_in_group)
        unmatched = select(settings, self._parts.inventory.modules).unmatched
        if self._is_in_group and _actions(settings) != _actions(self._setup.settings):
            raise InputError("Among several ranks, stop_on and skip_on cannot change while the job runs.")
        in_pipeline = "pipeline" in self._process.parallel or self._setup.groups["pipeline"] is not None
        in_pipeline |= len(self._parts.inventory.models) > 1
        if unmatched and not (self._process.world_size > 1 and in_pipeline):
            raise InputError("\n".join(unmatched))
        return unmatched

    def _reload(self) -> bool:
        """Between steps, applies an edit of the config file. True if the hooks must change."""
        return self._setup.watcher is not None and self._recorder.reload(self._setup.watcher, self._check)
