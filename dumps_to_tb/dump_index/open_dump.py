"""One dump in the viewer: its verdict over all steps and ranks, and the trees of those that were looked at."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from dumps_to_tb.cache import CacheDirectory
from dumps_to_tb.dump_files import DumpFiles, Place
from dumps_to_tb.dump_index.checked import Checked, revision_of
from dumps_to_tb.dump_index.finder import DumpFinder
from dumps_to_tb.dump_index.index_file import FORMAT_VERSION, LARGE_BYTES, IndexFile, Summary
from dumps_to_tb.dump_index.tree import CallTree
from dumps_to_tb.progress import listener, report_progress
from dumps_to_tb.report.dump import DumpReport, Reading, diagnose_dump
from dumps_to_tb.workers import apart_if
from monitor.accuracy.results import default_directory
from monitor.messages import InputError


class Diagnosis(NamedTuple):
    report: DumpReport | None
    refusal: str | None
    """Why there is no report."""
    summaries: dict[Place, Summary]
    """Up to the step of the incident."""


class OpenDump:
    def __init__(self, root: Path, finder: DumpFinder) -> None:
        self.root = root
        self._summaries: dict[Place, Summary] = {}
        self.finder = finder
        self._cache = CacheDirectory("dump", FORMAT_VERSION, os.path.realpath(root))

    @property
    def cache(self) -> Path:
        return self._cache.path

    def files(self, step: int | None = None, rank: int | None = None) -> DumpFiles:
        return DumpFiles(self.root, self.finder.places(self.root, step, rank))

    def tree_reader(self, place: Place) -> Callable[[], CallTree]:
        """It gives the same tree until the files change."""
        file = IndexFile(place, self.cache)
        read = lru_cache(maxsize=1)(lambda _revision: CallTree(file))

        def current() -> CallTree:
            if not read(revision := file.revision()).is_intact:
                read.cache_clear()
            return read(revision)

        return current

    def check_reader(self) -> Callable[[], Checked]:
        """It gives the same results until their file changes."""
        directory = default_directory(self.root)
        read = lru_cache(maxsize=1)(partial(Checked, directory))
        return lambda: read(revision_of(directory))

    def diagnose(self) -> Diagnosis:
        """It reads only the steps and ranks that have changed."""
        files, known = self.files(), dict(self._summaries)
        unread = 0
        for place in files.places:
            file = IndexFile(place, self.cache)
            if place not in known or known[place].revision != file.revision():
                known.pop(place, None)
                if summary := file.cached_summary():
                    known[place] = summary
                else:
                    unread += file.size()
            if place in known and known[place].suspect:
                break  # no later step will be read
        diagnosis = apart_if(unread > LARGE_BYTES, partial(_diagnosis, files, self.cache, known))
        self._summaries = diagnosis.summaries
        return diagnosis


def _diagnosis(files: DumpFiles, cache: Path, known: dict[Place, Summary]) -> Diagnosis:
    summaries: dict[Place, Summary] = {}

    def read(place: Place, damage: list[str]) -> Reading | None:
        report_progress("Looking for the first NaN or Inf", len(summaries), len(files.places))
        quiet = listener.set(lambda _: None)  # its own stages would restart the bar for each step and rank
        try:
            summary = summaries[place] = known.get(place) or IndexFile(place, cache).summary()
        finally:
            listener.reset(quiet)
        damage += [summary.error] if summary.error else summary.caveats
        return None if summary.error else Reading(summary.entries, summary.has_statistics, summary.suspect)

    if not files.places:
        return Diagnosis(None, f"{files.root} holds no step any more.", {})
    try:
        return Diagnosis(diagnose_dump(files, read), None, summaries)
    except InputError as error:
        return Diagnosis(None, str(error), summaries)
