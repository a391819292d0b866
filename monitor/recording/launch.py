"""The files of one launch of one rank. After it is opened, only the writer thread touches the disk."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.filesize import decimal as size_text

from monitor.config import Features, Settings
from monitor.messages import InputError, logger
from monitor.recording.resume import choose_directory, continued_run, continues_training
from monitor.recording.sinks import CsvSink, EventSink, Presentation, Sink, alert_sink
from monitor.recording.writer import Job, Writer
from monitor.records.description import Description, Gap, write_description
from monitor.records.incidents import Incident, Verdict, write_incidents
from monitor.records.kinds import is_feature
from monitor.records.table import StepRecord

LARGE_BYTES_PER_1000_STEPS = 10**10
"""Summed over the ranks that record."""


class Launch:
    def __init__(self, root: Path, settings: Settings, description: Description, tick: Job) -> None:
        """An empty `run_id` in the description is filled in. `tick` runs on the writer thread twice a second."""
        try:
            self.directory, number = choose_directory(root, description.process.rank, settings.append_output)
            description = replace(description, launch=number)
            run_id = description.run_id or continued_run(self.directory, description) or description.launch_id
            self.description = replace(description, run_id=run_id)
            self.continues_training = continues_training(self.directory, self.description)
            write_description(self.directory, self.description)
            write_incidents(self.directory, number, [])
        except OSError as error:
            raise InputError(
                f"Cannot write to the output directory {root}: {error.strerror}. "
                "Set output_dir or MONITOR_OUTPUT_DIR to a directory that this job can write to."
            ) from error
        self._settings = settings
        self._sinks: dict[str, Sink] = {}
        if settings.format is None or "csv" in settings.format:
            self._sinks["CSV files"] = CsvSink(self.directory, number)
        if settings.format is None or "tensorboard" in settings.format:
            self._sinks["event files"] = EventSink(self.directory, every_kind=settings.format is not None)
        if alerts := alert_sink(self.directory, settings, self.description):
            self._sinks["alerts"] = alerts
        self.verdict = Verdict([])
        self._stored = (self.description, self.verdict)
        self._change_lock = threading.Lock()
        self._latest_step = description.first_step - 1
        self._first_unflushed = description.first_step
        self._announced = False
        self._dropping = False
        self._failed: set[str] = set()
        self._writer = Writer(tick, self._flush)

    def describe(self, **changes: Any) -> None:
        with self._change_lock:
            self.description = replace(self.description, **changes)

    def add_gap(self, gap: Gap, *, extend_last: bool = False) -> None:
        with self._change_lock:
            gaps = list(self.description.gaps)
            if extend_last:
                last = max(index for index, other in enumerate(gaps) if other.part == gap.part)
                gaps[last] = replace(gaps[last], last_step=gap.last_step)
            else:
                gaps.append(gap)
            self.description = replace(self.description, gaps=gaps)

    def write(self, record: StepRecord, opened: Sequence[Incident], style: Presentation) -> None:
        accepted = self._writer.submit(partial(self._write, record, opened, style), urgent=bool(opened))
        if not accepted:
            gap = Gap("all rows", "the output directory stopped responding", record.step, record.step)
            self.add_gap(gap, extend_last=self._dropping)
            if not self._dropping:
                logger.warning(
                    "%s does not respond. Steps are dropped from %d until it does.", self.directory, record.step
                )
        self._dropping = not accepted

    def write_once(self, part: str, write: Callable[[Path], object]) -> None:
        """`write` is given the rank's directory."""
        self._writer.submit(partial(self._attempt, part, partial(write, self.directory)))

    def flush(self) -> None:
        if not (self._writer.submit(self._flush) and self._writer.drain()):
            logger.warning("%s does not respond; the latest steps are not on disk.", self.directory)

    def close(self) -> None:
        self._writer.submit(self._close)
        if not self._writer.stop():
            logger.warning("%s does not respond; the last steps are lost.", self.directory)

    def _write(self, record: StepRecord, opened: Sequence[Incident], style: Presentation) -> None:
        shown, sizes = style.apply(record), Counter[str]()
        for part, sink in self._sinks.items():
            sizes.update(self._attempt(part, partial(sink.write, shown, opened, style)))
        self._latest_step = record.step
        if not self._announced:
            self._announced = True
            self._announce(sizes)

    def _flush(self) -> None:
        for part, sink in self._sinks.items():
            self._attempt(part, sink.flush)
        self._first_unflushed = self._latest_step + 1
        description, verdict = self.description, self.verdict
        if verdict is not self._stored[1]:
            write = partial(write_incidents, self.directory, description.launch, verdict.incidents, verdict.unchecked)
            self._attempt("incidents.json", write)
        if description is not self._stored[0]:
            self._attempt("run.json", partial(write_description, self.directory, description))
        self._stored = (description, verdict)

    def _close(self) -> None:
        for part, sink in self._sinks.items():
            self._attempt(part, sink.close)
            with suppress(OSError):  # a sink that has failed still holds its files
                sink.close()
        self.describe(closed=True)

    def _attempt(self, part: str, action: Callable[[], Any]) -> Any:
        if part in self._failed:
            return None
        try:
            return action()
        except Exception as error:
            self._failed.add(part)
            reason, step = f"{type(error).__name__}: {error}", self._first_unflushed
            logger.warning("Writing %s is switched off from step %d; training goes on. %s", part, step, reason)
            self.add_gap(Gap(part, reason, step))
            return None

    def _announce(self, sizes: Counter[str]) -> None:
        process, settings = self.description.process, self._settings
        if process.rank != min(settings.module_ranks, default=0):
            return
        rarer = max(Features.of(settings).interval, settings.step_interval)
        per_step = sum(size / (rarer if is_feature(kind) else settings.step_interval) for kind, size in sizes.items())
        total = int(1000 * per_step * (len(settings.module_ranks) or process.world_size))
        message = f"Recording to {self.directory.parent}: about {size_text(total)} per 1,000 steps."
        if total < LARGE_BYTES_PER_1000_STEPS:
            logger.info("%s", message)
        else:
            logger.warning("%s To write less, set step_interval, targets, module_ranks or ops.", message)
