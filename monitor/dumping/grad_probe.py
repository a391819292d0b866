"""The task grad_probe: every parameter's gradient, before each step of its optimizer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.disk import TENSOR_SHARE, Budget
from monitor.dumping.disk_thread import DiskThread, StallError
from monitor.messages import InputError, did_you_mean, logger
from monitor.recording.exits import close_at_exit
from monitor.recording.patches import Handle, remove_all
from monitor.recording.readings import Reading
from monitor.records.grad_probe_writer import GradProbeWriter, Summary


class GradProbe(ABC):
    def __init__(self, settings: DumpSettings, root: Path, budget: Budget, step: int, names: Collection[str] | None):
        """`names` are those of all parameters; None where some may belong to another pipeline stage."""
        for name in settings.grad_probe.param_list:
            if names is not None and name not in names:
                raise InputError(f"grad_probe.param_list: the model has no {name!r}.{did_you_mean(name, names)}")
        self.step = step
        self._settings, self._options, self._root, self._budget = settings, settings.grad_probe, root, budget
        self._stepped: set[int] = set()
        self._writer: GradProbeWriter | None = None
        self._thread = DiskThread(root)
        self._told_of_budget = False
        self._handles: list[Handle] = []
        self._closed = False
        close_at_exit(self)

    def restart_at(self, step: int) -> None:
        self.step, self._writer = step, None
        self._stepped.clear()

    def close(self, failure: BaseException | None = None) -> None:
        self._closed = True
        remove_all(self._handles)
        self._thread.close()

    abandon = close

    @abstractmethod
    def _measure(self, gradient: Any) -> Reading: ...

    @abstractmethod
    def _checksum(self, gradient: Any) -> str:
        """Of its elements as float32."""

    @abstractmethod
    def _is_positive(self, gradient: Any) -> Any:
        """As a NumPy array."""

    @abstractmethod
    def _comparable(self, gradient: Any) -> Any:
        """Its elements, in a type that is wide enough to be compared with the bounds."""

    def _fail(self, error: Exception) -> None:
        self._closed = True  # the hooks stay, since the framework is iterating over them
        logger.warning("grad_probe is switched off from step %d; training goes on. %r", self.step, error)

    def _wants(self, name: str) -> bool:
        return name in self._options.param_list or not self._options.param_list

    def _add(self, optimizer: Any, rank: int, gradients: Iterable[tuple[str, Any]]) -> None:
        """`gradients` are taken only in a chosen step."""
        if id(optimizer) in self._stepped:
            self.restart_at(self.step + 1)
        self._stepped.add(id(optimizer))
        if self._settings.covers(self.step, rank) and self._has_room(0, 1.0) and not self._thread.is_stalled:
            with suppress(StallError):  # the thread has logged it
                self._write(self._root / f"rank{rank}", gradients)

    def _write(self, directory: Path, gradients: Iterable[tuple[str, Any]]) -> None:
        options, do = self._options, self._thread.do
        if self._writer is None:
            self._writer = do(GradProbeWriter, directory, self.step, options.grad_level, options.bounds)
            do(self._budget.look_at, self._root)
        writer = self._writer
        summaries = [self._summarise(writer, name, gradient) for name, gradient in gradients]
        self._budget.used += do(writer.add, summaries)

    def _summarise(self, writer: GradProbeWriter, name: str, gradient: Any) -> Summary:
        level, reading, size = self._options.grad_level, self._measure(gradient), math.prod(gradient.shape)
        norm, low, high = reading.source.result()[reading.row, :3].tolist()
        extra: list[Any] = []
        if level == "L0":
            extra = [self._checksum(gradient)]
        elif self._has_room(size, TENSOR_SHARE):
            save = partial(np.save, arr=self._is_positive(gradient), allow_pickle=False)
            self._budget.used += self._thread.write_file(writer.direction_path(name), save)
        if level == "L2":
            values = self._comparable(gradient)
            at_most = [
                0,
                *(int((values <= bound).sum()) for bound in self._options.bounds),
                int((values == values).sum()),
            ]
            counts = [above - below for below, above in pairwise(at_most)]
            extra = [count / size for count in (*counts, int((values == 0).sum()))]
        return Summary(name, extra, high, low, norm, list(gradient.shape))

    def _has_room(self, size: int, share: float) -> bool:
        has_room = self._budget.has_room(size, share)
        if not has_room and not self._told_of_budget:
            self._told_of_budget = True
            logger.warning("grad_probe leaves out files from step %d: %s.", self.step, self._budget.reason)
        return has_room
