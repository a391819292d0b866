"""Keeps a run within `disk_budget_gb` by thinning its old healthy steps. It works on the writer thread, as a sink."""

from __future__ import annotations

import copy
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from rich.filesize import decimal as size_text

from monitor.config import Features, Settings
from monitor.messages import logger
from monitor.recording.sinks import Presentation
from monitor.recording.stock import Span, Stocktaker
from monitor.records.csv_thinning import thin_files
from monitor.records.description import Description, Gap
from monitor.records.incidents import Incident, Verdict
from monitor.records.kinds import HISTOGRAM_PREFIX, is_feature
from monitor.records.table import StepRecord
from monitor.records.thinning import is_sampled

PART = "the detail of old steps"
AROUND_INCIDENTS = 100
"""Steps on each side that stay whole, as do the latest. Fewer where so many would not fit."""

_REASON = "For disk_budget_gb, steps with the scalar `thinned` were checked and then kept only their scalars."
_FILE_STEPS = (1000, 500, 200, 100, 50, 20, 10, 5)
_FILES_IN_BUDGET = 12
_BYTES_PER_ROW, _BYTES_PER_HISTOGRAM = 130, 1500
_THINNING = 4
_PACE = 8
"""Bytes that are read for each one that the job writes, so that thinning keeps up and never holds the writer long."""
_LEAST_WORK = 2**22
_CLOSING_SECONDS = 4.0


class Owner(Protocol):
    directory: Path
    description: Description
    verdict: Verdict

    def add_gap(self, gap: Gap, *, extend_last: bool = False) -> None: ...


class DiskBudget:
    def __init__(self, launch: Owner, settings: Settings) -> None:
        assert settings.disk_budget_gb is not None
        self._launch = launch
        self._limit = (
            settings.disk_budget_gb * 1e9 / (len(settings.module_ranks) or launch.description.process.world_size)
        )
        self._settings = settings
        self._stocktaker = Stocktaker(launch.directory)
        self._file_steps = _FILE_STEPS[0]
        self._step: int | None = None
        self._written = self._unpaid = 0
        """Estimated bytes: since the last look at the disk, and since the last piece of work."""
        self._work: Generator[int, None, None] | None = None
        self._shares: dict[tuple[Path, int], float] = {}
        """By span, the share of its healthy steps that it has kept. A new launch finds them out again."""
        self._last_thinned: int | None = None
        self._warned = False

    def restyle(self, style: Presentation, record: StepRecord) -> Presentation:
        """The files that are still open cannot be thinned, so each has to be a small part of the budget."""
        if self._step is None:
            settings = self._settings
            per_step = _estimate(record, 1 / Features.of(settings).interval) / settings.step_interval
            fits = (steps for steps in _FILE_STEPS if steps * per_step * _FILES_IN_BUDGET <= self._limit)
            self._file_steps = next(fits, _FILE_STEPS[-1])
        if style.steps_per_file > self._file_steps:
            style = copy.copy(style)
            style.steps_per_file = self._file_steps
        return style

    def write(self, record: StepRecord, incidents: Sequence[Incident], style: Presentation) -> Mapping[str, int]:
        self._step, size = record.step, int(_estimate(record, 1))
        self._written, self._unpaid = self._written + size, self._unpaid + size
        return {}

    def flush(self) -> None:
        if self._work is None and self._written >= self._limit / _FILES_IN_BUDGET:
            self._work = self._thin()
        allowance, self._unpaid = max(_PACE * self._unpaid, _LEAST_WORK), 0
        while allowance > 0 and self._work:
            allowance -= self._advance()

    def reset(self) -> None:
        work, self._work = self._work, None
        if work:
            work.close()

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self._work and time.monotonic() < deadline:
            self._advance()
        self.reset()

    def _advance(self) -> int:
        assert self._work is not None
        done = next(self._work, None)
        if done is None:
            self._work = None
        return done or 0

    def _thin(self) -> Generator[int, None, None]:
        """Makes room for what will be written until the next look, and while that look's work is done."""
        launch, self._written = self._launch, 0
        stock = self._stocktaker.take(launch.description)
        excess = stock.size - self._limit * (1 - 2 / _FILES_IN_BUDGET)
        if excess <= 0 or self._step is None:
            return
        around = min(AROUND_INCIDENTS, self._file_steps)
        spared = _around([*launch.verdict.incidents, *self._stocktaker.incidents(launch.description)], around)
        spans = [span for span in stock.spans if span.directory != launch.directory or span.last < self._step - around]
        while excess > 0 and (span := self._next_to_thin(spans)):
            share = self._shares.get((span.directory, span.last), 1.0) / _THINNING
            share = share if share * (span.last - span.first + 1) >= 1 / _THINNING else 0.0
            size, gone = span.size, set[int]()
            try:
                yield from thin_files(span.scalars, span.others, partial(self._keeps, share, spared), gone)
            finally:
                self._note(gone)
            self._shares[span.directory, span.last] = share
            excess -= size - span.size
        if excess > 2 * self._limit / _FILES_IN_BUDGET and not self._warned:
            self._warned = True
            logger.warning(
                "This rank's files have outgrown its %s of disk_budget_gb. What is left is never thinned: scalars, "
                "the latest steps, and those around incidents. Raise it, or set step_interval or targets.",
                size_text(int(self._limit)),
            )

    def _next_to_thin(self, spans: list[Span]) -> Span | None:
        """The share that is kept falls with age."""
        scores = [self._shares.get((s.directory, s.last), 1.0) * (len(spans) - place) for place, s in enumerate(spans)]
        return spans[scores.index(max(scores))] if any(scores) else None

    def _keeps(self, share: float, spared: set[int], step: int) -> bool:
        # The first step is what a comparison of runs or ranks starts from.
        return not step or step in spared or is_sampled(step // self._settings.step_interval, share)

    def _note(self, gone: set[int]) -> None:
        if gone and (self._last_thinned is None or max(gone) > self._last_thinned):
            if self._last_thinned is None:
                logger.info("Old healthy steps are thinned from now on, to stay within disk_budget_gb.")
            self._launch.add_gap(Gap(PART, _REASON, min(gone), max(gone)), extend_last=self._last_thinned is not None)
            self._last_thinned = max(gone)


def _estimate(record: StepRecord, share_of_features: float) -> float:
    return sum(
        len(table)
        * (_BYTES_PER_HISTOGRAM if kind.startswith(HISTOGRAM_PREFIX) else _BYTES_PER_ROW)
        * (share_of_features if is_feature(kind) else 1)
        for kind, table in record.tables.items()
    )


def _around(incidents: Iterable[Incident], steps: int) -> set[int]:
    """Where each began, was found, came back, had its effects, and ended. One may last for the rest of the run."""
    moments = set()
    for one in incidents:
        returns = one.evidence.get("came_back_at")
        moments |= {one.step, one.found_step or one.step, one.last_step, *(effect.step for effect in one.effects)}
        moments |= {step for step in returns if type(step) is int} if isinstance(returns, list) else set()
    return {step for moment in moments for step in range(moment - steps, moment + steps + 1)}
