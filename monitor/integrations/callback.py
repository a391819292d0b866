"""What the callbacks of all trainers share: one monitor over several trainings, its state, and what is reported.

A mistake in the config raises when the callback is made or training begins. Nothing raises after that.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from monitor.config import ConfigSource
from monitor.messages import InputError, logger, warn
from monitor.pytorch.hooks import shield
from monitor.pytorch.private import engine
from monitor.pytorch.wrapped import Wrapped
from monitor.recording.journal import Journal
from monitor.recording.patches import remove_all
from monitor.recording.responder import Extensions, TrainingStopped
from monitor.records.incidents import Incident
from monitor.trainer_mon import TrainerMon

PREFIX = "trainermon/"
LOSS, LOGGERS, CHECKPOINTS = "the trainer's loss", "reporting to the trainer's loggers", "the state in checkpoints"


class _ReusableMon(TrainerMon):
    @property
    def extensions(self) -> Extensions:
        return self._extensions

    def renew(self) -> None:
        """Ready to attach again, with the same config, rules and callbacks."""
        self.close()
        self._session = self._loaded_state = None
        self._extensions.journal = Journal()


class MonitorCallback:
    def __init__(self, config: ConfigSource = None, *, to_loggers: bool = False) -> None:
        """`config` is as for `TrainerMon`. With `to_loggers`, scalars and incidents go to the trainer's loggers too."""
        self.stopped_by: Incident | None = None
        """The incident for which `stop_on` ended the latest training."""
        self._config, self._to_loggers = config, to_loggers
        self._monitor = _ReusableMon(config)
        self._wrapped: list[Wrapped] = []
        self._place: list[int] = []
        """The rank and the number of ranks; empty before the first training."""
        self._failed: set[str] = set()
        self._reported: set[int] = set()
        self._reported_step = -1

    @property
    def monitor(self) -> TrainerMon:
        """The same object before, during and after each training."""
        return self._monitor

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process gets its callbacks by pickle. There the copy must record as this one would."""
        extensions = self._monitor.extensions
        added = _picklable(extensions.rules), _picklable(extensions.callbacks)
        return vars(self) | {"_monitor": added, "_wrapped": [], "_place": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _monitor=_ReusableMon(state["_config"]))
        self._monitor.extensions.rules, self._monitor.extensions.callbacks = state["_monitor"]

    def _begin(
        self, model: Any, optimizers: Any, scaler: Any, step: int, saved: Mapping[str, Any] | None, place: list[int]
    ) -> None:
        self._end()  # a trainer need not say that a training has failed
        self._monitor.renew()
        self.stopped_by, self._place, self._failed = None, place, set()
        self._reported, self._reported_step = set(), -1
        if saved:
            try:
                # Another rank's baselines are of other batches, and perhaps of other shards.
                self._monitor.load_state_dict(saved if saved.get("place") == place else {**saved, "rules": {}})
            except InputError as error:
                logger.warning("The monitor's state in the checkpoint is not used. %s", error)
        self._monitor.monitor(model, optimizers, scaler=scaler, start_iteration=step)

    def _end(self, failure: BaseException | None = None) -> None:
        remove_all(self._wrapped)
        self._monitor.__exit__(None, failure, None)

    def _state(self) -> dict[str, Any]:
        return {**self._monitor.state_dict(), "place": self._place}

    def _wrap(self, owner: Any, method: str, around: Callable[..., Any]) -> None:
        """For what the trainer does not tell its callbacks. Undone when training ends."""
        marks = getattr(getattr(owner, method), "__dict__", {})
        self._wrapped.append(Wrapped(owner, method, around))
        for name, mark in marks.items():  # a learning-rate scheduler looks for its own on `step`
            vars(self._wrapped[-1]).setdefault(name, mark)

    def _attempt(self, part: str, action: Callable[..., object], *args: Any) -> None:
        if part not in self._failed:
            shield(action, partial(self._fail, part))(*args)

    def _fail(self, part: str, error: Exception) -> None:
        self._failed.add(part)
        logger.warning("Switched off: %s. Training goes on. %s: %s", part, type(error).__name__, error)

    def _at_end_of_backward(self, loss: Tensor, log: Callable[[], None]) -> None:
        """Any earlier, a compiled or eval-mode forward has not started its step; any later, the update is decided."""

        def queue(_gradient: Tensor) -> None:
            handle.remove()
            engine.queue_callback(partial(self._attempt, LOSS, log))

        if loss.requires_grad:
            handle = loss.register_hook(partial(self._attempt, LOSS, queue))

    def _accept_stop(self, stop: TrainingStopped, scaler: Any, optimizers: Sequence[Any]) -> None:
        """A rank that left the loop alone would keep the others waiting, so there the exception ends the job."""
        if self._place[1] > 1 and not stop.is_agreed:
            raise stop
        self.stopped_by = stop.incident
        if scaler is not None:
            _finish_scalers_step(scaler, optimizers)

    def _news(self) -> tuple[dict[str, float], str]:
        """The latest step's scalars and the incidents, as far as they were not reported. This waits for the device."""
        rows, incidents = self._monitor.latest().get("scalars", []), self._monitor.incidents
        scalars = {PREFIX + row["name"]: row["value"] for row in rows if row["step"] > self._reported_step}
        new = [incident for incident in incidents if incident.number not in self._reported]
        self._reported.update(incident.number for incident in new)
        self._reported_step = rows[0]["step"] if rows else self._reported_step
        if scalars or new:
            scalars[PREFIX + "incidents"] = len(incidents)
        return scalars, "\n\n".join(map(str, new))


def _finish_scalers_step(scaler: Any, optimizers: Sequence[Any]) -> None:
    """The stop came from inside `scaler.step`. Left there, the scaler would refuse or spoil a later training."""
    for optimizer in optimizers:
        for lent in ("grad_scale", "found_inf"):
            vars(optimizer).pop(lent, None)
    with suppress(AssertionError):  # it had checked no gradient yet
        scaler.update()


def _picklable(functions: Sequence[Any]) -> list[Any]:
    kept = []
    for function in functions:
        try:
            pickle.dumps(function)
        except Exception:
            warn(f"{function!r} cannot be pickled, so a copy of the callback, as in a spawned process, lacks it.")
        else:
            kept.append(function)
    return kept
