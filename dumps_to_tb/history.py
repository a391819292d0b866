"""One rank's rows and incidents over all its launches. Steps that a later launch ran again supersede earlier ones."""

from __future__ import annotations

import copy
import heapq
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path

import pandas as pd

from dumps_to_tb.discovery import Launch, RunFiles, is_inside
from dumps_to_tb.file_access import FileAccess, Tolerant
from dumps_to_tb.sources import Source, list_sources
from dumps_to_tb.tables import by_step, concatenate, join_kinds, settled, split_steps
from monitor.records.event_reader import HEADLINE, EventReader
from monitor.records.incidents import Incident, Verdict, read_verdict
from monitor.records.kinds import HISTOGRAM_PREFIX
from monitor.records.layout import launch_file
from monitor.records.msprobe_rows import COMMUNICATION
from monitor.records.table import StepRecord, Table

_SPOOL_BYTES = 2**23
_NO_LIMIT = 2**63 - 1


class History:
    """Lists each directory once, so make a new one to see new files. Launches are known by their index."""

    def __init__(
        self, files: RunFiles, rank: int, access: FileAccess, last_steps: Mapping[tuple[Path, int], int] | None = None
    ) -> None:
        """`last_steps`, by a launch's directory and number, spares reading its files to learn where it ended."""
        self._last_steps = last_steps
        self.rank = rank
        self.launches = files.by_rank[rank]
        self.world_size = files.last_rank + 1
        self._boundary = files.boundary
        self._access = access
        self._listings: dict[Path, list[Source]] = {}
        self._kinds: set[str] | None = None
        self._reruns: list[range] | None = None

    def tolerant(self) -> History:
        """The same, but passing over damage."""
        other = copy.copy(self)
        other._access = Tolerant()
        return other

    def kinds(self) -> set[str]:
        """Mostly by the names of the files, so a kind may turn out to have no rows."""
        if self._kinds is None:
            self._kinds = {kind for one in self.launches for s in self._listing(one) for kind in self._kinds_in(one, s)}
        return self._kinds

    def sources(self, launch: Launch, kind: str) -> list[Source]:
        """The files that may hold the kind."""
        kinds = {kind}
        if kind == COMMUNICATION:
            kinds.add("other")
        elif kind == "scalars" or kind.startswith(HISTOGRAM_PREFIX):
            kinds.add(HEADLINE)
        return [source for source in self._listing(launch) if source.kind in kinds]

    def parts(self, launch: Launch, kind: str) -> list[Table]:
        """A launch's rows as its files hold them."""
        return [table for _, tables in self._files(launch, kind) for table in tables]

    def table(self, kind: str) -> Table | None:
        own = ((index, self.parts(launch, kind)) for index, launch in enumerate(self.launches))
        tables = [table for index, parts in own if parts and len(table := self._standing(index, settled(parts)))]
        return by_step(concatenate(tables)) if tables else None

    def steps(self, kind: str) -> Iterator[tuple[int, Table]]:
        """The rows of `table`, a step at a time, in memory that does not grow with the run."""

        def standing(index: int) -> Iterator[tuple[int, Table]]:
            for table in self._in_order(self.launches[index], kind):
                yield from split_steps(self._standing(index, table))

        return heapq.merge(*map(standing, range(len(self.launches))), key=itemgetter(0))

    def rows(self, kind: str, names: Set[str] | None, steps: Sequence[range]) -> Table | None:
        """The rows of `table` that have one of the names, from the files that may hold any of the steps."""
        tables = []
        for index, launch in enumerate(self.launches):
            sources = [
                source
                for source in self.sources(launch, kind)
                if not source.steps or any(r.start <= source.steps.last and source.steps.first < r.stop for r in steps)
            ]
            whole = (table for source in sources for table in self._own(launch, source) if table.kind == kind)
            if parts := [t if names is None else t.take(pd.Index(t.name, dtype=object).isin(names)) for t in whole]:
                tables.append(self._standing(index, settled(parts)))
        return by_step(concatenate(tables)) if any(tables) else None

    def reruns(self) -> list[range]:
        """The steps of each launch after the first."""
        if self._reruns is None:
            self._reruns = [range(launch.first_step, self.last_step(launch) + 1) for launch in self.launches[1:]]
        return self._reruns

    def standing_incidents(self, index: int, incidents: list[Incident]) -> list[Incident]:
        """Those of a launch's incidents that no later launch superseded."""
        for rerun in self.reruns()[index:] if incidents and index + 1 < len(self.launches) else ():
            incidents = [
                replace(incident, last_step=rerun.start - 1) if incident.last_step in rerun else incident
                for incident in incidents
                if incident.step not in rerun
            ]
        return incidents

    def records(self, launch: Launch, first: int = 0) -> Iterator[StepRecord]:
        """The launch's steps from `first` as the rules take them, superseded ones included."""

        def steps(kind: str) -> Iterator[tuple[int, Table]]:
            for table in self._in_order(launch, kind, first):
                yield from split_steps(table.take(table.keys["step"] >= first) if first else table)

        kinds = (kind for kind in self.kinds() if kind != COMMUNICATION and not kind.startswith(HISTOGRAM_PREFIX))
        for record in join_kinds(kinds, steps):
            yield StepRecord(record.step, {kind: table for kind, table in record.tables.items() if table.values})

    def stored_verdict(self, launch: Launch) -> Verdict | None:
        path = launch_file(launch.directory.path, "incidents", launch.number)
        if not is_inside(path, self._boundary):
            return None
        return self._access.attempt(path, partial(read_verdict, launch.directory.path, launch.number))

    def _kinds_in(self, launch: Launch, source: Source) -> set[str]:
        if source.kind == HEADLINE:
            return {table.kind for table in self._own(launch, source)}
        return {"other", COMMUNICATION} if source.kind == "other" and not launch.description else {source.kind}

    def _listing(self, launch: Launch) -> list[Source]:
        path = launch.directory.path
        if path not in self._listings:
            self._listings[path] = self._access.attempt(path, partial(list_sources, path, self._boundary)) or []
        return preferred_sources(launch, self._listings[path])

    def _files(self, launch: Launch, kind: str, first: int = 0) -> Iterator[tuple[int, Iterator[Table]]]:
        """Each file's tables, after the lowest step that a later file may hold."""
        sources = [source for source in self.sources(launch, kind) if not source.steps or source.steps.last >= first]
        floors = [source.steps.first if source.steps else 0 for source in sources[1:]] + [_NO_LIMIT]
        for floor, source in zip(floors, sources, strict=False):
            yield floor, (table for table in self._own(launch, source) if table.kind == kind)

    def _own(self, launch: Launch, source: Source) -> Iterator[Table]:
        if not source.steps and launch.shares_directory:
            opened = self._access.attempt(source.path, EventReader(source.path, source.kind).started_at) or 0.0
            if not launch.was_running(opened):
                return
        for table in self._access.tables(source):
            if "launch" in table.keys and launch.shares_directory:
                numbers = table.keys["launch"]
                own = (numbers >= launch.number) & (numbers < (launch.next_number or _NO_LIMIT))
                table = table if own.all() else table.take(own)
            if len(table):
                yield table

    def _in_order(self, launch: Launch, kind: str, first: int = 0) -> Iterator[Table]:
        """Settled tables with rising steps. A row waits only while a later row may be of its step or before."""
        waiting: list[Table] = []
        for later_files, tables in self._files(launch, kind, first):
            for floor, table in _with_floors(tables, later_files):
                waiting.append(table)
                if min(int(part.keys["step"].min()) for part in waiting) < floor:
                    table = concatenate(waiting)
                    ready = table.keys["step"] < floor
                    waiting = [] if ready.all() else [table.take(~ready)]
                    yield settled([table.take(ready) if waiting else table])
        if waiting:
            yield settled(waiting)

    def _standing(self, index: int, table: Table) -> Table:
        for rerun in self.reruns()[index:]:
            steps = table.keys["step"]
            table = table.take((steps < rerun.start) | (steps >= rerun.stop))
        return table

    def last_step(self, launch: Launch) -> int:
        """-1 where the launch wrote no row."""
        if self._last_steps is not None:
            return self._last_steps.get((launch.directory.path, launch.number), -1)
        last = -1
        for source in sorted(self._listing(launch), key=lambda source: -source.steps.last if source.steps else 0):
            if source.steps is None or source.steps.last > last:
                last = max([last, *(int(table.keys["step"].max()) for table in self._own(launch, source))])
        return last


def preferred_sources(launch: Launch, listing: list[Source]) -> list[Source]:
    """The CSV files; or the event files, which hold less, where the launch wrote no CSV."""
    csv_files = [source for source in listing if source.steps]
    formats = launch.description.config.get("format") if launch.description else None
    if csv_files and "csv" in str(formats or "csv"):
        return csv_files
    return [source for source in listing if not source.steps]


def _with_floors(tables: Iterator[Table], later_files: int) -> Iterator[tuple[int, Table]]:
    """Each table after the lowest step that follows it. Rows can be in any order, so all are parked first."""
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        lowest = []
        for table in tables:
            lowest.append(int(table.keys["step"].min()))
            pickle.dump(table, spool, pickle.HIGHEST_PROTOCOL)
        spool.seek(0)
        for index in range(len(lowest)):
            yield min([later_files, *lowest[index + 1 :]]), pickle.load(spool)
