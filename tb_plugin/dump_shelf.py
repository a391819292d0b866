"""The dumps under the log directory, by id. A request names a dump only by its id, never by a path."""

from __future__ import annotations

import os
import threading
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.dump_files import Place
from dumps_to_tb.dump_index.checked import Checked
from dumps_to_tb.dump_index.comparer import Comparer
from dumps_to_tb.dump_index.finder import DumpFinder, Found
from dumps_to_tb.dump_index.incident_call import incident_call, rank_directory_of
from dumps_to_tb.dump_index.open_dump import Diagnosis, OpenDump
from dumps_to_tb.dump_index.tensors import MAPPED_BYTES, distribution
from dumps_to_tb.dump_index.tree import CallTree
from dumps_to_tb.jobs import stamp_text
from dumps_to_tb.task import Task
from monitor.messages import InputError, did_you_mean
from monitor.records.incidents import Incident
from tb_plugin.refreshed import Refreshed

MAX_OPEN_TREES = 4
"""One of 100,000 calls takes 40 MB."""
_KEPT_HISTOGRAMS = 64


class DumpShelf:
    """Safe on several threads."""

    def __init__(self, root: Path | None) -> None:
        """`root` is None where TensorBoard was given no local directory."""
        self._root = root or Path()
        self._finder = DumpFinder(root) if root else None
        self._found: Found | None = None
        self._lock = threading.Lock()
        self._open: dict[str, OpenDump] = {}
        self._trees = lru_cache(MAX_OPEN_TREES)(
            lambda dump, place: Refreshed("Reading the dump", dump.tree_reader(place), lambda tree: tree.is_intact)
        )
        self._diagnoses = cache(lambda dump: Refreshed("Looking for the first NaN or Inf", dump.diagnose))
        self._checks = cache(lambda dump: Refreshed("Reading the accuracy check", dump.check_reader()))
        self._distributions = lru_cache(_KEPT_HISTOGRAMS)(_start_distribution)
        self.comparer = Comparer()

    def entries(self) -> list[dict[str, Any]]:
        """The user's own dumps, then the monitor's."""
        dumps = sorted(self._look().dumps, key=lambda dump: rank_directory_of(dump) is not None)
        return [{"id": self._id(dump), "title": self._title(dump)} for dump in dumps]

    def place_of(self, incident: Incident, files: RunFiles) -> dict[str, Any] | None:
        """The changes to the page's selection that show the incident's call."""
        call = self._finder and incident_call(incident, files, self._finder, self._found or self._look())
        return call._asdict() | {"dump": self._id(call.dump)} if call else None

    def open(self, dump_id: str) -> OpenDump:
        if dump_id not in self._open:
            known = {self._id(dump): dump for dump in (self._found.dumps if self._found else ())}
            known = known if dump_id in known else {self._id(dump): dump for dump in self._look().dumps}
            if dump_id not in known or not self._finder:
                raise InputError(f"There is no dump {dump_id!r} in the log directory.{did_you_mean(dump_id, known)}")
            with self._lock:
                if dump_id not in self._open:
                    self._open[dump_id] = OpenDump(known[dump_id], self._finder)
        return self._open[dump_id]

    def diagnosis(self, dump: OpenDump) -> Refreshed[Diagnosis]:
        with self._lock:
            return self._diagnoses(dump)

    def checked(self, dump: OpenDump) -> Refreshed[Checked]:
        with self._lock:
            return self._checks(dump)

    def tree(self, dump: OpenDump, place: Place) -> Refreshed[CallTree]:
        with self._lock:
            return self._trees(dump, place)

    def distribution(self, tensor_file: Path) -> Task[dict[str, Any]]:
        status = tensor_file.stat() if os.path.isfile(tensor_file) else None
        with self._lock:
            return self._distributions(tensor_file, status.st_size if status else 0, status and status.st_ctime_ns)

    def _look(self) -> Found:
        self._found = found = self._finder.find() if self._finder else Found([], [])
        return found

    def _id(self, dump: Path) -> str:
        return dump.relative_to(self._root).as_posix()

    def _title(self, dump: Path) -> str:
        if not (made_in := rank_directory_of(dump)):
            return self._root.name if dump == self._root else self._id(dump)
        what = "steps after a fault" if dump.name == "following" else dump.name.replace("replay", "replay ")
        launch = dump.parent.name.removeprefix("dumps")
        words = [what, f"rank {made_in.rank}", launch and f"launch {launch}"]
        output = [self._id(made_in.path.parent)] if self._root in made_in.path.parent.parents else []
        return f"{', '.join(filter(None, words))} ({'/'.join([*output, stamp_text(made_in)])})"


def _start_distribution(tensor_file: Path, size: int, changed: int | None) -> Task[dict[str, Any]]:
    return Task("Reading the tensor", partial(distribution, tensor_file), apart=size >= MAPPED_BYTES)
