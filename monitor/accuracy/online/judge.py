"""Gives each entry that arrives one verdict, however often it arrives, in the offline checker's files."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from monitor.accuracy.checker import Checker
from monitor.accuracy.entries import CallEntries
from monitor.accuracy.online.arrivals import Arrivals, Arrived
from monitor.accuracy.options import Options
from monitor.accuracy.results import JOURNAL, ResultFiles, read_verdicts
from monitor.accuracy.verdicts import STATUSES, Status, Verdict
from monitor.messages import InputError
from monitor.records.dump import EntryName, Leaf

MAX_TRIES = 2
"""Of restarted checkers at one call, which may be what kills them."""
_ERRORS_SHOWN = 50
_MAX_SENDINGS = 200


class Judge:
    """A step that a rank sends again, as after a restart of training, is judged into `again1`, then `again2`."""

    def __init__(self, options: Options, output: Path, say: Callable[[str], None], *, resume: bool) -> None:
        self._options, self._output, self._say, self._resume = options, output, say, resume
        self.sources: dict[tuple[int, int, str], str] = {}
        """`file:line` of the calls that did not pass."""
        self._checker = Checker(options)
        self._results: list[ResultFiles] = []
        self._taken: set[tuple[int, int, int]] = set()
        """As `Progress.place`."""
        self._not_begun: set[Arrivals] = set()
        self._reported = self._errors = 0
        self._open_results()
        while (self._directory(len(self._results)) / JOURNAL).exists():
            self._open_results()

    @property
    def directories(self) -> list[Path]:
        return [files.directory for at, files in enumerate(self._results) if not at or files.counts]

    def meet(self, sender: Arrivals) -> None:
        if sender.progress.place:
            self._taken.add(sender.progress.place)
            self._not_begun.add(sender)

    def judge(self, sender: Arrivals, arrived: Arrived) -> None:
        sent, files = arrived.sent, self._results_for(sender, arrived)
        if (sent.step, sent.rank, sent.name) in files or not self._options.wants(sent.name):
            return
        try:
            self._count_try(sender, arrived)
            verdicts = self._verdicts(sender, arrived)
        except InputError as error:
            verdicts = [Verdict(sent.name, "skipped", str(error), sent.step, sent.rank)]
        for verdict in verdicts:
            if files.add(verdict) and verdict.status == "error":
                self._errors += 1
                if self._errors <= _ERRORS_SHOWN:
                    self._say(f"error: step {sent.step}, rank {sent.rank}, {verdict.name}: {verdict.message}")

    def report(self) -> bool:
        """False where nothing is new."""
        counts: Counter[Status] = sum((files.counts for files in self._results), Counter())
        if counts.total() == self._reported:
            return False
        self._reported = counts.total()
        for files in self._results:
            files.write_summary()
        self._say(f"So far: {', '.join(f'{counts[status]} {status}' for status in STATUSES if counts[status])}.")
        return True

    def close(self) -> None:
        for files in self._results:
            files.close()

    def _verdicts(self, sender: Arrivals, arrived: Arrived) -> list[Verdict]:
        sent = arrived.sent
        is_forward = EntryName.parse(sent.name).direction == "forward"
        forward = arrived if is_forward else sender.forward_of(sent)
        if forward is None:
            raise InputError("Its forward call did not arrive, or the disk had no room to keep it.")

        def load(leaf: Leaf) -> np.ndarray | None:
            values = arrived.tensor(leaf.get("data_name"))
            return forward.tensor(leaf.get("data_name")) if values is None else values

        entry = forward.sent.entry()
        entries = CallEntries(entry, [] if is_forward else [sent.entry()])
        verdicts = self._checker.check_entries(
            entries, load, framework=sent.framework, step=sent.step, rank=sent.rank, forward=is_forward
        )
        for verdict in verdicts:
            if verdict.status in ("warning", "error") and entry.source:
                self.sources[verdict.key] = entry.source
        return verdicts

    def _count_try(self, sender: Arrivals, arrived: Arrived) -> None:
        if sender not in self._not_begun:
            return
        self._not_begun.remove(sender)
        (before, tries), name = sender.progress.first_tried, f"{arrived.sent.round} {arrived.sent.name}"
        tries = tries if before == name else 0
        if tries >= MAX_TRIES:
            raise InputError(f"The checker died at this call {tries} times in a row.")
        sender.progress.first_tried = (name, tries + 1)
        sender.save()

    def _results_for(self, sender: Arrivals, arrived: Arrived) -> ResultFiles:
        sent, progress = arrived.sent, sender.progress
        if progress.place is None or progress.round != sent.round:
            places = ((sent.step, sent.rank, again) for again in itertools.count())
            progress.round, progress.place = sent.round, next(place for place in places if place not in self._taken)
            self._taken.add(progress.place)
            sender.save()
        if (again := progress.place[2]) >= _MAX_SENDINGS:
            raise InputError(
                f"Step {sent.step} of rank {sent.rank} came {again} times. Give each process its own rank_id."
            )
        while again >= len(self._results):
            self._open_results()
        return self._results[again]

    def _open_results(self) -> None:
        again = len(self._results)
        self._results.append(ResultFiles(self._directory(again), resume=self._resume, settings={"online": True}))
        self._taken.update((found.step, found.rank, again) for found in read_verdicts(self._directory(again)))

    def _directory(self, again: int) -> Path:
        return self._output / f"again{again}" if again else self._output
