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
from monitor.recording.disk_budget import DiskBudget
from monitor.recording.outages import Outages, with_gap
from monitor.recording.resume import choose_directory, continued_run, continues_training
from monitor.recording.sinks import CsvSink, EventSink, Presentation, Sink, alert_sink
from monitor.recording.writer import Job, Writer
from monitor.records.description import Description, Gap, description_reserve, write_description
from monitor.records.incidents import Incident, Verdict, write_incidents
from monitor.records.kinds import is_feature
from monitor.records.layout import RankDirectory
from monitor.records.table import StepRecord

LARGE_BYTES_PER_1000_STEPS = 10**10
"""Summed over the ranks that record."""
_INCIDENTS, _DESCRIPTION = "incidents.json", "run.json"


class Launch:
    def __init__(
        self, root: Path, settings: Settings, description: Description, tick: Job, *, is_rollback: bool = False
    ) -> None:
        """An empty `run_id` in the description is filled in. `tick` runs on the writer thread twice a second.

        A rollback opens a launch in the middle of training, so there a disk that refuses it is an outage, not an error.
        """
        self.verdict = Verdict([])
        self._stored: dict[str, object] = {}
        self._sinks: dict[str, Sink] = {}
        self.directory = RankDirectory.named_now(root, description.process.rank).path
        self.description = replace(description, run_id=description.run_id or description.launch_id)
        self.continues_training = False
        try:
            self._open(root, settings, description)
        except OSError as error:
            if not is_rollback:
                raise InputError(
                    f"Cannot write to the output directory {root}: {error.strerror}. "
                    "Set output_dir or MONITOR_OUTPUT_DIR to a directory that this job can write to."
                ) from error
        number = self.description.launch
        self._reserve = description_reserve(self.directory, number)
        self._settings = settings
        if settings.format is None or "csv" in settings.format:
            self._sinks["CSV files"] = CsvSink(self.directory, number)
        if settings.format is None or "tensorboard" in settings.format:
            self._sinks["event files"] = EventSink(
                self.directory, every_kind=settings.format is not None, histograms=not settings.disk_budget_gb
            )
        if alerts := alert_sink(self.directory, settings, self.description, open_now=not is_rollback):
            self._sinks["alerts"] = alerts
        self._disk_budget = DiskBudget(self, settings) if settings.disk_budget_gb else None
        if self._disk_budget:
            self._sinks["thinned files"] = self._disk_budget
        self._change_lock = threading.RLock()  # a signal handler may close the monitor in the middle of a change
        self._latest_step = description.first_step - 1
        self._first_unflushed: int | None = None
        self._announced = self._dropping = self._flush_waits = self._vanished = False
        self._outages = Outages()
        self._back_after: dict[str, int] = {}
        """For a sink that is being tried again, the last step that it missed."""
        self._writer = Writer(tick, self._flush)

    def describe(self, **changes: Any) -> None:
        with self._change_lock:
            self.description = replace(self.description, **changes)

    def add_gap(self, gap: Gap, *, extend_last: bool = False) -> None:
        with self._change_lock:
            self.describe(gaps=with_gap(self.description.gaps, gap, extend_last=extend_last))

    def make_room(self, step: int) -> bool:
        """Waits for the writer to have room for the step. False, and a gap, if the disk does not respond."""
        has_room = self._writer.has_room()
        if not has_room:
            gap = Gap("all rows", "the output directory stopped responding", step, step)
            self.add_gap(gap, extend_last=self._dropping)
            if not self._dropping:
                logger.warning("%s does not respond. Steps are dropped from %d until it does.", self.directory, step)
        self._dropping = not has_room
        return has_room

    def write(self, record: StepRecord, opened: Sequence[Incident], style: Presentation) -> None:
        """After `make_room`."""
        self._writer.submit(partial(self._write, record, opened, style), urgent=bool(opened))

    def write_once(self, part: str, write: Callable[[Path], object]) -> None:
        """`write` is given the rank's directory."""
        self._writer.submit(partial(self._attempt, part, partial(write, self.directory)))

    def flush(self) -> None:
        if self._writer.has_room():
            self._writer.submit(self._flush)
        is_drained = self._writer.drain()
        if not (is_drained or self._flush_waits):
            logger.warning("%s does not respond; the latest steps are not on disk.", self.directory)
        self._flush_waits = not is_drained

    def close(self) -> None:
        """May be called again, as after Ctrl-C cut it short."""
        self._writer.submit(self._close)
        if not self._writer.stop():
            logger.warning("%s does not respond; the last steps are lost.", self.directory)

    def _open(self, root: Path, settings: Settings, description: Description) -> None:
        self.directory, number = choose_directory(root, description.process.rank, settings.append_output)
        description = replace(description, launch=number)
        run_id = description.run_id or continued_run(self.directory, description) or description.launch_id
        self.description = replace(description, run_id=run_id)
        self.continues_training = continues_training(self.directory, self.description)
        write_description(self.directory, self.description, description_reserve(self.directory, number))
        write_incidents(self.directory, number, [])
        self._stored = {_INCIDENTS: self.verdict, _DESCRIPTION: self.description}

    def _write(self, record: StepRecord, opened: Sequence[Incident], style: Presentation) -> None:
        if self._first_unflushed is None:
            self._first_unflushed = record.step
            self._restore_directory()
        style = self._disk_budget.restyle(style, record) if self._disk_budget else style
        shown, sizes = style.apply(record), Counter[str]()
        for part, sink in self._sinks.items():
            if part in self._outages and self._outages.allows(part):
                self._back_after.setdefault(part, self._latest_step)
            sizes.update(self._attempt(part, partial(sink.write, shown, opened, style)))
        self._latest_step = record.step
        if not self._announced:
            self._announced = True
            self._announce(sizes)

    def _restore_directory(self) -> None:
        """Only for new rows, so that a directory which is deleted after the job's last step stays deleted."""
        try:
            if self.directory.exists():
                return
            self.directory.mkdir(parents=True)
        except OSError:  # the sinks will say what is wrong
            return
        if self._stored and not self._vanished:
            logger.warning("%s has vanished with all that it held, and is made anew.", self.directory)
        if self._stored and self._latest_step >= self.description.first_step:
            gap = Gap("all files", "the output directory vanished", self.description.first_step, self._latest_step)
            self.add_gap(gap, extend_last=True)
        self._vanished = True
        self._stored.clear()
        self._outages.retry_now()
        for part in self._sinks:
            self._reset(part)
        self._store_documents()

    def _flush(self) -> None:
        for part, sink in self._sinks.items():
            self._attempt(part, sink.flush)
            if part in self._back_after:
                self._outages.end(part)
                self.add_gap(Gap(part, "", 0, self._back_after.pop(part)), extend_last=True)
        self._first_unflushed = None
        self._store_documents()
        if self.description.closed:
            self._reserve.release()

    def _store_documents(self) -> None:
        verdict, launch = self.verdict, self.description.launch
        write = partial(write_incidents, self.directory, launch, verdict.incidents, verdict.unchecked)
        self._store(_INCIDENTS, verdict, write)
        description = self.description
        self._store(_DESCRIPTION, description, partial(write_description, self.directory, description, self._reserve))

    def _store(self, part: str, content: object, write: Job) -> None:
        """These are written whole, so one that gets through at last has no gap."""

        def store() -> None:
            write()
            self._stored[part] = content
            if part in self._outages:
                self._outages.end(part)
                with self._change_lock:
                    self.describe(gaps=[gap for gap in self.description.gaps if gap.part != part])

        if content is not self._stored.get(part):
            self._attempt(part, store)

    def _close(self) -> None:
        self._flush()
        for part, sink in self._sinks.items():
            self._attempt(part, sink.close)
        self.describe(closed=True)
        self._outages.retry_now()

    def _attempt(self, part: str, action: Callable[[], Any]) -> Any:
        if not self._outages.allows(part):
            return None
        try:
            return action()
        except Exception as error:
            self._back_after.pop(part, None)
            step = self._latest_step + 1 if self._first_unflushed is None else self._first_unflushed
            if (gap := self._outages.note(part, error, step)) and part != _DESCRIPTION:
                self.add_gap(gap)
            self._reset(part)
            return None

    def _reset(self, part: str) -> None:
        if part in self._sinks:
            with suppress(Exception):
                self._sinks[part].reset()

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
