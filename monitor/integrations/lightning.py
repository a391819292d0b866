"""The callback for Lightning's `Trainer`, whether it is imported from `lightning` or from `pytorch_lightning`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from monitor.integrations.callback import CHECKPOINTS, LOGGERS, LOSS, PREFIX, MonitorCallback
from monitor.recording.responder import TrainingStopped

__all__ = ["TrainerMonCallback"]


def _callback_classes() -> list[type]:
    """The two packages are copies of each other, and each Trainer refuses the callbacks of the other."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            found.append(import_module(package).Callback)
    if not found:
        raise ImportError("This callback needs Lightning: pip install lightning")
    return list(dict.fromkeys(found))


_Callback: Any = type("_Callback", tuple(_callback_classes()), {})


class TrainerMonCallback(MonitorCallback, _Callback):
    """`Trainer(..., callbacks=[TrainerMonCallback(config)])`."""

    _restored: dict[str, Any] | None = None
    _ended_at: int | None = None
    """The trainer's `global_step`, by which a further `fit` is known to go on from there."""
    _step_before_batch = 0
    _losses: tuple[Tensor, ...] = ()
    """With several optimizers, those that wait to learn whose they are."""
    _losses_are_used = False

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._restored or {})
        if self._place and not state:
            self._attempt(CHECKPOINTS, lambda: state.update(self._state()))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        goes_on = self._restored or trainer.global_step == self._ended_at
        saved, self._restored = self.state_dict() if goes_on and trainer.global_step else None, None
        step = trainer.global_step // max(len(trainer.optimizers), 1)  # it counts the steps of each
        place = [trainer.global_rank, trainer.world_size]
        self._begin(trainer.strategy.model, trainer.optimizers, _scaler(trainer), step, saved, place)
        self._losses = ()
        # `on_before_backward` is given the scaled loss, and `on_save_checkpoint` no path.
        self._wrap(trainer.strategy, "backward", partial(self._backward, trainer))
        self._wrap(trainer, "save_checkpoint", self._save_checkpoint)
        self._wrap(trainer.fit_loop, "advance", partial(self._run_epoch, trainer))

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._losses:
            self._attempt(LOSS, self._log_losses, trainer, optimizer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._to_loggers and trainer.global_step != self._step_before_batch:
            self._attempt(LOGGERS, self._report, trainer, False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._to_loggers:
            self._attempt(LOGGERS, self._report, trainer, True)
        self._end()
        self._ended_at = trainer.global_step

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def _backward(self, trainer: Any, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._attempt(LOSS, self._take_loss, trainer, loss)
        return backward(loss, *args, **kwargs)

    def _take_loss(self, trainer: Any, loss: Tensor) -> None:
        if loss.numel() != 1:
            return
        undivided = loss.detach().to(torch.float32) * trainer.accumulate_grad_batches
        if len(trainer.optimizers) > 1:
            self._losses = (undivided,) if self._losses_are_used else (*self._losses, undivided)
            self._losses_are_used = False
        else:
            self._at_end_of_backward(loss, partial(self.monitor.log, loss=undivided))

    def _log_losses(self, trainer: Any, optimizer: Any) -> None:
        """They are kept, since one backward may serve the next optimizer too."""
        index = trainer.optimizers.index(optimizer)
        for loss in self._losses:
            self.monitor.log(**{f"loss/{index}" if index else "loss": loss})
        self._losses_are_used = True

    def _save_checkpoint(self, save: Callable[..., Any], filepath: Any, *args: Any, **kwargs: Any) -> Any:
        self._attempt(CHECKPOINTS, self.monitor.mark_checkpoint, filepath)  # first, so that it holds its own mark
        return save(filepath, *args, **kwargs)

    def _run_epoch(self, trainer: Any, advance: Callable[[], None]) -> None:
        """`should_stop` alone would wait for `min_epochs`, and let a checkpoint replace the last sound one."""
        try:
            advance()
        except TrainingStopped as stop:
            self._accept_stop(stop, _scaler(trainer), trainer.optimizers)
            trainer.should_stop = True
            raise StopIteration from None  # the fit loop's own way out

    def _report(self, trainer: Any, at_end: bool) -> None:
        """Straight to the loggers, which work on rank 0 alone, at the steps where the trainer's own values go."""
        step, interval = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
        if not (trainer.is_global_zero and trainer.loggers and interval and (at_end or (step + 1) % interval == 0)):
            return
        if at_end and not self.stopped_by:
            step = max(step - 1, 0)
        scalars, incidents = self._news()
        for logger in trainer.loggers if scalars else ():
            logger.log_metrics(scalars, step=step)
            if incidents and hasattr(getattr(logger, "experiment", None), "add_text"):
                logger.experiment.add_text(PREFIX + "incident", incidents, step)


def _scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)
