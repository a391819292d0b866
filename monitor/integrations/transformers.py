"""The callback for the Hugging Face `Trainer` and its subclasses."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from monitor.integrations.callback import CHECKPOINTS, LOGGERS, LOSS, PREFIX, MonitorCallback
from monitor.messages import InputError, logger
from monitor.recording.responder import TrainingStopped

__all__ = ["TrainerMonCallback"]

_library: Any = import_module("transformers")  # out of sight of mypy, which would read all of it
_TrainerCallback: Any = _library.TrainerCallback


class TrainerMonCallback(MonitorCallback, _TrainerCallback):
    """`Trainer(..., callbacks=[TrainerMonCallback(config)])`.

    It is no `ExportableState`: the Trainer keeps only rank 0's, and cannot save one that the checkpoint from which it
    resumed lacks. Each rank writes a file of its own into the checkpoint instead.
    """

    _trainer: Any = None
    _loss: Tensor | None = None
    """Of the step so far. The Trainer has divided each micro-batch's, so that they add up to it."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainer": None, "_loss": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, checkpoint = _calling_trainer()
        saved = _read_state(Path(checkpoint), args.process_index) if checkpoint and state.global_step else None
        place = [args.process_index, args.world_size]
        self._begin(trainer.model_wrapped, trainer.optimizer, None, state.global_step, saved, place)
        self._trainer, self._loss = trainer, None
        self._wrap(trainer.accelerator, "backward", self._backward)
        self._wrap(trainer.optimizer, "step", self._catch_stop)
        if self._to_loggers and state.is_world_process_zero:
            self._wrap(trainer, "log", self._log)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attempt(LOSS, self._log_loss)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.stopped_by:
            # A checkpoint of this step could push the last sound one out of `save_total_limit`.
            control.should_training_stop, control.should_save, control.should_evaluate = True, False, False

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer:
            self._attempt(CHECKPOINTS, self._save, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()
        self._trainer = None

    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._attempt(LOSS, self._add_loss, loss)
        return self._catch_stop(backward, loss, *args, **kwargs)

    def _add_loss(self, loss: Tensor) -> None:
        share = loss.detach().to(torch.float32, copy=True)
        self._loss = share if self._loss is None else self._loss + share
        if self._trainer.is_deepspeed_enabled and self._trainer.accelerator.sync_gradients:
            self._at_end_of_backward(loss, self._log_loss)  # the same call goes on to the update

    def _log_loss(self) -> None:
        loss, self._loss = self._loss, None
        self.monitor.log(loss=loss)

    def _catch_stop(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except TrainingStopped as stop:
            prepared = self._trainer.optimizer
            self._accept_stop(stop, prepared.scaler, [prepared.optimizer])
            return None

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """`on_log` is too late, since the loggers come first among the callbacks."""
        if "loss" in logs or "train_loss" in logs:
            logs = dict(logs)  # the last ones are also what `train` returns
            self._attempt(LOGGERS, self._add_news, logs)
        return log(logs, *args, **kwargs)

    def _add_news(self, logs: dict[str, Any]) -> None:
        scalars, incidents = self._news()
        logs |= scalars | ({PREFIX + "incident": incidents} if incidents else {})

    def _save(self, step: int) -> None:
        trial = getattr(self._trainer, "_trial", None)
        directory = Path(self._trainer._get_output_dir(trial)) / f"checkpoint-{step}"
        self.monitor.mark_checkpoint(directory)
        if directory.is_dir():  # another node may be the only one to save
            _state_file(directory, self._place[0]).write_text(json.dumps(self._state()), encoding="utf-8")


def _calling_trainer() -> tuple[Any, Any]:
    """The Trainer and the checkpoint that it resumes from. A callback is given neither, nor the wrapped model."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if isinstance(trainer := frame.f_locals.get("self"), _library.Trainer):
            return trainer, frame.f_locals.get("resume_from_checkpoint")
        frame = frame.f_back
    raise InputError("This callback needs a transformers.Trainer. In another loop, use TrainerMon(config).monitor().")


def _state_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"trainermon_state_{rank}.json"


def _read_state(checkpoint: Path, rank: int) -> dict[str, Any] | None:
    """A rank that the earlier job did not have takes the run and the step from rank 0."""
    for path in (_state_file(checkpoint, rank), _state_file(checkpoint, 0)):
        try:
            return dict(json.loads(path.read_text(encoding="utf-8")))
        except FileNotFoundError:
            continue
        except (OSError, TypeError, ValueError) as error:
            logger.warning("%s cannot be read, and is not used. %s", path, error)
    return None
