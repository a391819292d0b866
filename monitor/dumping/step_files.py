"""One step's files, within the disk budget. A fault here ends the step's dump, and nothing else."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.disk import TENSOR_SHARE, Budget
from monitor.dumping.disk_thread import DiskThread, StallError
from monitor.dumping.output import Output
from monitor.dumping.values import Tensors
from monitor.messages import logger
from monitor.records.dump import TENSOR_DIRECTORY
from monitor.records.dump_writer import DumpWriter
from monitor.records.layout import file_name

MAX_GAPS = 20
_FILE_OVERHEAD = 2048


class StepFiles(Output):
    def __init__(
        self,
        directory: Path,
        settings: DumpSettings,
        tensors: Tensors,
        budget: Budget,
        thread: DiskThread,
        told: set[str],
    ) -> None:
        """`told` holds the kinds of gap that were logged in earlier steps."""
        self._directory = directory
        self._tensors = tensors
        self._budget = budget
        self._thread = thread
        self._told = told
        self._gaps: set[str] = set()
        self._writer: DumpWriter | None = None
        """For the disk's thread alone."""
        self._counted = 0
        self._saw_non_finite = False
        self._has_files = budget.has_room(0)
        if self._has_files:
            self._do(self._open, settings)
        else:
            self._end("budget", f"This step is not dumped: {budget.reason}.")

    def add(self, name: str, text: str | None, parent: str | None, frames: Sequence[str] | None) -> None:
        if not self.is_open:
            return
        try:
            self._thread.do(self._add, name, text, parent, frames)
        except OSError as error:
            self._end_for(error, f" at {name}")
        if not self._budget.has_room(0):
            self._end("budget", f"The dump ends at {name}: {self._budget.reason}.")

    def save(self, stem: str, tensor: Any) -> str | None:
        if not self.is_open or "tensors" in self._gaps:
            return None
        size = math.prod(tensor.shape) * tensor.itemsize + _FILE_OVERHEAD
        if not self._budget.has_room(size, TENSOR_SHARE):
            self.gap("tensors", f"Tensors are not saved from {stem} on: {self._budget.reason}.")
            return None
        path = self._directory / TENSOR_DIRECTORY / file_name(stem, self._tensors.file_suffix)
        try:
            self._budget.used += self._thread.write_file(path, partial(self._tensors.save, tensor))
            return path.name
        except StallError as error:
            self._end_for(error, f" at {stem}")
        except Exception as error:
            self.gap("tensors", f"Tensors are not saved from {stem} on: {error}.")
        return None

    def gap(self, kind: str, sentence: str) -> None:
        """Notes the first of each kind in the step, and logs the first of each kind."""
        if kind in self._gaps or len(self._gaps) >= MAX_GAPS:
            return
        self._gaps.add(kind)
        if kind not in self._told and kind != "stall":  # the thread logs each of those
            self._told.add(kind)
            logger.warning("%s: %s Training goes on.", self._directory, sentence)
        self._write(lambda writer: writer.add_gap(sentence))

    def fail(self, error: Exception) -> None:
        if type(error).__name__ not in self._gaps:
            text = "".join(traceback.format_exception(error))
            self._write(lambda writer: writer.add_error(text))
        super().fail(error)

    def mark(self, *, complete: bool) -> None:
        self._write(lambda writer: writer.mark(complete=complete))

    def close(self) -> None:
        self._write(self._close)
        self._has_files = self.is_open = False

    def _write(self, write: Callable[[DumpWriter], object]) -> None:
        if self._has_files:
            self._do(lambda: self._writer and write(self._writer))

    def _do(self, job: Callable[..., object], *args: Any) -> None:
        try:
            self._thread.do(job, *args)
        except OSError as error:
            self._end_for(error)

    def _end_for(self, error: OSError, place: str = "") -> None:
        if isinstance(error, StallError):
            self._end("stall", f"The disk did not respond{place}, so nothing more was dumped until it did.")
        else:
            self._end("disk", f"Writing failed{place}: {error}.")

    def _end(self, kind: str, sentence: str) -> None:
        self.is_open = False
        self.gap(kind, sentence)

    # The rest runs in the disk's thread.

    def _open(self, settings: DumpSettings) -> None:
        directory = self._directory
        if directory.exists() and "replaced" not in self._told:
            self._told.add("replaced")
            logger.warning("%s holds an earlier dump, which is replaced.", directory)
        saves = settings.task in ("tensor", "overflow_check") or settings.calls.tensor_list
        has_tensors = saves and settings.level != "L2"
        header = {"task": settings.task, "level": settings.real_level, "framework": self._tensors.framework}
        data = {"dump_data_dir": str(directory / TENSOR_DIRECTORY) if has_tensors else None}
        self._writer = DumpWriter(directory, header | data, extra_info=settings.extra_info)
        self._budget.look_at(directory)

    def _add(self, name: str, text: str | None, parent: str | None, frames: Sequence[str] | None) -> None:
        if writer := self._writer:
            writer.add(name, text, parent, frames)
            if not self._saw_non_finite and text and '"nans": ' in text:  # the process may be about to die of it
                self._saw_non_finite = True
                writer.write_side_files()
            self._count(writer)

    def _close(self, writer: DumpWriter) -> None:
        self._count(writer)
        self._writer = None
        writer.close()

    def _count(self, writer: DumpWriter) -> None:
        size = writer.size
        self._budget.used += size - self._counted
        self._counted = size
