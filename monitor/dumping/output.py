"""One step's files, within the disk budget. A fault here ends the step's dump, and nothing else."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monitor.config.dump_settings import DumpSettings
from monitor.dumping.disk import TENSOR_SHARE, Budget
from monitor.dumping.values import Tensors
from monitor.messages import logger
from monitor.records.dump import TENSOR_DIRECTORY
from monitor.records.dump_writer import DumpWriter
from monitor.records.layout import file_name

MAX_GAPS = 20
_FILE_OVERHEAD = 2048


class Output:
    is_prompt = False
    """Entries may not wait for their statistics, since their tensors are held in memory until then."""

    def __init__(
        self, directory: Path | None, settings: DumpSettings, tensors: Tensors, budget: Budget, told: set[str]
    ) -> None:
        """With no directory nothing is written. `told` holds the kinds of gap that were logged in earlier steps."""
        self.is_open = True
        self._directory = directory
        self._tensors = tensors
        self._budget = budget
        self._told = told
        self._gaps: set[str] = set()
        self._writer: DumpWriter | None = None
        self._counted = 0
        self._saw_non_finite = False
        if directory is not None:
            with self._disk_faults():
                self._open(directory, settings)

    def add(self, name: str, text: str | None, parent: str | None, frames: Sequence[str] | None) -> None:
        writer = self._writer
        if writer is None or not self.is_open:
            return
        try:
            writer.add(name, text, parent, frames)
            if not self._saw_non_finite and text and '"nans": ' in text:  # the process may be about to die of it
                self._saw_non_finite = True
                writer.write_side_files()
        except OSError as error:
            self._end("disk", f"Writing failed at {name}: {error}.")
        self._count(writer)
        if not self._budget.has_room(0):
            self._end("budget", f"The dump ends at {name}: {self._budget.reason}.")

    def save(self, stem: str, tensor: Any) -> str | None:
        """Returns the name of the file."""
        if self._writer is None or not self.is_open or "tensors" in self._gaps:
            return None
        size = math.prod(tensor.shape) * tensor.itemsize + _FILE_OVERHEAD
        if not self._budget.has_room(size, TENSOR_SHARE):
            self.gap("tensors", f"Tensors are not saved from {stem} on: {self._budget.reason}.")
            return None
        path = self._writer.directory / TENSOR_DIRECTORY / file_name(stem, self._tensors.file_suffix)
        try:
            path.parent.mkdir(exist_ok=True)
            self._tensors.save(tensor, path)
            self._budget.used += path.stat().st_size
        except Exception as error:
            with suppress(OSError):
                path.unlink()
            self.gap("tensors", f"Tensors are not saved from {stem} on: {error}.")
            return None
        return path.name

    def gap(self, kind: str, sentence: str) -> None:
        """Notes the first of each kind in the step, and logs the first of each kind."""
        if kind in self._gaps or len(self._gaps) >= MAX_GAPS:
            return
        self._gaps.add(kind)
        if kind not in self._told and self._directory:
            self._told.add(kind)
            logger.warning("%s: %s Training goes on.", self._directory, sentence)
        self._quietly(lambda writer: writer.add_gap(sentence))

    def fail(self, error: Exception) -> None:
        kind = type(error).__name__
        if kind not in self._gaps:
            text = "".join(traceback.format_exception(error))
            self._quietly(lambda writer: _append(writer.directory / "dump_error_info.log", text))
        self.gap(kind, f"A call is left out, after a fault of the debugger: {kind}: {str(error)[:300]}")

    def mark(self, *, complete: bool) -> None:
        self._quietly(lambda writer: writer.mark(complete=complete))

    def close(self) -> None:
        if self._writer:
            self._count(self._writer)
        self._quietly(DumpWriter.close)
        self._writer, self.is_open = None, False

    def _open(self, directory: Path, settings: DumpSettings) -> None:
        if not self._budget.has_room(0):
            self._end("budget", f"This step is not dumped: {self._budget.reason}.")
            return
        if directory.exists() and "replaced" not in self._told:
            self._told.add("replaced")
            logger.warning("%s holds an earlier dump, which is replaced.", directory)
        saves = settings.task in ("tensor", "overflow_check") or settings.calls.tensor_list
        has_tensors = saves and settings.level != "L2"
        header = {"task": settings.task, "level": settings.real_level, "framework": self._tensors.framework}
        data = {"dump_data_dir": str(directory / TENSOR_DIRECTORY) if has_tensors else None}
        self._writer = DumpWriter(directory, header | data, extra_info=settings.extra_info)
        self._budget.look_at(directory)

    def _count(self, writer: DumpWriter) -> None:
        size = writer.size
        self._budget.used += size - self._counted
        self._counted = size

    def _end(self, kind: str, sentence: str) -> None:
        self.is_open = False
        self.gap(kind, sentence)

    def _quietly(self, write: Callable[[DumpWriter], object]) -> None:
        if self._writer is not None:
            with self._disk_faults():
                write(self._writer)

    @contextmanager
    def _disk_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._end("disk", f"Writing failed: {error}.")


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
