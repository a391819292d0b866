"""Which steps and ranks a slice holds, and reading only those."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from dumps_to_tb.discovery import RunFiles
from dumps_to_tb.export.parquet_file import weight
from dumps_to_tb.file_access import Streaming
from dumps_to_tb.history import History
from dumps_to_tb.sources import Source
from dumps_to_tb.tables import join_kinds
from monitor.records.incidents import Incident
from monitor.records.table import Bools, Ints, StepRecord, Table

STEPS_BEFORE = 50
MAX_ROWS = 200_000
"""Some 20 MB of CSV."""
MAX_PEERS = 3
SCALAR_STEPS = 2000
"""On each side."""
_SHARE = 5
"""For this many steps before the incident, a slice has one after it, and one more of the earlier feature steps."""


@dataclass(frozen=True)
class Window:
    began: int
    found: int
    before: int
    step_interval: int
    feature_interval: int

    @property
    def span(self) -> range:
        """It holds every step that is wanted."""
        reach = max(self.before * self.step_interval, self.before // _SHARE * self.feature_interval)
        return range(max(self.began - reach, 0), self.found + self.before // _SHARE * self.step_interval + 1)

    @property
    def scalar_span(self) -> range:
        reach = SCALAR_STEPS * self.step_interval
        return range(max(min(self.began - reach, self.span.start), 0), max(self.found + reach + 1, self.span.stop))

    def distance(self, steps: Ints) -> np.ndarray:
        """The least `before` that would take in each step."""
        ahead = np.array([[self.began], [self.found]]) - steps
        near = np.where(ahead < 0, -_SHARE * ahead, ahead).min(axis=0) / self.step_interval
        # Features are too rare to show a trend in the near steps, and a slow fault has a long course.
        is_sample = (steps % self.feature_interval == 0) & (steps <= self.found)
        far = np.where(steps < self.began, _SHARE * ahead[0] / self.feature_interval, self.before)
        return np.where(is_sample, np.minimum(near, far), near)

    def wants(self, steps: Ints) -> Bools:
        return self.distance(steps) <= self.before


class _Narrowed(Streaming):
    """Opens no CSV file whose steps lie outside the span."""

    span: range | None = None
    wants: Callable[[Ints], Bools] | None = None

    def tables(self, source: Source) -> Iterator[Table]:
        span, steps = self.span, source.steps
        if span is None:
            yield from super().tables(source)
        elif steps is None or (span.start <= steps.last and steps.first < span.stop):
            for table in super().tables(source):
                own = table.keys["step"]
                yield table.take((own >= span.start) & (own < span.stop) & (self.wants(own) if self.wants else True))


def records(
    files: RunFiles, rank: int, wants_kind: Callable[[str], bool], span: range, wants: Callable[[Ints], Bools] | None
) -> Iterator[StepRecord]:
    """The wanted steps that no later launch superseded."""
    history = History(files, rank, access := _Narrowed())
    history.reruns()  # while it still sees where each launch ends
    kinds = list(filter(wants_kind, history.kinds()))
    access.span, access.wants = span, wants
    yield from join_kinds(kinds, history.steps)


def rows_in(steps: Iterable[StepRecord]) -> int:
    return sum(weight(table) for record in steps for table in record.tables.values())


def nearest(steps: Iterable[StepRecord], window: Window, room: float) -> list[StepRecord]:
    """As many as fit, and always those in which the incident began and was found."""
    kept: list[tuple[float, int, StepRecord]] = []
    for record in steps:
        heapq.heappush(kept, (-float(window.distance(np.array([record.step]))[0]), record.step, record))
        room -= rows_in([record])
        while room < 0 and len(kept) > 1 and kept[0][0] < 0:
            room += rows_in([heapq.heappop(kept)[2]])
    return [record for _, _, record in sorted(kept, key=itemgetter(1))]


def peers(incident: Incident, incidents: list[Incident], ranks: list[int]) -> list[int]:
    """The rank that went wrong first in that step, or else one that the fault reached, and then the neighbours."""
    first = next(other.rank for other in incidents if other.step == incident.step)
    if first == incident.rank:
        first = next(iter(incident.evidence.get("other_ranks", ())), first)
    others = (rank for rank in ranks if rank != incident.rank)
    return sorted(others, key=lambda rank: (rank != first, abs(rank - incident.rank), rank))[:MAX_PEERS]
